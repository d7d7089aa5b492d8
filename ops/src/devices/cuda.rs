//! Opening a CUDA card. Burn looks for what it needs on a thread of its own, and panics there if that is missing.

use burn::tensor::{Device, DeviceType};
use burn_cubecl::CubeDevice;

use super::refusal::Refusal;
use super::{gpu, toolkit};

pub(super) fn open(number: usize) -> Result<Device, Refusal> {
    let (driver, cards) = (toolkit::driver()?, cards());
    if number < cards.len() {
        toolkit::nvrtc(Some(driver))?;
        toolkit::headers()?;
    }
    gpu::pick(cards, number, "CUDA")
}

pub(super) fn cards() -> Vec<Device> {
    if toolkit::driver().is_err() {
        return Vec::new();
    }
    // Only the transport of that name refuses a machine without it.
    toolkit::nccl().ok();
    gpu::enumerate(DeviceType::Cuda)
}

pub(super) fn is_cuda(device: &Device) -> bool {
    matches!(gpu::cube(device), Some(CubeDevice::Cuda(_)))
}

/// Each part of CUDA, with its version or its place.
pub(super) fn parts() -> [(&'static str, Result<String, Refusal>); 4] {
    let driver = toolkit::driver();
    let nvrtc = toolkit::nvrtc(driver.as_ref().ok().copied());
    [
        ("CUDA driver", driver.map(|version| version.to_string())),
        ("NVRTC", nvrtc.map(|version| version.to_string())),
        ("CUDA headers", toolkit::headers().map(|folder| folder.display().to_string())),
        ("NCCL", toolkit::nccl().map(|version| version.to_string())),
    ]
}

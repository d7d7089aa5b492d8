//! What CUDA needs at run time. Burn looks for each part on a thread of its own, and panics there if it is missing.

#![allow(unsafe_code, reason = "`is_culib_present` only tries to load one of NVIDIA's libraries")]

use burn::tensor::{Device, DeviceType};
use burn_cubecl::CubeDevice;
use burn_cubecl::cubecl::cuda::install::cuda_path;

use super::gpu;
use super::refusal::{Refusal, refuse};

pub(super) fn open(number: usize) -> Result<Device, Refusal> {
    if !unsafe { cudarc::driver::sys::is_culib_present() } {
        return refuse("an NVIDIA driver", "none: libcuda cannot be loaded");
    }
    let cards = Device::enumerate(DeviceType::Cuda).into_vec();
    if number < cards.len() {
        if !unsafe { cudarc::nvrtc::sys::is_culib_present() } {
            return refuse("the CUDA toolkit's libnvrtc on the library path", "none");
        }
        if !cuda_path().is_some_and(|toolkit| toolkit.join("include/cuda_runtime.h").exists()) {
            return refuse("the CUDA toolkit's headers in $CUDA_PATH/include", "no cuda_runtime.h");
        }
    }
    gpu::pick(cards, number, "CUDA")
}

pub(super) fn is_cuda(device: &Device) -> bool {
    matches!(gpu::cube(device), Some(CubeDevice::Cuda(_)))
}

pub(super) fn check_nccl() -> Result<(), Refusal> {
    if unsafe { cudarc::nccl::sys::is_culib_present() } {
        Ok(())
    } else {
        refuse("libnccl on the library path", "none")
    }
}

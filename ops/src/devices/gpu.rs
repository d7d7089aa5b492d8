//! What CUDA and Vulkan devices share.

use std::panic::{AssertUnwindSafe, catch_unwind};

use burn::backend::DispatchDevice;
use burn::tensor::{Device, Tensor};
use burn_cubecl::CubeDevice;
use burn_cubecl::cubecl::ir::{ElemType, FloatKind};

use super::refusal::{Refusal, refuse};

pub(super) fn cube(device: &Device) -> Option<CubeDevice> {
    match device.clone().without_autodiff().as_dispatch() {
        DispatchDevice::Cube(device) => Some(device.clone()),
        _ => None,
    }
}

/// The device with this `number` among those that were `found`, once it has added one and one.
pub(super) fn pick(found: Vec<Device>, number: usize, kind: &str) -> Result<Device, Refusal> {
    let count = found.len();
    let Some(device) = found.into_iter().nth(number) else {
        return match count {
            0 => refuse(format!("a {kind} driver with a device"), "none"),
            _ => refuse(format!("a number below {count}, the count of {kind} devices"), number),
        };
    };
    let sum = || (Tensor::<1>::from_floats([1.0], &device) + 1.0).try_into_scalar::<f32>();
    let found = match catch_unwind(AssertUnwindSafe(sum)) {
        Ok(Ok(2.0)) => return Ok(device),
        Ok(Ok(other)) => format!("that 1 + 1 is {other} on it"),
        Ok(Err(error)) => Vec::from_iter(error.to_string().split_whitespace().take(80)).join(" "),
        Err(_) => "that it fails to start".to_owned(),
    };
    refuse("a device that runs kernels", found)
}

pub(super) fn describe(device: &Device) -> String {
    let plain = device.clone().without_autodiff();
    let name = match cube(device) {
        Some(CubeDevice::Cuda(card)) => format!("cuda:{}", card.index),
        #[cfg(feature = "vulkan")]
        Some(CubeDevice::Wgpu(_)) => match vulkan_devices().iter().position(|other| *other == plain) {
            Some(number) => format!("vulkan:{number}"),
            None => "vulkan".to_owned(),
        },
        _ => format!("{plain:?}"),
    };
    plain.identity().map_or_else(|| name.clone(), |identity| format!("{name} ({})", identity.name))
}

pub(super) fn uses_tf32(device: &Device) -> Option<bool> {
    Some(cube(device)?.client().properties().supports_type(ElemType::Float(FloatKind::TF32)))
}

pub(super) fn memory(device: &Device) -> Option<u64> {
    cube(device)?.client().properties().memory.max_memory()
}

#[cfg(feature = "vulkan")]
pub(super) fn vulkan_devices() -> Vec<Device> {
    Device::enumerate(burn::tensor::DeviceType::Vulkan).into_vec()
}

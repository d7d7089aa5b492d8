//! What CUDA and Vulkan devices share.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{LazyLock, Once};

use burn::BurnConfig;
use burn::backend::{Cube, DispatchDevice};
use burn::tensor::{Device, DeviceType, Tensor};
use burn_cubecl::CubeDevice;
use burn_cubecl::cubecl::config::memory::PersistentMemory;
use burn_cubecl::cubecl::config::{CubeClRuntimeConfig, RuntimeConfig};
use burn_cubecl::cubecl::ir::{ElemType, FloatKind};

use super::refusal::{Refusal, refuse};
use crate::gpu::Under;

/// On CUDA they go up to 64 KB.
const SMALL_SIZES: usize = 128;

pub(super) fn cube(device: &Device) -> Option<CubeDevice> {
    match device.clone().without_autodiff().as_dispatch() {
        DispatchDevice::Cube(device) => Some(device.clone()),
        _ => None,
    }
}

/// The devices of a `kind`, each with one stream, without fusion, and with its compiled kernels on disk.
pub(super) fn enumerate(kind: DeviceType) -> Vec<Device> {
    static CONFIGURED: Once = Once::new();
    CONFIGURED.call_once(|| {
        let mut config = CubeClRuntimeConfig::from_current_dir().override_from_env();
        config.compilation.cache = true;
        // `keeps_order` has the reason.
        config.streaming.max_streams = 1;
        // `make_lists` has the reason.
        config.memory.persistent_memory = PersistentMemory::SizeMatch;
        // A program that has configured CubeCL or used a GPU before keeps the settings that it has.
        CubeClRuntimeConfig::try_set(config);
        turn_off_fusion();
    });
    Device::enumerate(kind).into_vec()
}

/// Burn's settings are fixed once they are read, which a backward pass on any device does.
pub(super) fn turn_off_fusion() {
    static TRIED: Once = Once::new();
    if HAS_FUSION {
        TRIED.call_once(|| {
            BurnConfig::try_set(without_fusion(BurnConfig::from_current_dir().override_from_env()));
        });
    }
}

/// Burn 0.22.1 fuses some sequences of a UNet into kernels with wrong results. A limit that the user has set stays.
fn without_fusion(config: BurnConfig) -> BurnConfig {
    if config.fusion().beam_search.max_explorations.is_some() {
        return config;
    }
    // Its fields are private.
    let mut keys = serde_json::json!(config);
    keys["fusion"]["beam_search"]["max_explorations"] = 0.into();
    serde_json::from_value(keys).expect("it reads what it has written")
}

/// Whether the program's cargo features have put Burn's fusion over the GPUs.
pub(super) const HAS_FUSION: bool = <Cube as Under>::HAS_FUSION;

pub(super) fn has_one_stream() -> bool {
    // The settings are fixed once they have been read.
    static HAS_ONE: LazyLock<bool> = LazyLock::new(|| CubeClRuntimeConfig::get().streaming.max_streams == 1);
    *HAS_ONE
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
        Ok(Ok(2.0)) => {
            make_lists(&device);
            return Ok(device);
        }
        Ok(Ok(other)) => format!("that 1 + 1 is {other} on it"),
        Ok(Err(error)) => Vec::from_iter(error.to_string().split_whitespace().take(80)).join(" "),
        Err(_) => "that it fails to start".to_owned(),
    };
    refuse("a device that runs kernels", found)
}

/// Gives each small size a list of allocations of its own, from which all later tensors of that size are served.
///
/// CubeCL's usual pool rearranges all live allocations for each new one. With the thousands of small tensors that
/// adapters or a gate keep, that would take several times as long as the launches.
fn make_lists(device: &Device) {
    let Some(client) = cube(device).map(|device| device.client()) else { return };
    let alignment = client.properties().memory.alignment as usize;
    client.memory_persistent_allocation((), |()| {
        (1..=SMALL_SIZES).for_each(|size| drop(client.empty(size * alignment)))
    });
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

pub(super) fn room_for_a_tensor(device: &Device, shares: u64) -> Option<u64> {
    Some((memory(device)? / shares).min(cube(device)?.client().properties().memory.max_page_size))
}

#[cfg(feature = "vulkan")]
pub(super) fn vulkan_devices() -> Vec<Device> {
    enumerate(DeviceType::Vulkan)
}

#[cfg(feature = "vulkan")]
pub(super) fn is_vulkan(device: &Device) -> bool {
    matches!(cube(device), Some(CubeDevice::Wgpu(_)))
}

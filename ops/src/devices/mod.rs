//! Devices by name, and what sets them apart.
//!
//! A name is `cpu`, `cuda:N` or `vulkan:N`, and without a number it means the first. The last two need the cargo
//! features of those names.

#[cfg(feature = "cuda")]
mod cuda;
#[cfg(feature = "gpu")]
mod gpu;
#[cfg(all(feature = "cuda", target_os = "linux"))]
mod libraries;
mod moves;
mod refusal;
#[cfg(feature = "cuda")]
mod toolkit;

use burn::backend::{Backend, Dispatch, DispatchDevice, StreamId};
use burn::tensor::DType;
#[doc(no_inline)]
pub use burn::tensor::Device;
pub use moves::moving;
use refusal::refuse;

use crate::cpu::pairs::{self, Arithmetic};

/// The environment variable that names the default devices.
const VARIABLE: &str = "GRADZOO_DEVICE";

/// A device that cannot be used.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("device `{name}`: expected {expected}, found {found}")]
pub struct DeviceError {
    name: String,
    expected: String,
    found: String,
}

/// Opens the device of this name, without autodiff. A GPU has run a kernel by the time that it is returned.
pub fn open(name: &str) -> Result<Device, DeviceError> {
    #[cfg(feature = "gpu")]
    gpu::turn_off_fusion();
    let (kind, number) = name.split_once(':').unwrap_or((name, "0"));
    let device = match (kind, number.parse::<usize>()) {
        ("cpu" | "flex", Ok(0)) => match Arithmetic::for_bf16() {
            Ok(_) => Ok(Device::flex()),
            Err(other) => refuse(format!("{} to be pairs or widened", pairs::VARIABLE), format!("{other:?}")),
        },
        #[cfg(feature = "cuda")]
        ("cuda", Ok(number)) => cuda::open(number),
        #[cfg(feature = "vulkan")]
        ("vulkan", Ok(number)) => gpu::pick(gpu::vulkan_devices(), number, "Vulkan"),
        (kind, Ok(_)) if ["cuda", "vulkan"].contains(&kind) => {
            refuse(format!("a build with the cargo feature `{kind}`"), "one without")
        }
        _ => refuse("cpu, cuda, cuda:N, vulkan or vulkan:N", "another name"),
    };
    device.map_err(|(expected, found)| DeviceError { name: name.to_owned(), expected, found })
}

/// Opens one or more devices of one kind, such as `cuda:0,cuda:1`.
pub fn open_all(names: &str) -> Result<Vec<Device>, DeviceError> {
    let names_of = || names.split(',').map(str::trim);
    let kinds = Vec::from_iter(names_of().map(|name| name.split(':').next()));
    if kinds.iter().any(|kind| *kind != kinds[0]) {
        // Their optimizers would round differently, so the replicas would drift apart.
        let (expected, found) = ("devices of one kind".to_owned(), "several kinds".to_owned());
        return Err(DeviceError { name: names.to_owned(), expected, found });
    }
    names_of().map(open).collect()
}

/// The devices that the environment variable `GRADZOO_DEVICE` names, or without it the CPU. There is at least one.
pub fn from_env() -> Result<Vec<Device>, DeviceError> {
    match std::env::var_os(VARIABLE).filter(|names| !names.is_empty()) {
        Some(names) => open_all(&names.to_string_lossy()),
        None => open_all("cpu"),
    }
}

/// A line for each device that this build finds, and for each part of CUDA: its version, or what is wrong with it.
pub fn survey() -> Vec<String> {
    #[allow(unused_mut, reason = "the features add to them")]
    let (mut names, mut parts) = (vec!["cpu".to_owned()], Vec::new());
    #[cfg(feature = "cuda")]
    {
        names.extend((0..cuda::cards().len()).map(|number| format!("cuda:{number}")));
        parts.extend(cuda::parts().map(|(part, state)| match state {
            Ok(found) => format!("{part}: {found}"),
            Err((expected, found)) => format!("{part}: expected {expected}, found {found}"),
        }));
    }
    #[cfg(feature = "vulkan")]
    names.extend((0..gpu::vulkan_devices().len()).map(|number| format!("vulkan:{number}")));
    let line = |name: &String| open(name).map_or_else(|error| error.to_string(), |device| describe(&device));
    names.iter().map(line).chain(parts).collect()
}

/// Whether it is the CPU, where the same operations on the same numbers always give the same bits.
pub fn is_cpu(device: &Device) -> bool {
    matches!(device.clone().without_autodiff().as_dispatch(), DispatchDevice::Flex(_))
}

/// Its name, and for a GPU the model: `cuda:0 (NVIDIA H100 80GB HBM3)`.
pub fn describe(device: &Device) -> String {
    if is_cpu(device) {
        return "cpu".to_owned();
    }
    #[cfg(feature = "gpu")]
    return gpu::describe(device);
    #[cfg(not(feature = "gpu"))]
    return format!("{:?}", device.clone().without_autodiff());
}

/// Whether its f32 matrix products and convolutions may round their factors to TF32, which has 11 bits of 24.
///
/// Burn cannot be told not to. A GPU that the features of this crate do not cover is taken to do so.
pub fn uses_tf32(device: &Device) -> bool {
    #[cfg(feature = "gpu")]
    if let Some(uses_tf32) = gpu::uses_tf32(device) {
        return uses_tf32;
    }
    !is_cpu(device)
}

/// Whether all of its arithmetic in f64 is that exact. Vulkan may have the type, but has no functions such as `exp` for it.
pub fn computes_in_f64(device: &Device) -> bool {
    #[cfg(feature = "vulkan")]
    if gpu::is_vulkan(device) {
        return false;
    }
    device.supports_dtype(DType::F64)
}

/// The bytes that this process can still take, or all that a GPU has. Where the system does not say, infinity.
#[cfg_attr(not(feature = "gpu"), allow(unused_variables))]
pub fn memory(device: &Device) -> f64 {
    #[cfg(feature = "gpu")]
    if let Some(bytes) = gpu::memory(device) {
        return bytes as f64;
    }
    let mut system = sysinfo::System::new();
    system.refresh_memory();
    if system.total_memory() == 0 {
        return f64::INFINITY;
    }
    // A container's limit, since what it counts as used includes files that are only cached.
    let container = system.cgroup_limits().map_or(u64::MAX, |limits| limits.total_memory);
    system.available_memory().min(container) as f64
}

/// The bytes of one tensor that takes at most one of this many `shares` of a GPU's memory. If that is unknown, 0.
#[cfg_attr(not(feature = "gpu"), allow(unused_variables))]
pub(crate) fn room_for_a_tensor(device: &Device, shares: u64) -> usize {
    #[cfg(feature = "gpu")]
    if let Some(bytes) = gpu::room_for_a_tensor(device, shares) {
        return bytes as usize;
    }
    0
}

/// Whether these are CUDA devices, all different, and the NCCL library is there to connect them.
pub fn check_nccl(devices: &[Device]) -> Result<(), DeviceError> {
    let plain = Vec::from_iter(devices.iter().map(|device| device.clone().without_autodiff()));
    for (index, device) in plain.iter().enumerate() {
        let checked = match device {
            _ if plain[..index].contains(device) => {
                refuse("a card for each of NCCL's ranks", "two ranks on this one")
            }
            #[cfg(feature = "cuda")]
            card if cuda::is_cuda(card) => toolkit::nccl().map(drop),
            _ => refuse("a CUDA device, for NCCL", "another kind"),
        };
        checked.map_err(|(expected, found)| DeviceError { name: describe(device), expected, found })?;
    }
    Ok(())
}

/// Refuses a GPU with Burn's fusion as it comes, which gives wrong losses and gradients in a UNet.
///
/// Burn's default features have it. With the feature `cuda` or `vulkan`, it is off if [`open`] has come before any other use
/// of Burn.
pub fn check_fusion(device: &Device) -> Result<(), DeviceError> {
    // The name tells even where gradzoo was built without a GPU's feature.
    let backend = Dispatch::name(device.as_dispatch());
    if !fuses_unasked(&backend, || burn::runtime_config().fusion().beam_search.max_explorations) {
        return Ok(());
    }
    let way = if cfg!(feature = "gpu") { "" } else { "gradzoo's feature cuda or vulkan and " };
    let expected =
        format!("{way}`devices::open` before any other use of Burn, or BURN_FUSION_MAX_EXPLORATIONS=0");
    let found = "Burn's fusion, which gives wrong gradients".to_owned();
    Err(DeviceError { name: describe(device), expected, found })
}

/// Whether a `backend` of this name fuses although nobody has set its `limit`. Reading that fixes Burn's settings.
fn fuses_unasked(backend: &str, limit: impl FnOnce() -> Option<usize>) -> bool {
    backend.contains("fusion<cubecl<") && limit().is_none()
}

/// Sends off the operations that a GPU has queued, so that none is fused with those that follow.
///
/// Fusion changes the rounding. Between two of these calls, equal work gives equal bits whatever came before.
pub fn separate(device: &Device) {
    #[cfg(feature = "gpu")]
    if !gpu::HAS_FUSION {
        return;
    }
    if !is_cpu(device) {
        // A failure shows when the tensor that it spoilt is read.
        device.flush().ok();
    }
}

/// Whether the kernels of all threads run in the order of their launch, so that threads can share tensors on it.
///
/// That holds if the program's first GPU has come from [`open`]. With several streams, one overwrites a tensor that it now
/// holds alone, even if another has yet to run a read of it.
#[cfg_attr(not(feature = "gpu"), allow(unused_variables))]
pub fn keeps_order(device: &Device) -> bool {
    #[cfg(feature = "gpu")]
    if gpu::cube(device).is_some() {
        return gpu::has_one_stream();
    }
    true
}

/// A GPU's queue of operations that wait to be fused.
///
/// Burn gives every thread a new one. Short-lived threads can take turns with one of these instead.
#[derive(Clone, Copy, Debug)]
pub struct Queue(StreamId);

impl Queue {
    /// The one that this thread uses now.
    pub fn current() -> Self {
        Self(StreamId::current())
    }

    /// One that no thread has used.
    pub fn unused() -> Self {
        Self(StreamId::allocate())
    }

    /// Runs `work` with its operations in this queue.
    pub fn run<T>(self, work: impl FnOnce() -> T) -> T {
        self.0.executes(work)
    }
}

#[cfg(test)]
mod tests {
    use rstest::rstest;

    #[rstest]
    #[case("dispatch<fusion<cubecl<cuda>>>", None, true)]
    #[case("dispatch<autodiff<fusion<cubecl<wgpu<spirv>>>>>", None, true)]
    #[case("dispatch<fusion<cubecl<cuda>>>", Some(0), false)]
    #[case("dispatch<fusion<cubecl<cuda>>>", Some(1000), false)]
    #[case("dispatch<cubecl<cuda>>", None, false)]
    #[case("dispatch<fusion<router<remote>>>", None, false)]
    fn fusion_is_refused_unless_its_limit_is_set(
        #[case] backend: &str,
        #[case] limit: Option<usize>,
        #[case] is_refused: bool,
    ) {
        assert_eq!(super::fuses_unasked(backend, || limit), is_refused);
    }
}

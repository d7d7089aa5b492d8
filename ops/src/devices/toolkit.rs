//! NVIDIA's libraries and headers, as the CUDA toolkit or NVIDIA's wheels install them.

#![allow(unsafe_code, reason = "it asks NVIDIA's libraries for their versions")]

use std::fmt;
use std::path::PathBuf;

use burn_cubecl::cubecl::cuda::install::cuda_path;
use cudarc::{driver, nccl, nvrtc};

use super::refusal::{Refusal, refuse};

/// From 12.8 on, Burn's kernels use types and headers that earlier versions lack.
const NEWER_KERNELS: Version = Version(12, 8);
/// Each with the wheel that has it. Toolkit 13 has moved the last into a folder `cccl`.
const HEADERS: [(&str, &str); 3] = [
    ("cuda_runtime.h", "nvidia-cuda-runtime"),
    ("crt/mma.h", "nvidia-cuda-crt"),
    ("cuda/barrier", "nvidia-cuda-cccl"),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Version(i32, i32);

impl Version {
    /// 13010 is 13.1.
    fn of_cuda(number: i32) -> Self {
        Self(number / 1000, number % 1000 / 10)
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.0, self.1)
    }
}

fn built_for() -> Version {
    Version::of_cuda(driver::sys::CUDA_VERSION as i32)
}

/// The newest CUDA that the driver runs.
pub(super) fn driver() -> Result<Version, Refusal> {
    let mut number = 0;
    // SAFETY: the call is made only if the library is there, and writes one number.
    if unsafe {
        driver::sys::is_culib_present() && driver::sys::cuDriverGetVersion(&raw mut number).result().is_ok()
    } {
        return Ok(Version::of_cuda(number));
    }
    refuse("an NVIDIA driver", "none: libcuda cannot be loaded")
}

/// That of the kernel compiler, if this build's kernels and any `driver` can work with it.
pub(super) fn nvrtc(driver: Option<Version>) -> Result<Version, Refusal> {
    #[cfg(target_os = "linux")]
    super::libraries::load();
    let mut own = Version(0, 0);
    // SAFETY: the call is made only if the library is there, and writes two numbers.
    if !unsafe {
        nvrtc::sys::is_culib_present()
            && nvrtc::sys::nvrtcVersion(&raw mut own.0, &raw mut own.1).result().is_ok()
    } {
        return refuse(
            format!("libnvrtc.so.{} in $CUDA_PATH/lib or on the library path", built_for().0),
            "none",
        );
    }
    let least = built_for().min(NEWER_KERNELS);
    match driver {
        _ if own < least => refuse(format!("NVRTC {least} or later"), own),
        // The driver would refuse each kernel for the version of its PTX.
        Some(driver) if own > driver => {
            refuse(format!("NVRTC {driver} at most, which is what the driver runs"), own)
        }
        _ => Ok(own),
    }
}

/// The folder of the headers that the kernels include.
pub(super) fn headers() -> Result<PathBuf, Refusal> {
    let Some(folder) = cuda_path().map(|toolkit| toolkit.join("include")) else {
        return refuse("the CUDA toolkit's folder in $CUDA_PATH", "none");
    };
    for (header, wheel) in HEADERS {
        if !folder.join(header).exists() && !folder.join("cccl").join(header).exists() {
            let expected =
                format!("the CUDA toolkit's headers in {}, which $CUDA_PATH chooses", folder.display());
            return refuse(expected, format!("no {header}, which the wheel {wheel} has"));
        }
    }
    Ok(folder)
}

/// A card's runtime looks for it once, so this must come before the card is opened.
pub(super) fn nccl() -> Result<Version, Refusal> {
    #[cfg(target_os = "linux")]
    super::libraries::load();
    let mut number = 0;
    // SAFETY: the call is made only if the library is there, and writes one number.
    if unsafe { nccl::sys::is_culib_present() && nccl::sys::ncclGetVersion(&raw mut number).result().is_ok() }
    {
        return Ok(Version(number / 10_000, number % 10_000 / 100));
    }
    refuse("libnccl.so.2 on the library path, or the wheel of NCCL beside $CUDA_PATH", "none")
}

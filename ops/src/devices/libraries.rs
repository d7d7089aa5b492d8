//! Has Burn find the NVRTC and the NCCL that belong to `$CUDA_PATH`.
//!
//! Burn asks the system for `libnvrtc.so` and `libnccl.so`, names that only packages for developers have, and never for
//! `libnccl.so.2`. The system answers with a library of that name that is loaded already. So this loads the real
//! library, and then an *alias*: an empty one of Burn's name that passes each symbol on, and does not load without it.

use std::fs::File;
use std::io::Write;
use std::os::fd::IntoRawFd;
use std::path::{Path, PathBuf};
use std::sync::Once;

use burn_cubecl::cubecl::cuda::install::cuda_path;
use libloading::Library;
use rustix::fs::{MemfdFlags, memfd_create};

const NCCL_ALIAS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/to-libnccl.so.2"));
/// By their major version, the preferred first.
const NVRTC_ALIASES: [(u8, &[u8]); 2] = [
    (13, include_bytes!(concat!(env!("OUT_DIR"), "/to-libnvrtc.so.13"))),
    (12, include_bytes!(concat!(env!("OUT_DIR"), "/to-libnvrtc.so.12"))),
];

/// What cannot be loaded is reported as missing when it is asked for.
pub(super) fn load() {
    static LOADED: Once = Once::new();
    LOADED.call_once(|| {
        let folders = cuda_path().map(|toolkit| ["lib", "lib64", "../nccl/lib"].map(|own| toolkit.join(own)));
        let entries = folders.into_iter().flatten().flat_map(std::fs::read_dir).flatten().flatten();
        let files = Vec::from_iter(entries.map(|entry| entry.path()));
        for (major, alias) in NVRTC_ALIASES {
            if load_first(&files, &format!("libnvrtc.so.{major}")) {
                // NVRTC asks for that one by its name.
                load_first(&files, &format!("libnvrtc-builtins.so.{major}"));
                load_alias(alias);
                break;
            }
        }
        load_first(&files, "libnccl.so.2");
        load_alias(NCCL_ALIAS);
    });
}

/// Whether one of the `files` whose name begins so could be loaded.
fn load_first(files: &[PathBuf], name: &str) -> bool {
    let is_named =
        |file: &&PathBuf| file.file_name().is_some_and(|own| own.to_string_lossy().starts_with(name));
    files.iter().filter(is_named).any(|file| load_for_good(file))
}

/// From memory, since a folder for temporary files may forbid running them.
fn load_alias(alias: &[u8]) {
    if let Ok(mut file) = memfd_create("alias", MemfdFlags::CLOEXEC).map(File::from)
        && file.write_all(alias).is_ok()
    {
        // It stays open, so that no later library gets its path.
        load_for_good(Path::new(&format!("/proc/self/fd/{}", file.into_raw_fd())));
    }
}

#[allow(unsafe_code, reason = "a library runs code as it is loaded")]
fn load_for_good(library: &Path) -> bool {
    // SAFETY: it is empty, or one of those that Burn is about to load.
    unsafe { Library::new(library) }.map(std::mem::forget).is_ok()
}

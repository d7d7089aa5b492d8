//! An allocator for programs that train on the CPU.
//!
//! ```
//! #[global_allocator]
//! static ALLOCATOR: gradzoo_ops::allocator::Allocator = gradzoo_ops::allocator::Allocator;
//!
//! gradzoo_ops::allocator::keep_freed_memory();
//! ```

#![allow(unsafe_code, reason = "mimalloc's options are set through its C interface")]

/// mimalloc, which is quicker than the system's at the many small allocations of a tiny model.
pub use mimalloc::MiMalloc as Allocator;

/// `mi_option_purge_delay`, which the bindings leave out.
const PURGE_DELAY: libmimalloc_sys::mi_option_t = 15;

/// Has it reuse what is freed and never hand it back to the system. Call it before any other thread starts.
///
/// Each step frees and allocates gigabytes. In a virtual machine, mapping those anew takes a quarter of its time.
pub fn keep_freed_memory() {
    // SAFETY: it stores a number. A setting in the environment still goes first.
    unsafe { libmimalloc_sys::mi_option_set_default(PURGE_DELAY, -1) }
}

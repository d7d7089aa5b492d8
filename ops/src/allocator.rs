//! An allocator for programs that train on the CPU.
//!
//! ```
//! #[global_allocator]
//! static ALLOCATOR: gradzoo_ops::allocator::Allocator = gradzoo_ops::allocator::Allocator;
//!
//! gradzoo_ops::allocator::keep_freed_memory();
//! ```

#![allow(unsafe_code, reason = "mimalloc's options are set through its C interface")]

use libmimalloc_sys::{mi_option_set_default, mi_option_t, mi_version};
/// mimalloc, which is quicker than the system's at the many small allocations of a tiny model.
pub use mimalloc::MiMalloc as Allocator;

/// `mi_option_purge_delay`, which the bindings leave out.
const PURGE_DELAY: mi_option_t = 15;
/// `mi_option_page_reclaim_on_free`, likewise. Only mimalloc 3 has it.
const RECLAIM_ON_FREE: mi_option_t = 35;

/// Has it reuse what is freed and never hand it back to the system. Call it before any other thread starts.
///
/// Each step frees and allocates gigabytes. In a virtual machine, mapping those anew takes a quarter of its time.
pub fn keep_freed_memory() {
    // SAFETY: these store numbers. A setting in the environment still goes first.
    unsafe {
        mi_option_set_default(PURGE_DELAY, -1);
        // A check's ranks are threads that end with each step. Whoever frees their memory takes it over.
        if mi_version() / 10_000 == 3 {
            mi_option_set_default(RECLAIM_ON_FREE, 1);
        }
    }
}

//! Small tensors that are made and dropped together, packed into shared allocations.
//!
//! CubeCL goes through all live allocations for each new one. An adapted model has thousands of small weights, each with
//! its moments, copies and gradients, so that would take longer than the kernels do.

use std::cell::RefCell;

use cubecl::client::Client;
use cubecl::server::Handle;

const SLAB: u64 = 1 << 20;
/// CubeCL keeps larger ones in another pool.
const SMALL: u64 = 1 << 16;

thread_local! {
    /// What is left of this thread's slab.
    static REST: RefCell<Option<Handle>> = const { RefCell::new(None) };
}

/// A slab is freed when its last tensor is, so this is not for one that may outlive its neighbours by far.
pub(super) fn allocate(client: &Client, bytes: usize) -> Handle {
    let size = (bytes as u64).next_multiple_of(client.properties().memory.alignment);
    // Streams wait for each other by when an allocation was made, and not by when it was written.
    if size > SMALL || !crate::devices::has_one_stream() {
        return client.empty(bytes);
    }
    REST.with_borrow_mut(|rest| {
        let fitting =
            rest.take().filter(|rest| rest.service == client.service_id() && rest.size_in_used() >= size);
        let free = fitting.unwrap_or_else(|| client.empty(SLAB as usize));
        *rest = Some(free.clone().offset_start(size));
        let after = free.size_in_used() - bytes as u64;
        free.offset_end(after)
    })
}

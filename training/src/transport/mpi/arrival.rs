//! A message that has been announced. A large one needs its sender until the end, and that one may have died.

#![allow(unsafe_code, reason = "MPI writes to the bytes between calls, so no scope can hold them")]

use mpi::datatype::Equivalence;
use mpi::point_to_point::{Message, Status};
use mpi::request::{Request, StaticScope};

/// It must not be dropped before it is whole.
pub(super) struct Arrival {
    /// None once it has ended.
    request: Option<Request<'static, [u8]>>,
    /// From a `Box`. The request has the only reference to them.
    bytes: *mut [u8],
}

impl Arrival {
    pub(super) fn start(message: Message, status: &Status) -> Self {
        let length = status.count(u8::equivalent_datatype()) as usize;
        let bytes = Box::into_raw(vec![0; length].into_boxed_slice());
        // SAFETY: they live until `finish` has seen the request end.
        let request = message.immediate_matched_receive_into(StaticScope, unsafe { &mut *bytes });
        Self { request: Some(request), bytes }
    }

    /// The tag and the bytes, the first time that it is found whole.
    pub(super) fn finish(&mut self) -> Option<(i32, Vec<u8>)> {
        let status = self.request.take()?.test().map_err(|request| self.request = Some(request)).ok()?;
        // SAFETY: the request has ended, and its reference with it. No later call gets here.
        Some((status.tag(), unsafe { Box::from_raw(self.bytes) }.into_vec()))
    }
}

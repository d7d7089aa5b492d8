//! One move between devices at a time.

use std::cell::Cell;
use std::sync::{Mutex, PoisonError};

static TURN: Mutex<()> = Mutex::new(());

thread_local! {
    static HAS_TURN: Cell<bool> = const { Cell::new(false) };
}

/// Runs `work`, which moves tensors between devices, while no other thread does so through this function.
///
/// With NCCL installed, Burn has one card send and the other receive, and each waits for the other. If two threads
/// move a tensor in opposite directions, both cards may begin by sending, and wait for ever. gradzoo's own moves go
/// through here, and so should a `to_device` or a `fork` in a rank of yours. Calls nest.
pub fn moving<T>(work: impl FnOnce() -> T) -> T {
    if HAS_TURN.get() {
        return work();
    }
    let (_turn, _end) = (TURN.lock().unwrap_or_else(PoisonError::into_inner), EndOfTurn);
    HAS_TURN.set(true);
    work()
}

struct EndOfTurn;

impl Drop for EndOfTurn {
    fn drop(&mut self) {
        HAS_TURN.set(false);
    }
}

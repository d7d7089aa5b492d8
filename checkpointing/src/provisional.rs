//! Passes whose graph is thrown away: a first pass, or the rehearsal of a replay.
//!
//! The blocks inside such a pass run once and leave every check to the outermost, or nesting would take exponential time.

use std::cell::Cell;

#[derive(Clone, Copy)]
struct Pass {
    has_doubt: bool,
}

thread_local! {
    static CURRENT: Cell<Option<Pass>> = const { Cell::new(None) };
}

/// Runs `work` as a provisional pass, and tells whether a block in it raised a [doubt].
pub(crate) fn run<T>(work: impl FnOnce() -> T) -> (T, bool) {
    let _outer = Restore(CURRENT.replace(Some(Pass { has_doubt: false })));
    let result = work();
    (result, CURRENT.get().is_some_and(|pass| pass.has_doubt))
}

/// Whether this thread is in a provisional pass.
pub(crate) fn is_running() -> bool {
    CURRENT.get().is_some()
}

/// Tells the enclosing pass that a tracked tensor may have got into a block other than as an input or a parameter.
pub(crate) fn doubt() {
    CURRENT.set(CURRENT.get().map(|_| Pass { has_doubt: true }));
}

struct Restore(Option<Pass>);

impl Drop for Restore {
    fn drop(&mut self) {
        CURRENT.set(self.0);
    }
}

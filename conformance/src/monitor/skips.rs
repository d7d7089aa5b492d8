//! The steps that a loop does not take. One that scales its loss skips those whose gradients overflow, and may or may
//! not call `after_update` for them.

use std::collections::BTreeSet;

/// A loss scale that has halved this often in a row is not what makes the gradients overflow.
const MOST_SKIPS: usize = 40;

#[derive(Default)]
pub(super) struct Skips {
    /// The parameters whose gradient was not finite in some pass since the last update.
    pub(super) overflowed: BTreeSet<String>,
    /// The updates in a row that changed nothing after an overflow.
    skipped: usize,
    /// The backward passes since the last update.
    passes: usize,
    /// The most passes that any update has had.
    most_passes: usize,
}

impl Skips {
    /// Counts a backward pass, and says whether it is the first since an update.
    pub(super) fn count_pass(&mut self) -> bool {
        self.passes += 1;
        self.passes == 1
    }

    /// Counts an update, and returns the parameters that have overflowed before it.
    pub(super) fn count_update(&mut self) -> BTreeSet<String> {
        self.most_passes = self.most_passes.max(std::mem::take(&mut self.passes));
        std::mem::take(&mut self.overflowed)
    }

    pub(super) fn count_skip(&mut self, is_skipped: bool) {
        self.skipped = if is_skipped { self.skipped + 1 } else { 0 };
    }

    /// How many steps' gradients have been computed since the last step that was taken.
    pub(super) fn steps_not_taken(&self) -> usize {
        self.skipped + self.passes / self.most_passes.max(1)
    }

    pub(super) fn are_too_many(&self) -> bool {
        self.steps_not_taken() >= MOST_SKIPS
    }
}

//! What sets one of the zoo's models up wrongly.

use gradzoo_checkpointing::{Call, Checkpoint, Output};
use gradzoo_conformance::{Checker, Exemption, Verdict};

/// One way in which a set-up differs from the sound one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Flaw {
    /// The checkpoint is PyTorch's reentrant one.
    Reentrant,
    /// The recipe does not declare the modules that the loss never uses.
    UndeclaredUnreachable,
    /// The recipe does not declare what Hallo's dropped audio silences.
    UndeclaredSilence,
    /// The recipe declares no exemption and no condition at all.
    NoExemptions,
    /// Hallo's audio is dropped in every batch.
    NoAudio,
    /// Hallo's reference images are tiled over the frames as in the original.
    OriginalTiling,
}

/// A set-up as a fault's report has it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Flaws {
    /// The blocks that the original code wraps in a checkpoint, if it has one.
    pub(crate) blocks: &'static [&'static str],
    /// All that sets it apart from a sound set-up.
    pub(super) all: &'static [Flaw],
}

impl Flaws {
    pub(crate) const NONE: Self = Self { blocks: &[], all: &[] };

    pub(crate) fn has(self, flaw: Flaw) -> bool {
        self.all.contains(&flaw)
    }

    pub(crate) fn in_checker(self, checker: Checker) -> Checker {
        if self.has(Flaw::Reentrant) { checker.checkpoint(Reentrant) } else { checker }
    }

    pub(crate) fn in_exemptions(self, mut exemptions: Vec<Exemption>) -> Vec<Exemption> {
        if self.has(Flaw::NoExemptions) {
            return Vec::new();
        }
        for exemption in &mut exemptions {
            let is_undeclared = match exemption.verdict {
                Verdict::Frozen => self.has(Flaw::UndeclaredUnreachable),
                Verdict::Conditional => self.has(Flaw::UndeclaredSilence),
                _ => false,
            };
            if is_undeclared {
                exemption.patterns.clear();
            }
        }
        exemptions
    }
}

/// PyTorch's reentrant checkpoint: it joins the graph through its inputs alone, never through its parameters.
struct Reentrant;

impl Checkpoint for Reentrant {
    fn run(&self, call: Call<'_>) -> Output {
        if call.has_tracked_input() { call.recompute() } else { call.run_detached() }
    }
}

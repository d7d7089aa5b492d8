//! What an audit can say about a tensor.

use std::fmt;

use serde::Serialize;

/// What an audit says about a tensor. It displays, and is stored, in kebab case.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum State {
    /// It holds an infinity or a NaN.
    NonFinite,
    /// It is finite, and far larger than a weight can usefully be.
    Exploded,
    /// It has no elements.
    Empty,
    /// It is a part of an adapter whose other parts are absent or do not fit it.
    Incomplete,
    /// It is the part of an adapter that starts at zero, and still zero, so the adapter does nothing.
    ZeroUp,
    /// It is another matrix or kernel, and all zeros.
    ZeroMatrix,
    /// Its adapter is scaled by zero, is too small for its type, or still multiplies by one.
    NoEffect,
    /// It should have moved and did not.
    NotMoved,
    /// Only its smallest elements moved, since its type is too coarse for the steps.
    RoundedAway,
    /// It only shrank, as by weight decay.
    DecayOnly,
    /// It changed although no pattern says that it should.
    FrozenMoved,
    /// It had to be compared, but one side lacks it or has another shape.
    Missing,
    /// One side lacks it or has another shape, and nothing depends on it.
    Unmatched,
    /// It did not train, and is in a layer that no loss reads or an adapter that training pruned away.
    Unread,
    /// It did not move, and did not have to.
    Unchanged,
    /// It moved.
    Moved,
    /// It shows nothing wrong by itself.
    Sound,
}

impl State {
    /// Whether this state fails the audit.
    pub fn is_failure(self) -> bool {
        !matches!(self, Self::Unmatched | Self::Unread | Self::Unchanged | Self::Moved | Self::Sound)
    }
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

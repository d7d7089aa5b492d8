//! What the suite can say about a parameter or a cell.

use std::fmt;

use serde::{Deserialize, Serialize};

/// How a parameter fared, or why a whole cell failed. A parameter's is the first stage at which it failed.
///
/// It displays, and is stored, in kebab case: `no-gradient`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Verdict {
    /// Its own gradient moved it in the first step, from both starts.
    Updated,
    /// It trains, but as initialised it waits for a zero tensor to move first.
    Gated,
    /// It trains, except on batches of a declared kind.
    Conditional,
    /// Its gradient is zero by algebra. It never counts as updated.
    Inert,
    /// It is not declared trainable, and stayed bit-identical.
    Frozen,
    /// It trains, but for slices that are declared never to.
    Masked,
    /// It trains, by a gradient that is declared not to be the slope of the loss.
    Surrogate,
    /// It is declared to change without a gradient, as an EMA teacher does.
    Averaged,
    /// It trains in a part of the run, as is declared.
    Staged,

    /// Two trainable parameters are clones of one.
    SharedId,
    /// It was one tensor with another parameter, and the two now train apart.
    BrokenTie,
    /// It is declared trainable, but is not a leaf that autodiff tracks.
    Untracked,
    /// On some rank the loss does not reach it.
    NoGradient,
    /// Its gradient or its new value holds an infinity or a NaN.
    NonFinite,
    /// Its gradient is zero, or only rounding noise.
    ZeroGradient,
    /// Its gradient is zero, yet it moved.
    DecayOnly,
    /// Its gradient differs from the reference's.
    WrongGradient,
    /// The loss never reaches a block of it.
    PartlyTrained,
    /// It has a sound gradient that had no effect.
    NotApplied,
    /// Its update is smaller than the spacing of its values.
    RoundedAway,
    /// Its update climbs the gradient, or goes to other elements.
    Uphill,
    /// Its updates stop after the first.
    Stalled,
    /// The user's own step gives it another update than the optimizer would.
    WrongStep,
    /// It differs between ranks after the step.
    ReplicaDrift,
    /// It is not declared trainable, and changed.
    FrozenMoved,
    /// It has an exemption whose reason is no longer true.
    StaleExemption,

    /// Nothing is declared trainable, or a pattern matches nothing.
    EmptySelection,
    /// The loss differs from the reference's.
    WrongLoss,
    /// Checkpointing is on and activations were kept all the same.
    NoRecomputation,
    /// The ranks computed the same gradients.
    SameData,
    /// A rank stopped or stalled.
    LostRank,
    /// One sample's output depends on another sample's input.
    BatchMixing,
    /// A run that was saved, reloaded and resumed differs from one that went straight on.
    ReloadDiffers,
    /// The loss has a trainable leaf that the module does not list.
    Unlisted,
    /// On an axis that is declared causal, an output depends on a later position.
    FutureLeak,
    /// Saving or loading ended with an error.
    SaveFailed,
    /// The subject panicked.
    Panic,
}

impl Verdict {
    /// Whether this verdict fails the cell.
    pub fn is_failure(self) -> bool {
        !(self.has_trained() || matches!(self, Self::Inert | Self::Frozen | Self::Averaged))
    }

    /// Whether this verdict shows that the parameter's own gradient moved it.
    pub fn has_trained(self) -> bool {
        matches!(
            self,
            Self::Updated | Self::Gated | Self::Conditional | Self::Masked | Self::Surrogate | Self::Staged
        )
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

//! Where a cell is in the matrix.

use std::fmt;

use serde::{Deserialize, Serialize};

/// How activations are recomputed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Checkpointing {
    /// Not at all.
    Off,
    /// By Burn's own strategy, for cheap operations.
    Ops,
    /// By ours, for the model's marked blocks.
    Block,
}

/// Which parts of the model get LoRA adapters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Adapters {
    /// None: the model's own trainable set trains.
    Off,
    /// The denoiser.
    Unet,
    /// The text encoders.
    Text,
    /// The denoiser and the text encoders.
    Both,
    /// None: only the embedding of a new token trains, as in textual inversion.
    Token,
    /// Wherever a model that is not of the zoo has them.
    On,
}

/// A cell's value on each axis. It displays as the cell's id, `FAMILY/ckpt-C/lora-L/ddp-N`, with the precision after
/// it unless that is f32.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Axes {
    /// The name of the model's family.
    pub family: String,
    /// How activations are recomputed.
    pub checkpointing: Checkpointing,
    /// Which parts of the model get adapters.
    pub adapters: Adapters,
    /// The number of ranks.
    pub ranks: usize,
    /// The name of the mixed precision, or `f32` if there is none.
    pub precision: String,
}

impl Axes {
    /// How the id spells each axis but the family.
    pub(crate) fn labels(&self) -> [String; 4] {
        [
            self.checkpointing.to_string(),
            self.adapters.to_string(),
            format!("ddp-{}", self.ranks),
            self.precision.clone(),
        ]
    }

    pub(crate) fn is_mixed(&self) -> bool {
        self.precision != "f32"
    }
}

impl fmt::Display for Axes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [checkpointing, adapters, ranks, precision] = self.labels();
        write!(f, "{}/{checkpointing}/{adapters}/{ranks}", self.family)?;
        if self.is_mixed() {
            write!(f, "/{precision}")?;
        }
        Ok(())
    }
}

impl fmt::Display for Checkpointing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Off => "ckpt-off",
            Self::Ops => "ckpt-ops",
            Self::Block => "ckpt-block",
        })
    }
}

impl fmt::Display for Adapters {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Off => "lora-off",
            Self::Unet => "lora-unet",
            Self::Text => "lora-text",
            Self::Both => "lora-both",
            Self::Token => "lora-token",
            Self::On => "lora-on",
        })
    }
}

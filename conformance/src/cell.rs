//! The axes of the matrix.

use std::fmt;

use gradzoo_ops::Pattern;

/// How activations are recomputed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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
    /// Wherever a model that is not of the zoo has them.
    On,
}

/// One combination of techniques on one family of models. It displays as its id, `FAMILY/ckpt-C/lora-L/ddp-N`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cell {
    pub(crate) family: String,
    pub(crate) checkpointing: Checkpointing,
    pub(crate) adapters: Adapters,
    pub(crate) ranks: usize,
}

impl Cell {
    /// The cell with these values. `ranks` is at least 1.
    pub fn new(family: &str, checkpointing: Checkpointing, adapters: Adapters, ranks: usize) -> Self {
        Self { family: family.to_owned(), checkpointing, adapters, ranks: ranks.max(1) }
    }

    /// Every kind of checkpointing, with each of `adapters`, on one rank and on two.
    pub fn matrix(family: &str, adapters: &[Adapters]) -> Vec<Self> {
        let mut cells = Vec::new();
        for checkpointing in [Checkpointing::Off, Checkpointing::Ops, Checkpointing::Block] {
            for &adapters in adapters {
                cells.extend([1, 2].map(|ranks| Self::new(family, checkpointing, adapters, ranks)));
            }
        }
        cells
    }

    /// The cells whose id matches one of `globs`, or all if there are none. The error is a glob that selects nothing.
    pub(crate) fn select(mut cells: Vec<Self>, globs: &[Pattern]) -> Result<Vec<Self>, &Pattern> {
        if let Some(idle) =
            globs.iter().find(|glob| !cells.iter().any(|cell| glob.matches(&cell.to_string())))
        {
            return Err(idle);
        }
        cells.retain(|cell| globs.is_empty() || globs.iter().any(|glob| glob.matches(&cell.to_string())));
        Ok(cells)
    }
}

/// The four parts of a cell's id: the family, then `ckpt-C`, `lora-L` and `ddp-N`.
pub(crate) fn axes(id: &str) -> Option<[&str; 4]> {
    let [ddp, lora, ckpt, family] = Vec::from_iter(id.rsplitn(4, '/')).try_into().ok()?;
    Some([family, ckpt, lora, ddp])
}

impl fmt::Display for Cell {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let checkpointing = match self.checkpointing {
            Checkpointing::Off => "off",
            Checkpointing::Ops => "ops",
            Checkpointing::Block => "block",
        };
        let adapters = match self.adapters {
            Adapters::Off => "off",
            Adapters::Unet => "unet",
            Adapters::Text => "text",
            Adapters::Both => "both",
            Adapters::On => "on",
        };
        write!(f, "{}/ckpt-{checkpointing}/lora-{adapters}/ddp-{}", self.family, self.ranks)
    }
}

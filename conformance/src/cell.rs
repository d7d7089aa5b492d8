//! The axes of the matrix.

use std::fmt;

use gradzoo_ops::{Pattern, Precision};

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

/// One combination of techniques on one family of models. It displays as its id, `FAMILY/ckpt-C/lora-L/ddp-N`,
/// with `/bf16` or `/f16` after it in mixed precision.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cell {
    pub(crate) family: String,
    pub(crate) checkpointing: Checkpointing,
    pub(crate) adapters: Adapters,
    pub(crate) ranks: usize,
    pub(crate) precision: Precision,
}

impl Cell {
    /// The cell with these values. `ranks` is at least 1.
    pub fn new(family: &str, checkpointing: Checkpointing, adapters: Adapters, ranks: usize) -> Self {
        Self {
            family: family.to_owned(),
            checkpointing,
            adapters,
            ranks: ranks.max(1),
            precision: Precision::F32,
        }
    }

    /// The same cell in [mixed precision](gradzoo_training::StepConfig::precision), or with f32 without it.
    pub fn in_precision(self, precision: Precision) -> Self {
        Self { precision, ..self }
    }

    /// The name of the model's family.
    pub fn family(&self) -> &str {
        &self.family
    }

    /// How activations are recomputed.
    pub fn checkpointing(&self) -> Checkpointing {
        self.checkpointing
    }

    /// Which parts of the model get adapters.
    pub fn adapters(&self) -> Adapters {
        self.adapters
    }

    /// The number of ranks.
    pub fn ranks(&self) -> usize {
        self.ranks
    }

    /// The mixed precision, or f32 if there is none.
    pub fn precision(&self) -> Precision {
        self.precision
    }

    /// Every kind of checkpointing, with each of `adapters`, on one rank and on two.
    pub fn matrix(family: &str, adapters: &[Adapters]) -> Vec<Self> {
        Self::matrix_on(family, adapters, &[1, 2])
    }

    /// Every kind of checkpointing, with each of `adapters`, on each number of `ranks`.
    pub fn matrix_on(family: &str, adapters: &[Adapters], ranks: &[usize]) -> Vec<Self> {
        let mut cells = Vec::new();
        for checkpointing in [Checkpointing::Off, Checkpointing::Ops, Checkpointing::Block] {
            for &adapters in adapters {
                cells.extend(ranks.iter().map(|&ranks| Self::new(family, checkpointing, adapters, ranks)));
            }
        }
        cells
    }

    /// The `cells` in each of `precisions`, or without any in f32, whose id matches one of `globs` if there are some.
    ///
    /// A glob may leave the precision out. One that ends in a precision brings it along. It also returns how many
    /// precisions were on offer. The error is a glob that selects nothing.
    pub fn select<'a>(
        cells: &[Self],
        precisions: &[Precision],
        globs: &'a [Pattern],
    ) -> Result<(Vec<Self>, usize), &'a Pattern> {
        let is_asked = |precision| {
            precisions.contains(&precision) || (precisions.is_empty() && precision == Precision::F32)
        };
        let brings = |glob: &Pattern, precision| glob.to_string().ends_with(&format!("/{precision}"));
        let matches = |glob: &Pattern, cell: &Self| {
            let ids = [cell.to_string(), cell.clone().in_precision(Precision::F32).to_string()];
            (is_asked(cell.precision) || brings(glob, cell.precision))
                && ids.iter().any(|id| glob.matches(id))
        };
        let mut offered = vec![Precision::F32, Precision::Bf16, Precision::F16];
        offered.retain(|&precision| is_asked(precision) || globs.iter().any(|glob| brings(glob, precision)));
        let in_precision = |&precision| cells.iter().map(move |cell| cell.clone().in_precision(precision));
        let mut cells = Vec::from_iter(offered.iter().flat_map(in_precision));
        if let Some(idle) = globs.iter().find(|glob| !cells.iter().any(|cell| matches(glob, cell))) {
            return Err(idle);
        }
        cells.retain(|cell| globs.is_empty() || globs.iter().any(|glob| matches(glob, cell)));
        Ok((cells, offered.len()))
    }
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
        write!(f, "{}/ckpt-{checkpointing}/lora-{adapters}/ddp-{}", self.family, self.ranks)?;
        if self.precision == Precision::F32 { Ok(()) } else { write!(f, "/{}", self.precision) }
    }
}

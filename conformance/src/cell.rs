//! The cells of the matrix.

use std::fmt;

use gradzoo_ops::{Pattern, Precision};
use gradzoo_verdicts::{Adapters, Axes, Checkpointing};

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

    /// Its place in the matrix, as a report has it.
    pub fn axes(&self) -> Axes {
        let Self { checkpointing, adapters, ranks, .. } = *self;
        Axes {
            family: self.family.clone(),
            checkpointing,
            adapters,
            ranks,
            precision: self.precision.to_string(),
        }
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
        self.axes().fmt(f)
    }
}

//! Known ways to train wrongly without an error, as broken parts that go where the sound ones do.

mod catalogue;
mod fault;
mod flaws;
mod language;
mod language_faults;
mod net;
mod optimizers;
mod originals;
mod parts;
mod saving;
mod toy;

use std::sync::LazyLock;

pub use fault::Fault;
pub(crate) use fault::Setup;
pub(crate) use flaws::{Flaw, Flaws};
use gradzoo_conformance::{Cell, Checkpointing};
pub(crate) use toy::TOY;

use crate::ZooError;

/// Every fault that can be injected.
pub fn faults() -> &'static [Fault] {
    static ALL: LazyLock<Vec<Fault>> =
        LazyLock::new(|| [&originals::FAULTS[..], &catalogue::FAULTS, &language_faults::FAULTS].concat());
    &ALL
}

impl Fault {
    /// The name that `--inject` takes.
    pub fn name(&self) -> &str {
        self.name
    }

    /// What goes wrong, in a line.
    pub fn summary(&self) -> &str {
        self.summary
    }

    pub(super) fn named(name: &str) -> Result<&'static Self, ZooError> {
        let known = || format!("one of {}", Vec::from_iter(faults().iter().map(Self::name)).join(", "));
        faults()
            .iter()
            .find(|fault| fault.name == name)
            .ok_or_else(|| ZooError::option("inject", known(), format!("`{name}`")))
    }

    /// Whether it has a repaired twin: the same set-up with one change, which passes. A fault with several causes
    /// has none.
    pub fn has_twin(&self) -> bool {
        match self.setup {
            Setup::Zoo { flaws, .. } => flaws.all.len() == 1,
            Setup::Toy { .. } | Setup::Language { .. } => true,
        }
    }

    /// Its set-up, or that of its repaired twin.
    pub(super) fn setup(&self, is_repaired: bool) -> Result<Setup, ZooError> {
        if !is_repaired {
            return Ok(self.setup);
        }
        if !self.has_twin() {
            let is_alike = |other: &&Self| other.has_twin() && other.families() == self.families();
            let others = Vec::from_iter(faults().iter().filter(is_alike).map(Self::name)).join(", ");
            return Err(ZooError::option(
                "repaired",
                format!("a fault with one cause, such as this model's {others}"),
                format!("`{}`, which no single change repairs", self.name),
            ));
        }
        Ok(match self.setup {
            Setup::Zoo { families, adapters, flaws } => {
                Setup::Zoo { families, adapters, flaws: Flaws { all: &[], ..flaws } }
            }
            Setup::Toy { sound, .. } => Setup::Toy { sound, spoil: |toy| toy },
            Setup::Language { sound, .. } => Setup::Language { sound, spoil: |setup| setup },
        })
    }

    pub(super) fn families(&self) -> &'static [&'static str] {
        match self.setup {
            Setup::Zoo { families, .. } => families,
            Setup::Toy { .. } | Setup::Language { .. } => &[TOY],
        }
    }

    pub(super) fn cell(&self, family: &str) -> Cell {
        match self.setup {
            Setup::Zoo { adapters, flaws, .. } => {
                let checkpointing =
                    if flaws.blocks.is_empty() { Checkpointing::Off } else { Checkpointing::Block };
                Cell::new(family, checkpointing, adapters, 1)
            }
            Setup::Toy { sound, .. } => sound().cell,
            Setup::Language { sound, .. } => sound().cell,
        }
    }
}

//! Known ways to train wrongly without an error, as broken parts that go where the sound ones do.

mod catalogue;
mod language;
mod optimizers;
mod originals;
mod parts;
mod saving;
mod toy;

use std::sync::LazyLock;

use gradzoo_conformance::{Adapters, Cell, Checkpointing};

use language::Language;
pub(super) use originals::{Flaw, check_with_flaws};
use toy::Toy;

use super::ZooError;
use super::family::Family;

/// A fault that can be injected.
#[derive(Clone, Copy, Debug)]
pub struct Fault {
    name: &'static str,
    summary: &'static str,
    setup: Setup,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Setup {
    /// One of the zoo's models, on one rank.
    Zoo {
        /// The first is the default.
        families: &'static [Family],
        adapters: Adapters,
        /// The blocks that the original code wraps in a checkpoint, if it has one.
        blocks: &'static [&'static str],
        /// All that sets the fault apart from a sound set-up.
        flaws: &'static [Flaw],
    },
    /// A small network: its sound set-up, and the change that breaks it.
    Toy { sound: fn() -> Toy, spoil: fn(Toy) -> Toy },
    /// The same for a small language model.
    Language { sound: fn() -> Language, spoil: fn(Language) -> Language },
}

/// Every fault that can be injected.
pub fn faults() -> &'static [Fault] {
    static ALL: LazyLock<Vec<Fault>> =
        LazyLock::new(|| [&originals::FAULTS[..], &catalogue::FAULTS, &language::FAULTS].concat());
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
            Setup::Zoo { flaws, .. } => flaws.len() == 1,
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
            Setup::Zoo { families, adapters, blocks, .. } => {
                Setup::Zoo { families, adapters, blocks, flaws: &[] }
            }
            Setup::Toy { sound, .. } => Setup::Toy { sound, spoil: |toy| toy },
            Setup::Language { sound, .. } => Setup::Language { sound, spoil: |setup| setup },
        })
    }

    pub(super) fn families(&self) -> &'static [Family] {
        match self.setup {
            Setup::Zoo { families, .. } => families,
            Setup::Toy { .. } | Setup::Language { .. } => &[Family::Toy],
        }
    }

    pub(super) fn cell(&self, family: Family) -> Cell {
        match self.setup {
            Setup::Zoo { adapters, blocks: [_, ..], .. } => {
                Cell::new(family.name(), Checkpointing::Block, adapters, 1)
            }
            Setup::Zoo { adapters, .. } => Cell::new(family.name(), Checkpointing::Off, adapters, 1),
            Setup::Toy { sound, .. } => sound().cell,
            Setup::Language { sound, .. } => sound().cell,
        }
    }
}

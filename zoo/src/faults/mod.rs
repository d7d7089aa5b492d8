//! Known ways to train wrongly without an error, as broken parts that go where the sound ones do.

mod catalogue;
mod originals;
mod parts;
mod saving;
mod toy;

use std::sync::LazyLock;

use gradzoo_conformance::{Adapters, Cell, Checkpointing};
use gradzoo_models::HalloConditions;

pub(super) use originals::check_as_reported;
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
        /// If the recipe is to be as it was reported, the blocks that the original code wraps.
        reentrant: Option<&'static [&'static str]>,
        /// What is done to Hallo's batches.
        prepare: fn(HalloConditions) -> HalloConditions,
    },
    /// A small network: its sound set-up, and the change that breaks it.
    Toy { sound: fn() -> Toy, spoil: fn(Toy) -> Toy },
}

/// Every fault that can be injected.
pub fn faults() -> &'static [Fault] {
    static ALL: LazyLock<Vec<Fault>> =
        LazyLock::new(|| [&originals::FAULTS[..], &catalogue::FAULTS].concat());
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

    /// Its set-up, or that of its repaired twin. A zoo model's twin is the ordinary cell.
    pub(super) fn setup(&self, is_repaired: bool) -> Option<Setup> {
        match (self.setup, is_repaired) {
            (setup, false) => Some(setup),
            (Setup::Zoo { .. }, true) => None,
            (Setup::Toy { sound, .. }, true) => Some(Setup::Toy { sound, spoil: |toy| toy }),
        }
    }

    pub(super) fn families(&self) -> &'static [Family] {
        match self.setup {
            Setup::Zoo { families, .. } => families,
            Setup::Toy { .. } => &[Family::Toy],
        }
    }

    pub(super) fn cell(&self, family: Family) -> Cell {
        match self.setup {
            Setup::Zoo { adapters, reentrant: Some([_, ..]), .. } => {
                Cell::new(family.name(), Checkpointing::Block, adapters, 1)
            }
            Setup::Zoo { adapters, .. } => Cell::new(family.name(), Checkpointing::Off, adapters, 1),
            Setup::Toy { sound, .. } => sound().cell,
        }
    }
}

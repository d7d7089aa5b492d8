//! What a fault consists of.

use gradzoo_conformance::Adapters;

use super::flaws::Flaws;
use super::language::Language;
use super::toy::Toy;

/// A fault that can be injected.
#[derive(Clone, Copy, Debug)]
pub struct Fault {
    pub(super) name: &'static str,
    pub(super) summary: &'static str,
    pub(super) setup: Setup,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Setup {
    /// One of the zoo's models, on one rank.
    Zoo {
        /// The first is the default.
        families: &'static [&'static str],
        adapters: Adapters,
        flaws: Flaws,
    },
    /// A small network: its sound set-up, and the change that breaks it.
    Toy { sound: fn() -> Toy, spoil: fn(Toy) -> Toy },
    /// The same for a small language model.
    Language { sound: fn() -> Language, spoil: fn(Language) -> Language },
}

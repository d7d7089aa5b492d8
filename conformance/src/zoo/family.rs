//! The families of the matrix.

use super::hallo::Portrait;
use super::memory::Footprint;
use super::source::Source;
use super::stable_diffusion::Sd;
use super::{Fault, ZooError};
use crate::{Adapters, Cell, CellReport, Checker, Subject};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Family {
    Sd15,
    Sd21,
    Sdxl,
    TuneAVideo,
    Hallo,
}

/// Every cell of the matrix.
pub fn cells() -> Vec<Cell> {
    Family::ALL.into_iter().flat_map(Family::cells).collect()
}

impl Family {
    pub(super) const ALL: [Self; 5] = [Self::Sd15, Self::Sd21, Self::Sdxl, Self::TuneAVideo, Self::Hallo];

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Sd15 => "sd15",
            Self::Sd21 => "sd21",
            Self::Sdxl => "sdxl",
            Self::TuneAVideo => "tune-a-video",
            Self::Hallo => "hallo",
        }
    }

    pub(super) fn named(name: &str) -> Result<Self, ZooError> {
        let known = || format!("one of {}", Self::ALL.map(Self::name).join(", "));
        Self::ALL
            .into_iter()
            .find(|family| family.name() == name)
            .ok_or_else(|| ZooError::option("family", known(), format!("`{name}`")))
    }

    pub(super) fn cells(self) -> Vec<Cell> {
        let adapters: &[Adapters] = match self {
            Self::Hallo => &[Adapters::Off, Adapters::Unet],
            _ => &[Adapters::Off, Adapters::Unet, Adapters::Text, Adapters::Both],
        };
        Cell::matrix(self.name(), adapters)
    }

    /// Builds or loads the family's model.
    pub(super) fn member(self, source: &Source) -> Result<Member, ZooError> {
        match self {
            Self::Hallo => Portrait::new(source).map(|subject| Member::new(subject.size.footprint, subject)),
            _ => Sd::new(self, source).map(|subject| Member::new(subject.size.footprint, subject)),
        }
    }
}

type Check = dyn Fn(&Checker, &Cell, Option<&Fault>) -> Result<CellReport, ZooError> + Send + Sync;

/// A family's subject, without its types.
pub(super) struct Member {
    pub(super) footprint: Footprint,
    pub(super) check: Box<Check>,
}

impl Member {
    fn new<S: Subject + Send + 'static>(footprint: Footprint, subject: S) -> Self {
        let check = move |checker: &Checker, cell: &Cell, fault: Option<&Fault>| match fault {
            Some(fault) => fault.check(checker, &subject, cell),
            None => Ok(checker.check(&subject, cell)?),
        };
        Self { footprint, check: Box::new(check) }
    }
}

//! The families of the matrix.

use gradzoo_conformance::{Adapters, Cell, CellReport, Checker, Subject, TrainError};

use crate::ZooError;
use crate::faults::{Flaw, Setup, check_with_flaws};
use crate::hallo::HalloSubject;
use crate::memory::Footprint;
use crate::source::{Size, Source};
use crate::stable_diffusion::Sd;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Family {
    Sd15,
    Sd21,
    Sdxl,
    TuneAVideo,
    Hallo,
    /// The small networks of the fault catalogue. They are not in the matrix.
    Toy,
}

/// Every cell of the matrix.
pub fn cells() -> Vec<Cell> {
    Family::ALL.into_iter().flat_map(|family| family.cells(&[1, 2])).collect()
}

impl Family {
    pub(crate) const ALL: [Self; 5] = [Self::Sd15, Self::Sd21, Self::Sdxl, Self::TuneAVideo, Self::Hallo];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Sd15 => "sd15",
            Self::Sd21 => "sd21",
            Self::Sdxl => "sdxl",
            Self::TuneAVideo => "tune-a-video",
            Self::Hallo => "hallo",
            Self::Toy => "toy",
        }
    }

    pub(crate) fn named(name: &str) -> Result<Self, ZooError> {
        let known = || format!("one of {}", Self::ALL.map(Self::name).join(", "));
        Self::ALL
            .into_iter()
            .find(|family| family.name() == name)
            .ok_or_else(|| ZooError::option("family", known(), format!("`{name}`")))
    }

    pub(crate) fn cells(self, ranks: &[usize]) -> Vec<Cell> {
        let adapters: &[Adapters] = match self {
            Self::Hallo => &[Adapters::Off, Adapters::Unet],
            _ => &[Adapters::Off, Adapters::Unet, Adapters::Text, Adapters::Both],
        };
        Cell::matrix_on(self.name(), adapters, ranks)
    }

    /// Builds or loads the family's model, in the `setup` of a fault if there is one.
    pub(crate) fn member(self, source: &Source, setup: Option<Setup>) -> Result<Member, ZooError> {
        let (blocks, flaws) = match setup {
            None => (&[][..], &[][..]),
            Some(Setup::Zoo { blocks, flaws, .. }) => (blocks, flaws),
            Some(Setup::Toy { sound, spoil }) => {
                let check =
                    move |checker: &Checker, cell: &Cell| spoil(sound()).check(checker, cell.precision());
                return Ok(Member { footprint: Footprint::default(), check: Box::new(check) });
            }
            Some(Setup::Language { sound, spoil }) => {
                let check = move |checker: &Checker, cell: &Cell| spoil(sound()).check(checker, cell);
                return Ok(Member { footprint: Footprint::default(), check: Box::new(check) });
            }
        };
        if self == Self::Hallo {
            HalloSubject::new(source, flaws).map(|subject| Member::new(subject.size, subject, blocks, flaws))
        } else {
            Sd::new(self, source, flaws).map(|subject| Member::new(subject.size, subject, blocks, flaws))
        }
    }
}

type Check = dyn Fn(&Checker, &Cell) -> Result<CellReport, TrainError> + Send + Sync;

/// A family's subject, without its types.
pub(crate) struct Member {
    pub(crate) footprint: Footprint,
    pub(crate) check: Box<Check>,
}

impl Member {
    fn new<S: Subject + Send + 'static>(
        size: Size,
        subject: S,
        blocks: &'static [&'static str],
        flaws: &'static [Flaw],
    ) -> Self {
        let check = move |checker: &Checker, cell: &Cell| {
            let checker = match size.latents[0] {
                1 => checker.clone().uneven_shares(),
                samples => checker.clone().uneven_shares().independent_samples(samples),
            };
            check_with_flaws(checker, &subject, cell, blocks, flaws)
        };
        Self { footprint: size.footprint, check: Box::new(check) }
    }
}

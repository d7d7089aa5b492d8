//! Running the chosen cells.

use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering};

use gradzoo_conformance::{Cell, CellReport, Checker, Report};
use gradzoo_training::threads::{joined, on_threads};

use crate::ZooError;
use crate::faults::Setup;
use crate::member::Member;
use crate::memory::shortage;
use crate::source::Source;

/// Cells that need less than this many bytes run side by side. Larger ones use all cores by themselves.
const SMALL: f64 = 1e8;

/// Cells that are ready to run, with their models.
pub struct Plan {
    cells: Vec<Cell>,
    members: HashMap<String, Member>,
    checker: Checker,
    memory: f64,
    command: String,
    /// How many cells there were to choose from.
    all: usize,
    has_random_weights: bool,
    takes_turns: bool,
}

impl Plan {
    pub(crate) fn new(
        cells: Vec<Cell>,
        all: usize,
        source: &Source,
        checker: Checker,
        setup: Option<Setup>,
        command: String,
    ) -> Result<Self, ZooError> {
        let mut members = HashMap::new();
        for cell in &cells {
            if !members.contains_key(cell.family()) {
                members.insert(cell.family().to_owned(), Member::new(cell.family(), source, setup)?);
            }
        }
        let Source { memory, random_weights: has_random_weights, .. } = *source;
        Ok(Self { cells, members, checker, memory, command, all, has_random_weights, takes_turns: false })
    }

    pub(crate) fn one_at_a_time(self, takes_turns: bool) -> Self {
        Self { takes_turns, ..self }
    }

    /// The cells, in the order of the report.
    pub fn cells(&self) -> &[Cell] {
        &self.cells
    }

    /// Runs the cells, and tells `done` of each as it ends.
    pub fn run(&self, done: impl Fn(&CellReport) + Sync) -> Result<Report, ZooError> {
        let is_small = self.cells.iter().all(|cell| self.footprint(cell) < SMALL);
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let workers = if is_small && !self.takes_turns { cores.min(self.cells.len()) } else { 1 };
        let (next, checker) = (AtomicUsize::new(0), self.checker.clone().sharing());
        // Cells that share their model's checks are kept apart, so that the second finds them done.
        let mut order: Vec<_> = self.cells.iter().enumerate().collect();
        order.sort_by_key(|(_, cell)| cell.ranks());
        let work = |_| {
            let indices = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
            let cells = indices.map_while(|index| order.get(index).copied());
            cells
                .map(|(index, cell)| Ok((index, self.check(checker.clone(), cell).inspect(&done)?)))
                .collect::<Result<Vec<_>, ZooError>>()
        };
        let ended = on_threads("cells", 0..workers, work);
        let mut reports = ended.into_iter().map(joined).collect::<Result<Vec<_>, _>>()?.concat();
        reports.sort_by_key(|(index, _)| *index);
        let report = Report::new(reports.into_iter().map(|(_, report)| report).collect());
        Ok(report.out_of(self.all).leaving_unchecked(
            self.has_random_weights.then(|| "trained weights; these were random".to_owned()),
        ))
    }

    fn footprint(&self, cell: &Cell) -> f64 {
        self.members[cell.family()].footprint.of(cell, self.checker.ranks_on_device(cell.ranks()))
    }

    fn check(&self, mut checker: Checker, cell: &Cell) -> Result<CellReport, ZooError> {
        if let Some(shortage) = shortage(self.footprint(cell), self.memory) {
            checker = checker.short_of_memory(format!("it needs {shortage}"));
        }
        let report = (self.members[cell.family()].check)(&checker, cell)?;
        Ok(report.with_rerun(format!("{} --cell {cell}", self.command)))
    }
}

impl std::fmt::Debug for Plan {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Plan").field("cells", &self.cells).finish_non_exhaustive()
    }
}

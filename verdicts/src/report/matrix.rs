//! The results of several cells.

use serde::{Deserialize, Serialize};

use super::{CellReport, Status, attribution};
use crate::names::grouped;

/// The version of the JSON form.
pub(super) const SCHEMA: u32 = 1;

/// The results of several cells. It displays as the text for a terminal, failures first.
///
/// That text names failures by the modules that they fill. With `{:#}` it also lists every tensor.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Report {
    pub(super) schema: u32,
    #[serde(default)]
    pub(super) unchecked: Vec<String>,
    pub(super) cells: Vec<CellReport>,
}

impl Report {
    /// Collects cells, and compares them to find the axes that bring their failures on.
    pub fn new(mut cells: Vec<CellReport>) -> Self {
        attribution::attribute(&mut cells);
        Self { schema: SCHEMA, unchecked: Vec::new(), cells }
    }

    /// Says that the matrix has `all` cells, so that the report names the rest as not checked.
    pub fn out_of(self, all: usize) -> Self {
        let rest = all.saturating_sub(self.cells.len());
        self.leaving_unchecked(
            (rest > 0).then(|| format!("{rest} of the {all} cells, which were not selected")),
        )
    }

    /// Adds `what`, if there is something, to the list of [what a pass does not prove](Self::unchecked).
    pub fn leaving_unchecked(mut self, what: Option<String>) -> Self {
        self.unchecked.extend(what);
        self
    }

    /// The cells, in the order in which they were given.
    pub fn cells(&self) -> &[CellReport] {
        &self.cells
    }

    /// `Fail` if any cell failed, else `Inconclusive` if any is, else `Pass` if any passed, and else `Skipped`.
    pub fn status(&self) -> Status {
        [Status::Fail, Status::Inconclusive, Status::Pass]
            .into_iter()
            .find(|&status| self.with(status).next().is_some())
            .unwrap_or(Status::Skipped)
    }

    /// Does nothing if the report is a [pass](Self::status).
    ///
    /// # Panics
    /// With the report's text, if a cell failed or is inconclusive, or if none ran.
    #[track_caller]
    pub fn assert_passed(&self) {
        assert!(self.status() == Status::Pass, "\n{self}");
    }

    /// What a pass of this report does not prove.
    pub fn unchecked(&self) -> Vec<String> {
        let ran = self.cells.len() - self.with(Status::Skipped).count();
        let of_cells = grouped(self.cells.iter().flat_map(|cell| &cell.unchecked), |what| *what).into_iter();
        let of_cells = of_cells.map(|(what, cells)| match cells.len() {
            count if count < ran => format!("{what} ({count} of {ran} cells)"),
            _ => what.clone(),
        });
        let skipped = (ran < self.cells.len()).then(|| "the cells that were skipped".to_owned());
        self.unchecked.iter().cloned().chain(skipped).chain(of_cells).collect()
    }

    pub(super) fn with(&self, status: Status) -> impl Iterator<Item = &CellReport> {
        self.cells.iter().filter(move |cell| cell.status == status)
    }

    /// Such as `107 passed, 1 failed, 0 skipped`.
    pub(super) fn totals(&self) -> String {
        let [passed, failed, skipped] =
            [Status::Pass, Status::Fail, Status::Skipped].map(|status| self.with(status).count());
        match self.with(Status::Inconclusive).count() {
            0 => format!("{passed} passed, {failed} failed, {skipped} skipped"),
            count => format!("{passed} passed, {failed} failed, {count} inconclusive, {skipped} skipped"),
        }
    }
}

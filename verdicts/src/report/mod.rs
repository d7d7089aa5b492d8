//! The results of cells. The JSON form holds everything; the text forms are drawn from it.

mod axes;
mod cell;
mod coverage;
mod finding;
mod fold;
mod html;
mod junit;
mod left_out;
mod reach;
mod slices;
mod text;

use std::path::Path;

use gradzoo_common::files::{FileError, JsonFile, write_atomically};
use serde::{Deserialize, Serialize};

pub use cell::CellReport;
pub(crate) use cell::{Exempted, Measures, ParamReport};
pub use finding::{Cause, Finding};
pub(crate) use left_out::LeftOut;
pub use slices::DeadSlices;

use crate::names::grouped;

/// The version of the JSON form.
const SCHEMA: u32 = 1;

/// The results of several cells. It displays as the text for a terminal, failures first.
///
/// That text names failures by the modules that they fill. With `{:#}` it also lists every tensor.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Report {
    schema: u32,
    unchecked: Vec<String>,
    cells: Vec<CellReport>,
}

/// How a cell, or a whole report, came out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Status {
    /// It showed that something trains, and has no findings.
    Pass,
    /// It has findings.
    Fail,
    /// It has no findings, but did not show that anything trains. This is no pass.
    Inconclusive,
    /// It does not apply to this model or these devices. This never counts as a pass.
    Skipped,
}

impl Report {
    /// Collects cells, and compares them to find the axes that bring their failures on.
    pub fn new(mut cells: Vec<CellReport>) -> Self {
        axes::attribute(&mut cells);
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

    /// Every tensor's verdict, for a snapshot. It has no measured number, and is the same on every machine.
    ///
    /// Cells that agree share a block. Names are folded without loss, as in `blocks.{0..3}.attn.{q,k,v}.weight`, where
    /// the range includes both ends. A block with the same tensors as an earlier one lists only those that differ.
    /// The named terms of the loss that reach a tensor follow its verdict in brackets.
    pub fn coverage(&self) -> String {
        coverage::Coverage(&self.cells).to_string()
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

    /// Writes the JSON form, atomically.
    pub fn save(&self, path: &Path) -> Result<(), FileError> {
        let mut json =
            serde_json::to_vec_pretty(self).map_err(|error| FileError::write(path, error.into()))?;
        json.push(b'\n');
        write_atomically(path, &json)
    }

    /// Writes JUnit XML with a test case for each cell, atomically.
    pub fn save_junit(&self, path: &Path) -> Result<(), FileError> {
        write_atomically(path, junit::render(self).as_bytes())
    }

    /// Writes one HTML page that needs no other file and runs no script, atomically.
    pub fn save_html(&self, path: &Path) -> Result<(), FileError> {
        write_atomically(path, html::render(self).as_bytes())
    }

    /// Reads the JSON form.
    pub fn load(path: &Path) -> Result<Self, FileError> {
        let json = JsonFile::open_up_to(path, 1 << 30)?;
        let expected = format!("{SCHEMA}, the version that this release reads");
        if json.require::<u32>("schema", &expected)? != SCHEMA {
            return Err(json.refuse("schema", expected));
        }
        let unchecked = json.get("unchecked", "a list of texts")?.unwrap_or_default();
        Ok(Self { schema: SCHEMA, unchecked, cells: json.require("cells", "a list of cells")? })
    }

    fn with(&self, status: Status) -> impl Iterator<Item = &CellReport> {
        self.cells.iter().filter(move |cell| cell.status == status)
    }

    /// Such as `107 passed, 1 failed, 0 skipped`.
    fn totals(&self) -> String {
        let [passed, failed, skipped] =
            [Status::Pass, Status::Fail, Status::Skipped].map(|status| self.with(status).count());
        match self.with(Status::Inconclusive).count() {
            0 => format!("{passed} passed, {failed} failed, {skipped} skipped"),
            count => format!("{passed} passed, {failed} failed, {count} inconclusive, {skipped} skipped"),
        }
    }
}

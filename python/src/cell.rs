//! The verdicts on one process's run, or on a part of it.

use std::collections::HashMap;

use gradzoo_verdicts::{CellReport, Finding, Verdict};
use pyo3::prelude::*;

use crate::advice::{Hint, advice};
use crate::error;

#[pyclass(frozen)]
pub struct Cell {
    pub report: CellReport,
    pub hints: HashMap<String, Hint>,
}

impl Cell {
    pub fn of(report: CellReport) -> Self {
        Self { report, hints: HashMap::new() }
    }
}

#[pymethods]
impl Cell {
    /// One process's `parts` together, in PyTorch's words. `calls` says how the layers of some tensors were called.
    #[staticmethod]
    fn of_process(
        id: &str,
        parts: Vec<PyRef<'_, Self>>,
        calls: HashMap<String, String>,
        unchecked: Vec<String>,
    ) -> Self {
        let mut report = CellReport::joined(id, parts.iter().map(|part| part.report.clone()).collect());
        unchecked.into_iter().for_each(|what| report.leave_unchecked(what));
        report.reword(|verdict, name| {
            let Some(name) = name else { return advice(verdict, None) };
            let of_call = calls.get(name).and_then(|call| Hint::of_call(call));
            let hints = parts.iter().filter_map(|part| part.hints.get(name).copied()).chain(of_call);
            hints.map(Some).chain([None]).find_map(|hint| advice(verdict, hint))
        });
        Self::of(report)
    }

    /// The ranks of one job together.
    #[staticmethod]
    fn of_ranks(id: &str, ranks: Vec<PyRef<'_, Self>>) -> Self {
        Self::of(CellReport::joined(id, ranks.iter().map(|rank| rank.report.clone()).collect()))
    }

    /// The same without having trained the tensors that fail in a `later` part.
    fn yielding_to(&self, later: &Self) -> Self {
        let mut report = self.report.clone();
        report.yield_to(&later.report);
        Self { report, hints: self.hints.clone() }
    }

    #[staticmethod]
    fn inconclusive(id: &str, reason: String) -> Self {
        Self::of(CellReport::inconclusive(id, reason))
    }

    /// For a pattern of the user's that selects nothing.
    #[staticmethod]
    fn unmatched(pattern: &str) -> Self {
        let detail = format!("the pattern `{pattern}` matches no parameter");
        Self::of(CellReport::stopped("patterns", Finding::of_cell(Verdict::EmptySelection, detail)))
    }

    #[staticmethod]
    fn from_json(text: &str) -> PyResult<Self> {
        Ok(Self::of(serde_json::from_str(text).map_err(error)?))
    }

    fn to_json(&self) -> PyResult<String> {
        serde_json::to_string(&self.report).map_err(error)
    }

    /// Each finding's verdict and tensors.
    fn findings(&self) -> Vec<(String, Vec<String>)> {
        self.report
            .findings()
            .iter()
            .map(|finding| (finding.kind().to_string(), finding.params().to_vec()))
            .collect()
    }
}

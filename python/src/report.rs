//! Reports in each of their forms, and the audit.

use std::path::PathBuf;

use gradzoo_verdicts::Status;
use pyo3::prelude::*;

use crate::cell::Cell;
use crate::error;

#[pyclass(frozen)]
pub struct Report(gradzoo_verdicts::Report);

#[pymethods]
impl Report {
    #[new]
    fn new(cells: Vec<PyRef<'_, Cell>>) -> Self {
        Self(gradzoo_verdicts::Report::new(cells.iter().map(|cell| cell.report.clone()).collect()))
    }

    fn passed(&self) -> bool {
        self.0.status() == Status::Pass
    }

    fn text(&self, verbose: bool) -> String {
        if verbose { format!("{:#}", self.0) } else { self.0.to_string() }
    }

    fn coverage(&self) -> String {
        self.0.coverage()
    }

    fn save_json(&self, path: PathBuf) -> PyResult<()> {
        self.0.save(&path).map_err(error)
    }

    fn save_junit(&self, path: PathBuf) -> PyResult<()> {
        self.0.save_junit(&path).map_err(error)
    }

    fn save_html(&self, path: PathBuf) -> PyResult<()> {
        self.0.save_html(&path).map_err(error)
    }
}

/// Does what `gradzoo audit` does, and returns whether it passed and its text.
#[pyfunction]
pub fn audit(
    file: PathBuf,
    after: Option<PathBuf>,
    expect: Vec<String>,
    verbose: bool,
    json: Option<PathBuf>,
    html: Option<PathBuf>,
) -> PyResult<(bool, String)> {
    let audit = match after {
        Some(after) => gradzoo_audit::compare(&file, &after, &expect),
        None => gradzoo_audit::inspect(&file),
    };
    let audit = audit.map_err(error)?;
    json.iter().try_for_each(|path| audit.save(path)).map_err(error)?;
    html.iter().try_for_each(|path| audit.save_html(path)).map_err(error)?;
    Ok((audit.passed(), if verbose { format!("{audit:#}") } else { audit.to_string() }))
}

/// Refuses `outputs` that cannot be written, or that would replace each other, weights or one of the `inputs`.
#[pyfunction]
pub fn check_outputs(outputs: Vec<PathBuf>, inputs: Vec<PathBuf>) -> PyResult<()> {
    let [outputs, inputs] =
        [&outputs, &inputs].map(|paths| Vec::from_iter(paths.iter().map(PathBuf::as_path)));
    gradzoo_common::files::check_outputs(&outputs, &inputs).map_err(error)
}

/// Spells out the characters that could steer a terminal.
#[pyfunction]
pub fn printable(text: &str) -> String {
    gradzoo_common::printable(text)
}

//! The results of cells. The JSON form holds everything; the text forms are drawn from it.

mod advice;
mod coverage;
mod text;

use std::collections::BTreeSet;
use std::path::Path;

use gradzoo_ops::files::{FileError, JsonFile, write_atomically};
use serde::{Deserialize, Serialize};

use crate::{Cell, Verdict};

/// The version of the JSON form.
const SCHEMA: u32 = 1;

/// The results of several cells. It displays as the text for a terminal, failures first.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Report {
    schema: u32,
    cells: Vec<CellReport>,
}

/// How a cell, or a whole report, came out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Status {
    /// It ran, and has no findings.
    Pass,
    /// It has findings.
    Fail,
    /// It did not run. This never counts as a pass.
    Skipped,
}

/// The results of one cell. It displays as its verdicts grouped by module, which suits a snapshot: that text has
/// no measured number, and is the same on every machine.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CellReport {
    id: String,
    status: Status,
    trainable: usize,
    updated: usize,
    findings: Vec<Finding>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    reason: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) rerun: Option<String>,
    #[serde(default)]
    exemptions: Vec<Exempted>,
    #[serde(default)]
    params: Vec<ParamReport>,
}

/// One kind of failure in a cell, with all the parameters that have it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Finding {
    kind: Verdict,
    pub(crate) params: Vec<String>,
    #[serde(default)]
    detail: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Exempted {
    pub(crate) verdict: Verdict,
    pub(crate) reason: String,
    pub(crate) params: BTreeSet<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct ParamReport {
    pub(crate) name: String,
    pub(crate) verdict: Verdict,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) step: Option<usize>,
}

impl Report {
    /// Collects cells.
    pub fn new(cells: Vec<CellReport>) -> Self {
        Self { schema: SCHEMA, cells }
    }

    /// The cells, in the order in which they were given.
    pub fn cells(&self) -> &[CellReport] {
        &self.cells
    }

    /// `Fail` if any cell failed, `Skipped` if none ran, and otherwise `Pass`.
    pub fn status(&self) -> Status {
        [Status::Fail, Status::Pass]
            .into_iter()
            .find(|&status| self.with(status).next().is_some())
            .unwrap_or(Status::Skipped)
    }

    /// Writes the JSON form, atomically.
    pub fn save(&self, path: &Path) -> Result<(), FileError> {
        let mut json =
            serde_json::to_vec_pretty(self).map_err(|error| FileError::write(path, error.into()))?;
        json.push(b'\n');
        write_atomically(path, &json)
    }

    /// Reads the JSON form.
    pub fn load(path: &Path) -> Result<Self, FileError> {
        let json = JsonFile::open_up_to(path, 1 << 30)?;
        let expected = format!("{SCHEMA}, the version that this release reads");
        if json.require::<u32>("schema", &expected)? != SCHEMA {
            return Err(json.refuse("schema", expected));
        }
        Ok(Self::new(json.require("cells", "a list of cells")?))
    }

    fn with(&self, status: Status) -> impl Iterator<Item = &CellReport> {
        self.cells.iter().filter(move |cell| cell.status == status)
    }
}

impl CellReport {
    pub(crate) fn new(
        cell: &Cell,
        trainable: usize,
        params: Vec<ParamReport>,
        findings: Vec<Finding>,
        exemptions: Vec<Exempted>,
    ) -> Self {
        let status = if findings.is_empty() { Status::Pass } else { Status::Fail };
        let updated = params.iter().filter(|param| param.verdict.has_trained()).count();
        Self {
            id: cell.to_string(),
            status,
            trainable,
            updated,
            findings,
            reason: None,
            rerun: None,
            exemptions,
            params,
        }
    }

    pub(crate) fn skipped(cell: &Cell, reason: String) -> Self {
        Self {
            status: Status::Skipped,
            reason: Some(reason),
            ..Self::new(cell, 0, Vec::new(), Vec::new(), Vec::new())
        }
    }

    /// The cell's id.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// How it came out.
    pub fn status(&self) -> Status {
        self.status
    }

    /// Why it was skipped, if it was.
    pub fn skip_reason(&self) -> Option<&str> {
        self.reason.as_deref()
    }

    /// The number of tensors that are expected to train.
    pub fn trainable(&self) -> usize {
        self.trainable
    }

    /// The number of tensors that their own gradient moved: those that are `updated`, `gated` or `conditional`.
    pub fn updated(&self) -> usize {
        self.updated
    }

    /// The failures.
    pub fn findings(&self) -> &[Finding] {
        &self.findings
    }

    /// The names of the parameters with this verdict, in field order.
    pub fn params_with(&self, verdict: Verdict) -> Vec<&str> {
        self.params.iter().filter(|param| param.verdict == verdict).map(|param| param.name.as_str()).collect()
    }

    /// The step, counted from 1, at which a `gated` parameter first moved.
    pub fn gated_until(&self, name: &str) -> Option<usize> {
        self.params.iter().find(|param| param.name == name)?.step
    }
}

impl Finding {
    pub(crate) fn of_cell(kind: Verdict, detail: impl ToString) -> Self {
        Self { kind, params: Vec::new(), detail: detail.to_string() }
    }

    /// What failed.
    pub fn kind(&self) -> Verdict {
        self.kind
    }

    /// The parameters, in field order. A failure of the whole cell has none.
    pub fn params(&self) -> &[String] {
        &self.params
    }

    /// What was observed, for the first of the parameters. The wording may change between releases.
    pub fn detail(&self) -> &str {
        &self.detail
    }
}

/// The module under which a parameter is listed: its path up to the first index, or else two segments of it.
fn module_of(name: &str) -> &str {
    let dots: Vec<_> = name.match_indices('.').map(|(at, _)| at).collect();
    let indexed = dots
        .iter()
        .find(|&&end| name[..end].rsplit('.').next().is_some_and(|last| last.parse::<usize>().is_ok()));
    match indexed.or_else(|| dots.get(1)).or_else(|| dots.first()) {
        Some(&end) => &name[..end],
        None => name,
    }
}

/// Groups `items` by the module of their name, in the order in which the modules first appear.
fn by_module<'a, T>(items: &'a [T], name: impl Fn(&'a T) -> &'a str) -> Vec<(&'a str, Vec<&'a T>)> {
    let mut groups: Vec<(&str, Vec<&T>)> = Vec::new();
    for item in items {
        let module = module_of(name(item));
        match groups.iter_mut().find(|(known, _)| *known == module) {
            Some((_, members)) => members.push(item),
            None => groups.push((module, vec![item])),
        }
    }
    groups
}

//! Which axis of the matrix brings a failure on.

use std::collections::BTreeSet;

use super::{CellReport, Status};
use crate::Verdict;

/// A cell that has passed or failed.
struct Judged {
    family: String,
    labels: [String; 4],
    failures: Vec<Verdict>,
}

/// Fills in each finding's `only_with`.
pub(super) fn attribute(cells: &mut [CellReport]) {
    let mut judged = Vec::new();
    for cell in cells.iter().filter(|cell| matches!(cell.status, Status::Pass | Status::Fail)) {
        let Some(axes) = &cell.axes else { continue };
        let failures = cell.findings.iter().map(|finding| finding.kind).collect();
        judged.push(Judged { family: axes.family.clone(), labels: axes.labels(), failures });
    }
    for cell in cells {
        let family = cell.axes.as_ref().map(|axes| &axes.family);
        let kin: Vec<_> = judged.iter().filter(|other| Some(&other.family) == family).collect();
        for finding in &mut cell.findings {
            finding.only_with = only_with(&kin, finding.kind);
        }
    }
}

/// An axis counts if changing it alone, to a value at which no cell has this failure, cures some cell.
fn only_with(cells: &[&Judged], kind: Verdict) -> Vec<String> {
    let (ill, well): (Vec<&Judged>, Vec<&Judged>) =
        cells.iter().partition(|cell| cell.failures.contains(&kind));
    let mut found = Vec::new();
    for axis in 0..4 {
        let values: BTreeSet<_> = ill.iter().map(|cell| cell.labels[axis].as_str()).collect();
        let is_cured = |cell: &&Judged| {
            !values.contains(cell.labels[axis].as_str()) && ill.iter().any(|other| other.is_twin(cell, axis))
        };
        if well.iter().any(is_cured) {
            found.push(Vec::from_iter(values).join(" or "));
        }
    }
    found
}

impl Judged {
    /// Whether the two agree on every axis but this one.
    fn is_twin(&self, other: &Self, axis: usize) -> bool {
        (0..4).all(|index| index == axis || self.labels[index] == other.labels[index])
    }
}

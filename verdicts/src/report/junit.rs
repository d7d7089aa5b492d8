//! The report as JUnit XML: a suite for each family, and a test case for each cell.

use std::path::Path;

use gradzoo_common::files::{FileError, write_atomically};
use quick_junit::{NonSuccessKind, TestCase, TestCaseStatus, TestSuite};

use super::text::write_findings;
use super::{CellReport, Finding, Report, Status};
use crate::names::{grouped, printable};

impl Report {
    /// Writes JUnit XML with a test case for each cell, atomically.
    pub fn save_junit(&self, path: &Path) -> Result<(), FileError> {
        let mut junit = quick_junit::Report::new("gradzoo");
        for (family, cells) in grouped(&self.cells, |cell| printable(family_of(cell))) {
            let mut suite = TestSuite::new(&family);
            for cell in cells {
                let mut case = TestCase::new(printable(&cell.id), outcome(cell));
                case.set_classname(&family);
                suite.add_test_case(case);
            }
            junit.add_test_suite(suite);
        }
        let xml = junit.to_string().map_err(|error| FileError::write(path, std::io::Error::other(error)))?;
        write_atomically(path, xml.as_bytes())
    }
}

fn family_of(cell: &CellReport) -> &str {
    cell.axes.as_ref().map_or(&cell.id, |axes| &axes.family)
}

fn outcome(cell: &CellReport) -> TestCaseStatus {
    let mut text = String::new();
    write_findings(&mut text, cell, true).expect("a string takes any text");
    let reason = printable(cell.reason.as_deref().unwrap_or_default());
    let mut outcome;
    match cell.status {
        Status::Pass => outcome = TestCaseStatus::success(),
        Status::Fail => {
            let headlines: Vec<_> = cell.findings.iter().map(Finding::headline).collect();
            outcome = TestCaseStatus::non_success(NonSuccessKind::Failure);
            outcome.set_message(printable(&headlines.join("; "))).set_description(text);
            if let Some(first) = cell.findings.first() {
                outcome.set_type(first.kind.to_string());
            }
        }
        Status::Inconclusive => {
            outcome = TestCaseStatus::non_success(NonSuccessKind::Error);
            outcome
                .set_type("inconclusive")
                .set_message(&reason)
                .set_description(format!("not a pass: {reason}\n{text}"));
        }
        Status::Skipped => {
            outcome = TestCaseStatus::skipped();
            outcome.set_message(reason);
        }
    }
    outcome
}

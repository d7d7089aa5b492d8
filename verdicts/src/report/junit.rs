//! The report as JUnit XML: a suite for each family, and a test case for each cell.

use std::path::Path;

use gradzoo_common::files::{FileError, write_atomically};
use maud::{Markup, PreEscaped, html};

use super::axes::axes;
use super::text::write_findings;
use super::{CellReport, Finding, Report, Status};
use crate::names::{grouped, printable};

impl Report {
    /// Writes JUnit XML with a test case for each cell, atomically.
    pub fn save_junit(&self, path: &Path) -> Result<(), FileError> {
        write_atomically(path, render(self).as_bytes())
    }
}

fn render(report: &Report) -> String {
    let count = |cells: &[&CellReport], status| cells.iter().filter(|cell| cell.status == status).count();
    let families =
        grouped(&report.cells, |cell| printable(axes(&cell.id).map_or(&cell.id, |[family, ..]| family)));
    let xml = html! {
        (PreEscaped("<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n"))
        testsuites name="gradzoo" tests=(report.cells.len()) failures=(report.with(Status::Fail).count())
            errors=(report.with(Status::Inconclusive).count()) {
            @for (family, cells) in &families {
                "\n"
                testsuite name=(family) tests=(cells.len()) failures=(count(cells, Status::Fail))
                    errors=(count(cells, Status::Inconclusive)) skipped=(count(cells, Status::Skipped)) {
                    @for cell in cells { "\n" testcase classname=(family) name=(printable(&cell.id)) { (outcome(cell)) } }
                    "\n"
                }
            }
            "\n"
        }
        "\n"
    };
    xml.into_string()
}

fn outcome(cell: &CellReport) -> Markup {
    let mut text = String::new();
    write_findings(&mut text, cell, true).expect("a string takes any text");
    let message = Vec::from_iter(cell.findings.iter().map(Finding::headline)).join("; ");
    let reason = printable(cell.reason.as_deref().unwrap_or_default());
    html! {
        @if let Some(first) = cell.findings.first() {
            failure type=(first.kind.to_string()) message=(printable(&message)) { (text) }
        } @else if cell.status == Status::Inconclusive {
            error type="inconclusive" message=(reason) { "not a pass: " (reason) "\n" (text) }
        } @else if cell.status == Status::Skipped {
            skipped message=(reason) {}
        }
    }
}

//! The report as one page: the matrix as a grid, the findings, a module tree for each cell, and a glossary.

mod glossary;
mod prose;
mod slices;
mod tree;

use std::path::Path;

use gradzoo_common::files::{FileError, write_atomically};
use maud::{DOCTYPE, Markup, PreEscaped, html};
pub(crate) use prose::prose;

use super::{CellReport, Finding, Report, Status};
use crate::Axes;
use crate::names::{grouped, printable};

pub(crate) const STYLE: &str = include_str!("style.css");
/// With more trainable tensors than this, a row for each would make a page of tens of megabytes.
const MAX_TENSORS: usize = 10_000;
/// In such a page the trees go this deep where nothing failed.
const SOUND_DEPTH: usize = 3;

impl Report {
    /// Writes one HTML page that needs no other file and runs no script, atomically.
    pub fn save_html(&self, path: &Path) -> Result<(), FileError> {
        write_atomically(path, render(self).as_bytes())
    }
}

fn render(report: &Report) -> String {
    let place =
        |cell: &CellReport| report.cells.iter().position(|other| std::ptr::eq(other, cell)).unwrap_or(0);
    let failures = report.failed_alike();
    let term_lines = report.term_lines();
    let tensors = report.cells.iter().map(|cell| cell.trainable).fold(0, usize::saturating_add);
    let sound_depth = if tensors > MAX_TENSORS { SOUND_DEPTH } else { usize::MAX };
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'";
                title { "gradzoo: " (report.totals()) }
                style { (PreEscaped(STYLE)) }
            }
            body {
                h1 { "gradzoo " span.tag.(class(report.status())) { (report.totals()) } }
                p {
                    "Does every tensor that should train really do so? Each cell is one short training run. "
                    a href="#glossary" { "The words on this page are explained at its end." }
                }
                @for setting in report.settings() { p.faint { (printable(&setting)) } }
                div.grids { (grids(report)) }
                @for cells in &failures {
                    section.failure {
                        h2 { @for cell in cells { a href={ "#cell-" (place(cell)) } { (printable(&cell.id)) } " " } }
                        @for found in &cells[0].findings { (finding(cells[0], found)) }
                        (rerun(cells[0]))
                    }
                }
                @for cell in report.with(Status::Inconclusive) {
                    section.unproven {
                        h2 { a href={ "#cell-" (place(cell)) } { (printable(&cell.id)) } }
                        h3 { "inconclusive, which is not a pass" }
                        p { (prose(cell.reason.as_deref().unwrap_or_default())) }
                        (rerun(cell))
                    }
                }
                @if !term_lines.is_empty() {
                    h2 { "Loss terms" }
                    ul { @for line in &term_lines { li { (prose(line)) } } }
                }
                h2 { "Cells" }
                @if tensors > MAX_TENSORS { p.faint { "Sound modules are summed up here. A report of fewer cells has every tensor." } }
                @for (index, cell) in report.cells.iter().enumerate() {
                    details.cell open[report.cells.len() == 1 || failures.first().is_some_and(|cells| place(cells[0]) == index)] {
                        summary {
                            span.tag.(class(cell.status)) { (class(cell.status)) } " " code { (printable(&cell.id)) } " "
                            span.faint { (printable(&cell.reason.clone().unwrap_or_else(|| cell.counts()))) }
                        }
                        div #{ "cell-" (index) } { (tree::render(&cell.params, sound_depth)) }
                    }
                }
                h2 { "What a pass does not prove" }
                ul {
                    @for line in report.left_out() { li { (prose(&line)) } }
                    @for exemption in report.exemptions() { li { (prose(&exemption)) } }
                    @for what in report.unchecked() { li { "not checked: " (prose(&what)) } }
                    @if let Some(line) = report.unseen_rows() { li { (prose(&line)) } }
                }
                (glossary::render(report))
            }
        }
    };
    page.into_string()
}

fn class(status: Status) -> &'static str {
    match status {
        Status::Pass => "pass",
        Status::Fail => "fail",
        Status::Inconclusive => "inconclusive",
        Status::Skipped => "skip",
    }
}

/// A cell of a matrix, and its number in the report.
struct Placed<'a> {
    axes: &'a Axes,
    index: usize,
    cell: &'a CellReport,
}

/// A table for each family.
fn grids(report: &Report) -> Markup {
    let mut cells = Vec::new();
    for (index, cell) in report.cells.iter().enumerate() {
        if let Some(axes) = &cell.axes {
            cells.push(Placed { axes, index, cell });
        }
    }
    html! {
        @for (family, cells) in grouped(cells, |placed| placed.axes.family.as_str()) { (grid(family, &cells)) }
    }
}

/// Checkpointing and precision go down the side, and adapters and ranks along the top.
fn grid(family: &str, cells: &[Placed<'_>]) -> Markup {
    let row_of = |Placed { axes, .. }: &Placed<'_>| {
        if axes.is_mixed() {
            format!("{} {}", axes.checkpointing, axes.precision)
        } else {
            axes.checkpointing.to_string()
        }
    };
    let columns = grouped(cells, |placed| (placed.axes.adapters, placed.axes.ranks));
    html! {
        table {
            tr {
                th.family { (printable(family)) }
                @for ((adapters, ranks), _) in &columns { th { (adapters) br; "ddp-" (ranks) } }
            }
            @for (row, _) in grouped(cells, |placed| row_of(placed)) {
                tr {
                    th { (printable(&row)) }
                    @for (_, column) in &columns {
                        @if let Some(Placed { index, cell, .. }) = column.iter().find(|placed| row_of(placed) == row) {
                            td.(class(cell.status)) { a href={ "#cell-" (index) } {
                                b { (class(cell.status)) }
                                @if cell.trainable > 0 { " " (cell.updated) "/" (cell.trainable) }
                            } }
                        } @else { td {} }
                    }
                }
            }
        }
    }
}

fn finding(cell: &CellReport, finding: &Finding) -> Markup {
    html! {
        h3 { (printable(&finding.headline())) }
        p.faint { (glossary::meaning(finding.kind)) }
        @for cause in &finding.causes {
            ul { @for line in cell.describe(finding.kind, &cause.params) { li { (prose(&line)) } } }
            p { b { "Cause " } (prose(&cause.cause)) br; b { "Fix " } (prose(&cause.fix)) }
        }
        (slices::render(&cell.dead_parts(finding)))
        @if let Some(line) = &finding.exemption {
            p { b { "If this is meant" } ", add to the recipe: " code { (printable(line)) } }
        }
        details {
            summary.faint { "Evidence, and every name" }
            p { (prose(&finding.evidence())) }
            pre { @for name in &finding.params { (printable(name)) "\n" } }
        }
    }
}

fn rerun(cell: &CellReport) -> Markup {
    html! { @if let Some(command) = &cell.rerun { p { b { "Rerun " } code { (printable(command)) } } } }
}

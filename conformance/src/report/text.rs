//! The report for a terminal.

use std::collections::BTreeSet;
use std::fmt;

use super::advice::advice;
use super::{CellReport, Finding, Report, Status, by_module};

/// With more names than this in the whole report, each module gives its count and its first name.
const MAX_NAMES: usize = 400;

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names: usize =
            self.cells.iter().flat_map(|cell| &cell.findings).map(|finding| finding.params.len()).sum();
        for cell in self.with(Status::Fail) {
            writeln!(f, "FAIL  {}  {}", cell.id, counts(cell))?;
            for finding in &cell.findings {
                write_finding(f, finding, names <= MAX_NAMES)?;
            }
            if let Some(command) = &cell.rerun {
                writeln!(f, "  rerun: {command}")?;
            }
            writeln!(f)?;
        }
        let width = self.cells.iter().map(|cell| cell.id.len()).max().unwrap_or(0);
        for cell in self.with(Status::Skipped) {
            writeln!(f, "skip  {:width$}  {}", cell.id, cell.reason.as_deref().unwrap_or_default())?;
        }
        for cell in self.with(Status::Pass) {
            writeln!(f, "pass  {:width$}  {}", cell.id, counts(cell))?;
        }

        let exemptions = self.cells.iter().flat_map(|cell| &cell.exemptions);
        let exemptions: BTreeSet<_> =
            exemptions.map(|exemption| (exemption.verdict, &exemption.reason)).collect();
        writeln!(f)?;
        for (verdict, reason) in exemptions {
            writeln!(f, "exempt as {verdict}: {reason}")?;
        }
        let [passed, failed, skipped] =
            [Status::Pass, Status::Fail, Status::Skipped].map(|status| self.with(status).count());
        writeln!(f, "cells: {passed} passed, {failed} failed, {skipped} skipped")
    }
}

fn counts(cell: &CellReport) -> String {
    let inert = cell.params_with(crate::Verdict::Inert).len();
    let inert = if inert > 0 { format!(", {inert} inert") } else { String::new() };
    format!("{} of {} tensors updated{inert}", cell.updated, cell.trainable)
}

fn write_finding(f: &mut fmt::Formatter<'_>, finding: &Finding, all_names: bool) -> fmt::Result {
    match finding.params.len() {
        0 => writeln!(f, "  {}: {}", finding.kind, finding.detail)?,
        1 => writeln!(f, "  {}: 1 tensor ({})", finding.kind, finding.detail)?,
        count => writeln!(f, "  {}: {count} tensors (the first: {})", finding.kind, finding.detail)?,
    }
    for (module, names) in by_module(&finding.params, |name| name) {
        writeln!(f, "    {module}: {}", names.len())?;
        let shown = if all_names { names.len() } else { 1 };
        for name in &names[..shown] {
            writeln!(f, "      {name}")?;
        }
        if shown < names.len() {
            writeln!(f, "      and {} more, which the JSON report lists", names.len() - shown)?;
        }
    }
    if let Some((cause, fix)) = advice(finding.kind) {
        writeln!(f, "    likely cause: {cause}")?;
        writeln!(f, "    fix: {fix}")?;
    }
    Ok(())
}

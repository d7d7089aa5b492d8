//! The report for a terminal.

use std::collections::BTreeSet;
use std::fmt::{self, Write};

use super::{CellReport, Finding, Report, Status};
use crate::names::grouped;
use crate::{Verdict, line_of_text};

/// No id is padded to more than this.
const MAX_WIDTH: usize = 80;
/// The most lines of dead slices in a finding, unless all names are asked for.
const DEAD_LINES: usize = 8;

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let width = self.cells.iter().map(|cell| cell.id.len()).max().unwrap_or(0).min(MAX_WIDTH);
        let all_names = f.alternate();
        for cells in self.failed_alike() {
            cells
                .iter()
                .try_for_each(|cell| line_of_text!(f, "FAIL  {:width$}  {}", cell.id, cell.counts()))?;
            write_findings(f, cells[0], all_names)?;
            writeln!(f)?;
        }
        for cell in self.with(Status::Inconclusive) {
            let reason = cell.reason.as_deref().unwrap_or_default();
            line_of_text!(f, "INCONCLUSIVE  {}  not a pass: {reason}", cell.id)?;
            write_rerun(f, cell)?;
        }
        for cell in self.with(Status::Skipped) {
            line_of_text!(f, "skip  {:width$}  {}", cell.id, cell.reason.as_deref().unwrap_or_default())?;
        }
        for cell in self.with(Status::Pass) {
            let skipped = cell.skipped_steps.map(|count| format!("; steps skipped for overflow: {count}"));
            line_of_text!(f, "pass  {:width$}  {}{}", cell.id, cell.counts(), skipped.unwrap_or_default())?;
        }
        if self.with(Status::Fail).count() < self.cells.len() {
            writeln!(f)?;
        }
        self.settings().iter().try_for_each(|setting| line_of_text!(f, "{setting}"))?;
        self.term_lines().iter().try_for_each(|line| line_of_text!(f, "{line}"))?;
        if let Some(line) = self.unseen_rows() {
            line_of_text!(f, "{line}")?;
        }
        self.left_out().iter().try_for_each(|line| line_of_text!(f, "{line}"))?;
        self.exemptions().iter().try_for_each(|exemption| line_of_text!(f, "{exemption}"))?;
        self.unchecked().iter().try_for_each(|what| line_of_text!(f, "not checked: {what}"))?;
        writeln!(f, "cells: {}", self.totals())
    }
}

impl Report {
    /// The failed cells, with those together that have the same findings for the same reasons.
    pub(super) fn failed_alike(&self) -> Vec<Vec<&CellReport>> {
        let groups = grouped(self.with(Status::Fail), |cell| {
            let findings = Vec::from_iter(cell.findings.iter().map(|finding| {
                let causes = Vec::from_iter(finding.causes.iter().map(|cause| &cause.cause));
                let detail_is_an_error = matches!(finding.kind, Verdict::Panic | Verdict::SaveFailed);
                let error = if detail_is_an_error { finding.detail.as_str() } else { "" };
                (finding.kind, &finding.params, &finding.only_with, &finding.exemption, causes, error)
            }));
            let dead = Vec::from_iter(cell.params.iter().flat_map(|param| &param.dead));
            (findings, dead)
        });
        groups.into_iter().map(|(_, cells)| cells).collect()
    }

    /// The devices and transports that ran.
    pub(super) fn settings(&self) -> BTreeSet<String> {
        let of_cell = |cell: &CellReport| {
            [("device", &cell.device), ("transport", &cell.transport)]
                .map(|(what, which)| which.as_ref().map(|which| format!("{what}: {which}")))
        };
        self.cells.iter().flat_map(of_cell).flatten().collect()
    }

    pub(super) fn exemptions(&self) -> BTreeSet<String> {
        let all = self.cells.iter().flat_map(|cell| &cell.exemptions);
        all.map(|exemption| format!("exempt as {}: {}", exemption.verdict, exemption.reason)).collect()
    }
}

impl Finding {
    /// Such as `no-gradient: 21 tensors, only with ckpt-block`.
    pub(super) fn headline(&self) -> String {
        let count = match self.params.len() {
            0 => String::new(),
            1 => ": 1 tensor".to_owned(),
            count => format!(": {count} tensors"),
        };
        let axes = if self.only_with.is_empty() {
            String::new()
        } else {
            format!(", only with {}", self.only_with.join(" and "))
        };
        format!("{}{count}{axes}", self.kind)
    }

    /// What was observed, and where.
    pub(super) fn evidence(&self) -> String {
        self.params.first().map_or_else(|| self.detail.clone(), |first| format!("`{first}`: {}", self.detail))
    }
}

pub(super) fn write_findings(out: &mut impl Write, cell: &CellReport, all_names: bool) -> fmt::Result {
    for finding in &cell.findings {
        line_of_text!(out, "  {}", finding.headline())?;
        for cause in &finding.causes {
            cell.describe(finding.kind, &cause.params)
                .iter()
                .try_for_each(|line| line_of_text!(out, "    {line}"))?;
            line_of_text!(out, "      cause: {}", cause.cause)?;
            line_of_text!(out, "      fix: {}", cause.fix)?;
        }
        write_dead_slices(out, cell, finding, all_names)?;
        line_of_text!(out, "    seen: {}", finding.evidence())?;
        if let Some(line) = &finding.exemption {
            line_of_text!(out, "    if this is meant, add to the recipe: {line}")?;
        }
        finding
            .params
            .iter()
            .filter(|_| all_names)
            .try_for_each(|name| line_of_text!(out, "    - {name}"))?;
    }
    write_rerun(out, cell)
}

fn write_dead_slices(
    out: &mut impl Write,
    cell: &CellReport,
    finding: &Finding,
    all_names: bool,
) -> fmt::Result {
    let parts = cell.dead_parts(finding);
    let shown = if all_names { parts.len() } else { parts.len().min(DEAD_LINES) };
    for part in &parts[..shown] {
        let slices: Vec<_> = part.slices.iter().map(ToString::to_string).collect();
        line_of_text!(out, "    dead in `{}`: {}", part.pattern, slices.join("; "))?;
    }
    if shown < parts.len() {
        writeln!(out, "    and {} more such lines; the JSON form has every range", parts.len() - shown)?;
    }
    Ok(())
}

fn write_rerun(out: &mut impl Write, cell: &CellReport) -> fmt::Result {
    cell.rerun.iter().try_for_each(|command| line_of_text!(out, "  rerun: {command}"))
}

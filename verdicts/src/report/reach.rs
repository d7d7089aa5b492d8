//! What the loss reaches, in a few lines: dead slices, the unseen rows of tables, and the named terms.

use std::collections::HashSet;

use super::fold::fold;
use super::{CellReport, DeadSlices, Finding, Report};
use crate::names::{describe, grouped};

/// The most tables whose unseen rows are named.
const TABLES: usize = 3;

/// Tensors that have the same dead slices.
pub(super) struct DeadPart<'a> {
    pub(super) pattern: String,
    pub(super) slices: &'a [DeadSlices],
}

impl CellReport {
    /// The dead slices of the tensors of this finding.
    pub(super) fn dead_parts(&self, finding: &Finding) -> Vec<DeadPart<'_>> {
        let failed = self.params.iter().filter(|param| param.verdict == finding.kind);
        let partly_dead = failed.filter(|param| !param.dead.is_empty());
        let mut parts = Vec::new();
        for (slices, params) in grouped(partly_dead, |param| &param.dead[..]) {
            for pattern in fold(params.iter().map(|param| param.name.as_str()), '.') {
                parts.push(DeadPart { pattern, slices });
            }
        }
        parts
    }

    /// Lines that say which terms reach which modules. Those that the fewest terms reach come first.
    fn term_lines(&self) -> Vec<String> {
        let mut reached = Vec::new();
        for param in &self.params {
            if let Some(terms) = &param.terms {
                reached.push((param.name.as_str(), terms));
            }
        }
        let all_terms: HashSet<_> = reached.iter().flat_map(|(_, terms)| *terms).collect();
        let mut groups = grouped(&reached, |(_, terms)| *terms);
        groups.sort_by_key(|(terms, _)| terms.len());

        let mut lines = Vec::new();
        for (terms, params) in groups {
            let quoted = Vec::from_iter(terms.iter().map(|term| format!("`{term}`"))).join(", ");
            let by = match terms.len() {
                0 => "by no term".to_owned(),
                count if count < all_terms.len() => format!("only by {quoted}"),
                _ => format!("by {quoted}"),
            };
            let names: Vec<_> = params.iter().map(|(name, _)| *name).collect();
            for modules in describe(&names, reached.iter().map(|(name, _)| *name)) {
                lines.push(format!("reached {by}: {modules}"));
            }
        }
        lines
    }
}

impl Report {
    /// Which named terms of the loss reach which modules. A line that does not hold in every cell says so.
    pub(super) fn term_lines(&self) -> Vec<String> {
        let mut of_cells: Vec<_> = self.cells.iter().map(CellReport::term_lines).collect();
        of_cells.retain(|lines| !lines.is_empty());
        let mut lines = Vec::new();
        for (line, cells) in grouped(of_cells.iter().flatten(), |line| *line) {
            if cells.len() < of_cells.len() {
                lines.push(format!("{line} ({} of {} cells)", cells.len(), of_cells.len()));
            } else {
                lines.push(line.clone());
            }
        }
        lines
    }

    /// One line on the rows of tables that no batch looked up, if there are any.
    pub(super) fn unseen_rows(&self) -> Option<String> {
        let params = self.cells.iter().flat_map(|cell| &cell.params);
        let tables = grouped(params.filter(|param| param.unseen_rows.is_some()), |param| &param.name);
        if tables.is_empty() {
            return None;
        }
        let mut shown = Vec::new();
        for (name, in_cells) in tables.iter().take(TABLES) {
            let most = in_cells.iter().filter_map(|param| param.unseen_rows).max().unwrap_or(0);
            let is_same_in_all = in_cells.iter().all(|param| param.unseen_rows == Some(most));
            let bound = if is_same_in_all { "" } else { "up to " };
            shown.push(format!("{bound}{most} of `{name}`"));
        }
        if tables.len() > TABLES {
            shown.push(format!("and some of {} more", tables.len() - TABLES));
        }
        Some(format!("rows that no batch looked up (no failure): {}", shown.join(", ")))
    }
}

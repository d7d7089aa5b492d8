//! The verdicts of a cell while it runs.

use std::collections::{BTreeMap, HashMap};

use super::declaration::Declaration;
use crate::report::{Cause, Measures, ParamReport};
use crate::{CellReport, Finding, Verdict};

/// The first failure of a parameter stays, whatever later steps show.
#[derive(Default)]
pub(super) struct Ledger {
    entries: HashMap<String, Entry>,
    measures: HashMap<String, Measures>,
    of_cell: Vec<Finding>,
    causes: Vec<(Verdict, Cause)>,
    unchecked: Vec<String>,
    /// Only in f16.
    pub(super) skipped_steps: Option<u64>,
}

struct Entry {
    verdict: Verdict,
    step: Option<usize>,
    detail: String,
}

impl Ledger {
    /// A parameter that should train starts without a verdict, and fails if it never gets one.
    pub(super) fn new(declaration: &Declaration) -> Self {
        let frozen = declaration.params.iter().filter(|param| !declaration.expects(&param.name));
        let mut ledger = Self::default();
        frozen.for_each(|param| ledger.pass(&param.name, Verdict::Frozen, None));
        ledger
    }

    pub(super) fn verdict(&self, name: &str) -> Option<Verdict> {
        self.entries.get(name).map(|entry| entry.verdict)
    }

    pub(super) fn has_failed(&self, name: &str) -> bool {
        self.verdict(name).is_some_and(Verdict::is_failure)
    }

    pub(super) fn is_clean(&self) -> bool {
        self.of_cell.is_empty() && self.entries.values().all(|entry| !entry.verdict.is_failure())
    }

    /// Records a sound verdict, with the step at which a gated parameter first moved.
    pub(super) fn pass(&mut self, name: &str, verdict: Verdict, step: Option<usize>) {
        self.record(name, Entry { verdict, step, detail: String::new() });
    }

    pub(super) fn fail(&mut self, name: &str, verdict: Verdict, detail: impl ToString) {
        self.record(name, Entry { verdict, step: None, detail: detail.to_string() });
    }

    pub(super) fn fail_cell(&mut self, verdict: Verdict, detail: impl ToString) {
        if self.of_cell.iter().all(|finding| finding.kind() != verdict) {
            self.of_cell.push(Finding::of_cell(verdict, detail));
        }
    }

    /// Says why some parameters have failed, in the place of their verdict's usual cause.
    pub(super) fn explain(&mut self, verdict: Verdict, cause: Cause) {
        if !cause.params.is_empty() {
            self.causes.push((verdict, cause));
        }
    }

    /// Keeps the first measures of a parameter.
    pub(super) fn measure(&mut self, name: &str, measure: impl FnOnce() -> Measures) {
        self.measures.entry(name.to_owned()).or_insert_with(measure);
    }

    /// Names something that a pass of this cell does not prove.
    pub(super) fn leave_unchecked(&mut self, what: impl ToString) {
        self.unchecked.push(what.to_string());
    }

    fn record(&mut self, name: &str, entry: Entry) {
        if !self.has_failed(name) {
            self.entries.insert(name.to_owned(), entry);
        }
    }

    /// A parameter that is still without a verdict fails.
    pub(super) fn into_report(mut self, id: impl ToString, declaration: &Declaration) -> CellReport {
        for param in &declaration.params {
            if self.verdict(&param.name).is_none() {
                self.fail(&param.name, Verdict::NotApplied, "no step was taken");
            }
        }
        self.into_partial_report(id, declaration)
    }

    /// A parameter that is still without a verdict is left out.
    pub(super) fn into_partial_report(mut self, id: impl ToString, declaration: &Declaration) -> CellReport {
        let mut entries: Vec<_> =
            declaration.params.iter().filter_map(|param| self.entries.remove_entry(&param.name)).collect();
        // What is left are running statistics, which get a verdict only if they fail.
        entries.extend(self.entries.into_iter().collect::<BTreeMap<_, _>>());

        let mut findings: BTreeMap<Verdict, Finding> = BTreeMap::new();
        for (name, entry) in entries.iter().filter(|(_, entry)| entry.verdict.is_failure()) {
            let finding = findings
                .entry(entry.verdict)
                .or_insert_with(|| Finding::of_cell(entry.verdict, &entry.detail));
            finding.params.push(name.clone());
        }
        for (verdict, cause) in self.causes {
            findings.entry(verdict).and_modify(|finding| finding.causes.push(cause));
        }
        let params = entries.into_iter().map(|(name, Entry { verdict, step, .. })| ParamReport {
            measures: self.measures.remove(&name).unwrap_or_default(),
            name,
            verdict,
            step,
        });
        let findings = self.of_cell.into_iter().chain(findings.into_values()).collect();
        let mut report = CellReport::new(id, declaration.expected().count(), params.collect(), findings);
        report.exemptions =
            declaration.exemptions.iter().filter(|exemption| !exemption.params.is_empty()).cloned().collect();
        (report.unchecked, report.skipped_steps) = (self.unchecked, self.skipped_steps);
        report
    }
}

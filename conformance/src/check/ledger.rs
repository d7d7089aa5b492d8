//! The verdicts of a cell while it runs.

use std::collections::{BTreeMap, HashMap};

use super::declaration::Declaration;
use crate::report::ParamReport;
use crate::{Cell, CellReport, Finding, Verdict};

/// The first failure of a parameter stays, whatever later steps show.
pub(super) struct Ledger {
    entries: HashMap<String, Entry>,
    of_cell: Vec<Finding>,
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
        let mut ledger = Self { entries: HashMap::new(), of_cell: Vec::new() };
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

    fn record(&mut self, name: &str, entry: Entry) {
        if !self.has_failed(name) {
            self.entries.insert(name.to_owned(), entry);
        }
    }

    pub(super) fn into_report(mut self, cell: &Cell, declaration: &Declaration) -> CellReport {
        let unjudged =
            || Entry { verdict: Verdict::NotApplied, step: None, detail: "no step was taken".to_owned() };
        let mut entries: Vec<_> = declaration
            .params
            .iter()
            .map(|param| (param.name.clone(), self.entries.remove(&param.name).unwrap_or_else(unjudged)))
            .collect();
        // What is left are running statistics, which get a verdict only if they fail.
        entries.extend(self.entries.into_iter().collect::<BTreeMap<_, _>>());

        let mut findings: BTreeMap<Verdict, Finding> = BTreeMap::new();
        for (name, entry) in entries.iter().filter(|(_, entry)| entry.verdict.is_failure()) {
            let finding = findings
                .entry(entry.verdict)
                .or_insert_with(|| Finding::of_cell(entry.verdict, &entry.detail));
            finding.params.push(name.clone());
        }
        let params = entries.into_iter().map(|(name, Entry { verdict, step, .. })| ParamReport {
            name,
            verdict,
            step,
        });
        let findings = self.of_cell.into_iter().chain(findings.into_values()).collect();
        let exemptions = declaration.exemptions.iter().filter(|exemption| !exemption.params.is_empty());
        CellReport::new(
            cell,
            declaration.expected().count(),
            params.collect(),
            findings,
            exemptions.cloned().collect(),
        )
    }
}

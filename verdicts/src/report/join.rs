//! One cell out of several, for a run whose optimizers or ranks each had a judge of their own.

use std::collections::HashSet;

use indexmap::IndexMap;

use super::cell::{CellReport, LeftOut, ParamReport};
use super::finding::{Cause, Finding};
use crate::Verdict;
use crate::names::grouped;

impl CellReport {
    /// The cell with this `id` that has all that the `parts` show.
    ///
    /// A tensor that one part has seen to train does not fail for having stood still in another.
    pub fn joined(id: &str, parts: Vec<Self>) -> Self {
        let mut params: IndexMap<String, ParamReport> = IndexMap::new();
        let mut expected = HashSet::new();
        for part in &parts {
            for param in &part.params {
                if params.get(&param.name).is_none_or(|other| weight(param.verdict) > weight(other.verdict)) {
                    params.insert(param.name.clone(), param.clone());
                }
                if part.trainable > 0 && !matches!(param.verdict, Verdict::Frozen | Verdict::Averaged) {
                    expected.insert(param.name.as_str());
                }
            }
            expected.extend(part.left_out.iter().flat_map(|own| &own.params).map(String::as_str));
        }
        let findings = findings(&parts, |name| params.get(name).map(|param| param.verdict));
        let is_settled =
            |name: &String| params.get(name).is_some_and(|own| weight(own.verdict) > weight(Verdict::Inert));
        let left_out = left_out(&parts, is_settled);

        let mut cell = Self::new(id, expected.len(), params.into_values().collect(), findings);
        cell.left_out = left_out;
        for part in parts {
            part.unchecked.into_iter().for_each(|what| cell.leave_unchecked(what));
            for exemption in part.exemptions {
                if !cell.exemptions.contains(&exemption) {
                    cell.exemptions.push(exemption);
                }
            }
        }
        cell
    }

    /// Takes back that the tensors have trained which fail in the `later` part.
    pub fn yield_to(&mut self, later: &Self) {
        let failed: HashSet<_> = later.findings.iter().flat_map(|finding| &finding.params).collect();
        self.params.retain(|param| !(param.verdict.has_trained() && failed.contains(&param.name)));
    }

    /// Names something that a pass does not prove.
    pub fn leave_unchecked(&mut self, what: String) {
        if !self.unchecked.contains(&what) {
            self.unchecked.push(what);
        }
    }

    /// Gives the findings the causes and fixes of another framework, where `advice` has them for a verdict and a tensor.
    pub fn reword(&mut self, advice: impl Fn(Verdict, Option<&str>) -> Option<[&'static str; 2]>) {
        for finding in &mut self.findings {
            finding.exemption = None;
            let (kind, names) = (finding.kind, finding.params.iter().map(String::as_str));
            let mut groups = grouped(names, |name| advice(kind, Some(name)));
            if groups.is_empty() {
                groups.push((advice(kind, None), Vec::new()));
            }
            let cause = |(advice, names): (Option<[&str; 2]>, Vec<&str>)| {
                advice.map(|[cause, fix]| Cause::new(cause, fix, &names))
            };
            if let Some(causes) = groups.into_iter().map(cause).collect() {
                finding.causes = causes;
            }
        }
    }
}

/// Of two verdicts on one tensor, the one that weighs more stands.
fn weight(verdict: Verdict) -> u8 {
    match verdict {
        Verdict::Frozen | Verdict::Averaged => 0,
        Verdict::Inert => 1,
        Verdict::NoGradient | Verdict::ZeroGradient | Verdict::DecayOnly | Verdict::NotApplied => 2,
        _ if verdict.has_trained() => 3,
        _ => 4,
    }
}

/// Those of the `parts`, for the tensors whose `verdict` they still are.
fn findings(parts: &[CellReport], verdict: impl Fn(&str) -> Option<Verdict>) -> Vec<Finding> {
    let (mut findings, mut named) = (Vec::<Finding>::new(), HashSet::new());
    for mut own in parts.iter().flat_map(|part| &part.findings).cloned() {
        let is_of_tensors = !own.params.is_empty();
        own.params.retain(|name| verdict(name) == Some(own.kind) && named.insert(name.clone()));
        if is_of_tensors {
            let kept: HashSet<_> = own.params.iter().collect();
            own.causes.iter_mut().for_each(|cause| cause.params.retain(|name| kept.contains(name)));
            own.causes.retain(|cause| !cause.params.is_empty());
        }
        match findings
            .iter_mut()
            .find(|other| other.kind == own.kind && other.params.is_empty() != is_of_tensors)
        {
            Some(other) if is_of_tensors => {
                other.params.append(&mut own.params);
                other.causes.append(&mut own.causes);
            }
            None if own.params.is_empty() != is_of_tensors => findings.push(own),
            _ => {}
        }
    }
    findings
}

fn left_out(parts: &[CellReport], is_settled: impl Fn(&String) -> bool) -> Vec<LeftOut> {
    let (mut reasons, mut named) = (IndexMap::<&str, Vec<String>>::new(), HashSet::new());
    for LeftOut { reason, params } in parts.iter().flat_map(|part| &part.left_out) {
        for name in params.iter().filter(|&name| !is_settled(name) && named.insert(name)) {
            reasons.entry(reason).or_default().push(name.clone());
        }
    }
    reasons.into_iter().map(|(reason, params)| LeftOut { reason: reason.to_owned(), params }).collect()
}

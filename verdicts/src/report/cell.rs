//! The results of one cell.

use std::collections::HashSet;

use serde::{Deserialize, Serialize};

use super::{Cause, DeadSlices, Finding};
use crate::observation::Observation;
use crate::rules::advice;
use crate::scope::Exempted;
use crate::{Axes, Verdict};

/// The results of one cell. It displays as the [coverage](super::Report::coverage) of this cell alone, which suits a
/// snapshot.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CellReport {
    pub(super) id: String,
    /// A monitor's run is in no matrix.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) axes: Option<Axes>,
    pub(super) status: Status,
    pub(super) trainable: usize,
    pub(super) updated: usize,
    pub(super) findings: Vec<Finding>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) reason: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) rerun: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) device: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) transport: Option<String>,
    /// Only in f16.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) skipped_steps: Option<u64>,
    #[serde(default)]
    pub(crate) exemptions: Vec<Exempted>,
    #[serde(default)]
    pub(crate) unchecked: Vec<String>,
    /// Only from a monitor.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) left_out: Vec<LeftOut>,
    #[serde(default)]
    pub(super) params: Vec<ParamReport>,
}

/// How a cell, or a whole report, came out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Status {
    /// It showed that something trains, and has no findings.
    Pass,
    /// It has findings.
    Fail,
    /// It has no findings, but did not show that anything trains. This is no pass.
    Inconclusive,
    /// It does not apply to this model or these devices. This never counts as a pass.
    Skipped,
}

/// Tensors of a live run that should train and have not been seen to, with why that is no finding.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct LeftOut {
    pub(crate) reason: String,
    pub(crate) params: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct ParamReport {
    pub(crate) name: String,
    pub(crate) verdict: Verdict,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) step: Option<usize>,
    #[serde(flatten)]
    pub(crate) measures: Measures,
    /// If it is partly trained.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) dead: Vec<DeadSlices>,
    /// Of a table, how many rows no batch looked up.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) unseen_rows: Option<usize>,
    /// If the loss has named terms, those that reach it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) terms: Option<Vec<String>>,
}

/// Sizes in the step in which a parameter had to move. One that is absent or not finite is left out.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Measures {
    /// The L2 norm of the averaged gradient, before clipping.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) gradient_norm: Option<f32>,
    /// The L2 norm of the change, over that of the weight.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) update_size: Option<f32>,
    /// The relative L2 error of the averaged gradient against the reference's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    gradient_error: Option<f32>,
}

impl Measures {
    pub(crate) fn of(observation: &Observation) -> Self {
        let reference = observation.reference.filter(|_| observation.gradient_norm.is_some());
        Self {
            gradient_norm: observation.gradient_norm.and_then(finite),
            update_size: observation.update.and_then(|update| update.size).and_then(finite),
            gradient_error: reference.and_then(|reference| finite(reference.error)),
        }
    }
}

fn finite(value: f64) -> Option<f32> {
    Some(value as f32).filter(|value| value.is_finite())
}

/// Gives what has no cause of its own the usual one of its verdict.
fn add_usual_cause(finding: &mut Finding) {
    let Some(advice) = advice(finding.kind) else { return };
    let explained: HashSet<_> = finding.causes.iter().flat_map(|cause| &cause.params).collect();
    let rest = finding.params.iter().filter(|name| !explained.contains(name));
    let rest: Vec<_> = rest.map(String::as_str).collect();
    if finding.causes.is_empty() || !rest.is_empty() {
        let usual = Cause::new(format!("most often, {}", advice.cause), advice.fix, &rest);
        finding.causes.push(usual);
    }
}

impl CellReport {
    pub(crate) fn new(
        id: impl ToString,
        trainable: usize,
        params: Vec<ParamReport>,
        mut findings: Vec<Finding>,
    ) -> Self {
        findings.iter_mut().for_each(add_usual_cause);
        let updated = params.iter().filter(|param| param.verdict.has_trained()).count();
        let status = match (findings.is_empty(), updated) {
            (false, _) => Status::Fail,
            (true, 0) => Status::Inconclusive,
            (true, _) => Status::Pass,
        };
        let reason = (status == Status::Inconclusive).then(|| "nothing was shown to train".to_owned());
        Self {
            id: id.to_string(),
            axes: None,
            status,
            trainable,
            updated,
            findings,
            reason,
            rerun: None,
            device: None,
            transport: None,
            skipped_steps: None,
            exemptions: Vec::new(),
            unchecked: Vec::new(),
            left_out: Vec::new(),
            params,
        }
    }

    /// A cell that does not apply, for this `reason`.
    pub fn skipped(id: impl ToString, reason: String) -> Self {
        Self { status: Status::Skipped, ..Self::inconclusive(id, reason) }
    }

    /// A cell that should have been judged and could not be, for this `reason`.
    pub fn inconclusive(id: impl ToString, reason: String) -> Self {
        Self { reason: Some(reason), ..Self::new(id, 0, Vec::new(), Vec::new()) }
    }

    /// A cell that ended with this `finding` before its parameters were judged.
    pub fn stopped(id: impl ToString, finding: Finding) -> Self {
        Self::new(id, 0, Vec::new(), vec![finding])
    }

    /// The same with what it ran on, and what connected its ranks if anything did.
    pub fn with_engine(self, device: String, transport: Option<String>) -> Self {
        Self { device: Some(device), transport, ..self }
    }

    /// The same with the number of steps that overflowed f16 and were taken again.
    pub fn with_skipped_steps(self, skipped_steps: Option<u64>) -> Self {
        Self { skipped_steps, ..self }
    }

    /// The same at this place in a matrix, which gives it its id.
    pub fn with_axes(self, axes: Axes) -> Self {
        Self { id: axes.to_string(), axes: Some(axes), ..self }
    }

    /// The same with the `command` that runs this cell alone. The report shows it if the cell fails.
    pub fn with_rerun(self, command: impl Into<String>) -> Self {
        Self { rerun: Some(command.into()), ..self }
    }

    /// Such as `476 of 478 tensors updated, 2 inert`.
    pub(super) fn counts(&self) -> String {
        let inert = self.params_with(Verdict::Inert).len();
        let inert = if inert > 0 { format!(", {inert} inert") } else { String::new() };
        format!("{} of {} tensors updated{inert}", self.updated, self.trainable)
    }

    /// Lines that name `params`, which have the verdict `kind`, by the highest modules that they fill.
    pub(super) fn describe(&self, kind: Verdict, params: &[String]) -> Vec<String> {
        // A module is filled if all in it that could have failed like this did.
        let is_frozen = |verdict| matches!(verdict, Verdict::Frozen | Verdict::FrozenMoved);
        let could_fail =
            |verdict| verdict == kind || (verdict != Verdict::Inert && is_frozen(verdict) == is_frozen(kind));
        let candidates =
            self.params.iter().filter(|param| could_fail(param.verdict)).map(|param| param.name.as_str());
        crate::names::describe(&Vec::from_iter(params.iter().map(String::as_str)), candidates)
    }

    /// The cell's id.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// Its place in the matrix, if it is in one.
    pub fn axes(&self) -> Option<&Axes> {
        self.axes.as_ref()
    }

    /// How it came out.
    pub fn status(&self) -> Status {
        self.status
    }

    /// Why it was skipped or is inconclusive, if it is either.
    pub fn skip_reason(&self) -> Option<&str> {
        self.reason.as_deref()
    }

    /// The name of what connected its ranks, if anything did.
    pub fn transport(&self) -> Option<&str> {
        self.transport.as_deref()
    }

    /// The number of tensors that are expected to train.
    pub fn trainable(&self) -> usize {
        self.trainable
    }

    /// The number of tensors that their own gradient moved: see [`Verdict::has_trained`].
    pub fn updated(&self) -> usize {
        self.updated
    }

    /// The failures.
    pub fn findings(&self) -> &[Finding] {
        &self.findings
    }

    /// The names of the parameters with this verdict, in field order.
    pub fn params_with(&self, verdict: Verdict) -> Vec<&str> {
        self.params.iter().filter(|param| param.verdict == verdict).map(|param| param.name.as_str()).collect()
    }

    /// The slices of a `partly-trained` parameter that no batch reaches.
    pub fn dead_slices(&self, name: &str) -> &[DeadSlices] {
        self.params.iter().find(|param| param.name == name).map_or(&[], |param| &param.dead)
    }

    /// The named terms of the loss that reach a parameter, if the loss has any.
    pub fn terms_reaching(&self, name: &str) -> Option<&[String]> {
        self.params.iter().find(|param| param.name == name)?.terms.as_deref()
    }

    /// The step, counted from 1, at which a `gated` parameter first moved.
    pub fn gated_until(&self, name: &str) -> Option<usize> {
        self.params.iter().find(|param| param.name == name)?.step
    }
}

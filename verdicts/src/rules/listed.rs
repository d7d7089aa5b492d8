//! Does the module list every leaf of the loss? One that it does not is never trained or saved, and ranks that share
//! it deadlock.

use super::answer::Advice;
use crate::facts::RunFacts;
use crate::{Finding, Verdict};

pub(super) const ADVICE: &[Advice] = &[Advice {
    verdict: Verdict::Unlisted,
    cause: "a layer is marked `#[module(skip)]`, or is kept outside the model",
    fix: "make it an ordinary field; if it should not train, freeze it",
}];

pub(super) fn judge(facts: &RunFacts) -> Option<Finding> {
    let detail = "the loss still has a graph when all that the module lists is constant";
    let mut finding = Finding::of_cell(Verdict::Unlisted, detail);
    finding.params = facts.unlisted.clone()?;
    Some(finding)
}

//! Were the blocks recomputed? Equal gradients prove nothing: a checkpoint that does nothing has them too, and the
//! run then needs the memory that it was meant to save.

use super::answer::Advice;
use crate::facts::{BlockRuns, RunFacts};
use crate::observation::StepObservation;
use crate::{Cause, Finding, Verdict};

pub(super) const ADVICE: &[Advice] = &[Advice {
    verdict: Verdict::NoRecomputation,
    cause: "the strategy was dropped, as by `valid().train()`, or a tracked tensor gets into a block past its inputs",
    fix: "copy the model with `replica`, and pass every tensor to a block as an input",
}];

pub(super) fn judge(facts: &RunFacts) -> Option<Finding> {
    if let Some(blocks) = describe(facts, |block| block.is_bypassed) {
        let mut finding = Finding::of_cell(Verdict::NoRecomputation, format!("never called: {blocks}"));
        let cause = "the forward pass goes around a marked block";
        finding.causes.push(Cause::new(cause, "run it with `call`, and not through `inner`", &[]));
        return Some(finding);
    }
    // Every run with a graph must be the replay of one without.
    let blocks = describe(facts, |block| block.with_graph > block.without_graph)?;
    Some(Finding::of_cell(Verdict::NoRecomputation, format!("ran only once: {blocks}")))
}

pub(super) fn judge_replays(facts: &RunFacts) -> Option<Finding> {
    let blocks = describe(facts, |block| block.replay_differs)?;
    Some(Finding::of_cell(
        Verdict::WrongGradient,
        format!("the replay differs from the first pass: {blocks}"),
    ))
}

pub(super) fn judge_step(step: &StepObservation) -> Option<Finding> {
    let detail = "the loss does not carry Burn's checkpointing strategy";
    step.ranks
        .iter()
        .any(|rank| rank.lost_strategy)
        .then(|| Finding::of_cell(Verdict::NoRecomputation, detail))
}

fn describe(facts: &RunFacts, selected: fn(&BlockRuns) -> bool) -> Option<String> {
    let mut paths: Vec<_> =
        facts.blocks.iter().filter(|block| selected(block)).map(|block| &block.path).collect();
    paths.sort();
    paths.dedup();
    match paths[..] {
        [] => None,
        [only] if only.is_empty() => Some("the block that is the whole model".to_owned()),
        [only] => Some(format!("the block `{only}`")),
        [first, ..] => Some(format!("{} blocks, first `{first}`", paths.len())),
    }
}

//! Do the ranks stay one model, and see other data? Adam's first step is the gradient's sign, so their weights can
//! agree although their gradients do not. Both are compared, bit for bit.

use super::answer::{Advice, Answer, fail};
use super::case::Case;
use crate::facts::RunFacts;
use crate::observation::StepObservation;
use crate::{Finding, Verdict};

pub(super) const ADVICE: &[Advice] = &[
    Advice {
        verdict: Verdict::ReplicaDrift,
        cause: "the gradient is not reduced, or only among the ranks that used the parameter",
        fix: "attach adapters before making the replicas, and reduce with a has-gradient mask",
    },
    Advice {
        verdict: Verdict::SameData,
        cause: "every rank has the same seed or the same shard",
        fix: "draw each batch from the generator in its request",
    },
    Advice {
        verdict: Verdict::LostRank,
        cause: "a rank failed, stalled or took fewer steps",
        fix: "give every rank the same number of steps",
    },
];

pub(super) fn judge(case: &Case<'_>) -> Answer {
    let in_a_step = case.history.iter().find_map(|seen| seen.observation.differs_on_rank);
    match in_a_step.or(case.facts.differs_on_rank) {
        Some(rank) => fail(Verdict::ReplicaDrift, format!("rank {rank} differs from rank 0")),
        None => Answer::Pass,
    }
}

pub(super) fn judge_step(step: &StepObservation) -> Option<Finding> {
    let first = step.ranks.first()?;
    for (rank, own) in step.ranks.iter().enumerate() {
        if (own.loss_scale, own.skipped_steps) != (first.loss_scale, first.skipped_steps) {
            let detail = format!("ranks 0 and {rank} differ in the steps that they skipped");
            return Some(Finding::of_cell(Verdict::ReplicaDrift, detail));
        }
        if let Some(twin) = own.twin {
            let detail = format!("ranks {twin} and {rank} have the same gradients before reduction");
            return Some(Finding::of_cell(Verdict::SameData, detail));
        }
    }
    None
}

pub(super) fn judge_live(facts: &RunFacts) -> Option<Finding> {
    Some(Finding::of_cell(Verdict::LostRank, facts.lost_rank.as_ref()?))
}

//! Does the loss reach it? One batch may miss an expert or a dropped layer, so a lack fails at once only if the
//! reference has a gradient for the same batches. Ranks are judged before reduction, since one can hide another's loss.

use super::answer::{Advice, Answer, Failure, Need};
use super::case::{Case, Seen};
use crate::Verdict;
use crate::observation::{Signal, Stage};

pub(super) const ADVICE: &[Advice] = &[Advice {
    verdict: Verdict::NoGradient,
    cause: "the graph is cut by a `detach` or by a checkpoint whose inputs need no gradient, or the layer is never called",
    fix: "use a checkpoint that joins the graph through its parameters; declare what the loss cannot reach",
}];

pub(super) fn judge(case: &Case<'_>) -> Answer {
    for seen in case.history {
        let ranks = &seen.observation.ranks;
        if let Some(rank) = ranks.iter().position(|local| local.is_due && local.norm.is_none()) {
            return Answer::Fail(lost_on(rank, seen));
        }
    }
    if case.best_signal() == Signal::Absent {
        return never_reached(case);
    }
    for seen in case.history {
        let Stage::Condition(condition) = &seen.stage else { continue };
        let ranks = &seen.observation.ranks;
        if ranks.last().is_some_and(|local| local.norm.is_none()) && !case.param.is_excused(condition) {
            if case.is_routed {
                return Answer::NotChecked(
                    "on a declared kind of batch, the tensors that routing may have missed",
                );
            }
            return Answer::Fail(lost_on(ranks.len() - 1, seen));
        }
    }
    Answer::Pass
}

fn never_reached(case: &Case<'_>) -> Answer {
    let Some(first) = case.history.first() else {
        return Answer::Unjudged(Need::Gradient);
    };
    if case.is_live() && case.param.is_exempt(Verdict::Conditional) {
        return Answer::Unjudged(Need::Gradient);
    }
    let failure = if case.is_live() {
        Failure::new(
            Verdict::NoGradient,
            format!("in {} steps the loss never reached it", case.history.len()),
        )
    } else {
        lost_on(0, first)
    };
    Answer::Suspect(Need::Gradient, failure.unless(Verdict::Frozen))
}

fn lost_on(rank: usize, seen: &Seen) -> Failure {
    let detail = if seen.observation.ranks.get(rank).is_some_and(|local| local.loss_without_graph) {
        format!("the loss has no graph at all on rank {rank}")
    } else {
        format!("the loss does not reach it on rank {rank}")
    };
    Failure::new(Verdict::NoGradient, detail).in_stage(&seen.stage)
}

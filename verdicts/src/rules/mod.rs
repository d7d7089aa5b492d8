//! The rules, one a file. Each says what it finds, why that is bad, its thresholds and its advice.

mod answer;
mod applied;
mod case;
mod downhill;
pub(crate) mod exemptions;
mod finite;
mod frozen;
mod independence;
mod kept;
mod lasting;
mod listed;
mod loss;
mod own_step;
mod random_layers;
mod ranks;
mod reached;
mod recomputed;
mod reference;
mod resumed;
mod signal;
pub(crate) mod slices;
pub(crate) mod slope;
mod staged;
mod start;
mod tracked;
mod withheld;

use answer::Advice;
pub(crate) use answer::Answer;
pub use answer::{Failure, Need};
pub(crate) use case::{Case, Seen};

use crate::facts::RunFacts;
use crate::observation::{Signal, StepObservation};
use crate::{Finding, Verdict};

type Rule = fn(&Case<'_>) -> Answer;

/// The questions that a parameter is asked, in order.
pub(crate) fn of_param(case: &Case<'_>) -> &'static [Rule] {
    if case.has_trained {
        return &[
            finite::judge,
            ranks::judge,
            kept::judge,
            lasting::judge_standstill,
            lasting::judge,
            applied::judge_share,
            own_step::judge,
            frozen::judge,
        ];
    }
    if !case.param.is_expected {
        return &[tracked::judge, finite::judge, exemptions::judge, frozen::judge, ranks::judge];
    }
    &[
        staged::judge,
        tracked::judge,
        finite::judge,
        withheld::judge,
        reached::judge,
        ranks::judge,
        reference::judge,
        signal::judge,
        random_layers::judge,
        slope::judge,
        slices::judge,
        applied::judge,
        applied::judge_share,
        kept::judge,
        downhill::judge,
        lasting::judge_standstill,
        own_step::judge,
        start::judge,
        frozen::judge,
        exemptions::judge,
    ]
}

/// The failures of the whole run, at most one of each kind.
pub(crate) fn of_run(steps: &[StepObservation], facts: &RunFacts) -> Vec<Finding> {
    let mut all = vec![
        listed::judge(facts),
        loss::judge_live(facts),
        ranks::judge_live(facts),
        own_step::judge_clipping(facts),
    ];
    for step in steps {
        all.extend([loss::judge(step), ranks::judge_step(step), recomputed::judge_step(step)]);
    }
    all.extend([
        recomputed::judge(facts),
        recomputed::judge_replays(facts),
        independence::judge_samples(facts),
        independence::judge_causality(facts),
        resumed::judge(facts),
    ]);
    let mut findings: Vec<Finding> = Vec::new();
    for finding in all.into_iter().flatten() {
        if findings.iter().all(|earlier| earlier.kind() != finding.kind()) {
            findings.push(finding);
        }
    }
    findings
}

/// For the two failures that stop a run before any rule is asked.
const OF_OBSERVERS: &[Advice] = &[
    Advice {
        verdict: Verdict::EmptySelection,
        cause: "a misspelt pattern, or one for another model",
        fix: "use the names that the JSON report lists",
    },
    Advice {
        verdict: Verdict::Panic,
        cause: "a bug in the model, the batch or the loss",
        fix: "rerun with RUST_BACKTRACE=1",
    },
];

pub(crate) fn advice(verdict: Verdict) -> Option<&'static Advice> {
    let all = [
        OF_OBSERVERS,
        applied::ADVICE,
        downhill::ADVICE,
        exemptions::ADVICE,
        finite::ADVICE,
        frozen::ADVICE,
        independence::ADVICE,
        lasting::ADVICE,
        listed::ADVICE,
        loss::ADVICE,
        own_step::ADVICE,
        ranks::ADVICE,
        reached::ADVICE,
        recomputed::ADVICE,
        reference::ADVICE,
        resumed::ADVICE,
        signal::ADVICE,
        slices::ADVICE,
        tracked::ADVICE,
    ];
    all.into_iter().flatten().find(|advice| advice.verdict == verdict)
}

impl Case<'_> {
    /// Its verdict if it breaks no rule, and for a gated parameter the step at which it first moved.
    pub(crate) fn sound_verdict(&self) -> (Verdict, Option<usize>) {
        let declared = |kinds: &[Verdict]| kinds.iter().copied().find(|&kind| self.param.is_exempt(kind));
        if !self.param.is_expected {
            return (declared(&[Verdict::Averaged]).unwrap_or(Verdict::Frozen), None);
        }
        if self.best_signal() < Signal::Real {
            return (Verdict::Inert, None);
        }
        if let Some(step) = start::gated_until(self) {
            return (Verdict::Gated, Some(step));
        }
        let exemption =
            declared(&[Verdict::Conditional, Verdict::Masked, Verdict::Surrogate, Verdict::Staged]);
        (exemption.unwrap_or(Verdict::Updated), None)
    }
}

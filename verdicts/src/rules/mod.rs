//! The rules, one a file. Each says what it finds, why that is bad, its thresholds and its advice.

mod applied;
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

use crate::facts::{Facts, RunFacts};
use crate::observation::{Effect, Observation, Signal, Stage, StepObservation};
use crate::{DeadSlices, Declared, Finding, Verdict};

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
        reached::judge,
        ranks::judge,
        reference::judge,
        signal::judge,
        slope::judge,
        slices::judge,
        applied::judge,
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
    let mut all = vec![listed::judge(facts), loss::judge_live(facts), ranks::judge_live(facts)];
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

/// The usual cause of a failure, and what to do about it.
pub(crate) struct Advice {
    verdict: Verdict,
    pub(crate) cause: &'static str,
    pub(crate) fix: &'static str,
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

/// The evidence that a rule waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Need {
    /// A batch that gives the parameter a real gradient.
    Gradient,
    /// Batches that reach a block of it.
    Slices,
    /// Gradients with weights that were drawn anew.
    Redraws,
    /// More steps of the optimizer.
    Steps,
}

/// Why one tensor fails.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Failure {
    /// How.
    pub verdict: Verdict,
    /// What was observed.
    pub detail: String,
    /// The kind of step that showed it, if one kind did.
    pub stage: Option<Stage>,
    /// The slices that no gradient reaches.
    pub dead: Vec<DeadSlices>,
    /// The kind of exemption that would declare it as meant.
    pub exemption: Option<Verdict>,
    /// Whether a learning rate that is still too small could explain it.
    pub(crate) may_be_warming_up: bool,
}

impl Failure {
    fn new(verdict: Verdict, detail: impl ToString) -> Self {
        Self {
            verdict,
            detail: detail.to_string(),
            stage: None,
            dead: Vec::new(),
            exemption: None,
            may_be_warming_up: false,
        }
    }

    fn in_stage(self, stage: &Stage) -> Self {
        Self { stage: Some(stage.clone()), ..self }
    }

    fn unless_warming_up(self) -> Self {
        Self { may_be_warming_up: true, ..self }
    }

    fn unless(self, exemption: Verdict) -> Self {
        Self { exemption: Some(exemption), ..self }
    }
}

pub(crate) enum Answer {
    Pass,
    /// No further evidence can lift it.
    Fail(Failure),
    /// It fails unless this evidence comes.
    Suspect(Need, Failure),
    /// This evidence could decide. Without it the parameter passes, perhaps with a note of what was not checked.
    Undecided(Need, Option<&'static str>),
    /// Without this evidence the parameter gets no verdict.
    Unjudged(Need),
    /// It is not its turn, so no later rule is asked.
    Postponed,
    NotChecked(&'static str),
}

fn fail(verdict: Verdict, detail: impl ToString) -> Answer {
    Answer::Fail(Failure::new(verdict, detail))
}

/// One tensor in one step.
#[derive(Clone, Debug)]
pub(crate) struct Seen {
    pub(crate) stage: Stage,
    /// Of the step within its stage, from 1.
    pub(crate) number: usize,
    pub(crate) observation: Observation,
}

impl Seen {
    pub(crate) fn is_real(&self) -> bool {
        self.observation.signal == Signal::Real
    }

    fn effect(&self) -> Option<Effect> {
        self.observation.update.map(|update| update.effect)
    }

    /// Whether a real gradient moved the weight.
    pub(crate) fn has_moved(&self) -> bool {
        self.is_real() && self.effect() == Some(Effect::Moved)
    }
}

/// All that is known about one tensor.
pub(crate) struct Case<'a> {
    pub(crate) param: &'a Declared,
    pub(crate) history: &'a [Seen],
    /// Whether an earlier look at a live run has shown that it trains. The history then ends with that look.
    pub(crate) has_trained: bool,
    /// The steps of the latest look since.
    pub(crate) recent: &'a [Seen],
    pub(crate) facts: &'a Facts,
    pub(crate) run: &'a RunFacts,
    /// Whether the model's batches differ in what they reach.
    pub(crate) is_routed: bool,
    /// Whether it must keep its bits.
    pub(crate) is_frozen: bool,
    /// An exemption of its own that none of the parameters under it needs.
    pub(crate) idle_exemption: Option<Verdict>,
}

impl<'a> Case<'a> {
    /// The steps that are still to be judged.
    fn latest(&self) -> &'a [Seen] {
        if self.has_trained { self.recent } else { self.history }
    }

    /// The most that any of its gradients has been.
    fn best_signal(&self) -> Signal {
        self.history.iter().map(|seen| seen.observation.signal).max().unwrap_or_default()
    }

    fn is_live(&self) -> bool {
        self.history.first().is_some_and(|seen| seen.stage == Stage::Live)
    }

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

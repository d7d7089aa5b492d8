//! Judging a run from its first step to its last: when to look, for how long, and when to speak.
//!
//! A *look* is some steps in a row in which the observer measures. It takes two steps if all is well, and goes on
//! for the parameters that are in doubt until patience ends. Between looks a step costs nothing.

use std::collections::HashSet;

use crate::facts::Standstill;
use crate::judge::Patience;
use crate::observation::Observation;
use crate::{CellReport, Judge, Status, Verdict};

/// The pause before the next look is this share of the steps so far, within the bounds below.
const PAUSE_SHARE: usize = 5;
const SHORTEST_PAUSE: usize = 2;
const LONGEST_PAUSE: usize = 64;
/// A run that ends after fewer steps than this is too short to fail for lack of evidence.
const SHORTEST_RUN: usize = 3;
/// A learning rate below this share of its highest does nothing. A cosine decay is there for 0.06% of its steps.
const IDLE_SHARE: f64 = 1e-6;
/// A schedule may idle for one in this many steps, at its end or between two cycles.
const IDLE_STEPS: usize = 10;

/// A [`Judge`] of a run that cannot be repeated. After each step call [`observe`](Self::observe), and then
/// [`advance`](Self::advance).
#[derive(Clone, Debug)]
pub struct LiveJudge {
    judge: Judge,
    id: String,
    patience: usize,
    steps: usize,
    /// Those of the steps that were taken before it began to watch.
    earlier_steps: usize,
    phase: Phase,
    watched: HashSet<String>,
    highest_rate: f64,
    /// The last step but the first whose rate was above all before it.
    last_rise: Option<usize>,
    /// The last steps in a row whose rate did nothing.
    idle_steps: usize,
    told: Option<Told>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Phase {
    Looking,
    LookIsOver,
    PausedUntil(usize),
    /// Something is not finite. It will spread, which is no news.
    Broken,
}

/// What the last report said.
#[derive(Clone, Debug)]
struct Told {
    findings: usize,
    updated: usize,
    unchecked: Vec<String>,
}

impl LiveJudge {
    /// Begins the first look. A parameter may wait `patience` steps for a gradient or an update, and twice as long
    /// once it has trained. The reports have this `id`.
    pub fn new(mut judge: Judge, id: &str, patience: usize) -> Self {
        judge.set_patience(Patience { at_first: patience, later: patience.saturating_mul(2) });
        judge.run_facts().is_under_way = true;
        Self {
            watched: judge.begin_look().into_iter().collect(),
            judge,
            id: id.to_owned(),
            patience,
            steps: 0,
            earlier_steps: 0,
            phase: Phase::Looking,
            highest_rate: 0.0,
            last_rise: None,
            idle_steps: 0,
            told: None,
        }
    }

    /// Says that the run has taken these `steps` already, at rates up to `highest_rate`.
    pub fn resuming(mut self, steps: usize, highest_rate: f64) -> Self {
        self.judge.run_facts().is_resumed = steps > 0;
        Self { steps, earlier_steps: steps, highest_rate, ..self }
    }

    /// The judge, to tell it facts.
    pub fn judge(&mut self) -> &mut Judge {
        &mut self.judge
    }

    /// The steps so far.
    pub fn steps(&self) -> usize {
        self.steps
    }

    /// Whether the next step is to be measured.
    pub fn is_looking(&self) -> bool {
        self.phase == Phase::Looking
    }

    /// Whether this parameter is to be measured in the next step.
    pub fn watches(&self, name: &str) -> bool {
        self.watched.contains(name)
    }

    /// Whether the step that was just observed has ended a look, so that facts that are costly to find are due.
    pub fn is_look_over(&self) -> bool {
        self.phase == Phase::LookIsOver
    }

    /// Ends the look with this step, or begins and ends one, since a fact has come up that needs no further evidence.
    pub fn end_look(&mut self) {
        self.phase = Phase::LookIsOver;
    }

    /// Says that the next step is part of a warm-up, even if its rate is no higher than the last.
    pub fn expect_rise(&mut self) {
        self.last_rise = Some(self.steps + 1);
    }

    /// Takes one step with its learning `rate`, and what was measured on the watched parameters.
    pub fn observe(&mut self, rate: f64, params: Vec<(String, Observation)>) {
        let was_negative = std::mem::replace(&mut self.judge.run_facts().has_negative_rate, rate < 0.0);
        self.steps += 1;
        if rate.abs() > self.highest_rate && self.steps > 1 {
            self.last_rise = Some(self.steps);
        }
        self.highest_rate = self.highest_rate.max(rate.abs());
        let is_idle = self.highest_rate > 0.0 && rate.abs() <= IDLE_SHARE * self.highest_rate;
        self.idle_steps = if is_idle { self.idle_steps + 1 } else { 0 };

        if self.is_looking() {
            // A second optimizer's step may have nothing new to show.
            let counts = !is_idle && (self.watched.is_empty() || !params.is_empty());
            self.judge.observe_live(self.steps, params, counts);
            self.narrow_the_look();
        } else if rate < 0.0 && !was_negative && self.phase != Phase::Broken {
            self.phase = Phase::PausedUntil(self.steps);
        }
        self.note_standstill(false);
    }

    fn narrow_the_look(&mut self) {
        let unsettled = self.judge.unsettled().unwrap_or_default();
        // With no rate to speak of, nothing that is awaited can come.
        if self.idle_steps > 1 || !unsettled.iter().any(|(_, is_worth_waiting)| *is_worth_waiting) {
            self.phase = Phase::LookIsOver;
        }
        let unsettled: HashSet<_> = unsettled.iter().map(|(param, _)| param.name.as_str()).collect();
        self.watched.retain(|name| unsettled.contains(name.as_str()));
    }

    fn note_standstill(&mut self, lacks_steps: bool) {
        let is_long = self.idle_steps >= self.patience.max(self.steps / IDLE_STEPS);
        if is_long && self.judge.run_facts().standstill.is_none() {
            let after = self.steps - self.idle_steps;
            self.judge.run_facts().standstill = Some(Standstill { after, lacks_steps });
            self.end_look();
        }
    }

    /// Goes on to the next step. It returns the first verdict, and after that a report whenever something new fails.
    pub fn advance(&mut self) -> Option<CellReport> {
        match self.phase {
            Phase::LookIsOver => {
                self.phase = Phase::PausedUntil(self.steps + self.pause());
                self.watched.clear();
                let report = self.news()?;
                if report.findings().iter().any(|finding| finding.kind() == Verdict::NonFinite) {
                    self.phase = Phase::Broken;
                }
                Some(report)
            }
            Phase::PausedUntil(step) if step <= self.steps => {
                (self.phase, self.watched) = (Phase::Looking, self.judge.begin_look().into_iter().collect());
                None
            }
            _ => None,
        }
    }

    fn pause(&self) -> usize {
        ((self.steps - self.earlier_steps) / PAUSE_SHARE).clamp(SHORTEST_PAUSE, LONGEST_PAUSE)
    }

    fn news(&mut self) -> Option<CellReport> {
        let findings = self.settle();
        let is_news = match &self.told {
            Some(told) => findings > told.findings,
            None => findings > 0 || !self.judge.awaits_any(),
        };
        if !is_news {
            return None;
        }
        let report = self.judge.report(&self.id);
        if report.status() == Status::Inconclusive
            && report.params_with(Verdict::Inert).len() < report.trainable()
        {
            return None;
        }
        self.told = Some(Told { findings, updated: report.updated(), unchecked: report.unchecked.clone() });
        Some(report)
    }

    fn settle(&mut self) -> usize {
        // Two optimizers that warm up take turns.
        self.judge.end_look(self.last_rise.is_some_and(|step| step + 1 >= self.steps))
    }

    /// Ends the run, in which the gradients of `steps_not_taken` more steps were computed after the last one.
    ///
    /// It returns nothing only if the last report was a pass, and there is nothing to add to it.
    pub fn finish(mut self, steps_not_taken: usize) -> Option<CellReport> {
        if self.steps > 0 && steps_not_taken > 0 {
            self.steps += steps_not_taken;
            self.idle_steps += steps_not_taken;
            self.note_standstill(true);
        }
        let shortest = SHORTEST_RUN.min(self.patience);
        let later = if self.judge.has_paused() { self.patience } else { shortest };
        self.judge.set_patience(Patience { at_first: shortest, later });
        self.judge.run_facts().is_under_way = false;
        self.settle();
        let report = self.judge.report(&self.id);
        let is_as_told = self
            .told
            .is_some_and(|told| told.updated == report.updated() && told.unchecked == report.unchecked);
        (report.status() != Status::Pass || !is_as_told).then_some(report)
    }
}

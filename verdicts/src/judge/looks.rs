//! What the judge keeps from one look at a live run to the next.

use super::record::{Patience, Record, Standing};
use super::{Judge, Ruling};
use crate::observation::{Observation, Signal, Stage};
use crate::rules::{Case, Need, Seen};
use crate::{Declared, Verdict};

/// How many steps are kept of a parameter that has not trained yet.
const KEPT_STEPS: usize = 128;

impl Judge {
    /// Takes in the step with this `number` of a live run. Only one that `counts` uses up patience.
    pub(crate) fn observe_live(&mut self, number: usize, params: Vec<(String, Observation)>, counts: bool) {
        for (name, observation) in params {
            let Some(place) = self.scope.place(&name) else { continue };
            let (record, seen) = (&mut self.records[place], Seen { stage: Stage::Live, number, observation });
            let is_staged = self.scope.params()[place].is_exempt(Verdict::Staged);
            if is_staged && seen.has_moved() && !record.history.iter().any(Seen::has_moved) {
                (record.history, record.waited) = (Vec::new(), 0);
            }
            if seen.is_real() && !record.history.iter().any(Seen::is_real) {
                record.waited = 0;
            }
            let is_later = matches!(record.standing, Standing::Trained(_));
            let steps = if is_later { &mut record.recent } else { &mut record.history };
            let follows = |signal| steps.last().is_some_and(|last| last.observation.signal == signal);
            if is_later {
                self.has_missed |= seen.is_real() && (follows(Signal::Absent) || follows(Signal::Zero));
            } else {
                self.has_missed |= seen.observation.signal == Signal::Absent && follows(Signal::Real);
            }
            let has_stood_still = steps.last().is_some_and(|last| last.is_real() && !last.has_moved());
            self.has_paused |= seen.has_moved() && (has_stood_still || follows(Signal::Absent));
            steps.push(seen);
        }
        for record in &mut self.records {
            record.waited += usize::from(counts);
        }
    }

    pub(crate) fn set_patience(&mut self, patience: Patience) {
        self.patience = Some(patience);
    }

    /// Whether a parameter has moved again after a step that passed it over, as when optimizers take turns.
    pub(crate) fn has_paused(&self) -> bool {
        self.has_paused
    }

    /// Whether some step has shown that this parameter trains, in a look that has ended.
    pub fn has_trained(&self, name: &str) -> bool {
        let standing = self.scope.place(name).map(|place| &self.records[place].standing);
        matches!(standing, Some(Standing::Trained(_)))
    }

    /// Forgets the last look at the parameters that train, and returns those that are to be watched.
    pub(crate) fn begin_look(&mut self) -> Vec<String> {
        let mut watched = Vec::new();
        for (param, record) in self.scope.params().iter().zip(&mut self.records) {
            match record.standing {
                Standing::Failed(_) => continue,
                Standing::Trained(_) => {
                    (record.recent, record.waited) = (Vec::new(), 0);
                    (record.facts.is_kept, record.facts.is_passed_over) = (None, false);
                }
                Standing::Open => {
                    let old = record.history.len().saturating_sub(KEPT_STEPS);
                    record.history.drain(..old);
                }
            }
            if param.is_expected {
                watched.push(param.name.clone());
            }
        }
        watched
    }

    /// The tensors that evidence is missing for, each with whether it is worth another step. None if one is broken.
    pub(crate) fn unsettled(&self) -> Option<Vec<(&Declared, bool)>> {
        let mut unsettled = Vec::new();
        for ((case, ruling), record) in self.rulings().zip(&self.records) {
            let is_broken = ruling.failure.as_ref().is_some_and(|own| own.verdict == Verdict::NonFinite);
            if is_broken && !matches!(record.standing, Standing::Failed(_)) {
                return None;
            }
            let mut needs = ruling.needs.iter().filter(|&&need| need != Need::Redraws).peekable();
            if needs.peek().is_some() {
                let is_worth_waiting =
                    needs.any(|&need| record.is_early(self.patience, need, case.is_routed));
                unsettled.push((case.param, is_worth_waiting));
            }
        }
        Some(unsettled)
    }

    /// Makes the failures last, and settles the parameters that have trained. It returns how many findings there are.
    pub(crate) fn end_look(&mut self, is_warming_up: bool) -> usize {
        self.is_warming_up = is_warming_up;
        let standing = |((case, ruling), record): ((Case<'_>, Ruling), &Record)| {
            let is_settled = matches!(record.standing, Standing::Open)
                && !(ruling.is_unjudged || ruling.is_excused)
                && case.sound_verdict().0.has_trained();
            match ruling.failure {
                Some(failure) => Some(Standing::Failed(failure)),
                None => is_settled.then_some(Standing::Trained(ruling.unchecked)),
            }
        };
        let standings: Vec<_> = self.rulings().zip(&self.records).map(standing).collect();
        for (record, standing) in self.records.iter_mut().zip(standings) {
            if let Some(standing) = standing {
                record.standing = standing;
            }
        }
        let failed = self.records.iter().filter(|record| matches!(record.standing, Standing::Failed(_)));
        failed.count() + self.findings_of_run().len()
    }

    /// Whether a parameter has no verdict yet, though it is not declared to wait.
    pub(crate) fn awaits_any(&self) -> bool {
        let may_wait =
            |param: &Declared| param.is_exempt(Verdict::Staged) || param.is_exempt(Verdict::Conditional);
        self.rulings().any(|(case, ruling)| ruling.is_unjudged && !may_wait(case.param))
    }
}

//! Keeps what was observed, puts it to the rules, and draws up the report.

mod looks;
mod record;

use std::collections::{BTreeMap, HashSet};

pub(crate) use record::Patience;
use record::{Record, Standing};

use crate::facts::{Facts, RunFacts};
use crate::names::grouped;
use crate::observation::{Signal, Stage, StepObservation};
use crate::report::{LeftOut, Measures, ParamReport};
use crate::rules::{self, Answer, Case, Failure, Need, Seen};
use crate::scope::Excuse;
use crate::{Cause, CellReport, Declared, Finding, Role, Scope, Verdict};

/// Gives each parameter a verdict from what observers show it. A pass needs evidence: a parameter counts as trained
/// only if some step shows that its own gradient moved it. One that no step was observed for is named as not checked.
#[derive(Clone, Debug)]
pub struct Judge {
    scope: Scope,
    /// In the order of the scope.
    records: Vec<Record>,
    /// Without their parameters.
    steps: Vec<StepObservation>,
    run: RunFacts,
    /// Whether a step has missed a parameter that an earlier one reached.
    has_missed: bool,
    has_paused: bool,
    is_warming_up: bool,
    /// Only for a live run.
    patience: Option<Patience>,
    causes: Vec<(Verdict, Cause)>,
    unchecked: Vec<String>,
}

/// What the rules make of one tensor together.
#[derive(Default)]
struct Ruling {
    failure: Option<Failure>,
    /// Whether no further evidence can lift the failure.
    is_final: bool,
    needs: Vec<Need>,
    /// Whether it may still turn out either way.
    is_unjudged: bool,
    /// Whether it would fail, had it been watched for longer.
    is_excused: bool,
    unchecked: Vec<&'static str>,
}

impl Judge {
    /// A judge that has seen nothing.
    pub fn new(scope: Scope) -> Self {
        Self {
            records: vec![Record::default(); scope.params().len()],
            scope,
            steps: Vec::new(),
            run: RunFacts::default(),
            has_missed: false,
            has_paused: false,
            is_warming_up: false,
            patience: None,
            causes: Vec::new(),
            unchecked: Vec::new(),
        }
    }

    /// What is declared.
    pub fn scope(&self) -> &Scope {
        &self.scope
    }

    /// Takes in one step. Names that the scope lacks are ignored.
    pub fn observe(&mut self, mut step: StepObservation) {
        let number = 1 + self.steps.iter().filter(|earlier| earlier.stage == step.stage).count();
        for (name, observation) in std::mem::take(&mut step.params) {
            let Some(place) = self.scope.place(&name) else { continue };
            let history = &mut self.records[place].history;
            let is_ordinary = !matches!(step.stage, Stage::Condition(_));
            if is_ordinary && observation.signal == Signal::Absent {
                self.has_missed |= history.iter().any(|seen| seen.observation.signal == Signal::Real);
            }
            history.push(Seen { stage: step.stage.clone(), number, observation });
        }
        self.steps.push(step);
    }

    /// Adds to what is known about one tensor apart from the steps.
    pub fn learn(&mut self, name: &str, learn: impl FnOnce(&mut Facts)) {
        if let Some(place) = self.scope.place(name) {
            learn(&mut self.records[place].facts);
        }
    }

    /// What is known about one tensor apart from the steps.
    pub fn facts(&self, name: &str) -> Option<&Facts> {
        self.scope.place(name).map(|place| &self.records[place].facts)
    }

    /// What is known about the whole run, to read or to add to.
    pub fn run_facts(&mut self) -> &mut RunFacts {
        &mut self.run
    }

    /// Says why some parameters have failed with this verdict, in the place of its usual cause.
    pub fn explain(&mut self, verdict: Verdict, cause: Cause) {
        if !cause.params().is_empty() {
            self.causes.push((verdict, cause));
        }
    }

    /// Names something that a pass does not prove.
    pub fn leave_unchecked(&mut self, what: impl ToString) {
        let what = what.to_string();
        if !self.unchecked.contains(&what) {
            self.unchecked.push(what);
        }
    }

    /// Whether batches differ in what they reach, as with routed experts or layers that are dropped at random.
    pub fn is_routed(&self) -> bool {
        let varies = |(param, record): (&Declared, &Record)| {
            !param.is_vector() && (1..record.facts.batches).contains(&record.facts.hits)
        };
        self.has_missed
            || self.run.has_missed_an_expert
            || self.scope.params().iter().zip(&self.records).any(varies)
    }

    /// The parameters for which evidence of this kind could still change the verdict, in field order.
    pub fn pending(&self, need: Need) -> Vec<&str> {
        let waiting = self.rulings().filter(|(_, ruling)| ruling.needs.contains(&need));
        waiting.map(|(case, _)| case.param.name.as_str()).collect()
    }

    /// The parameters that should train and have not failed for good, in field order.
    pub fn open(&self) -> Vec<&str> {
        let open = self.rulings().filter(|(case, ruling)| case.param.is_expected && !ruling.is_final);
        open.map(|(case, _)| case.param.name.as_str()).collect()
    }

    /// The parameters with this sound verdict if no more evidence comes, in field order.
    pub fn passing_as(&self, verdict: Verdict) -> Vec<&str> {
        let sound = self.rulings().filter(|(_, ruling)| ruling.failure.is_none());
        let chosen = sound.filter(|(case, _)| case.sound_verdict().0 == verdict);
        chosen.map(|(case, _)| case.param.name.as_str()).collect()
    }

    /// The parameters whose gradients have been rounding noise and never more.
    pub fn known_noise(&self) -> Vec<&str> {
        let best = |record: &Record| record.history.iter().map(|seen| seen.observation.signal).max();
        let all = self.scope.params().iter().zip(&self.records);
        all.filter(|(_, record)| best(record) == Some(Signal::Noise))
            .map(|(param, _)| param.name.as_str())
            .collect()
    }

    /// The tensors that fail if no more evidence comes, in field order.
    pub fn failures(&self) -> Vec<(&str, Failure)> {
        self.rulings()
            .filter_map(|(case, ruling)| Some((case.param.name.as_str(), ruling.failure?)))
            .collect()
    }

    /// The failures of the whole run.
    pub fn findings_of_run(&self) -> Vec<Finding> {
        rules::of_run(&self.steps, &self.run)
    }

    /// Whether nothing fails if no more evidence comes.
    pub fn is_clean(&self) -> bool {
        self.findings_of_run().is_empty() && self.failures().is_empty()
    }

    /// The verdicts as they stand, for the cell with this `id`.
    pub fn report(&self, id: impl ToString) -> CellReport {
        let (mut params, mut failures) = (Vec::new(), BTreeMap::<_, Vec<_>>::new());
        let (mut unchecked, mut left_out) = (BTreeMap::<_, Vec<_>>::new(), Vec::new());
        for (case, ruling) in self.rulings() {
            let name = case.param.name.as_str();
            for what in ruling.unchecked {
                unchecked.entry(what).or_default().push(name);
            }
            let mut report = param_report(&case);
            let has_trained = report.verdict.has_trained() && !ruling.is_unjudged;
            if self.patience.is_some() && case.param.is_expected && ruling.failure.is_none() && !has_trained {
                left_out.push((why_left_out(&case, ruling.is_unjudged), name.to_owned()));
            }
            if let Some(mut failure) = ruling.failure {
                (report.verdict, report.step) = (failure.verdict, None);
                report.dead = std::mem::take(&mut failure.dead);
                failures.entry(failure.verdict).or_default().push((name, failure));
            } else if ruling.is_unjudged || case.param.role == Role::Buffer {
                continue;
            }
            params.push(report);
        }

        let mut findings = self.findings_of_run();
        findings.extend(failures.into_iter().map(|(verdict, failed)| self.finding(verdict, &failed)));
        let mut report = CellReport::new(id, self.scope.expected().count(), params, findings);
        report.exemptions = self.scope.exemptions.clone();
        report.exemptions.retain(|exemption| !exemption.params.is_empty());
        for (reason, params) in grouped(left_out, |(reason, _)| reason.clone()) {
            report
                .left_out
                .push(LeftOut { reason, params: params.into_iter().map(|(_, name)| name).collect() });
        }
        report.unchecked = self.unchecked.clone();
        for (what, names) in unchecked {
            report.unchecked.push(format!("{what}: {}, first `{}`", names.len(), names[0]));
        }
        report
    }

    fn finding(&self, verdict: Verdict, failed: &[(&str, Failure)]) -> Finding {
        let mut finding = Finding::of_cell(verdict, &failed[0].1.detail);
        finding.params = failed.iter().map(|(name, _)| (*name).to_owned()).collect();
        for (_, cause) in self.causes.iter().filter(|(own, _)| *own == verdict) {
            finding.causes.push(cause.clone());
        }
        if let Some(kind) = failed.iter().find_map(|(_, failure)| failure.exemption) {
            let meant = failed.iter().filter(|(_, failure)| failure.exemption == Some(kind));
            let meant: Vec<_> = meant.map(|(name, _)| *name).collect();
            // These two exemptions do an inert tensor no harm, so a module may be named that has one.
            let covers_inert = matches!(kind, Verdict::Masked | Verdict::Surrogate);
            let inert = if covers_inert { self.passing_as(Verdict::Inert) } else { Vec::new() };
            let inert: HashSet<_> = inert.into_iter().collect();
            let peers = self.scope.params().iter().filter(|param| {
                (param.is_expected || kind == Verdict::Averaged) && !inert.contains(param.name.as_str())
            });
            finding.exemption =
                rules::exemptions::line(kind, &meant, peers.map(|param| param.name.as_str())).map(Into::into);
        }
        finding
    }

    fn rulings(&self) -> impl Iterator<Item = (Case<'_>, Ruling)> {
        let is_routed = self.is_routed();
        let idle = rules::exemptions::idle(&self.scope, |place| &self.records[place].facts);
        self.scope.params().iter().zip(&self.records).map(move |(param, record)| {
            let case = Case {
                param,
                history: &record.history,
                recent: &record.recent,
                has_trained: matches!(record.standing, Standing::Trained(_)),
                facts: &record.facts,
                run: &self.run,
                is_routed,
                is_frozen: !param.is_expected && self.scope.is_frozen(&param.name),
                idle_exemption: idle.get(param.name.as_str()).copied(),
            };
            let ruling = self.rule_on(&case, record);
            (case, ruling)
        })
    }

    /// A failure that is certain goes before one for lack of evidence, and otherwise the first rule's.
    fn rule_on(&self, case: &Case<'_>, record: &Record) -> Ruling {
        let mut ruling = Ruling::default();
        match &record.standing {
            Standing::Open => {}
            Standing::Trained(unchecked) => ruling.unchecked.clone_from(unchecked),
            Standing::Failed(failure) => {
                return Ruling { failure: Some(failure.clone()), is_final: true, ..ruling };
            }
        }
        for rule in rules::of_param(case) {
            match rule(case) {
                Answer::Pass => {}
                Answer::Fail(failure) => {
                    return Ruling { failure: Some(failure), is_final: true, ..Ruling::default() };
                }
                Answer::Postponed => {
                    ruling.is_unjudged = true;
                    break;
                }
                Answer::NotChecked(what) => ruling.unchecked.push(what),
                Answer::Undecided(need, what) => {
                    ruling.needs.push(need);
                    ruling.unchecked.extend(what);
                }
                Answer::Unjudged(need) => {
                    ruling.needs.push(need);
                    ruling.is_unjudged = true;
                }
                Answer::Suspect(need, failure) => {
                    ruling.needs.push(need);
                    let is_warming_up = self.is_warming_up && failure.may_be_warming_up;
                    if !is_warming_up && !record.is_early(self.patience, need, case.is_routed) {
                        ruling.failure.get_or_insert(failure);
                        continue;
                    }
                    ruling.is_excused = true;
                    if matches!(need, Need::Gradient | Need::Steps)
                        && case.param.is_expected
                        && !case.has_trained
                    {
                        ruling.is_unjudged = true;
                    } else {
                        ruling
                            .unchecked
                            .push("the tensors that were watched too briefly to judge all of them");
                    }
                }
            }
        }
        if ruling.failure.is_some() {
            ruling.unchecked.clear();
        } else if ruling.is_unjudged {
            ruling.unchecked = vec!["the tensors that may move later"];
        }
        ruling
    }
}

/// The entry of a tensor that breaks no rule.
fn param_report(case: &Case<'_>) -> ParamReport {
    let (verdict, step) = case.sound_verdict();
    let judged = || case.history.iter().filter(|seen| matches!(seen.stage, Stage::Primed | Stage::Live));
    let telling = judged().find(|seen| seen.has_moved()).or_else(|| judged().next());
    ParamReport {
        name: case.param.name.clone(),
        verdict,
        step,
        measures: telling.map(|seen| Measures::of(&seen.observation)).unwrap_or_default(),
        dead: Vec::new(),
        unseen_rows: rules::slices::unseen_rows(case),
        terms: case.facts.terms.clone(),
    }
}

/// Why a parameter of a live run that has not trained is no finding.
fn why_left_out(case: &Case<'_>, is_unjudged: bool) -> String {
    let declared = [Verdict::Inert, Verdict::Staged, Verdict::Conditional];
    let exemption = case.param.exemptions.iter().find(|own| declared.contains(&own.verdict));
    match exemption {
        Some(Excuse { verdict, reason }) => format!("they are declared {verdict} ({reason})"),
        None if is_unjudged => "the steps have been too few or too small to judge them".to_owned(),
        None => "their gradient is only rounding noise, as that of a bias that cancels is".to_owned(),
    }
}

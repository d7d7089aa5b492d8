//! The parameters that step together, as those of one optimizer do, with a judge of their own.

use std::collections::{BTreeSet, HashMap};

use gradzoo_verdicts::facts::{Facts, Standstill, Withheld};
use gradzoo_verdicts::measure::roles::{self, Field, Owner};
use gradzoo_verdicts::measure::{Pass, Steps, Values};
use gradzoo_verdicts::observation::{Observation, Signal};
use gradzoo_verdicts::{CellReport, Judge, LiveJudge, Param, Verdict};
use pyo3::prelude::*;

use crate::advice::Hint;
use crate::cell::Cell;
use crate::member::{MASK_STEPS, Member};
use crate::options::Options;
use crate::tensor::{Meter, Tensor};

/// A loss scale that has halved this often in a row is not what makes the gradients overflow.
const MOST_SKIPS: usize = 40;
/// In a run that ends before any step is taken, these are enough.
const FEWEST_SKIPS: usize = 3;
/// A run fails that ends with at least so many steps that did nothing, if those are most of it.
const IDLE_AT_THE_END: usize = 16;
/// So few values may be put back at a bound that they are clamped to, as CLIP's temperature is.
const FEW_ELEMENTS: usize = 4;

#[pyclass]
pub struct Part {
    steps: Steps,
    members: Vec<Member>,
    /// Of the step that is under way, for each member.
    rates: Vec<f64>,
    /// The members whose gradient was not finite in that step, or in the last one that was skipped.
    overflowed: Vec<usize>,
    skips: usize,
    /// The last steps in a row whose rates were all zero.
    idle_steps: usize,
    /// The last report that the judge has given.
    told: Option<CellReport>,
}

/// A tensor's name and shape, the kind of its layer, and the tensor.
type Described = (String, Vec<usize>, String, Py<PyAny>);

#[pymethods]
impl Part {
    #[new]
    fn new(options: &Options, tensors: Vec<Described>) -> PyResult<Self> {
        let fields =
            tensors.iter().map(|(name, shape, layer, _)| Field { name, shape, owner: owner_of(layer) });
        let roles = roles::of(&Vec::from_iter(fields));
        let params = tensors.iter().map(|(name, shape, ..)| Param::new(name, shape, roles[name.as_str()]));
        let mut judge = options.judge(params.collect(), true, BTreeSet::new())?;
        judge.leave_unchecked("the values of the gradients, and the steps between looks");
        let mut steps = Steps::new(LiveJudge::new(judge, "part", options.patience), 0.0);
        // Neither autocast nor TF32 shows in a weight or in its gradient.
        steps.expect_coarse_arithmetic();
        Ok(Self {
            steps,
            members: tensors.into_iter().map(|(name, .., weight)| Member::new(name, weight)).collect(),
            rates: Vec::new(),
            overflowed: Vec::new(),
            skips: 0,
            idle_steps: 0,
            told: None,
        })
    }

    /// Whether the coming step is measured.
    fn is_looking(&self) -> bool {
        self.steps.live.is_looking()
    }

    fn before_backward(&mut self, py: Python<'_>) -> PyResult<()> {
        Meter::with(py, |meter| self.watched().for_each(|member| member.before_backward(meter)))
    }

    /// `unhooked` has, by name, the gradients that the script's own hooks have been given.
    fn after_backward(&mut self, py: Python<'_>, unhooked: HashMap<String, Py<PyAny>>) -> PyResult<()> {
        Meter::with(py, |meter| {
            self.watched().for_each(|member| member.after_backward(meter, unhooked.get(&member.name)));
        })
    }

    /// Takes each member's learning rate, and whether it is meant to climb.
    fn before_step(&mut self, py: Python<'_>, rates: Vec<f64>, climbs: Vec<bool>) -> PyResult<()> {
        self.rates = rates;
        Meter::with(py, |meter| {
            if self.is_looking() {
                self.see(meter, &climbs);
            }
            if self.is_looking() || self.steps.live.steps() <= 2 * MASK_STEPS {
                for member in &mut self.members {
                    let (name, weight) = (member.name.clone(), meter.tensor(&member.weight));
                    self.steps.live.judge().learn(&name, |facts| member.follow_mask(&weight, facts));
                }
            }
        })
    }

    /// Ends the step, and says whether something new has failed.
    ///
    /// An optimizer that `searches` along a line may take a tensor uphill, and rests once it has converged.
    fn after_step(&mut self, py: Python<'_>, searches: bool) -> PyResult<bool> {
        let mut params = Vec::new();
        if self.is_looking() {
            params = Meter::with(py, |meter| self.observe(meter, searches))?;
        }
        let rate = self.rates.iter().copied().fold(0.0, f64::max);
        (self.skips, self.idle_steps) = (0, if rate == 0.0 { self.idle_steps + 1 } else { 0 });
        self.steps.live.observe(rate, params);
        Ok(self.advance())
    }

    /// Takes a step that a loss scaler has skipped, and says whether that is one too many.
    fn skip(&mut self, py: Python<'_>) -> PyResult<bool> {
        let is_broken = |meter: &Meter<'_>, own: &Member| {
            meter.tensor(&own.weight).gradient().is_some_and(|own| !own.is_finite())
        };
        self.overflowed = Meter::with(py, |meter| {
            (0..self.members.len()).filter(|&index| is_broken(meter, &self.members[index])).collect()
        })?;
        self.members.iter_mut().for_each(Member::forget_the_step);
        self.skips += 1;
        if self.skips != MOST_SKIPS {
            return Ok(false);
        }
        self.fail_for_skips();
        Ok(self.advance())
    }

    /// The names of the members that no gradient has reached in any step so far.
    fn unreached(&mut self) -> Vec<String> {
        let judge = &*self.steps.live.judge();
        let is_unreached =
            |name: &&String| judge.facts(name).is_some_and(|own| own.batches > 0 && own.hits == 0);
        self.members.iter().map(|member| &member.name).filter(is_unreached).cloned().collect()
    }

    /// The names of the members that have failed for want of a gradient or a rate, and have both in this step.
    fn woken(&mut self, py: Python<'_>) -> PyResult<Vec<String>> {
        let Some(told) = self.told.as_ref().filter(|_| self.steps.live.is_looking()) else {
            return Ok(Vec::new());
        };
        let judge = &*self.steps.live.judge();
        let starved = [Verdict::NoGradient, Verdict::ZeroGradient, Verdict::DecayOnly]
            .map(|kind| told.params_with(kind));
        let mut failed = told.params_with(Verdict::NotApplied);
        failed.retain(|name| judge.facts(name).is_some_and(|facts| facts.withheld.is_some()));
        let failed = BTreeSet::from_iter(failed.into_iter().chain(starved.into_iter().flatten()));
        Meter::with(py, |meter| {
            let has_gradient =
                |own: &Member| meter.tensor(&own.weight).gradient().is_some_and(|own| own.norm() > 0.0);
            let members = self.members.iter().zip(&self.rates);
            let woken = members
                .filter(|&(own, &rate)| rate > 0.0 && failed.contains(&*own.name) && has_gradient(own));
            woken.map(|(member, _)| member.name.clone()).collect()
        })
    }

    /// The verdicts so far.
    fn cell(&mut self) -> Cell {
        let report = self.steps.live.judge().report("part");
        self.with_hints(report)
    }

    /// The verdicts at the end of the run, which `is_abandoned` if its backward passes went on for long without steps.
    fn finish(&mut self, py: Python<'_>, is_abandoned: bool) -> PyResult<Cell> {
        let steps = self.steps.live.steps();
        if self.skips >= if steps == 0 { FEWEST_SKIPS } else { IDLE_AT_THE_END.max(steps) } {
            self.fail_for_skips();
        } else if is_abandoned || self.idle_steps >= IDLE_AT_THE_END.max(steps / 2) {
            let after = if is_abandoned { steps } else { steps - self.idle_steps };
            self.steps
                .live
                .judge()
                .run_facts()
                .standstill
                .get_or_insert(Standstill { after, lacks_steps: is_abandoned });
        }
        Meter::with(py, |meter| {
            self.members
                .iter()
                .for_each(|member| self.steps.see_last(&member.name, &meter.tensor(&member.weight)));
        })?;
        let report = self.steps.live.clone().finish(0).or_else(|| self.told.clone());
        Ok(self.with_hints(report.expect("a judge that has nothing to add has given a report")))
    }
}

impl Part {
    fn watched(&mut self) -> impl Iterator<Item = &mut Member> {
        self.members.iter_mut().filter(|member| self.steps.live.watches(&member.name))
    }

    fn learn(&mut self, index: usize, learn: impl FnOnce(&mut Member, &mut Facts)) {
        let (name, member) = (self.members[index].name.clone(), &mut self.members[index]);
        self.steps.live.judge().learn(&name, |facts| learn(member, facts));
    }

    /// Shows the judge the weights and the gradients that the optimizer is about to get.
    fn see(&mut self, meter: &Meter<'_>, climbs: &[bool]) {
        let weights: Vec<_> = self.members.iter().map(|member| meter.tensor(&member.weight)).collect();
        let names: Vec<_> = self.members.iter().map(|member| member.name.clone()).collect();
        let mut passes = Vec::new();
        self.overflowed.clear();
        for (index, (name, weight)) in names.iter().zip(&weights).enumerate() {
            let gradient = weight.gradient().map(|own| own.negated_if(climbs[index]));
            let (norm, rate) = (gradient.as_ref().map(Tensor::norm), self.rates[index]);
            if !self.steps.expects(name) {
                self.learn(index, |_, facts| facts.was_reached |= norm.is_some_and(|norm| norm != 0.0));
                continue;
            }
            if self.steps.live.watches(name) {
                self.learn(index, |member, facts| member.before_step(weight, norm, rate, facts));
            }
            let pass = Pass { name, weight, gradient: gradient.zip(norm) };
            if pass.has_overflowed() {
                self.overflowed.push(index);
            } else if !self.members[index].is_paused {
                self.steps.begin(name, weight);
                passes.push(pass);
            }
        }
        self.steps.see(&passes);
    }

    fn observe(&mut self, meter: &Meter<'_>, searches: bool) -> Vec<(String, Observation)> {
        let mut params = Vec::new();
        for index in 0..self.members.len() {
            let (name, weight) =
                (self.members[index].name.clone(), meter.tensor(&self.members[index].weight));
            if !self.steps.live.watches(&name) {
                continue;
            }
            let observation = if self.overflowed.contains(&index) {
                // The script may have seen to it that the step does no harm.
                (!weight.is_finite()).then(overflow)
            } else if self.members[index].is_paused {
                None
            } else {
                self.steps.end(&name, &weight, self.rates[index])
            };
            let update = observation.as_ref().and_then(|own| own.update);
            let has_changed = update.is_some_and(|update| update.has_changed);
            let share = self.steps.moved_share(&name).filter(|_| has_changed && weight.float().is_half());
            let place = self.steps.last_places(&name).first().copied();
            let shape = self.steps.live.judge().scope().get(&name).map(|param| &param.shape);
            let may_be_clamped = shape.is_some_and(|shape| shape.iter().product::<usize>() < FEW_ELEMENTS);
            self.learn(index, |member, facts| {
                member.after_step(&weight, place, facts);
                facts.is_kept = facts.is_kept.max(may_be_clamped.then_some(true));
                let (largest, steps) = facts.moved_share.unwrap_or_default();
                facts.moved_share = share.map(|share| (share.max(largest), steps + 1)).or(facts.moved_share);
            });
            let Some(mut observation) = observation else { continue };
            if let Some(update) = observation.update.as_mut().filter(|_| searches) {
                (update.agreement, update.agreement_of_change, update.agreement_of_turn) = (None, None, None);
                if !has_changed && self.steps.live.judge().has_trained(&name) {
                    continue;
                }
            }
            params.push((name, observation));
        }
        params
    }

    fn advance(&mut self) -> bool {
        let report = self.steps.advance();
        for member in self.members.iter_mut().filter(|member| !self.steps.live.watches(&member.name)) {
            member.forget_the_step();
        }
        let has_failed = report.as_ref().is_some_and(|report| !report.findings().is_empty());
        self.told = report.or(self.told.take());
        has_failed
    }

    fn fail_for_skips(&mut self) {
        for index in 0..self.members.len() {
            self.learn(index, |_, facts| facts.withheld = Some(Withheld::Skipped));
        }
        let broken = self.overflowed.iter().map(|&index| (self.members[index].name.clone(), overflow()));
        self.steps.live.observe(0.0, broken.collect());
        self.steps.live.end_look();
    }

    fn with_hints(&mut self, report: CellReport) -> Cell {
        let judge: &Judge = self.steps.live.judge();
        let hint = |member: &Member| {
            Some((member.name.clone(), Hint::of(judge.facts(&member.name)?, member.is_masked)?))
        };
        Cell { report, hints: self.members.iter().filter_map(hint).collect() }
    }
}

fn overflow() -> Observation {
    Observation { signal: Signal::NonFinite, ..Observation::default() }
}

fn owner_of(layer: &str) -> Owner {
    match layer {
        "embedding" => Owner::Embedding,
        "linear" => Owner::Linear { input_axis: 1 },
        "transposed linear" => Owner::Linear { input_axis: 0 },
        "convolution" => Owner::Convolution { input_axis: 1 },
        "transposed convolution" => Owner::Convolution { input_axis: 0 },
        _ => Owner::Unknown,
    }
}

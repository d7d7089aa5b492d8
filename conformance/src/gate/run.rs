//! The steps from one start: each is taken by the ranks and by the reference, and shown to the judge.

use std::collections::{BTreeSet, HashMap};

use gradzoo_checkpointing::disable;
use gradzoo_ops::{AnyTensor, Precision, params, stats};
use gradzoo_training::{TrainError, Trainer};
use gradzoo_verdicts::facts::BlockRuns;
use gradzoo_verdicts::observation::{
    Agreement, Comparison, Effect, LocalGradient, Observation, ReferenceLoss, Signal, Stage, StepObservation,
    Update,
};
use gradzoo_verdicts::{Judge, Role, Verdict};

use super::Stop;
use super::context::{Context, Plan, set_aside};
use super::known::StepKey;
use super::ranks::{self, RankView};
use super::recomputation::Counter;
use super::reference::{Inert, Reference};
use super::replicas::Replicas;
use crate::tensors::{self, Fingerprints, some_values};
use crate::{Checkpointing, Subject};

pub(super) struct Run<'a, S: Subject> {
    pub(super) context: Context<'a, S>,
    replicas: Replicas<'a, S>,
    /// In half precision, the tensors that get only noise.
    inert: Option<&'a BTreeSet<String>>,
    /// At the start, of all that is not expected to train.
    resting: Fingerprints,
}

/// A weight before a step.
struct Before {
    weight: AnyTensor,
    /// The fingerprint that it would have after the step, were its gradient zero.
    coasting: u128,
    /// Some of its values in that case, if the optimizer has no momentum yet.
    coasting_values: Option<Vec<f64>>,
    /// The fingerprint of the trainer's EMA of it.
    average: Option<u128>,
}

impl<'a, S: Subject> Run<'a, S> {
    pub(super) fn start(
        context: Context<'a, S>,
        model: &S::Model,
        inert: Option<&'a BTreeSet<String>>,
    ) -> Result<Self, Stop> {
        let replicas = Replicas::start(context, model)?;
        Ok(Self { context, replicas, inert, resting: tensors::resting(model, context.scope) })
    }

    /// Rank 0's.
    pub(super) fn trainer(&self) -> &Trainer<S::Model> {
        self.replicas.first()
    }

    pub(super) fn set_learning_rate(&mut self, learning_rate: f64) {
        self.replicas.set_learning_rate(learning_rate);
    }

    pub(super) fn step(&mut self, stage: Stage, plan: &Plan, judge: &mut Judge) -> Result<(), Stop> {
        let (number, model) = (self.trainer().steps(), self.plain_model());
        if self.context.cell.checkpointing == Checkpointing::Block {
            set_aside(&model);
        }
        let mut weights = self.weights();
        let open = judge.open().into_iter().filter_map(|name| weights.remove_entry(name));
        let is_first = number == 0 && stage == Stage::Primed;
        let before: Vec<_> =
            open.map(|(name, weight)| (self.before(&name, weight, is_first), name)).collect();

        let views = self.replicas.step(plan)?;
        let mut reference = self.reference(model, number, plan, &views, judge)?;
        self.context.trace.with(|traces| {
            traces.losses.extend([views[0].loss, reference.loss()]);
            if self.context.cell.precision == Precision::F16 {
                traces.skipped_steps = traces.skipped_steps.max(Some(views[0].skipped_steps));
            }
        });

        let (mut step, after) = (StepObservation::new(stage), self.weights());
        for (before, name) in before {
            let mut observation =
                gradient_in(&name, &views, &mut reference, self.context.tolerances().gradient)?;
            observation.update = Some(self.update(&name, &before, &after[&name], &views[0], &step.stage));
            if step.stage == Stage::Primed {
                judge.learn(&name, |facts| {
                    facts.batches += reference.micro_batches();
                    facts.hits += reference.gradient(&name).map_or(0, |gradient| gradient.hits);
                });
            }
            if let Some(gradient) =
                views[0].averaged.get(&name).filter(|_| observation.signal == Signal::Real)
            {
                tensors::show_reach(judge, &name, gradient, self.context.tolerances().slice_share());
            }
            step.params.push((name, observation));
        }
        step.ranks = ranks::observations(&views, self.context.cell, self.context.tolerances().repeat);
        let rounding = self.context.tolerances().forward * reference.loss_size();
        step.reference = Some(ReferenceLoss { loss: reference.loss(), rounding });
        judge.observe(step);
        Ok(())
    }

    /// Shows `judge` what has become of all that should not train, and returns how the blocks ran.
    pub(super) fn finish(self, judge: &mut Judge) -> Result<Vec<BlockRuns>, Stop> {
        let ranks = self.replicas.finish()?;
        for (name, first) in &self.resting {
            let now = |rank: usize| ranks[rank].resting.get(name);
            let is_averaged =
                self.context.scope.get(name).is_some_and(|own| own.is_exempt(Verdict::Averaged));
            judge.learn(name, |facts| {
                let has_changed = (0..ranks.len()).any(|rank| now(rank) != Some(first));
                // What a loop of the user's does to an average is out of the gate's sight.
                if has_changed || !is_averaged {
                    facts.has_changed = facts.has_changed.max(Some(has_changed));
                }
                facts.differs_on_rank =
                    facts.differs_on_rank.or((1..ranks.len()).find(|&rank| now(rank) != now(0)));
            });
        }
        Ok(ranks.into_iter().flat_map(|remains| remains.blocks).collect())
    }

    /// Finishes, and goes on from the same weights with the other data that `label` names.
    pub(super) fn restart(self, label: &str, judge: &mut Judge) -> Result<(Self, Vec<BlockRuns>), Stop> {
        let (context, inert) = (self.context.with_other_data(label), self.inert);
        let (model, learning_rate) = (self.trainer().model().clone(), self.trainer().learning_rate());
        let blocks = self.finish(judge)?;
        let mut run = Self::start(context, &model, inert)?;
        run.set_learning_rate(learning_rate);
        Ok((run, blocks))
    }

    fn before(&self, name: &str, weight: AnyTensor, is_first: bool) -> Before {
        let coasting = self.trainer().preview(name, &weight, &weight.zeros_like());
        let coasting_values = is_first.then(|| some_values(&coasting));
        Before {
            weight,
            coasting: stats::fingerprint(&coasting),
            coasting_values,
            average: self.average(name),
        }
    }

    fn average(&self, name: &str) -> Option<u128> {
        self.trainer().average_of(name).map(stats::fingerprint)
    }

    fn update(
        &self,
        name: &str,
        before: &Before,
        after: &AnyTensor,
        view: &RankView,
        stage: &Stage,
    ) -> Update {
        let (hash, gradient) = (stats::fingerprint(after), view.averaged.get(name));
        let has_changed = hash != stats::fingerprint(&before.weight);
        let effect = match gradient {
            _ if !view.applied => Effect::Refused,
            Some(_) if has_changed && hash != before.coasting => {
                let is_left_behind = before.average.is_some() && self.average(name) == before.average;
                if is_left_behind { Effect::NotAveraged } else { Effect::Moved }
            }
            Some(gradient) if self.is_below_spacing(name, &before.weight, gradient) => Effect::BelowSpacing,
            _ => Effect::None,
        };
        let agreement = before.coasting_values.as_ref().zip(gradient).and_then(|(coasting, gradient)| {
            let own = some_values(after).into_iter().zip(coasting).map(|(after, coasting)| after - coasting);
            Agreement::of(some_values(gradient).into_iter().zip(own))
        });
        Update {
            is_finite: stats::norm(after).is_finite(),
            has_changed,
            only_shrinks: false,
            is_overdue: false,
            effect,
            size: (*stage == Stage::Primed).then(|| stats::relative_error(after, &before.weight)),
            agreement,
            agreement_of_change: None,
            agreement_of_turn: None,
        }
    }

    fn is_below_spacing(&self, name: &str, weight: &AnyTensor, gradient: &AnyTensor) -> bool {
        if stats::norm(gradient) == 0.0 {
            return false;
        }
        // On a weight of zeros nothing rounds, so this is the update that the optimizer wants.
        let update = self.trainer().preview(name, &weight.zeros_like(), gradient);
        let weight = weight.without_autodiff();
        // It is the next step's update, which may just move an element near zero that this one did not.
        let kept = stats::norm(&((weight.clone() + update.clone()) + weight * -1.0));
        kept < 0.5 * stats::norm(&update)
    }

    /// Rank 0's values of the parameters that should train.
    fn weights(&self) -> HashMap<String, AnyTensor> {
        let values = params::values(self.trainer().model()).into_iter();
        values.filter(|(name, _)| self.context.scope.expects(name)).collect()
    }

    /// Rank 0's model for a forward pass, without any checkpointing.
    fn plain_model(&self) -> S::Model {
        let model = Counter::unwatch(disable(self.context.working(self.trainer().model())));
        params::replica(&model, &self.context.plain_device())
    }

    /// Nothing if the step's pass cannot be shared. The ranks have taken that step from `model`, and saw these `views`.
    fn key(&self, model: &S::Model, number: u64, plan: &Plan, views: &[RankView]) -> Option<StepKey> {
        let context = self.context;
        // A pass changes running statistics, so it is not the same to leave it out.
        let repeats = context.scope.params().iter().all(|param| param.role != Role::Buffer);
        if !repeats || !context.checker.shared.is_keeping() || context.is_large() {
            return None;
        }
        let values = params::values(model).into_iter();
        Some(StepKey {
            weights: values.map(|(_, value)| (stats::fingerprint(&value), value.is_trainable())).collect(),
            seed: context.seed,
            number,
            micro_batches: [plan.first, plan.others],
            condition: plan.condition.clone(),
            losses: views.iter().map(|view| [view.loss, view.loss_scale].map(f64::to_bits)).collect(),
            gradients: views[0].averaged_fingerprints.clone().into_iter().collect(),
        })
    }

    fn reference(
        &self,
        mut model: S::Model,
        step: u64,
        plan: &Plan,
        views: &[RankView],
        judge: &mut Judge,
    ) -> Result<Reference<'a, S>, TrainError> {
        let context = self.context;
        let device = context.plain_device();
        let batches = (0..context.cell.ranks).map(|rank| context.draws(step, rank, plan, &device)).collect();
        // What is declared unreachable is trainable here, to see whether that still holds.
        let unreachable = context.scope.params().iter().filter(|param| param.is_exempt(Verdict::Frozen));
        let unreachable: BTreeSet<_> = unreachable.map(|param| param.name.as_str()).collect();
        if !unreachable.is_empty() {
            model = params::map(model, |name, value| {
                unreachable.contains(name).then(|| value.constant().into_leaf(true))
            });
        }
        let known: BTreeSet<_> = judge.known_noise().into_iter().map(str::to_owned).collect();
        let inert = self.inert.map_or(Inert::AtLeast(&known), Inert::Exactly);
        let loss_scale = context.is_mixed().then_some(views[0].loss_scale);
        let key = self.key(&model, step, plan, views);
        let pass = key.as_ref().and_then(|key| context.trace.with(|traces| traces.passes.get(key)));
        let reference = Reference::compute(context, model, batches, inert, loss_scale, pass)?;
        if let Some(key) = key {
            context.trace.with(|traces| traces.passes.keep(key, reference.pass()));
        }
        for name in unreachable.into_iter().filter(|name| reference.gradient(name).is_some()) {
            judge.learn(name, |facts| facts.was_reached = true);
        }
        Ok(reference)
    }
}

/// What the ranks and the reference have of one parameter's gradient.
fn gradient_in<S: Subject>(
    name: &str,
    views: &[RankView],
    reference: &mut Reference<'_, S>,
    tolerance: f64,
) -> Result<Observation, TrainError> {
    let found = views[0].averaged.get(name);
    let gradient_norm = found.map(stats::norm);
    let signal = reference.signal_of(name, gradient_norm);
    let mut comparison = Comparison { signal: reference.signal(name), tolerance, ..Comparison::default() };
    if let Some((found, expected)) = found.zip(reference.gradient(name).map(|own| own.value.clone())) {
        comparison.error = stats::relative_error(found, &expected);
        if comparison.error > tolerance && comparison.signal == Signal::Real {
            comparison.factor = stats::norm(found) / stats::norm(&expected);
            comparison.error_after_factor = stats::relative_error(found, &(expected * comparison.factor));
            comparison.rounding = reference.rounding(name);
            while comparison.error > comparison.allowed() && reference.measure_rounding()? {
                comparison.rounding = reference.rounding(name);
            }
        }
    }
    let local = |(rank, view): (usize, &RankView)| LocalGradient {
        norm: view.local.get(name).map(|local| local.norm),
        is_due: reference.gradient(name).is_some_and(|own| own.ranks[rank]),
        loss_without_graph: view.loss_without_graph,
    };
    let state =
        |view: &RankView| (view.weights.get(name).copied(), view.averaged_fingerprints.get(name).copied());
    Ok(Observation {
        signal,
        gradient_norm,
        ranks: views.iter().enumerate().map(local).collect(),
        differs_on_rank: views.iter().position(|view| state(view) != state(&views[0])),
        reference: Some(comparison),
        update: None,
    })
}

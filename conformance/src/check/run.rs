//! The steps from one start: each is taken by the reference and by the ranks, and then judged.

use std::collections::{BTreeMap, BTreeSet};

use burn::module::Module;
use gradzoo_checkpointing::{checkpointed_paths, disable};
use gradzoo_ops::params::{self, ParamInfo};
use gradzoo_ops::stats;
use gradzoo_training::{ThreadRank, TrainError, Trainer};

use super::context::{Context, Plan};
use super::judge::{Evidence, Outcome, judge_cell, tolerance};
use super::ledger::Ledger;
use super::ranks::{RankView, on_each_rank};
use super::recomputation::Counter;
use super::reference::{Inert, Reference};
use super::{Stop, diagnosis};
use crate::report::Measures;
use crate::{Checkpointing, Subject, Verdict};

pub(super) type Fingerprints = BTreeMap<String, u128>;

pub(super) fn fingerprints<M: Module>(model: &M, selected: impl Fn(&str) -> bool) -> Fingerprints {
    let values = params::values(model).into_iter().filter(|(name, _)| selected(name));
    values.map(|(name, value)| (name, stats::fingerprint(&value))).collect()
}

pub(super) struct Run<'a, S: Subject> {
    context: &'a Context<'a, S>,
    trainers: Vec<Trainer<S::Model>>,
    counter: Counter,
    /// In half precision, the tensors that get only noise.
    inert: Option<&'a BTreeSet<String>>,
}

impl<'a, S: Subject> Run<'a, S> {
    pub(super) fn start(
        context: &'a Context<'a, S>,
        model: &S::Model,
        inert: Option<&'a BTreeSet<String>>,
    ) -> Result<Self, Stop> {
        let (model, counter) = Counter::watch(model.clone());
        let ranks =
            ThreadRank::group(context.cell.ranks).into_iter().map(|rank| (model.clone(), rank)).collect();
        let trainers = on_each_rank(ranks, |_, (model, rank)| {
            Trainer::distributed(
                &model,
                &context.device(),
                context.checker.step.clone(),
                (context.checker.connect)(rank),
            )
        })?;
        Ok(Self { context, trainers, counter, inert })
    }

    pub(super) fn set_learning_rate(&mut self, learning_rate: f64) {
        self.trainers.iter_mut().for_each(|trainer| trainer.set_learning_rate(learning_rate));
    }

    /// Takes a step and records its failures. It returns how the other parameters that should train fared.
    pub(super) fn step(
        &mut self,
        plan: Plan<'_>,
        ledger: &mut Ledger,
    ) -> Result<Vec<(&'a ParamInfo, Outcome)>, Stop> {
        let Context { cell, declaration, .. } = *self.context;
        let step = self.trainers[0].steps();
        let open: Vec<_> = declaration.expected().filter(|param| !ledger.has_failed(&param.name)).collect();
        let reference = self.reference(plan, ledger)?;
        let before: BTreeMap<_, _> = params::values(self.trainers[0].model()).into_iter().collect();
        let coasting = |param: &&ParamInfo| {
            let weight = &before[&param.name];
            stats::fingerprint(&self.trainers[0].preview(&param.name, weight, &weight.zeros_like()))
        };
        let coasting: Vec<_> = open.iter().map(coasting).collect();

        let views = self.step_ranks(plan)?;
        judge_cell(cell, &reference, &views, ledger);
        let tolerance = tolerance(&reference, &views[0].averaged);
        let after: BTreeMap<_, _> = params::values(self.trainers[0].model()).into_iter().collect();
        let (mut outcomes, mut lost) = (Vec::new(), vec![Vec::new(); cell.ranks]);
        for (param, coasting) in open.into_iter().zip(coasting) {
            let name = param.name.as_str();
            let is_excused = plan.condition.is_some_and(|condition| declaration.excuses(name, condition));
            let evidence = Evidence {
                name,
                views: &views,
                reference: &reference,
                excused_rank: is_excused.then_some(cell.ranks - 1),
                before: &before[name],
                after: &after[name],
                coasting,
                is_patient: plan.is_patient,
                tolerance,
                preview: &|weight, gradient| self.trainers[0].preview(name, weight, gradient),
            };
            match evidence.judge() {
                Ok(outcome) => outcomes.push((param, outcome)),
                Err((verdict, detail)) => ledger.fail(name, verdict, detail),
            }
            if ledger.verdict(name) == Some(Verdict::NoGradient) {
                lost[views.iter().position(|view| !view.local.contains_key(name)).unwrap_or(0)].push(name);
            }
            if !plan.is_patient {
                let gradient_norm = || views[0].averaged.get(name).map(stats::norm);
                ledger.measure(name, || {
                    Measures::new(gradient_norm(), stats::relative_error(&after[name], &before[name]))
                });
            }
        }
        drop((reference, views, before));
        for (rank, names) in lost.iter().enumerate().filter(|(_, names)| !names.is_empty()) {
            let draw = self.context.draws(step, rank, plan, &self.context.plain_device()).swap_remove(0);
            let blocks = checkpointed_paths(self.trainers[0].model());
            for cause in
                diagnosis::of_lost_gradients(self.context, &self.plain_model(), &draw, &blocks, names)?
            {
                ledger.explain(
                    Verdict::NoGradient,
                    cause.when(plan.condition.filter(|_| rank + 1 == cell.ranks)),
                );
            }
        }
        Ok(outcomes)
    }

    /// Checks the frozen parameters, the running statistics and the recomputation.
    ///
    /// It returns false if this is a `ckpt-block` cell in which no block had anything to recompute.
    pub(super) fn finish(self, frozen: &Fingerprints, ledger: &mut Ledger) -> bool {
        let rest = |trainer: &Trainer<S::Model>| {
            fingerprints(trainer.model(), |name| !self.context.declaration.expects(name))
        };
        let ranks: Vec<_> = self.trainers.iter().map(rest).collect();
        for (rank, found) in ranks.iter().enumerate() {
            for (name, fingerprint) in found {
                if frozen.get(name).is_some_and(|before| before != fingerprint) {
                    ledger.fail(
                        name,
                        Verdict::FrozenMoved,
                        format!("not expected to train, but changed on rank {rank}"),
                    );
                } else if ranks[0].get(name) != Some(fingerprint) {
                    ledger.fail(name, Verdict::ReplicaDrift, format!("rank {rank} differs from rank 0"));
                }
            }
        }
        self.context.cell.checkpointing != Checkpointing::Block || self.counter.judge(ledger)
    }

    /// Rank 0's model, without any checkpointing.
    fn plain_model(&self) -> S::Model {
        params::replica(
            &Counter::unwatch(disable(self.trainers[0].model().clone())),
            &self.context.plain_device(),
        )
    }

    fn reference(&self, plan: Plan<'_>, ledger: &mut Ledger) -> Result<Reference, TrainError> {
        let Context { subject, cell, declaration, .. } = *self.context;
        let (device, step) = (self.context.plain_device(), self.trainers[0].steps());
        let batches: Vec<_> =
            (0..cell.ranks).flat_map(|rank| self.context.draws(step, rank, plan, &device)).collect();
        // What is declared unreachable is trainable here, to see whether that still holds.
        let unreachable: BTreeSet<_> = declaration
            .exempted(Verdict::Frozen)
            .flat_map(|exempt| &exempt.params)
            .map(String::as_str)
            .collect();
        let model = params::map(self.plain_model(), |name, value| {
            unreachable.contains(name).then(|| value.constant().into_leaf(true))
        });
        let is_inert = |name: &str| ledger.verdict(name) == Some(Verdict::Inert);
        let inert = self.inert.map_or(Inert::AtLeast(&is_inert), Inert::Exactly);
        let reference = Reference::compute(subject, &model, &batches, &device, inert)?;
        for name in unreachable.into_iter().filter(|name| reference.gradient(name).is_some()) {
            ledger.fail(name, Verdict::StaleExemption, "declared unreachable, but the loss reaches it");
        }
        Ok(reference)
    }

    fn step_ranks(&mut self, plan: Plan<'_>) -> Result<Vec<RankView>, Stop> {
        let context = self.context;
        let stepped = on_each_rank(std::mem::take(&mut self.trainers), |rank, mut trainer| {
            let draws = context.draws(trainer.steps(), rank, plan, &context.device());
            let batches: Vec<_> = draws.into_iter().map(|(batch, _)| batch).collect();
            let view = RankView::of_step(&mut trainer, context.subject, &batches)?;
            Ok((trainer, view))
        })?;
        let views;
        (self.trainers, views) = stepped.into_iter().unzip();
        Ok(views)
    }
}

//! The steps from one start: each is taken by the reference and by the ranks, and then judged.

use std::collections::{BTreeMap, BTreeSet};

use burn::module::Module;
use burn::tensor::Device;
use gradzoo_checkpointing::disable;
use gradzoo_ops::params::{self, ParamInfo};
use gradzoo_ops::{Rng, stats};
use gradzoo_training::{StepConfig, ThreadRank, TrainError, Trainer};

use super::declaration::Declaration;
use super::judge::{Evidence, Outcome, judge_cell};
use super::ledger::Ledger;
use super::ranks::{RankView, on_each_rank};
use super::recomputation::Counter;
use super::reference::Reference;
use super::{Checker, Stop};
use crate::{BatchRequest, Cell, Checkpointing, Subject, Verdict};

/// What stays the same throughout a cell.
pub(super) struct Context<'a, S> {
    pub(super) checker: &'a Checker,
    pub(super) subject: &'a S,
    pub(super) cell: &'a Cell,
    pub(super) declaration: &'a Declaration,
}

impl<S: Subject> Context<'_, S> {
    pub(super) fn batch(&self, rng: Rng, condition: Option<&str>, device: &Device) -> S::Batch {
        let mut request = BatchRequest {
            rng: rng.fork("batch"),
            device: device.clone(),
            condition: condition.map(Into::into),
        };
        self.checker.drawing(self.subject, &rng, || self.subject.batch(&mut request))
    }

    fn device(&self) -> Device {
        let device = self.checker.device.clone().autodiff();
        if self.cell.checkpointing == Checkpointing::Ops { device.gradient_checkpointing() } else { device }
    }
}

/// The data of one step.
#[derive(Clone, Copy)]
pub(super) struct Plan<'a> {
    /// For each rank.
    pub(super) micro_batches: usize,
    /// What the last rank's batches meet. The other ranks get ordinary ones.
    pub(super) condition: Option<&'a str>,
}

pub(super) type Fingerprints = BTreeMap<String, u128>;

pub(super) fn fingerprints<M: Module>(model: &M, selected: impl Fn(&str) -> bool) -> Fingerprints {
    let values = params::values(model).into_iter().filter(|(name, _)| selected(name));
    values.map(|(name, value)| (name, stats::fingerprint(&value))).collect()
}

pub(super) struct Run<'a, S: Subject> {
    context: &'a Context<'a, S>,
    config: StepConfig,
    trainers: Vec<Trainer<S::Model>>,
    counter: Counter,
    /// As the trainers count them: a step that they refuse does not count.
    steps: u64,
}

impl<'a, S: Subject> Run<'a, S> {
    pub(super) fn start(
        context: &'a Context<'a, S>,
        model: &S::Model,
        config: StepConfig,
    ) -> Result<Self, Stop> {
        let (model, counter) = Counter::watch(model.clone());
        let ranks =
            ThreadRank::group(context.cell.ranks).into_iter().map(|rank| (model.clone(), rank)).collect();
        let trainers = on_each_rank(ranks, |_, (model, rank)| {
            Trainer::distributed(&model, &context.device(), config.clone(), (context.checker.connect)(rank))
        })?;
        Ok(Self { context, config, trainers, counter, steps: 0 })
    }

    /// Takes a step and records its failures. It returns how the other parameters that should train fared.
    pub(super) fn step(
        &mut self,
        plan: Plan<'_>,
        ledger: &mut Ledger,
    ) -> Result<Vec<(&'a ParamInfo, Outcome)>, Stop> {
        let Context { cell, declaration, .. } = *self.context;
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
        let excused = |name: &str| {
            let mut exemptions = declaration.exempted(Verdict::Conditional);
            exemptions.any(|exemption| {
                Some(exemption.reason.as_str()) == plan.condition && exemption.params.contains(name)
            })
        };
        let after: BTreeMap<_, _> = params::values(self.trainers[0].model()).into_iter().collect();
        let mut outcomes = Vec::new();
        for (param, coasting) in open.into_iter().zip(coasting) {
            let name = param.name.as_str();
            let evidence = Evidence {
                name,
                views: &views,
                reference: &reference,
                excused_rank: excused(name).then_some(cell.ranks - 1),
                before: &before[name],
                after: &after[name],
                coasting,
                preview: &|weight, gradient| self.trainers[0].preview(name, weight, gradient),
            };
            match evidence.judge() {
                Ok(outcome) => outcomes.push((param, outcome)),
                Err((verdict, detail)) => ledger.fail(name, verdict, detail),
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

    fn reference(&self, plan: Plan<'_>, ledger: &mut Ledger) -> Result<Reference, TrainError> {
        let Context { checker, subject, cell, declaration } = *self.context;
        let device = checker.device.clone().autodiff();
        let data = Data { context: self.context, config: &self.config, step: self.steps, plan };
        let batches: Vec<_> = (0..cell.ranks).flat_map(|rank| data.of(rank, &device)).collect();
        // What is declared unreachable is trainable here, to see whether that still holds.
        let unreachable: BTreeSet<_> =
            declaration.exempted(Verdict::Frozen).flat_map(|exempt| &exempt.params).collect();
        let model = params::replica(&Counter::unwatch(disable(self.trainers[0].model().clone())), &device);
        let model = params::map(model, |name, value| {
            unreachable.contains(&name.to_owned()).then(|| value.constant().into_leaf(true))
        });
        let is_inert = |name: &str| ledger.verdict(name) == Some(Verdict::Inert);
        let reference = Reference::compute(subject, &model, &batches, &device, is_inert)?;
        for name in unreachable.into_iter().filter(|name| reference.gradient(name).is_some()) {
            ledger.fail(name, Verdict::StaleExemption, "declared unreachable, but the loss reaches it");
        }
        Ok(reference)
    }

    fn step_ranks(&mut self, plan: Plan<'_>) -> Result<Vec<RankView>, Stop> {
        let context = self.context;
        let data = Data { context, config: &self.config, step: self.steps, plan };
        let stepped = on_each_rank(std::mem::take(&mut self.trainers), |rank, mut trainer| {
            let batches: Vec<_> =
                data.of(rank, &context.device()).into_iter().map(|(batch, _)| batch).collect();
            let view = RankView::of_step(&mut trainer, context.subject, &batches)?;
            Ok((trainer, view))
        })?;
        let views: Vec<RankView>;
        (self.trainers, views) = stepped.into_iter().unzip();
        self.steps += u64::from(views[0].applied);
        Ok(views)
    }
}

/// The source of one step's data, for the ranks and the reference alike.
struct Data<'a, S> {
    context: &'a Context<'a, S>,
    config: &'a StepConfig,
    step: u64,
    plan: Plan<'a>,
}

impl<S: Subject> Data<'_, S> {
    /// Each micro-batch of a rank, with the generator that the step gives its loss.
    fn of(&self, rank: usize, device: &Device) -> Vec<(S::Batch, Rng)> {
        let condition = self.plan.condition.filter(|_| rank + 1 == self.context.cell.ranks);
        let draw = |index| {
            let rng = self.config.rng(self.step, rank, index);
            (self.context.batch(rng.fork("data"), condition, device), rng)
        };
        (0..self.plan.micro_batches).map(draw).collect()
    }
}

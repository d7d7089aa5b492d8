//! The steps from one start: each is taken by the reference and by the ranks, and then judged.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use burn::module::Module;
use gradzoo_checkpointing::{checkpointed_paths, disable};
use gradzoo_ops::params::{self, ParamInfo};
use gradzoo_ops::{AnyTensor, Precision, stats};
use gradzoo_training::TrainError;

use super::context::{Context, Plan};
use super::judge::{Evidence, Outcome, judge_cell, tolerance};
use super::ledger::Ledger;

use super::recomputation::Counter;
use super::reference::{Inert, Reference};
use super::team::Team;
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
    team: Team<'a, S>,
    /// In half precision, the tensors that get only noise.
    inert: Option<&'a BTreeSet<String>>,
}

impl<'a, S: Subject> Run<'a, S> {
    pub(super) fn start(
        context: &'a Context<'a, S>,
        model: &S::Model,
        inert: Option<&'a BTreeSet<String>>,
    ) -> Result<Self, Stop> {
        Ok(Self { context, team: Team::start(context, model)?, inert })
    }

    pub(super) fn set_learning_rate(&mut self, learning_rate: f64) {
        self.team.set_learning_rate(learning_rate);
    }

    /// Takes a step and records its failures. It returns how the other parameters that should train fared.
    pub(super) fn step(
        &mut self,
        plan: &Plan,
        ledger: &mut Ledger,
    ) -> Result<Vec<(&'a ParamInfo, Outcome)>, Stop> {
        let Context { cell, declaration, .. } = *self.context;
        let step = self.team.first().steps();
        let open: Vec<_> = declaration.expected().filter(|param| !ledger.has_failed(&param.name)).collect();
        let model = self.plain_model();
        let before = self.weights();
        let coasting = |param: &&ParamInfo| {
            let weight = &before[&param.name];
            stats::fingerprint(&self.team.first().preview(&param.name, weight, &weight.zeros_like()))
        };
        let coasting: Vec<_> = open.iter().map(coasting).collect();

        let views = self.team.step(plan)?;
        ledger.skipped_steps = (cell.precision == Precision::F16).then_some(views[0].skipped_steps);
        let reference = self.reference(model, step, plan, views[0].loss_scale, ledger)?;
        judge_cell(cell, &reference, &views, ledger);
        let tolerance = tolerance(&reference, &views[0].averaged);
        let after = self.weights();
        let (mut outcomes, mut lost) = (Vec::new(), vec![Vec::new(); cell.ranks]);
        for (param, coasting) in open.into_iter().zip(coasting) {
            let name = param.name.as_str();
            let is_excused =
                plan.condition.as_deref().is_some_and(|condition| declaration.excuses(name, condition));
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
                preview: &|weight, gradient| self.team.first().preview(name, weight, gradient),
            };
            match evidence.judge() {
                Ok(outcome) => outcomes.push((param, outcome)),
                Err((verdict, detail)) => ledger.fail(name, verdict, detail),
            }
            if declaration.frozen_rows(name, &before[name]) != declaration.frozen_rows(name, &after[name]) {
                ledger.fail(name, Verdict::FrozenMoved, "rows that are not expected to train have changed");
            }
            if ledger.verdict(name) == Some(Verdict::NoGradient) {
                lost[views.iter().position(|view| !view.local.contains_key(name)).unwrap_or(0)].push(name);
            }
            if !plan.is_patient {
                ledger.measure(name, || {
                    let gradient = views[0].averaged.get(name);
                    let pair = gradient.zip(reference.gradient(name));
                    Measures::new(
                        gradient.map(stats::norm),
                        stats::relative_error(&after[name], &before[name]),
                    )
                    .with_error(pair.map(|(found, expected)| stats::relative_error(found, expected)))
                });
            }
        }
        drop((reference, views, before));
        for (rank, names) in lost.iter().enumerate().filter(|(_, names)| !names.is_empty()) {
            let draw = self.context.draws(step, rank, plan, &self.context.plain_device()).swap_remove(0);
            let blocks = checkpointed_paths(self.team.first().model());
            for cause in
                diagnosis::of_lost_gradients(self.context, &self.plain_model(), &draw, &blocks, names)?
            {
                ledger.explain(
                    Verdict::NoGradient,
                    cause.when(plan.condition.as_deref().filter(|_| rank + 1 == cell.ranks)),
                );
            }
        }
        Ok(outcomes)
    }

    /// Rank 0's values of the parameters that should train.
    fn weights(&self) -> HashMap<String, AnyTensor> {
        let values = params::values(self.team.first().model()).into_iter();
        values.filter(|(name, _)| self.context.declaration.expects(name)).collect()
    }

    /// Checks the frozen parameters, the running statistics and the recomputation.
    ///
    /// It returns false if this is a `ckpt-block` cell in which no block had anything to recompute.
    pub(super) fn finish(self, frozen: &Fingerprints, ledger: &mut Ledger) -> Result<bool, Stop> {
        let ranks = self.team.finish()?;
        for (rank, remains) in ranks.iter().enumerate() {
            for (name, fingerprint) in &remains.rest {
                if frozen.get(name).is_some_and(|before| before != fingerprint) {
                    ledger.fail(
                        name,
                        Verdict::FrozenMoved,
                        format!("not expected to train, but changed on rank {rank}"),
                    );
                } else if ranks[0].rest.get(name) != Some(fingerprint) {
                    ledger.fail(name, Verdict::ReplicaDrift, format!("rank {rank} differs from rank 0"));
                }
            }
        }
        let is_block = self.context.cell.checkpointing == Checkpointing::Block;
        Ok(!is_block || ranks.iter().filter(|remains| remains.runs.judge(ledger)).count() > 0)
    }

    /// Rank 0's model for a forward pass, without any checkpointing.
    fn plain_model(&self) -> S::Model {
        let model = Counter::unwatch(disable(self.context.working(self.team.first().model())));
        params::replica(&model, &self.context.plain_device())
    }

    fn reference(
        &self,
        model: S::Model,
        step: u64,
        plan: &Plan,
        loss_scale: f64,
        ledger: &mut Ledger,
    ) -> Result<Reference, TrainError> {
        let Context { cell, declaration, .. } = *self.context;
        let device = self.context.plain_device();
        let batches: Vec<_> =
            (0..cell.ranks).flat_map(|rank| self.context.draws(step, rank, plan, &device)).collect();
        // What is declared unreachable is trainable here, to see whether that still holds.
        let unreachable: BTreeSet<_> = declaration
            .exempted(Verdict::Frozen)
            .flat_map(|exempt| &exempt.params)
            .map(String::as_str)
            .collect();
        let model = match unreachable.is_empty() {
            true => model,
            false => params::map(model, |name, value| {
                unreachable.contains(name).then(|| value.constant().into_leaf(true))
            }),
        };
        let is_inert = |name: &str| ledger.verdict(name) == Some(Verdict::Inert);
        let inert = self.inert.map_or(Inert::AtLeast(&is_inert), Inert::Exactly);
        let loss_scale = self.context.is_mixed().then_some(loss_scale);
        let reference = Reference::compute(self.context, &model, &batches, inert, loss_scale)?;
        for name in unreachable.into_iter().filter(|name| reference.gradient(name).is_some()) {
            ledger.fail(name, Verdict::StaleExemption, "declared unreachable, but the loss reaches it");
        }
        Ok(reference)
    }
}

//! The course of one cell, from its two starts.
//!
//! A zero tensor gives what feeds it a gradient of exactly zero, which looks like a fault. So the model first
//! runs *primed*, with noise in its all-zero trainable tensors: then whatever has a gradient must move in one step.
//! Then it runs *as initialised*, where a parameter may wait some steps but must move in the end.

use std::collections::BTreeSet;

use gradzoo_ops::params;
use gradzoo_verdicts::facts::BlockRuns;
use gradzoo_verdicts::observation::{Signal, Stage};
use gradzoo_verdicts::{Judge, Need, Role, Verdict};

use super::checker::{Extent, USUAL_LEARNING_RATE};
use super::context::{Context, Plan, set_aside};
use super::reference::{Inert, Reference};
use super::run::Run;
use super::shared::Results;
use super::weights::fill_zeros;
use super::{
    Stop, adapters, diagnosis, differences, independence, own_step, recomputation, rehearsal, resume, search,
    terms, unlisted,
};
use crate::{Checkpointing, PATIENCE, Subject};

/// The steps as initialised in a model whose batches differ in what they reach.
const ROUTED_PATIENCE: usize = 64;

/// Shows `judge` all that the cell can show. It returns the blocks whose replay differed from their first pass.
pub(super) fn observe<S: Subject>(
    context: Context<'_, S>,
    model: S::Model,
    judge: &mut Judge,
    shared: &mut Results,
) -> Result<Vec<BlockRuns>, Stop> {
    let (model, primed) = of(&context, model);
    shared.show("unlisted", judge, |_| unlisted::check(context, &model))?;
    if judge.run_facts().unlisted.is_some() {
        return Ok(Vec::new());
    }
    set_aside(&model);
    set_aside(&primed);
    let inert = if context.is_half() { Some(inert_in_f32(context, &primed)?) } else { None };

    let mut blocks = step_primed(Run::start(context, &primed, inert.as_ref())?, judge)?;
    blocks.extend(search::for_what_was_missed(context, &primed, inert.as_ref(), judge, shared)?);
    adapters::check(context, &primed, judge)?;

    let mut run = Run::start(context, &model, inert.as_ref())?;
    run.set_learning_rate(context.checker.highest_rate.max(USUAL_LEARNING_RATE));
    shared.show("rehearsal", judge, |_| Ok(rehearsal::check(&context, run.trainer())))?;
    blocks.extend(step_as_initialised(run, judge)?);

    let has_recomputed = recomputation::show(context, &primed, &blocks, judge)?;
    check_the_model(context, &primed, judge, shared)?;
    diagnosis::explain(context, &primed, &model, judge, shared)?;
    if context.cell.checkpointing == Checkpointing::Block && !has_recomputed && judge.is_clean() {
        return Err(Stop::Skip("no marked block lies between a trainable parameter and the loss".to_owned()));
    }
    blocks.retain(|block| block.replay_differs);
    Ok(blocks.into_iter().map(|block| BlockRuns { with_graph: 0, ..block }).collect())
}

/// The model as initialised, and primed.
pub(super) fn of<S: Subject>(context: &Context<'_, S>, mut model: S::Model) -> (S::Model, S::Model) {
    let (scope, noise) = (context.scope, context.checker.rng("priming"));
    if context.recipe.random_weights {
        let is_frozen =
            |name: &str| scope.get(name).is_some_and(|own| !own.is_expected && own.role != Role::Buffer);
        model = fill_zeros(model, &noise, is_frozen);
    }
    (model.clone(), fill_zeros(model, &noise, |name| scope.expects(name)))
}

/// One step with accumulation, then one with uneven shares if that is asked for, and one for each declared condition.
fn step_primed<S: Subject>(mut run: Run<'_, S>, judge: &mut Judge) -> Result<Vec<BlockRuns>, Stop> {
    let Context { checker, cell, scope, .. } = run.context;
    if checker.first_rate != checker.highest_rate {
        run.set_learning_rate(checker.first_rate);
        run.step(Stage::WarmUp, &Plan::SINGLE, judge)?;
    }
    run.set_learning_rate(checker.highest_rate);
    run.step(Stage::Primed, &Plan { first: 2, others: 2, condition: None }, judge)?;
    if checker.uneven_shares && cell.ranks > 1 {
        run.step(Stage::Primed, &Plan { first: 2, ..Plan::SINGLE }, judge)?;
    }
    for condition in scope.conditions() {
        let plan = Plan { condition: Some(condition.to_owned()), ..Plan::SINGLE };
        run.step(Stage::Condition(condition.to_owned()), &plan, judge)?;
    }
    run.finish(judge)
}

fn step_as_initialised<S: Subject>(mut run: Run<'_, S>, judge: &mut Judge) -> Result<Vec<BlockRuns>, Stop> {
    let mut blocks = Vec::new();
    for step in 1.. {
        let taken = run.trainer().steps();
        run.step(Stage::AsInitialised, &Plan::SINGLE, judge)?;
        let patience =
            if judge.is_routed() { run.context.budget(ROUTED_PATIENCE).max(PATIENCE) } else { PATIENCE };
        let is_too_late =
            step >= patience && (run.trainer().steps() == taken || !run.trainer().is_warming_up());
        if is_too_late || judge.pending(Need::Steps).is_empty() {
            break;
        }
        // A step that reaches nothing does not count, so the next would drop the same layers.
        if run.trainer().steps() == taken && judge.is_routed() {
            let earlier;
            (run, earlier) = run.restart(&format!("after step {step}"), judge)?;
            blocks.extend(earlier);
        }
    }
    blocks.extend(run.finish(judge)?);
    Ok(blocks)
}

/// The checks that do not depend on the cell's checkpointing or ranks.
fn check_the_model<S: Subject>(
    context: Context<'_, S>,
    primed: &S::Model,
    judge: &mut Judge,
    shared: &mut Results,
) -> Result<(), Stop> {
    let checker = context.checker;
    // A part that is detached looks like one that is unused, and only its slope tells them apart.
    let only_slices_fail = judge.findings_of_run().is_empty()
        && judge.failures().iter().all(|(_, failure)| failure.verdict == Verdict::PartlyTrained);
    for (name, extent) in [("differences", checker.finite_differences), ("resume", checker.resume)] {
        if extent == Extent::EveryCell {
            shared.forget(name);
        }
    }
    if checker.finite_differences == Extent::Never {
        judge.leave_unchecked("gradients against finite differences");
    } else if only_slices_fail {
        shared.show("differences", judge, |judge| differences::check(context, primed, judge))?;
    } else {
        judge.leave_unchecked("gradients against finite differences, in cells with other findings");
    }
    shared.show("samples", judge, |judge| independence::of_samples(context, primed, judge))?;
    shared.show("causality", judge, |judge| independence::of_positions(context, primed, judge))?;
    shared.show("terms", judge, |_| terms::check(context, primed))?;
    shared.show("own step", judge, |judge| own_step::check(context, primed, judge))?;
    if checker.resume == Extent::Never {
        judge.leave_unchecked("saving, reloading and resuming");
    } else if judge.is_clean() {
        shared.show("resume", judge, |judge| resume::check(context, primed, judge))?;
    } else {
        judge.leave_unchecked("saving, reloading and resuming, in cells with other findings");
    }
    Ok(())
}

/// What gets only noise. A model that was built in half precision may not run in f32, so its recipe has to say.
fn inert_in_f32<S: Subject>(context: Context<'_, S>, primed: &S::Model) -> Result<BTreeSet<String>, Stop> {
    let expected = context.scope.expected();
    if !context.is_narrowed() {
        let declared = expected.filter(|param| param.is_exempt(Verdict::Inert));
        return Ok(declared.map(|param| param.name.clone()).collect());
    }
    let (wide, model) = context.widened(primed);
    let model = params::replica(&model, &wide.plain_device());
    let draws = wide.draws(0, 0, &Plan { first: 2, ..Plan::SINGLE }, &wide.plain_device());
    let reference =
        Reference::compute(wide, model, vec![draws], Inert::AtLeast(&BTreeSet::new()), None, None)?;
    let names = expected.map(|param| param.name.clone());
    Ok(names.filter(|name| reference.signal(name) == Signal::Noise).collect())
}

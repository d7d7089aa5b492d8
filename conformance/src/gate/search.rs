//! Looking for what the primed steps did not reach, to tell a rare expert or a dead ReLU from a fault.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use gradzoo_ops::stats;
use gradzoo_training::TrainError;
use gradzoo_verdicts::facts::BlockRuns;
use gradzoo_verdicts::observation::Stage;
use gradzoo_verdicts::{Declared, Judge, Need};

use super::context::{Context, Plan};
use super::reference::look;
use super::run::Run;
use super::shared::{Evidence, Results};
use super::weights::{changed, redrawn, shaken};
use super::{Stop, cancelling};
use crate::{Subject, tensors};

/// They find a branch that one batch in ten takes 999 times in 1,000. A routed model gets four times as many.
const BATCHES: usize = 64;
/// How many steps one parameter may cause, if its gradient shows in f32 and not in the cell's own type.
const STEPS_EACH: usize = 3;
const REDRAWS: usize = 64;

/// It returns how the blocks ran in the steps that it took.
pub(super) fn for_what_was_missed<S: Subject>(
    context: Context<'_, S>,
    primed: &S::Model,
    inert: Option<&BTreeSet<String>>,
    judge: &mut Judge,
    shared: &mut Results,
) -> Result<Vec<BlockRuns>, Stop> {
    let missed = [Need::Gradient, Need::Slices, Need::Redraws].map(|need| judge.pending(need));
    if missed.iter().all(Vec::is_empty) {
        return Ok(Vec::new());
    }
    let name = format!("a search for {missed:?}");
    let mut steps = Vec::new();
    if !shared.has(&name) {
        cancelling::find(context, primed, judge)?;
        steps = with_more_batches(context, primed, inert, judge)?;
        with_redrawn_weights(context, primed, judge)?;
    }
    // A search without steps has seen nothing of the cell's techniques, so it would go the same way in the others.
    if steps.is_empty() {
        shared.show(&name, judge, |judge| Ok(findings(judge)))?;
    }
    Ok(steps.concat())
}

/// What a search has taught this judge.
fn findings(judge: &Judge) -> Evidence {
    let of_param = |param: &Declared| Some((param.name.clone(), judge.facts(&param.name)?.clone()));
    let found: Vec<_> = judge.scope().expected().filter_map(of_param).collect();
    Arc::new(move |judge| {
        for (name, found) in &found {
            judge.learn(name, |facts| {
                (facts.batches, facts.hits, facts.cancels) = (found.batches, found.hits, found.cancels);
                (facts.reach_when_redrawn, facts.redraws) = (found.reach_when_redrawn.clone(), found.redraws);
                if let Some(reach) = &found.reach {
                    facts.add_reach(reach.clone());
                }
            });
        }
    })
}

/// Passes without a step are cheap. When one reaches a missed parameter, the ranks take a step on its data.
///
/// A router may start out with an expert that hardly any token chooses, and training soon changes that. So the later
/// passes have their weights shaken, by less than would lift an expert that is shut out.
///
/// It returns how the blocks ran in each step.
fn with_more_batches<S: Subject>(
    context: Context<'_, S>,
    primed: &S::Model,
    inert: Option<&BTreeSet<String>>,
    judge: &mut Judge,
) -> Result<Vec<Vec<BlockRuns>>, Stop> {
    let (mut blocks, mut steps_for) = (Vec::new(), HashMap::<String, usize>::new());
    let noise_share = context.tolerances().slice_share();
    let plain_batches = context.budget(BATCHES);
    // A router that always makes the same choice looks like none until it is shaken.
    let unrouted_batches = plain_batches + plain_batches / 2;
    let most_batches = if context.has_room_for(2.0, 2.0) { 4 * plain_batches } else { plain_batches };
    for attempt in 0..most_batches {
        let missed = judge.pending(Need::Gradient).into_iter();
        let missed = missed.filter(|name| steps_for.get(*name).is_none_or(|&steps| steps < STEPS_EACH));
        let missed: Vec<_> = missed.map(str::to_owned).collect();
        let (lacks_blocks, is_shaken) = (!judge.pending(Need::Slices).is_empty(), attempt >= plain_batches);
        if !lacks_blocks && (missed.is_empty() || (attempt >= unrouted_batches && !judge.is_routed())) {
            break;
        }
        let context = context.with_other_data(&format!("search {attempt}"));
        let weights = if is_shaken { changed(&context, primed, shaken) } else { primed.clone() };
        let (wide, model) = context.widened(&weights);
        let gradients = look(&wide, &model, wide.first_draw(None))?;
        let reached = |name: &str| {
            let gradient = gradients.get(name).filter(|gradient| gradient.hits > 0)?;
            stats::norm(&gradient.value).is_finite().then_some(&gradient.value)
        };
        for param in context.scope.expected() {
            let gradient = reached(&param.name);
            if let Some(gradient) = gradient {
                tensors::show_reach(judge, &param.name, gradient, noise_share);
            }
            judge.learn(&param.name, |facts| {
                facts.batches += 1;
                facts.hits +=
                    usize::from(gradient.is_some() && (!is_shaken || facts.hits == facts.batches - 1));
            });
        }
        let found: Vec<_> = missed.into_iter().filter(|name| reached(name).is_some()).collect();
        if !found.is_empty() {
            let mut run = Run::start(context, &weights, inert)?;
            run.set_learning_rate(context.checker.highest_rate);
            run.step(Stage::Primed, &Plan::SINGLE, judge)?;
            blocks.push(run.finish(judge)?);
        }
        for name in found {
            *steps_for.entry(name).or_default() += 1;
        }
    }
    Ok(blocks)
}

/// A dead ReLU wakes up with other weights. A slice that the model's code leaves out does not.
fn with_redrawn_weights<S: Subject>(
    context: Context<'_, S>,
    primed: &S::Model,
    judge: &mut Judge,
) -> Result<(), TrainError> {
    if !context.has_room_for(2.0, 2.0) {
        return Ok(());
    }
    let (wide, model) = context.widened(primed);
    let enough = context.budget(REDRAWS).max(REDRAWS / 4);
    for attempt in 0..enough {
        let mut wanted = judge.pending(Need::Redraws);
        wanted.extend(judge.pending(Need::Slices));
        let wanted: Vec<_> = wanted.into_iter().map(str::to_owned).collect();
        if wanted.is_empty() {
            break;
        }
        let context = wide.with_other_data(&format!("redraw {attempt}"));
        let gradients = look(&context, &changed(&context, &model, redrawn), context.first_draw(None))?;
        for name in wanted {
            let gradient =
                gradients.get(&name).filter(|own| own.hits > 0 && stats::norm(&own.value).is_finite());
            if let Some(gradient) = gradient {
                judge.learn(&name, |facts| {
                    facts.add_redraw(tensors::reach(&gradient.value, wide.tolerances().slice_share()))
                });
            }
        }
    }
    Ok(())
}

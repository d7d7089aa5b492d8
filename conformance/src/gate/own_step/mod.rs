//! The step of the user's own loop, beside what its optimizer makes of the reference's gradients.
//!
//! The user's step runs a few times. At each of the weights that it passes, the gradient of every micro-batch is
//! taken again. An optimizer of the same kind then replays the steps: in the sound ways, and if none of those gives the
//! user's updates, with each of the usual mistakes, so that the one that does can be named.

mod replay;

use std::collections::HashMap;
use std::sync::Arc;

use gradzoo_ops::{AnyTensor, Rng, params, stats};
use gradzoo_training::TrainError;
use gradzoo_verdicts::facts::Departure;
use gradzoo_verdicts::{Cause, Judge, Verdict};
use replay::{MICRO_BATCHES, Mistake, Scaling, Trial, Way};

use super::Stop;
use super::checker::USUAL_LEARNING_RATE;
use super::context::{Context, Plan};
use super::shared::{Evidence, unchecked};
use crate::{OwnStep, Subject, tensors};

/// Each has another share of the learning rate, which shows a step that ignores its schedule.
const RATE_SHARES: [f64; 3] = [1.0, 0.5, 0.75];

pub(super) fn check<S: Subject>(
    context: Context<'_, S>,
    primed: &S::Model,
    judge: &Judge,
) -> Result<Evidence, Stop> {
    let Some(own) = context.subject.own_step() else {
        return Ok(Arc::new(|_| {}));
    };
    if !context.has_room_for(1.0, (RATE_SHARES.len() * (MICRO_BATCHES + 1) + 8) as f64) {
        return Ok(unchecked("your own step, for which there is too little memory"));
    }
    let (context, model) = context.widened(primed);
    let mut model = params::replica(&params::without_random_layers(model), &context.plain_device());
    let resting = tensors::resting(&model, context.scope);
    let trials = take_steps(&context, own, &mut model)?;
    let mut changed = tensors::resting(&model, context.scope);
    changed.retain(|name, hash| resting.get(name) != Some(hash));

    let inert = judge.passing_as(Verdict::Inert);
    let mut names = judge.open();
    names.retain(|name| !inert.contains(name));
    let allowed = 10.0 * context.tolerances().gradient.min(0.01);
    let replay = |way| {
        context.beat();
        replay::departures(&trials, &own.optimizer, way, &names, allowed)
    };
    let (departures, mistake) = closest(replay);
    let cause = mistake.map(|mistake| {
        let is_wrong =
            |name: &&str| departures.get(*name).is_some_and(|own| own.is_wrong() && !own.stands_still);
        mistake.cause(&Vec::from_iter(names.iter().copied().filter(is_wrong)))
    });
    let is_left_out =
        |name: &&str| departures.get(*name).is_some_and(|own| own.is_wrong() && own.stands_still);
    let left_out = Cause::new(
        "your step does not give its gradient to the optimizer, or drops the model that the optimizer returns",
        "collect the gradients of the whole model, and return what `step` returns",
        &Vec::from_iter(names.iter().copied().filter(is_left_out)),
    );
    Ok(Arc::new(move |judge| {
        for (name, departure) in &departures {
            judge.learn(name, |facts| facts.departure = Some(*departure));
        }
        for name in changed.keys() {
            judge.learn(name, |facts| facts.has_changed = Some(true));
        }
        judge.explain(Verdict::NotApplied, left_out.clone());
        if let Some(cause) = &cause {
            judge.explain(Verdict::WrongStep, cause.clone());
        }
    }))
}

/// The departures from the sound way that fits best, and the mistake that explains those that are wrong, if one does.
fn closest(
    replay: impl Fn(Way) -> HashMap<String, Departure>,
) -> (HashMap<String, Departure>, Option<Mistake>) {
    let wrong = |all: &HashMap<String, Departure>| {
        all.values().filter(|own| own.is_wrong() && !own.stands_still).count()
    };
    let mut best = replay(Way { scaling: Scaling::ALL[0], mistake: None });
    for scaling in Scaling::ALL.into_iter().skip(1) {
        if wrong(&best) > 0 {
            let other = replay(Way { scaling, mistake: None });
            if wrong(&other) < wrong(&best) {
                best = other;
            }
        }
    }
    if wrong(&best) == 0 {
        return (best, None);
    }
    let explains = |&mistake: &Mistake| {
        Scaling::ALL.into_iter().any(|scaling| wrong(&replay(Way { scaling, mistake: Some(mistake) })) == 0)
    };
    let mistake = Mistake::all().find(explains);
    (best, mistake)
}

/// Runs the user's step, and returns each time with the reference's gradients.
fn take_steps<S: Subject>(
    context: &Context<'_, S>,
    own: &OwnStep<'_, S::Model, S::Batch>,
    model: &mut S::Model,
) -> Result<Vec<Trial<S::Model>>, TrainError> {
    let (device, plan) = (context.plain_device(), Plan { first: MICRO_BATCHES, ..Plan::SINGLE });
    let (mut step, mut trials) = (own.start(), Vec::new());
    let first = params::replica(model, &device);
    for (number, share) in RATE_SHARES.into_iter().enumerate() {
        context.beat();
        let rate = share * context.checker.highest_rate.max(USUAL_LEARNING_RATE);
        let (batches, rngs): (Vec<_>, Vec<_>) =
            context.draws(number as u64, 0, &plan, &device).into_iter().unzip();
        // With the ids and the trainable set of the start, which the user's step may lose.
        let mut values: HashMap<_, _> = params::values(model).into_iter().collect();
        let before = params::map(params::replica(&first, &device), |name, own| {
            Some(values.remove(name)?.constant().in_place_of(own))
        });
        // Both draw the same numbers from Burn's generator, if the step takes its micro-batches in order.
        let of_each = || {
            batches.iter().zip(&rngs).map(|(batch, rng)| gradients(context, &before, batch, rng)).collect()
        };
        let gradients: Result<_, _> = context.checker.drawing(context.subject, &rngs[0], of_each);
        *model = context.checker.drawing(context.subject, &rngs[0], || step(model.clone(), &batches, rate));

        let after: HashMap<_, _> = params::values(model).into_iter().collect();
        // So that a failure counts only if it repeats.
        let trained = context.scope.expected().filter_map(|param| after.get(&param.name));
        context.trace.with(|traces| traces.losses.push(trained.map(stats::norm).sum()));
        trials.push(Trial { before, after, rate, gradients: gradients? });
    }
    Ok(trials)
}

fn gradients<S: Subject>(
    context: &Context<'_, S>,
    model: &S::Model,
    batch: &S::Batch,
    rng: &Rng,
) -> Result<HashMap<String, AnyTensor>, TrainError> {
    let loss = context.subject.loss(model, batch, &mut rng.clone()).map_err(TrainError::Loss)?;
    if !loss.is_tracked() {
        return Ok(HashMap::new());
    }
    let (all, leaves) =
        (loss.backward(), params::values(model).into_iter().filter(|(_, own)| own.is_trainable()));
    Ok(leaves.filter_map(|(name, value)| Some((name, value.gradient(&all)?))).collect())
}

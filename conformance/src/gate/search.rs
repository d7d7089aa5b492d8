//! Looking for what the primed steps did not reach, to tell a rare expert or a dead ReLU from a fault.

use std::collections::{BTreeSet, HashMap};

use gradzoo_ops::{AnyTensor, Rng, params, stats};
use gradzoo_training::TrainError;
use gradzoo_verdicts::facts::BlockRuns;
use gradzoo_verdicts::names::layer_of;
use gradzoo_verdicts::observation::Stage;
use gradzoo_verdicts::{Judge, Need, Role};

use super::Stop;
use super::context::{Context, Plan, noise_like};
use super::reference::look;
use super::run::Run;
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
) -> Result<Vec<BlockRuns>, Stop> {
    if [Need::Gradient, Need::Slices, Need::Redraws].iter().all(|&need| judge.pending(need).is_empty()) {
        return Ok(Vec::new());
    }
    find_cancelling(context, primed, judge)?;
    let blocks = with_more_batches(context, primed, inert, judge)?;
    with_redrawn_weights(context, primed, judge)?;
    Ok(blocks)
}

/// A bias that is added and taken off again, as a critic's last one is in `fake - real`, has a gradient of exactly
/// zero. So has one that is multiplied by zero. A huge shift tells them apart: only the first costs the loss digits.
fn find_cancelling<S: Subject>(
    context: Context<'_, S>,
    primed: &S::Model,
    judge: &mut Judge,
) -> Result<(), TrainError> {
    let pending = judge.pending(Need::Gradient);
    let is_vector = |name: &str| context.scope.get(name).is_some_and(|param| param.is_vector());
    let dead_layers: BTreeSet<_> =
        pending.iter().filter(|name| !is_vector(name)).map(|name| layer_of(name)).collect();
    let alone = pending.iter().filter(|name| is_vector(name) && !dead_layers.contains(layer_of(name)));
    let alone: Vec<_> = alone.take(context.budget(BATCHES)).map(|&name| name.to_owned()).collect();
    if alone.is_empty() {
        return Ok(());
    }
    let (wide, model) = context.widened(primed);
    let draw = wide.first_draw(None);
    let plain = wide.loss_with(&model, &draw, |_, _| None)?;
    let shift = if wide.dtype == burn::tensor::DType::F64 { 1e11 } else { 1e3 };
    for name in alone {
        let mut changes = Vec::new();
        for attempt in 0..4 {
            let rng = context.checker.rng(&format!("shift {attempt}"));
            let shifted = |other: &str, value: &AnyTensor| {
                (other == name).then(|| value.clone() + noise_like(value, shift, rng.clone()))
            };
            changes.push((wide.loss_with(&model, &draw, shifted)? - plain).abs());
        }
        let is_slight = changes.iter().all(|&change| change < 1e-2 * plain.abs().max(1.0));
        judge.learn(&name, |facts| {
            facts.cancels = Some(is_slight && changes.iter().any(|&change| change > 0.0))
        });
    }
    Ok(())
}

/// Passes without a step are cheap. When one reaches a missed parameter, the ranks take a step on its data.
///
/// A router may start out with an expert that hardly any token chooses, and training soon changes that. So the later
/// passes have their weights shaken, by less than would lift an expert that is shut out.
fn with_more_batches<S: Subject>(
    context: Context<'_, S>,
    primed: &S::Model,
    inert: Option<&BTreeSet<String>>,
    judge: &mut Judge,
) -> Result<Vec<BlockRuns>, Stop> {
    let (mut blocks, mut steps_for) = (Vec::new(), HashMap::<String, usize>::new());
    let plain_batches = context.budget(BATCHES);
    // A router that always makes the same choice looks like none until it is shaken.
    let unrouted_batches = plain_batches + plain_batches / 2;
    for attempt in 0..4 * plain_batches {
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
                tensors::show_reach(judge, &param.name, gradient);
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
            blocks.extend(run.finish(judge)?);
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
                judge.learn(&name, |facts| facts.add_redraw(tensors::reach(&gradient.value)));
            }
        }
    }
    Ok(())
}

/// `model` with `change` done to each finite parameter.
fn changed<S: Subject>(
    context: &Context<'_, S>,
    model: &S::Model,
    change: fn(&str, &AnyTensor, Rng) -> AnyTensor,
) -> S::Model {
    let rng = Rng::new(context.seed);
    params::map(model.clone(), |name, value| {
        let is_buffer = context.scope.get(name).is_none_or(|param| param.role == Role::Buffer);
        if is_buffer || !stats::norm(value).is_finite() {
            return None;
        }
        Some(change(name, value, rng.fork(name)).in_place_of(value))
    })
}

/// With noise as large as its typical element, or for a bias three times that, but not above 0.5. Zeros stay.
fn shaken(_: &str, value: &AnyTensor, rng: Rng) -> AnyTensor {
    let values = tensors::values(value);
    let mut sizes: Vec<_> = values.iter().map(|value| value.abs()).collect();
    let middle = (sizes.len() - 1) / 2;
    let typical = *sizes.select_nth_unstable_by(middle, f64::total_cmp).1;
    let deviation = if value.shape().len() == 1 { 3.0 * typical } else { typical };
    let noise = tensors::values(&noise_like(value, deviation.min(0.5), rng));
    let shake = |(value, noise): (f64, f64)| if value == 0.0 { value } else { value + noise };
    tensors::like(value, values.into_iter().zip(noise).map(shake).collect())
}

/// Drawn so that activations keep their size from layer to layer.
fn redrawn(name: &str, value: &AnyTensor, rng: Rng) -> AnyTensor {
    let shape = value.shape();
    let elements: usize = shape.iter().product();
    if shape.len() > 1 {
        let fan_in = if shape.len() == 2 { shape[0].max(shape[1]) } else { elements / shape[0] };
        return noise_like(value, (fan_in as f64).sqrt().recip(), rng);
    }
    let is_gain = ["gamma", "gain", "scale", "weight"].iter().any(|word| name.ends_with(word));
    noise_like(value, 0.3, rng) + tensors::like(value, vec![f64::from(u8::from(is_gain)); elements])
}

//! A run that is saved, reloaded and resumed, beside one that goes straight on.

use std::collections::BTreeMap;
use std::sync::Arc;

use burn::module::Module;
use burn::tensor::DType;
use gradzoo_ops::files::FileError;
use gradzoo_ops::{AnyTensor, devices, params, stats};
use gradzoo_training::{TrainError, Trainer};
use gradzoo_verdicts::facts::Resumption;
use gradzoo_verdicts::{Judge, Verdict};

use super::Stop;
use super::context::{Context, Plan, constant};
use super::shared::{Evidence, unchecked};
use crate::Subject;

/// On each side of the save. The optimizer's state only shows from the second step on.
const STEPS: u64 = 2;
/// How often the loss scale can halve, or a batch can miss all that trains.
const MOST_SKIPS: u64 = 16;

pub(super) fn check<S: Subject>(
    context: Context<'_, S>,
    primed: &S::Model,
    judge: &Judge,
) -> Result<Evidence, Stop> {
    // A second model, the file, and for each of the two runs its weights, gradients and moments.
    if !context.has_room_for(2.0, 8.0) {
        return Ok(unchecked("saving, reloading and resuming, for lack of memory"));
    }
    let Context { checker, subject, cell, recipe, .. } = context;
    let found = |resumption: Resumption| -> Result<Evidence, Stop> {
        Ok(Arc::new(move |judge| judge.run_facts().resumption = Some(resumption.clone())))
    };
    let device = context.for_rank(checker.device());
    let start = |model: &S::Model| {
        Trainer::new(model, &device, context.step_config().learning_rate(checker.highest_rate))
    };
    let mut straight = start(primed)?;
    if !advance(&context, &mut straight)? {
        return Ok(unchecked("saving, reloading and resuming, since the steps before it were refused"));
    }

    let folder = tempfile::tempdir()
        .map_err(|source| TrainError::from(FileError::write(&std::env::temp_dir(), source)))?;
    let mut fresh = checker.prepare(subject, cell, recipe, &checker.rng("another start"))?;
    if !context.has_random_layers {
        fresh = params::without_random_layers(fresh);
    }
    let mut resumed = match subject.reload(straight.model(), fresh, folder.path()) {
        Ok(model) => start(&model)?,
        Err(error) => return found(Resumption::ModelNotSaved(error.to_string())),
    };
    if let Some(name) = first_differing(straight.model(), resumed.model()) {
        return found(Resumption::TensorDiffers(name));
    }
    let rng = checker.rng("reloading");
    let batch = context.batch(&rng, &mut context.request(&rng, &device));
    let output =
        |trainer: &Trainer<S::Model>| context.output(&constant(&trainer.working_model()), &batch, &rng);
    if !context.is_repeat(&output(&straight)?, &output(&resumed)?) {
        return found(Resumption::OutputDiffers);
    }

    if context.dtype != DType::F32 && !context.is_mixed() {
        return Ok(unchecked("resuming, since Burn reads an optimizer's state back only in f32"));
    }
    if let Err(error) = subject.resume(&straight, &mut resumed, folder.path()) {
        return found(Resumption::StateNotSaved(error.to_string()));
    }
    let saved = params::values(straight.model());
    if !advance(&context, &mut straight)? {
        return Ok(unchecked("resuming, since the steps after the save were refused"));
    }
    advance(&context, &mut resumed)?;
    if devices::is_cpu(&device) {
        let differing = first_differing(straight.model(), resumed.model())
            .or_else(|| first_differing_average(&straight, &resumed));
        return found(differing.map_or(Resumption::Same, Resumption::Departs));
    }
    // Adam makes full steps of the noise in an inert gradient.
    let inert = judge.passing_as(Verdict::Inert);
    let [straight, resumed] = [straight, resumed].map(|trainer| params::values(trainer.model()));
    let (mut apart, mut come) = (0.0, 0.0);
    for (((name, saved), (_, straight)), (_, resumed)) in saved.iter().zip(straight).zip(resumed) {
        if !inert.contains(&name.as_str()) {
            let distance = |other: &AnyTensor| {
                stats::norm(&(straight.without_autodiff() + other.without_autodiff() * -1.0))
            };
            (apart, come) = (distance(&resumed).hypot(apart), distance(saved).hypot(come));
        }
    }
    found(Resumption::Distance(apart / come))
}

/// Takes the steps on one side of the save, and returns whether it could.
fn advance<S: Subject>(
    context: &Context<'_, S>,
    trainer: &mut Trainer<S::Model>,
) -> Result<bool, TrainError> {
    let (first, device) = (trainer.steps(), context.for_rank(context.checker.device()));
    for attempt in 0..STEPS + MOST_SKIPS {
        context.beat();
        let (batch, _) = context.draws(first + attempt, 0, &Plan::SINGLE, &device).swap_remove(0);
        match context.subject.step(trainer, &[batch], &mut ()) {
            Ok(_) if trainer.steps() >= first + STEPS => return Ok(true),
            Ok(_) | Err(TrainError::NoGradients) => {}
            Err(TrainError::NonFinite(_)) => break,
            Err(error) => return Err(error),
        }
    }
    Ok(false)
}

fn first_differing_average<M: Module>(a: &Trainer<M>, b: &Trainer<M>) -> Option<String> {
    let mut names = params::layout(a.model()).into_iter().map(|param| param.name);
    names
        .find(|name| a.average_of(name).map(stats::fingerprint) != b.average_of(name).map(stats::fingerprint))
}

fn first_differing<M: Module>(a: &M, b: &M) -> Option<String> {
    let [a, b] = [a, b].map(|model| {
        let values = params::values(model).into_iter();
        values.map(|(name, value)| (name, stats::fingerprint(&value))).collect::<BTreeMap<_, _>>()
    });
    a.keys().chain(b.keys()).find(|name| a.get(*name) != b.get(*name)).cloned()
}

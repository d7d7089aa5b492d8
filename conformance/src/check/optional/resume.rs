//! That a run which is saved, reloaded and resumed equals one that goes straight on.

use burn::tensor::DType;
use gradzoo_ops::files::FileError;
use gradzoo_ops::{AnyTensor, devices, params, stats};
use gradzoo_training::{TrainError, Trainer};

use crate::check::Stop;
use crate::check::context::{Context, Plan, constant};
use crate::check::ledger::Ledger;
use crate::check::run::fingerprints;
use crate::{Subject, Verdict};

/// On each side of the save. The optimizer's state only shows from the second step on.
const STEPS: usize = 2;
/// How often the loss scale can halve.
const MOST_SKIPS: usize = 16;
/// On a GPU, how far the resumed run may be from the other, as a share of the way that they have come since the save.
const DEPARTURE: f64 = 0.02;

pub(super) fn check<S: Subject>(
    context: &Context<'_, S>,
    primed: &S::Model,
    ledger: &mut Ledger,
) -> Result<(), Stop> {
    if !ledger.is_clean() {
        ledger.leave_unchecked("saving, reloading and resuming, in cells with other findings");
    } else if let Some(difference) = first_difference(context, primed, ledger)? {
        ledger.fail_cell(Verdict::ReloadDiffers, difference);
    }
    Ok(())
}

fn first_difference<S: Subject>(
    context: &Context<'_, S>,
    primed: &S::Model,
    ledger: &mut Ledger,
) -> Result<Option<String>, Stop> {
    let Context { checker, subject, cell, recipe, .. } = *context;
    let device = context.for_rank(checker.device());
    let start = |model: &S::Model| {
        Trainer::new(model, &device, context.step_config().learning_rate(checker.highest_rate))
    };
    let advance = |trainer: &mut Trainer<S::Model>| {
        let (end, mut tries) = (trainer.steps() + STEPS as u64, 0..STEPS + MOST_SKIPS);
        while trainer.steps() < end && tries.next().is_some() {
            let (batch, _) = context.draws(trainer.steps(), 0, &Plan::PATIENT, &device).swap_remove(0);
            subject.step(trainer, &[batch], &mut ())?;
        }
        Ok::<_, TrainError>(())
    };
    let differing = |a: &S::Model, b: &S::Model| {
        let [a, b] = [a, b].map(|model| fingerprints(model, |_| true));
        a.keys().chain(b.keys()).find(|name| a.get(*name) != b.get(*name)).cloned()
    };
    let mut straight = start(primed)?;
    advance(&mut straight)?;

    let folder = tempfile::tempdir()
        .map_err(|source| TrainError::from(FileError::write(&std::env::temp_dir(), source)))?;
    let fresh = checker.prepare(subject, cell, recipe, &checker.rng("another start"))?;
    let reloaded = match subject.reload(straight.model(), fresh, folder.path()) {
        Ok(model) => model,
        Err(error) => return Ok(Some(format!("the model could not be saved and loaded: {error}"))),
    };
    let mut resumed = start(&reloaded)?;
    if let Some(name) = differing(straight.model(), resumed.model()) {
        return Ok(Some(format!("`{name}` differs after the model is reloaded")));
    }
    let batch = context.batch(&checker.rng("reloading"), &device, |_| {});
    let output = |trainer: &Trainer<S::Model>| context.output(&constant(&trainer.working_model()), &batch);
    if !context.is_repeat(&output(&straight)?, &output(&resumed)?) {
        return Ok(Some(
            "the output differs after the model is reloaded, although its parameters do not".to_owned(),
        ));
    }

    if context.dtype != DType::F32 && !context.is_mixed() {
        ledger.leave_unchecked("resuming, since Burn reads an optimizer's state back only in f32");
        return Ok(None);
    }
    if let Err(error) = subject.resume(&straight, &mut resumed, folder.path()) {
        return Ok(Some(format!("the trainer's state could not be saved and loaded: {error}")));
    }
    let saved = params::values(straight.model());
    advance(&mut straight)?;
    advance(&mut resumed)?;
    if !devices::is_cpu(&device) {
        let [straight, resumed] = [straight, resumed].map(|trainer| params::values(trainer.model()));
        let (mut apart, mut come) = (0.0, 0.0);
        for (((name, saved), (_, straight)), (_, resumed)) in saved.iter().zip(straight).zip(resumed) {
            // Adam makes full steps of the noise in an inert gradient.
            if ledger.verdict(name) != Some(Verdict::Inert) {
                let distance = |other: &AnyTensor| {
                    stats::norm(&(straight.without_autodiff() + other.without_autodiff() * -1.0))
                };
                (apart, come) = (distance(&resumed).hypot(apart), distance(saved).hypot(come));
            }
        }
        let is_close = apart <= DEPARTURE * come;
        return Ok((!is_close)
            .then(|| format!("the weights depart by {:.1e} of their way after resuming", apart / come)));
    }
    Ok(differing(straight.model(), resumed.model())
        .map(|name| format!("`{name}` differs {STEPS} steps after resuming")))
}

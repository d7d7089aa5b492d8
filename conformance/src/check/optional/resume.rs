//! That a run which is saved, reloaded and resumed equals one that goes straight on.

use burn::tensor::DType;
use gradzoo_ops::files::FileError;
use gradzoo_ops::stats;
use gradzoo_training::{TrainError, Trainer};

use crate::check::Stop;
use crate::check::context::{Context, Plan, constant};
use crate::check::ledger::Ledger;
use crate::check::run::fingerprints;
use crate::{Subject, Verdict};

/// On each side of the save. The optimizer's state only shows from the second step on.
const STEPS: usize = 2;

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
    let device = context.device();
    let start = |model: &S::Model| {
        Trainer::new(model, &device, checker.step.clone().learning_rate(checker.highest_rate))
    };
    let advance = |trainer: &mut Trainer<S::Model>| {
        (0..STEPS).try_for_each(|_| {
            let (batch, _) = context.draws(trainer.steps(), 0, Plan::PATIENT, &device).swap_remove(0);
            subject.step(trainer, &[batch], &mut ()).map(drop)
        })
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
    let output = |trainer: &Trainer<S::Model>| context.output(&constant(trainer.model()), &batch);
    if stats::fingerprint(&output(&straight)?) != stats::fingerprint(&output(&resumed)?) {
        return Ok(Some(
            "the output differs after the model is reloaded, although its parameters do not".to_owned(),
        ));
    }

    if context.dtype != DType::F32 {
        ledger.leave_unchecked("resuming, since Burn reads an optimizer's state back only in f32");
        return Ok(None);
    }
    let state = folder.path().join("gradzoo-state.safetensors");
    if let Err(error) = straight.save_state(&state).and_then(|()| resumed.load_state(&state)) {
        return Ok(Some(format!("the trainer's state could not be saved and loaded: {error}")));
    }
    advance(&mut straight)?;
    advance(&mut resumed)?;
    Ok(differing(straight.model(), resumed.model())
        .map(|name| format!("`{name}` differs {STEPS} steps after resuming")))
}

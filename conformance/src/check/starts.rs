//! The two starts.
//!
//! A zero tensor gives what feeds it a gradient of exactly zero, which looks like a fault. So the model first
//! runs *primed*, with noise in its all-zero trainable tensors: then everything must move in one step. Then it
//! runs *as initialised*, where a parameter may wait some steps but must move in the end.

use std::collections::BTreeSet;

use burn::module::Module;
use gradzoo_lora::{adapter_names, is_up_matrix};
use gradzoo_ops::{AnyTensor, Rng, params, stats};
use gradzoo_training::TrainError;

use super::Stop;
use super::judge::Outcome;
use super::ledger::Ledger;
use super::run::{Context, Plan, Run, fingerprints};
use crate::{Subject, Verdict};

const NOISE: f32 = 0.02;
const LEARNING_RATE_AS_INITIALISED: f64 = 1e-3;
/// The longest chain of zero tensors that a parameter may wait behind, plus one.
const MAX_STEPS: usize = 8;

pub(super) fn run_both<S: Subject>(
    context: &Context<'_, S>,
    mut model: S::Model,
    random_weights: bool,
    ledger: &mut Ledger,
) -> Result<(), Stop> {
    let Context { checker, declaration, .. } = *context;
    let noise = checker.rng("priming");
    if random_weights {
        let frozen = |name: &str| ledger.verdict(name) == Some(Verdict::Frozen);
        model = fill_zeros(model, &noise, frozen);
    }
    let frozen = fingerprints(&model, |name| ledger.verdict(name) == Some(Verdict::Frozen));

    let primed = fill_zeros(model.clone(), &noise, |name| declaration.expects(name));
    let mut run = Run::start(context, &primed, checker.step.clone())?;
    judge_primed(context, &mut run, ledger)?;
    let recomputed = run.finish(&frozen, ledger);
    check_adapters(context, &primed, ledger)?;
    drop(primed);

    let mut run =
        Run::start(context, &model, checker.step.clone().learning_rate(LEARNING_RATE_AS_INITIALISED))?;
    judge_as_initialised(context, &mut run, ledger)?;
    run.finish(&frozen, ledger);
    if !recomputed && ledger.is_clean() {
        return Err(Stop::Skip("no marked block lies between a trainable parameter and the loss".to_owned()));
    }
    Ok(())
}

fn fill_zeros<M: Module>(model: M, rng: &Rng, selected: impl Fn(&str) -> bool) -> M {
    params::map(model, |name, value| {
        let noise = || rng.fork(name).normal(&value.shape(), NOISE, &value.device()).cast(value.dtype());
        (selected(name) && stats::norm(value) == 0.0).then(|| noise().in_place_of(value))
    })
}

/// One step with accumulation, then one for each declared condition.
fn judge_primed<S: Subject>(
    context: &Context<'_, S>,
    run: &mut Run<'_, S>,
    ledger: &mut Ledger,
) -> Result<(), Stop> {
    let declaration = context.declaration;
    for (param, outcome) in run.step(Plan { micro_batches: 2, condition: None }, ledger)? {
        let name = &param.name;
        let inert = declaration.is_exempt(name, Verdict::Inert);
        match outcome {
            Outcome::Moved if inert => {
                ledger.fail(name, Verdict::StaleExemption, "declared inert, but it trains")
            }
            Outcome::Moved if declaration.is_exempt(name, Verdict::Conditional) => {
                ledger.pass(name, Verdict::Conditional, None);
            }
            Outcome::Moved => ledger.pass(name, Verdict::Updated, None),
            _ if inert => ledger.pass(name, Verdict::Inert, None),
            // A bias that cancels is common and harmless. A whole matrix that does is a fault in the model.
            Outcome::Noise if param.shape.len() < 2 => ledger.pass(name, Verdict::Inert, None),
            idle => ledger.fail(name, idle.as_failure(), idle.describe("from the primed start")),
        }
    }
    let conditions: BTreeSet<_> =
        declaration.exempted(Verdict::Conditional).map(|exempt| exempt.reason.as_str()).collect();
    for condition in conditions {
        // What is not exempt must train on these batches too.
        for (param, outcome) in run.step(Plan { micro_batches: 1, condition: Some(condition) }, ledger)? {
            if outcome != Outcome::Moved && ledger.verdict(&param.name) == Some(Verdict::Updated) {
                ledger.fail(
                    &param.name,
                    outcome.as_failure(),
                    outcome.describe(&format!("when {condition}")),
                );
            }
        }
    }
    Ok(())
}

fn judge_as_initialised<S: Subject>(
    context: &Context<'_, S>,
    run: &mut Run<'_, S>,
    ledger: &mut Ledger,
) -> Result<(), Stop> {
    let trained = context
        .declaration
        .expected()
        .filter(|param| ledger.verdict(&param.name).is_some_and(Verdict::has_trained));
    let mut waiting: BTreeSet<_> = trained.map(|param| param.name.as_str()).collect();
    for step in 1..=MAX_STEPS {
        for (param, outcome) in run.step(Plan { micro_batches: 1, condition: None }, ledger)? {
            let name = param.name.as_str();
            if outcome == Outcome::Moved {
                if waiting.remove(name) && step > 1 {
                    ledger.pass(name, Verdict::Gated, Some(step));
                }
            } else if step == MAX_STEPS && waiting.contains(name) {
                let when = format!("in all {MAX_STEPS} steps from the start as initialised");
                ledger.fail(name, outcome.as_failure(), outcome.describe(&when));
            }
        }
        waiting.retain(|name| !ledger.has_failed(name));
        if waiting.is_empty() {
            break;
        }
    }
    Ok(())
}

/// Adapters that train must also change what the model returns.
fn check_adapters<S: Subject>(
    context: &Context<'_, S>,
    primed: &S::Model,
    ledger: &mut Ledger,
) -> Result<(), Stop> {
    let adapters = adapter_names(primed);
    if adapters.is_empty() {
        return Ok(());
    }
    let Context { checker, subject, .. } = *context;
    let output = |model: &S::Model| {
        let model = params::independent_copy(model, AnyTensor::constant);
        let batch = context.batch(checker.rng("adapters"), None, &checker.device.clone().autodiff());
        let rng = checker.rng("output");
        let output = checker.drawing(subject, &rng, || subject.output(&model, &batch, &mut rng.fork("loss")));
        output.map(|output| stats::fingerprint(&output)).map_err(TrainError::Loss)
    };
    let base = params::map(primed.clone(), |name, value| {
        is_up_matrix(name).then(|| value.zeros_like().in_place_of(value))
    });
    if output(primed)? == output(&base)? {
        for name in adapters.iter().filter(|name| context.declaration.expects(name)) {
            ledger.fail(name, Verdict::NotApplied, "the model's output is the same without its adapters");
        }
    }
    Ok(())
}

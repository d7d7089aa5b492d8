//! The two starts.
//!
//! A zero tensor gives what feeds it a gradient of exactly zero, which looks like a fault. So the model first
//! runs *primed*, with noise in its all-zero trainable tensors: then everything must move in one step. Then it
//! runs *as initialised*, where a parameter may wait some steps but must move in the end.

use std::collections::BTreeSet;

use burn::module::Module;
use burn::tensor::DType;
use gradzoo_lora::{adapter_names, is_up_matrix};
use gradzoo_ops::{Rng, params, stats};

use super::checker::USUAL_LEARNING_RATE;
use super::context::{Context, Plan, constant};
use super::judge::Outcome;
use super::ledger::Ledger;
use super::reference::{Inert, Reference};
use super::run::{Run, fingerprints};
use super::{Stop, cast, optional};
use crate::{Subject, Verdict};

const NOISE: f32 = 0.02;
/// The longest chain of zero tensors that a parameter may wait behind, plus one.
pub(super) const MAX_STEPS: usize = 8;

pub(super) fn run_both<S: Subject>(
    context: &Context<'_, S>,
    mut model: S::Model,
    ledger: &mut Ledger,
) -> Result<(), Stop> {
    let Context { checker, declaration, recipe, .. } = *context;
    let noise = checker.rng("priming");
    if recipe.random_weights {
        let frozen = |name: &str| ledger.verdict(name) == Some(Verdict::Frozen);
        model = fill_zeros(model, &noise, frozen);
    }
    let frozen = fingerprints(&model, |name| ledger.verdict(name) == Some(Verdict::Frozen));

    let primed = fill_zeros(model.clone(), &noise, |name| declaration.expects(name));
    let inert = context.is_half().then(|| inert_in_f32(context, &primed)).transpose()?;
    let mut run = Run::start(context, &primed, inert.as_ref())?;
    if checker.first_rate != checker.highest_rate {
        run.set_learning_rate(checker.first_rate);
        run.step(&Plan::PATIENT, ledger)?;
    }
    run.set_learning_rate(checker.highest_rate);
    judge_primed(context, &mut run, ledger)?;
    let recomputed = run.finish(&frozen, ledger)?;
    check_adapters(context, &primed, ledger)?;
    optional::run(context, &primed, ledger)?;
    drop(primed);

    if context.is_half() {
        ledger.leave_unchecked(
            "in half precision, the start as initialised and the values of single gradients",
        );
    } else {
        let mut run = Run::start(context, &model, None)?;
        run.set_learning_rate(checker.highest_rate.max(USUAL_LEARNING_RATE));
        judge_as_initialised(context, &mut run, ledger)?;
        run.finish(&frozen, ledger)?;
    }
    if !recomputed && ledger.is_clean() {
        return Err(Stop::Skip("no marked block lies between a trainable parameter and the loss".to_owned()));
    }
    Ok(())
}

/// What gets only noise. A model that was built in half precision may not run in f32, so its recipe has to say.
fn inert_in_f32<S: Subject>(context: &Context<'_, S>, primed: &S::Model) -> Result<BTreeSet<String>, Stop> {
    let expected = context.declaration.expected().map(|param| param.name.clone());
    if context.checker.dtype.is_none() && !context.is_mixed() {
        return Ok(expected.filter(|name| context.declaration.is_exempt(name, Verdict::Inert)).collect());
    }
    let (wide, device) = (context.in_dtype(DType::F32), context.plain_device());
    let draws = wide.draws(0, 0, &Plan::PATIENT, &device);
    let reference =
        Reference::compute(&wide, &cast(primed, DType::F32), &draws, Inert::AtLeast(&|_| false), None)?;
    Ok(expected.filter(|name| reference.is_noise(name)).collect())
}

fn fill_zeros<M: Module>(model: M, rng: &Rng, selected: impl Fn(&str) -> bool) -> M {
    params::map(model, |name, value| {
        let noise = || rng.fork(name).normal(&value.shape(), NOISE, &value.device()).cast(value.dtype());
        (selected(name) && stats::norm(value) == 0.0).then(|| noise().in_place_of(value))
    })
}

/// One step with accumulation, then one with uneven shares if that is asked for, and one for each declared condition.
fn judge_primed<'a, S: Subject>(
    context: &Context<'a, S>,
    run: &mut Run<'_, S>,
    ledger: &mut Ledger,
) -> Result<(), Stop> {
    let declaration = context.declaration;
    for (param, outcome) in run.step(&Plan::strict((2, 2)), ledger)? {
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
    let uneven = (context.checker.uneven_shares && context.cell.ranks > 1)
        .then(|| (Plan::strict((2, 1)), "the ranks have uneven shares"));
    let under = |condition: &'a str| {
        (Plan { condition: Some(condition.to_owned()), ..Plan::strict((1, 1)) }, condition)
    };
    for (plan, condition) in uneven.into_iter().chain(conditions.into_iter().map(under)) {
        // What is not exempt must train on these batches too.
        for (param, outcome) in run.step(&plan, ledger)? {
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
        for (param, outcome) in run.step(&Plan::PATIENT, ledger)? {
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
    let batch = context.batch(&context.checker.rng("adapters"), &context.plain_device(), |_| {});
    let output = |model: &S::Model| context.output(&constant(&context.working(model)), &batch);
    let base = params::map(primed.clone(), |name, value| {
        is_up_matrix(name).then(|| value.zeros_like().in_place_of(value))
    });
    if context.is_repeat(&output(primed)?, &output(&base)?) {
        for name in adapters.iter().filter(|name| context.declaration.expects(name)) {
            ledger.fail(name, Verdict::NotApplied, "the model's output is the same without its adapters");
        }
    }
    Ok(())
}

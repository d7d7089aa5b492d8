//! The gradients against finite differences of the loss, in time that grows with the model and not with its square.
//!
//! One direction runs through many tensors, each scaled so that it adds about as much to the slope as any other. Only
//! a group whose slope is wrong is halved, down to the tensors that are to blame.

mod meter;
mod narrowing;
mod targets;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use burn::tensor::DType;
use gradzoo_checkpointing::disable;
use gradzoo_ops::devices;
use gradzoo_training::TrainError;
use gradzoo_verdicts::facts::{Fit, Slope};
use gradzoo_verdicts::{Cause, Judge, Verdict};
use meter::UNKNOWN;
use narrowing::{Effort, slopes_on_one_batch};

use super::Stop;
use super::context::{Context, cast};
use super::diagnosis::{Place, reading_order};
use super::panics::quietly;
use super::shared::{Evidence, unchecked};
use super::weights::{amplified, changed, redrawn};
use crate::Subject;

/// The batches for a routed model, and for one of few tensors, in which they cost little.
const LEAST_BATCHES: usize = 8;
/// A model with this many tensors gets one batch, and one with half as many two.
const FEW_TENSORS: usize = 256;
/// In a routed model, the batches on which tensors that the first ones missed are looked for.
const MOST_BATCHES: usize = 32;

pub(super) fn check<S: Subject>(
    context: Context<'_, S>,
    primed: &S::Model,
    judge: &Judge,
) -> Result<Evidence, Stop> {
    let fits = |dtype: &DType| match dtype {
        DType::F64 => {
            devices::computes_in_f64(context.checker.device())
                && !context.is_large()
                && context.has_room_for(3.0, 8.0)
        }
        _ => context.has_room_for(0.0, 4.0),
    };
    for dtype in [DType::F64, DType::F32].into_iter().filter(fits) {
        // Burn panics where a model mixes a tensor of its own float type with these.
        let found = quietly(|| measure(context.in_dtype(dtype), &disable(cast(primed, dtype)), judge));
        let Some(Ok((slopes, cause))) = found else { continue };
        let lacks_conditions = !has_few_tensors(&context) && !context.scope.conditions().is_empty();
        return Ok(Arc::new(move |judge| {
            if lacks_conditions {
                judge.leave_unchecked(
                    "finite differences on the declared kinds of batch, in a model of many tensors",
                );
            }
            if dtype != DType::F64 {
                judge.leave_unchecked(
                    "finite differences in f64, which the model is too large for or cannot run in; f32 finds only large errors",
                );
            }
            for (name, slope) in &slopes {
                judge.learn(name, |facts| facts.slope = Some(*slope));
            }
            judge.explain(Verdict::WrongGradient, cause.clone());
        }));
    }
    Ok(unchecked("gradients against finite differences, since the model can run in neither f64 nor f32 here"))
}

fn has_few_tensors<S>(context: &Context<'_, S>) -> bool {
    context.scope.params().len() <= FEW_TENSORS
}

/// In f32 the full effort takes thousands of passes, and on a GPU each of them launches a kernel for every operation.
fn is_costly<S: Subject>(context: &Context<'_, S>) -> bool {
    let is_on_a_gpu = !devices::is_cpu(context.checker.device());
    context.is_large() || (is_on_a_gpu && context.dtype != DType::F64 && !has_few_tensors(context))
}

fn measure<S: Subject>(
    context: Context<'_, S>,
    model: &S::Model,
    judge: &Judge,
) -> Result<(HashMap<String, Slope>, Cause), TrainError> {
    let inert = judge.passing_as(Verdict::Inert).into_iter().collect();
    let mut survey = Survey { open: judge.open(), inert, slopes: HashMap::new(), place: None };
    // A cut may be in a branch that only some batches take.
    let (least, most) = if judge.is_routed() {
        (context.budget(LEAST_BATCHES).max(1), context.budget(MOST_BATCHES))
    } else {
        let batches =
            (FEW_TENSORS / context.scope.params().len()).clamp(1, context.budget(LEAST_BATCHES).max(1));
        (batches, batches)
    };
    for batch in 0..most {
        if batch >= least && survey.unmeasured().is_empty() {
            break;
        }
        let context =
            if batch == 0 { context } else { context.with_other_data(&format!("differences {batch}")) };
        let effort = match batch {
            0 if !is_costly(&context) => Effort::Full,
            _ if batch < least => Effort::Brief,
            _ => Effort::BriefIfItReachesMore,
        };
        survey.add_batch(context, model, None, effort)?;
    }
    for condition in context.scope.conditions().into_iter().filter(|_| has_few_tensors(&context)) {
        survey.add_batch(context, model, Some(condition), Effort::Brief)?;
    }
    for name in survey.unmeasured() {
        survey.slopes.insert(name.to_owned(), UNKNOWN);
    }
    // A gradient may fade below the rounding on its way down. A cut in the code is there with any weights.
    for draw in [redrawn, amplified] {
        if !is_costly(&context) && survey.slopes.values().any(|slope| slope.fit() == Fit::Unknown) {
            let context = context.with_other_data("differences with other weights");
            survey.add_batch(context, &changed(&context, model, draw), None, Effort::Full)?;
        }
    }

    let place = survey.place.map_or_else(|| "on their way to the loss".to_owned(), |place| place.to_string());
    let cause = format!(
        "the gradient is not the slope of the loss: a path is cut, or has a wrong backward pass, {place}"
    );
    let fix =
        "look there for a `detach`, a value that is read out as a plain number, or a hand-written gradient";
    let cause = Cause::new(cause, fix, &wrong(&context, &survey.slopes));
    Ok((survey.slopes, cause))
}

/// What the batches so far have shown.
struct Survey<'a> {
    /// The tensors that are not known to be wrong.
    open: Vec<&'a str>,
    inert: HashSet<&'a str>,
    slopes: HashMap<String, Slope>,
    place: Option<Place>,
}

impl<'a> Survey<'a> {
    fn unmeasured(&self) -> Vec<&'a str> {
        let is_unmeasured = |name: &&str| !self.slopes.contains_key(*name) && !self.inert.contains(name);
        self.open.iter().copied().filter(is_unmeasured).collect()
    }

    /// Measures on the context's first batch.
    fn add_batch<S: Subject>(
        &mut self,
        context: Context<'_, S>,
        model: &S::Model,
        condition: Option<&str>,
        effort: Effort,
    ) -> Result<(), TrainError> {
        let targets = targets::find(&context, model, condition, &self.open, &self.inert)?;
        if effort == Effort::BriefIfItReachesMore
            && targets.iter().all(|target| self.slopes.contains_key(&target.name))
        {
            return Ok(());
        }
        let open_before = self.open.len();
        for (name, slope) in slopes_on_one_batch(context, model, condition, &targets, effort)? {
            let is_settled = self.slopes.get(&name).is_some_and(|earlier| earlier.fit() != Fit::Unknown);
            if slope.fit() == Fit::Wrong || !is_settled {
                self.slopes.insert(name, slope);
            }
        }
        self.open.retain(|name| self.slopes.get(*name).is_none_or(|slope| slope.fit() != Fit::Wrong));
        if self.open.len() < open_before {
            self.place = locate(&context, model, condition, &self.slopes)?.or(self.place.take());
        }
        Ok(())
    }
}

/// Where the wrong ones of the `slopes` begin, seen from the loss.
fn locate<S: Subject>(
    context: &Context<'_, S>,
    model: &S::Model,
    condition: Option<&str>,
    slopes: &HashMap<String, Slope>,
) -> Result<Option<Place>, TrainError> {
    let wrong: HashSet<_> = wrong(context, slopes).into_iter().collect();
    let order = reading_order(context, model, &context.first_draw(condition))?;
    let is_judged = |name: &str| slopes.get(name).is_some_and(|slope| slope.fit() != Fit::Unknown);
    Ok(Place::after(&order, |name| wrong.contains(name), is_judged))
}

/// In field order.
fn wrong<'a, S>(context: &Context<'a, S>, slopes: &HashMap<String, Slope>) -> Vec<&'a str> {
    let is_wrong = |name: &&str| slopes.get(*name).is_some_and(|slope| slope.fit() == Fit::Wrong);
    let judged = context.scope.expected().filter(|param| !param.is_exempt(Verdict::Surrogate));
    judged.map(|param| param.name.as_str()).filter(is_wrong).collect()
}

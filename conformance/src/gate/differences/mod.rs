//! The gradients against finite differences of the loss, in time that grows with the model and not with its square.
//!
//! One direction runs through many tensors, each scaled so that it adds about as much to the slope as any other. Only
//! a group whose slope is wrong is halved, down to the tensors that are to blame.

mod meter;
mod targets;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use burn::tensor::DType;
use gradzoo_checkpointing::disable;
use gradzoo_training::TrainError;
use gradzoo_verdicts::facts::{Fit, Slope};
use gradzoo_verdicts::{Cause, Judge, Verdict};
use meter::{Meter, UNKNOWN};
use targets::{Aim, Target};

use super::Stop;
use super::context::{Context, cast};
use super::diagnosis::{Place, reading_order};
use super::panics::quietly;
use super::shared::{Evidence, unchecked};
use crate::Subject;

/// The tensors of a group differ at most this much in how strongly the loss follows them. In a wider one, the step
/// that is small enough for the weakest would be lost in rounding for the strongest.
const BAND: f64 = 16.0;
/// In a routed model, the batches on which tensors that the first one missed are looked for.
const BATCHES: usize = 32;
/// How many groups are measured to narrow a wrong slope down. After that, a wrong group is blamed whole.
const FOR_WRONG: usize = 1024;
/// The same to sharpen slopes that are too uncertain.
const FOR_UNKNOWN: usize = 48;
/// In f32 a leaning direction may be a tenth off, which is more than a whole missing path adds to it.
const AIMS_IN_F32: [Aim; 4] = [Aim::Leaning, Aim::Random, Aim::Random, Aim::Dead];
/// The most directions that go into confirming a wrong slope, with the first.
const DIRECTIONS: usize = 5;

pub(super) fn check<S: Subject>(
    context: Context<'_, S>,
    primed: &S::Model,
    judge: &Judge,
) -> Result<Evidence, Stop> {
    let fits = |dtype: &DType| match dtype {
        DType::F64 => context.checker.device().supports_dtype(DType::F64) && context.has_room_for(3.0, 8.0),
        _ => context.has_room_for(0.0, 4.0),
    };
    for dtype in [DType::F64, DType::F32].into_iter().filter(fits) {
        // Burn panics where a model mixes a tensor of its own float type with these.
        let found = quietly(|| measure(context.in_dtype(dtype), &disable(cast(primed, dtype)), judge));
        let Some(Ok((slopes, cause))) = found else { continue };
        return Ok(Arc::new(move |judge| {
            if dtype != DType::F64 {
                judge.leave_unchecked(
                    "finite differences in f64, which the model cannot run in here; f32 finds only large errors",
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

fn measure<S: Subject>(
    context: Context<'_, S>,
    model: &S::Model,
    judge: &Judge,
) -> Result<(HashMap<String, Slope>, Cause), TrainError> {
    let inert: HashSet<_> = judge.passing_as(Verdict::Inert).into_iter().collect();
    let mut waiting = judge.open();
    let mut slopes = HashMap::new();
    let mut place = None;
    for batch in 0..if judge.is_routed() { context.budget(BATCHES) } else { 1 } {
        let context =
            if batch == 0 { context } else { context.with_other_data(&format!("differences {batch}")) };
        let targets = targets::find(&context, model, &waiting, &inert)?;
        slopes.extend(slopes_on_one_batch(context, model, &targets)?);

        let wrong: HashSet<_> = wrong(&context, &slopes).into_iter().collect();
        if place.is_none() && !wrong.is_empty() {
            let order = reading_order(&context, model, &context.first_draw(None))?;
            place = Place::after(&order, |name| wrong.contains(name), |name| slopes.contains_key(name));
        }
        waiting.retain(|name| !slopes.contains_key(*name) && !inert.contains(name));
        if waiting.is_empty() {
            break;
        }
    }
    slopes.extend(waiting.into_iter().map(|name| (name.to_owned(), UNKNOWN)));

    let place = place.map_or_else(|| "on their way to the loss".to_owned(), |place| place.to_string());
    let cause = format!(
        "the gradient is not the slope of the loss: a path is cut, or has a wrong backward pass, {place}"
    );
    let fix =
        "look there for a `detach`, a value that is read out as a plain number, or a hand-written gradient";
    let cause = Cause::new(cause, fix, &wrong(&context, &slopes));
    Ok((slopes, cause))
}

fn slopes_on_one_batch<S: Subject>(
    context: Context<'_, S>,
    model: &S::Model,
    targets: &[Target],
) -> Result<HashMap<String, Slope>, TrainError> {
    let meter = Meter::new(context, model)?;
    let is_declared = |target: &&Target| {
        context.scope.get(&target.name).is_some_and(|param| param.is_exempt(Verdict::Surrogate))
    };
    let (declared, others): (Vec<_>, Vec<_>) = targets.iter().partition(is_declared);
    let mut slopes = HashMap::<String, Slope>::new();
    // These only have to show that they still need their exemption.
    for group in bands(declared) {
        let slope = meter.slope(&group, 0)?;
        slopes.extend(group.iter().map(|target| (target.name.clone(), slope)));
    }

    let aims = if context.dtype == DType::F64 { &[Aim::Leaning][..] } else { &AIMS_IN_F32 };
    for (round, &aim) in aims.iter().enumerate() {
        let is_open =
            |target: &&&Target| slopes.get(&target.name).is_none_or(|slope| slope.fit() != Fit::Wrong);
        let aimed: Vec<_> = others.iter().filter(is_open).filter_map(|target| target.aimed(aim)).collect();
        let mut narrowing = Narrowing {
            slopes: Vec::new(),
            first_direction: round * DIRECTIONS,
            measured: 0,
            most_for_wrong: context.budget(FOR_WRONG),
            most_for_unknown: context.budget(FOR_UNKNOWN),
        };
        for group in bands(aimed.iter().collect()) {
            narrowing.narrow(&meter, &group)?;
        }
        // The later rounds can only convict.
        slopes.extend(
            narrowing.slopes.into_iter().filter(|(_, slope)| round == 0 || slope.fit() == Fit::Wrong),
        );
    }
    meter.check_that_it_repeats()?;
    Ok(slopes)
}

/// In field order.
fn wrong<'a, S>(context: &Context<'a, S>, slopes: &HashMap<String, Slope>) -> Vec<&'a str> {
    let is_wrong = |name: &&str| slopes.get(*name).is_some_and(|slope| slope.fit() == Fit::Wrong);
    let judged = context.scope.expected().filter(|param| !param.is_exempt(Verdict::Surrogate));
    judged.map(|param| param.name.as_str()).filter(is_wrong).collect()
}

/// Groups of tensors that the loss follows about equally.
fn bands(targets: Vec<&Target>) -> Vec<Vec<&Target>> {
    let strongest = targets.iter().map(|target| target.strength).fold(0.0, f64::max);
    let mut bands = BTreeMap::<_, Vec<_>>::new();
    for target in targets {
        bands.entry((strongest / target.strength).log(BAND) as usize).or_default().push(target);
    }
    bands.into_values().collect()
}

struct Narrowing {
    slopes: Vec<(String, Slope)>,
    first_direction: usize,
    measured: usize,
    most_for_wrong: usize,
    most_for_unknown: usize,
}

impl Narrowing {
    fn narrow<S: Subject>(&mut self, meter: &Meter<'_, S>, group: &[&Target]) -> Result<(), TrainError> {
        let mut slope = meter.slope(group, self.first_direction)?;
        self.measured += 1;
        let may_split = match slope.fit() {
            Fit::Exact | Fit::Rough => false,
            Fit::Unknown => self.measured < self.most_for_unknown,
            Fit::Wrong => self.measured < self.most_for_wrong,
        };
        if may_split && group.len() > 1 {
            let (earlier, later) = group.split_at(group.len() / 2);
            // The later half first, since it tells where the fault is.
            self.narrow(meter, later)?;
            return self.narrow(meter, earlier);
        }
        if slope.fit() == Fit::Wrong {
            slope = self.confirm(meter, group, slope)?;
        }
        self.slopes.extend(group.iter().map(|target| (target.name.clone(), slope)));
        Ok(())
    }

    /// Kinks and rounding can make one measurement look certain and wrong. A wrong gradient is so in most directions.
    fn confirm<S: Subject>(
        &self,
        meter: &Meter<'_, S>,
        group: &[&Target],
        first: Slope,
    ) -> Result<Slope, TrainError> {
        let (mut wrong, mut others) = (1, Vec::new());
        while 2 * wrong.max(others.len()) < DIRECTIONS {
            let slope = meter.slope(group, self.first_direction + wrong + others.len())?;
            if slope.fit() == Fit::Wrong {
                wrong += 1;
            } else {
                others.push(slope);
            }
        }
        Ok(if wrong > others.len() { first } else { others[0] })
    }
}

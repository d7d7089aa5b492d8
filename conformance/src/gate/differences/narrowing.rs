//! The slopes on one batch: groups of tensors are measured together, and halved where that does not settle them.

use std::collections::{BTreeMap, HashMap};

use burn::tensor::DType;
use gradzoo_training::TrainError;
use gradzoo_verdicts::Verdict;
use gradzoo_verdicts::facts::{Fit, Slope};

use super::meter::Meter;
use super::targets::{Aim, Target};
use crate::Subject;
use crate::gate::context::Context;

/// The tensors of a group differ at most this much in how strongly the loss follows them. In a wider one, the step
/// that is small enough for the weakest would be lost in rounding for the strongest.
const BAND: f64 = 16.0;
/// How many groups are measured to narrow a wrong slope down. After that, a wrong group is blamed whole.
const FOR_WRONG: usize = 1024;
/// The same to sharpen slopes that are too uncertain.
const FOR_UNKNOWN: usize = 48;
/// In f32 a leaning direction may be a tenth off, which is more than a whole missing path adds to it.
const AIMS_IN_F32: [Aim; 4] = [Aim::Leaning, Aim::Random, Aim::Random, Aim::Dead];
/// The most directions that go into confirming a wrong slope, with the first.
const DIRECTIONS: usize = 5;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Effort {
    Full,
    /// Fewer directions, and fewer tries at slopes that are uncertain.
    Brief,
    /// The same, and only if the batch reaches a tensor that has no slope yet.
    BriefIfItReachesMore,
}

pub(super) fn slopes_on_one_batch<S: Subject>(
    context: Context<'_, S>,
    model: &S::Model,
    condition: Option<&str>,
    targets: &[Target],
    effort: Effort,
) -> Result<HashMap<String, Slope>, TrainError> {
    let meter = Meter::new(context, model, condition)?;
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

    let aims = match effort {
        _ if context.dtype == DType::F64 => &[Aim::Leaning][..],
        Effort::Full => &AIMS_IN_F32,
        _ => &AIMS_IN_F32[..2],
    };
    let most_for_unknown = context.budget(if effort == Effort::Full { FOR_UNKNOWN } else { FOR_UNKNOWN / 8 });
    for (round, &aim) in aims.iter().enumerate() {
        let is_open =
            |target: &&&Target| slopes.get(&target.name).is_none_or(|slope| slope.fit() != Fit::Wrong);
        let aimed: Vec<_> = others.iter().filter(is_open).filter_map(|target| target.aimed(aim)).collect();
        let mut narrowing = Narrowing {
            slopes: Vec::new(),
            first_direction: round * DIRECTIONS,
            measured: 0,
            most_for_wrong: context.budget(FOR_WRONG),
            most_for_unknown,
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

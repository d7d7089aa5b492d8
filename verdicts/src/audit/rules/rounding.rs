//! Did most of its updates round away? A weight that is kept in bf16 cannot take a step below 1/512 of itself, so
//! only the smallest elements train. A sparse update, or a table's unseen rows, leaves elements of every size still.

use super::case::{Answer, Case, answer};
use crate::audit::facts::{Role, Tensor};
use crate::audit::state::State;

/// The moved elements are the small ones if their mean is below this share of the mean of all. For the smallest 60% of
/// normal values it is 0.49.
const SMALL: f64 = 0.5;
/// With fewer moved elements than this, the update is lost, whether in training or in saving.
const FEW: f64 = 0.2;
/// With up to this many it is lost if the others would show a step as long as the one that these took.
const MOST: f64 = 0.6;
/// With fewer moved elements than this, their mean is chance.
const ENOUGH: f64 = 16.0;

/// Sums over the elements of one tensor or of many. Sizes are in units of their tensor's mean magnitude.
#[derive(Default)]
struct Sums {
    count: f64,
    changed: f64,
    changed_sizes: f64,
    /// The squares of the steps, in units of the spacing at the mean magnitude.
    steps: f64,
}

impl Sums {
    fn of<'a>(tensors: impl IntoIterator<Item = &'a Tensor>) -> Self {
        let mut sums = Self::default();
        for tensor in tensors {
            let (Some(difference), Some(values)) = (tensor.difference(), tensor.values) else { continue };
            let Some(coarse) = difference.coarse.filter(|coarse| coarse.magnitudes > 0.0) else { continue };
            let mean = coarse.magnitudes / values.count as f64;
            sums.count += values.count as f64;
            sums.changed += difference.changed as f64;
            sums.changed_sizes += coarse.changed_magnitudes / mean;
            sums.steps += (difference.norm / (mean * coarse.epsilon)).powi(2);
        }
        sums
    }

    fn is_rounded_away(&self) -> bool {
        let share = self.changed / self.count;
        let are_small = self.changed >= ENOUGH && self.changed_sizes < SMALL * self.changed;
        let would_show = self.steps > self.changed;
        are_small && (share < FEW || (share < MOST && would_show))
    }
}

/// Whether that holds for the `changed` tensors as a whole.
pub(super) fn is_rounded_away<'a>(changed: impl Iterator<Item = &'a Tensor>) -> bool {
    let (tables, others): (Vec<_>, Vec<_>) = changed.partition(|tensor| tensor.role == Role::Table);
    let others = Sums::of(others);
    if others.changed >= ENOUGH { others.is_rounded_away() } else { Sums::of(tables).is_rounded_away() }
}

pub(super) fn judge(case: &Case<'_>) -> Option<Answer> {
    if case.is_still {
        return None;
    }
    let own = Sums::of([case.tensor]);
    let can_tell_alone = case.tensor.values?.is_matrix && case.tensor.role != Role::Table;
    let is_like_the_rest = case.run.is_rounded_away && own.changed < MOST * own.count;
    if is_like_the_rest || (can_tell_alone && own.is_rounded_away()) {
        let meaning = "only their smallest elements moved, since their type is too coarse for the steps; train and save them in f32";
        return answer(State::RoundedAway, meaning);
    }
    None
}

//! Does the loss reach all of it? Fused projections, stacked experts and grouped convolutions keep many layers in one
//! tensor, and a third of it can be dead while the tensor moves.
//!
//! Scattered unreached indices are normal: dead ReLUs, a blank input feature, tokens outside the batch. Two kinds fail:
//!
//! - A *block* that no batch reaches: one layer of a stack, or a run of indices too long to be chance.
//! - Indices that stay dead whatever the weights are, as no dead ReLU does.

use super::{Advice, Answer, Case, Failure, Need};
use crate::facts::Reach;
use crate::observation::Signal;
use crate::{DeadSlices, Role, Verdict};

/// How unlikely a run must be, were the dead indices scattered at random. A third of 18 is.
const CHANCE: f64 = 2e-4;
/// A ReLU sleeps through a draw of the weights at most about every other time, and so through these once in 10^5.
const LEAST_REDRAWS: usize = 16;

pub(super) const ADVICE: &[Advice] = &[Advice {
    verdict: Verdict::PartlyTrained,
    cause: "a part of a fused layer's output is never used, an expert is never chosen, or a part of its input is always zero",
    fix: "use every part, or make the layer smaller",
}];

pub(super) fn judge(case: &Case<'_>) -> Answer {
    let Some(Reach::Part(axes)) = &case.facts.reach else {
        return Answer::Pass;
    };
    if case.param.is_exempt(Verdict::Masked) || case.best_signal() < Signal::Real {
        return Answer::Pass;
    }
    let (mut blocks, mut lasting) = (Vec::new(), Vec::new());
    for (axis, reached) in axes.iter().enumerate() {
        if case.param.role == Role::Table && axis + 1 < axes.len() {
            continue;
        }
        let may_move = |index| axis > 0 || case.param.rows.as_ref().is_none_or(|rows| rows.contains(&index));
        let is_dead = |index: usize| !reached[index] && may_move(index);
        let stays_dead = |index: usize| match &case.facts.reach_when_redrawn {
            Some(Reach::Whole) => false,
            Some(Reach::Part(redrawn)) => is_dead(index) && !redrawn[axis][index],
            None => is_dead(index),
        };
        let dead = DeadSlices::of(axis, reached.len(), is_dead);
        let is_input = case.param.role == Role::Layer { input_axis: axis };
        if case.param.role == (Role::Stack { axis }) {
            blocks.push(dead);
        } else if !is_input {
            // On the input's side, one dead channel of a flattened picture is a long run.
            blocks.push(improbable_runs(dead));
        }
        let dead = DeadSlices::of(axis, reached.len(), stays_dead);
        if !is_input || is_more_than_blank_features(&dead) {
            lasting.push(dead);
        }
    }
    blocks.retain(|dead| dead.count() > 0);
    lasting.retain(|dead| dead.count() > 0);

    let is_proven = case.facts.redraws >= LEAST_REDRAWS;
    if is_proven && !lasting.is_empty() {
        blocks.retain(|block| lasting.iter().all(|dead| dead.axis != block.axis));
        lasting.append(&mut blocks);
        Answer::Suspect(Need::Redraws, failure(lasting))
    } else if !blocks.is_empty() {
        Answer::Suspect(Need::Slices, failure(blocks))
    } else if !lasting.is_empty() {
        Answer::Undecided(
            Need::Redraws,
            Some("the tensors with unreached rows or columns that may be dead ReLUs"),
        )
    } else {
        Answer::Pass
    }
}

fn failure(dead: Vec<DeadSlices>) -> Failure {
    let places: Vec<_> = dead.iter().map(ToString::to_string).collect();
    let detail = format!("no batch reaches {}", places.join(", or "));
    Failure { dead, ..Failure::new(Verdict::PartlyTrained, detail).unless(Verdict::Masked) }
}

/// Keeps the runs that as many scattered indices would hardly form.
fn improbable_runs(mut dead: DeadSlices) -> DeadSlices {
    let (size, count) = (dead.size, dead.count());
    dead.ranges.retain(|&[start, end]| {
        let length = end - start;
        let is_aligned = size.is_multiple_of(length) && start.is_multiple_of(length);
        let places = if is_aligned { size / length } else { size - length + 1 };
        let all_dead: f64 = (0..length).map(|index| (count - index) as f64 / (size - index) as f64).product();
        length >= 4 && places as f64 * all_dead < CHANCE
    });
    dead
}

/// Data has features that are always zero. A quarter of all, or a run of them, is a part that is missing.
fn is_more_than_blank_features(dead: &DeadSlices) -> bool {
    let longest = dead.ranges.iter().map(|[start, end]| end - start).max().unwrap_or(0);
    4 * dead.count() >= dead.size || longest >= 4 || (longest >= 2 && 16 * longest >= dead.size)
}

/// The rows of a table that no batch looked up.
pub(crate) fn unseen_rows(case: &Case<'_>) -> Option<usize> {
    let (Role::Table, Some(Reach::Part(axes))) = (case.param.role, &case.facts.reach) else {
        return None;
    };
    let rows = axes.iter().rev().nth(1)?;
    Some(rows.iter().filter(|&&is_reached| !is_reached).count()).filter(|&count| count > 0)
}

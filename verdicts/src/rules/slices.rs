//! Does the loss reach all of it? Fused projections, stacked experts and grouped convolutions keep many layers in one
//! tensor, and a third of it can be dead while the tensor moves.
//!
//! Scattered unreached indices are normal: dead ReLUs, a blank input feature, tokens outside the batch. Two kinds fail:
//!
//! - A *block* that no batch reaches: one layer of a stack, an expert that a router's bias shuts out, or a run of
//!   indices too long to be chance.
//! - Indices that stay dead whatever the weights are, as no dead ReLU does.

use super::answer::{Advice, Answer, Failure, Need};
use super::case::Case;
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
        if case.param.role == Role::Table && (axis == 0 || axis + 1 < axes.len()) {
            continue;
        }
        let may_move = |index| axis > 0 || case.param.rows.as_ref().is_none_or(|rows| rows.contains(&index));
        let is_dead = |index: usize| !reached[index] && may_move(index);
        let stays_dead = |index: usize| match &case.facts.reach_when_redrawn {
            Some(Reach::Whole) => false,
            Some(Reach::Part(redrawn)) => is_dead(index) && !redrawn[axis][index],
            None => is_dead(index),
        };
        let is_input = case.param.role == Role::Layer { input_axis: axis };
        blocks.push(dead_blocks(case, axis, &is_dead));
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

/// The dead indices of one axis that dead ReLUs and blank features do not explain.
fn dead_blocks(case: &Case<'_>, axis: usize, is_dead: &dyn Fn(usize) -> bool) -> DeadSlices {
    let (role, size) = (case.param.role, case.param.shape[axis]);
    if role == (Role::Stack { axis }) {
        return DeadSlices::of(axis, size, is_dead);
    }
    let is_shortest = case.param.shape.iter().filter(|&&other| other <= size).count() == 1;
    let is_stack = matches!(role, Role::Stack { .. });
    let (mut is_dead_unit, mut is_shut_out) = (vec![false; size], vec![false; size]);
    for bias in case.run.low_biases.iter().filter(|bias| size.is_multiple_of(bias.is_low.len())) {
        let run = size / bias.is_low.len();
        for (unit, _) in bias.is_low.iter().enumerate().filter(|(_, is_low)| **is_low) {
            let indices = unit * run..(unit + 1) * run;
            if indices.clone().all(is_dead) {
                let may_count_experts = is_stack && (is_shortest || bias.is_of_a_router);
                let is_expert = !bias.is_of_channels && (run > 1 || may_count_experts);
                let explained = if is_expert { &mut is_shut_out } else { &mut is_dead_unit };
                explained[indices].fill(true);
            }
        }
    }
    let shut_out = DeadSlices::of(axis, size, |index| is_shut_out[index] && !is_dead_unit[index]);
    // On the input's side, one dead channel of a flattened picture is a long run.
    if shut_out.count() > 0 || role == (Role::Layer { input_axis: axis }) {
        return shut_out;
    }
    improbable_runs(DeadSlices::of(axis, size, |index| is_dead(index) && !is_dead_unit[index]))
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

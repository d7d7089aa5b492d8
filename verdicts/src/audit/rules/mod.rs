//! The rules for finished files, one a file. Each says what it finds, and its thresholds with their reasons.

mod average;
mod case;
mod copy;
mod decay;
mod effect;
mod evidence;
mod exploded;
mod finite;
mod moved;
mod paired;
mod rounding;
mod unread;
mod whole;
mod zero;

use std::collections::HashSet;

pub(super) use case::Answer;
use case::{Case, Run};

use super::facts::Weights;
use super::state::State;

/// The questions that a tensor is asked, in order. The first answer is its state.
const RULES: [fn(&Case<'_>) -> Option<Answer>; 10] = [
    finite::judge,
    whole::judge,
    exploded::judge,
    moved::judge_frozen,
    zero::judge,
    effect::judge,
    paired::judge,
    decay::judge,
    rounding::judge,
    moved::judge,
];

/// An answer for each tensor.
pub(super) fn judge(weights: &Weights) -> Vec<Answer> {
    let decays = decay::certain_shares(&weights.tensors);
    let still = average::still(&weights.tensors, |tensor| decay::has_decayed(tensor, &decays));
    let changed = weights.tensors.iter().zip(&still).filter(|(_, is_still)| !**is_still);
    let run = Run {
        decays,
        is_rounded_away: rounding::is_rounded_away(changed.map(|(tensor, _)| tensor)),
        has_new_head: paired::has_new_head(&weights.tensors),
        adapted: paired::adapted_components(&weights.tensors),
        has_a_rank: weights.adapters.iter().any(|adapter| adapter.rank > Some(0)),
        is_all_zeros: weights.tensors.iter().filter_map(|tensor| tensor.values).all(|values| values.is_zero),
    };
    let zero = weights.tensors.iter().filter(|tensor| tensor.values.is_some_and(|values| values.is_zero));
    let with_a_zero_part: HashSet<_> = zero.filter_map(|tensor| tensor.adapter).collect();
    let mut answers = Vec::new();
    for (tensor, is_still) in weights.tensors.iter().zip(still) {
        let adapter = tensor.adapter.and_then(|index| weights.adapters.get(index));
        let has_a_zero_part = tensor.adapter.is_some_and(|index| with_a_zero_part.contains(&index));
        let case = Case { tensor, adapter, is_still, has_a_zero_part, run: &run };
        let first = RULES.iter().find_map(|rule| rule(&case));
        answers.push(first.unwrap_or(Answer { state: State::Sound, meaning: String::new() }));
    }
    unread::excuse(&weights.tensors, &mut answers);
    evidence::require(weights, &mut answers);
    answers
}

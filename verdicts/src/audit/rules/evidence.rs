//! Did anything train? A comparison passes only on a tensor that moved. One that could not be paired shows nothing.

use super::case::Answer;
use super::moved::NOT_MOVED;
use crate::audit::facts::{Role, Tensor, Weights};
use crate::audit::state::State;

pub(super) fn has_trained(tensor: &Tensor, answer: &Answer) -> bool {
    let has_a_known_start = matches!(tensor.role, Role::StartsAtZero | Role::StartsAtOne);
    answer.state == State::Moved || (answer.state == State::Sound && has_a_known_start)
}

pub(super) fn require(weights: &Weights, answers: &mut [Answer]) {
    let mut judged = weights.tensors.iter().zip(&*answers);
    if !weights.is_comparison
        || judged.any(|(tensor, own)| has_trained(tensor, own) || own.state.is_failure())
    {
        return;
    }
    for (tensor, answer) in weights.tensors.iter().zip(answers) {
        if answer.state == State::Unchanged && tensor.is_expected.is_none() {
            *answer = Answer { state: State::NotMoved, meaning: NOT_MOVED.to_owned() };
        } else if tensor.is_expected == Some(true) {
            let meaning = "the two sides do not both have them, and nothing else moved; compare with the start of the run";
            *answer = Answer { state: State::Missing, meaning: meaning.to_owned() };
        }
    }
}

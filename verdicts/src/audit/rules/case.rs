//! What a rule is shown of a tensor, and what it says.

use std::collections::HashSet;

use crate::audit::facts::{Adapter, Tensor};
use crate::audit::state::State;

pub(super) struct Case<'a> {
    pub(super) tensor: &'a Tensor,
    pub(super) adapter: Option<&'a Adapter>,
    /// Whether it is the same as before, but for a cast or the rounding of an average.
    pub(super) is_still: bool,
    /// Whether a part of its adapter is all zeros.
    pub(super) has_a_zero_part: bool,
    /// What the other tensors show.
    pub(super) run: &'a Run,
}

/// The evidence of all tensors, for those that are too small to tell by themselves.
pub(super) struct Run {
    /// The shares that were certainly lost to weight decay, sorted.
    pub(super) decays: Vec<f64>,
    /// Whether, over all tensors, only the smallest elements moved.
    pub(super) is_rounded_away: bool,
    /// Whether the later weights have a head that the earlier ones lack.
    pub(super) has_new_head: bool,
    /// The components in which the later weights have adapters.
    pub(super) adapted: HashSet<Option<&'static str>>,
    /// Whether an adapter has a rank above 0.
    pub(super) has_a_rank: bool,
    /// Whether all the later weights are zero.
    pub(super) is_all_zeros: bool,
}

/// A tensor's state, and what it means here.
#[derive(Clone, Debug, PartialEq)]
pub(in crate::audit) struct Answer {
    pub(in crate::audit) state: State,
    pub(in crate::audit) meaning: String,
}

pub(super) fn answer(state: State, meaning: impl ToString) -> Option<Answer> {
    Some(Answer { state, meaning: meaning.to_string() })
}

//! Was all of it saved? Loaders skip an adapter that lacks a part, and sharded training leaves empty tensors.

use super::case::{Answer, Case, answer};
use crate::audit::facts::Role;
use crate::audit::state::State;

pub(super) fn judge(case: &Case<'_>) -> Option<Answer> {
    let is_pruned = case.adapter.is_some_and(|adapter| adapter.rank == Some(0) && adapter.lacks.is_none());
    if is_pruned && case.run.has_a_rank {
        return answer(State::Unread, "training pruned these adapters to rank 0");
    }
    if case.tensor.values?.count == 0 && case.tensor.role != Role::Buffer {
        let meaning = "they have no elements; under FSDP or ZeRO-3, gather the weights before saving";
        return answer(State::Empty, meaning);
    }
    let part = case.adapter?.lacks?;
    answer(State::Incomplete, format!("these adapters have no {part}, so they cannot be applied"))
}

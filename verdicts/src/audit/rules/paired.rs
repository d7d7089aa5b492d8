//! Could it be compared? What could not is no evidence, and fails if the result depends on it. A new head is sound.

use std::collections::HashSet;

use super::case::{Answer, Case, answer};
use crate::audit::facts::{Pairing, Role, Tensor};
use crate::audit::state::State;

pub(super) fn has_new_head(tensors: &[Tensor]) -> bool {
    tensors.iter().any(|tensor| tensor.role == Role::Head && matches!(tensor.pairing, Pairing::OnlyAfter(_)))
}

pub(super) fn adapted_components(tensors: &[Tensor]) -> HashSet<Option<&'static str>> {
    tensors.iter().filter(|tensor| tensor.adapter.is_some()).map(|tensor| tensor.component).collect()
}

/// A merged model has no adapters at all, and each component's may be saved apart. Nothing else drops some of them.
fn is_a_lost_adapter(case: &Case<'_>) -> bool {
    let tensor = case.tensor;
    matches!(tensor.pairing, Pairing::OnlyBefore(own) if !own.has_lookalike)
        && matches!(tensor.role, Role::StartsAtZero | Role::StartsAtOne | Role::Factor)
        && tensor.is_expected != Some(false)
        && case.run.adapted.contains(&tensor.component)
}

pub(super) fn judge(case: &Case<'_>) -> Option<Answer> {
    if case.adapter.is_some_and(|adapter| adapter.misfits_base) {
        return answer(State::Missing, "the base has these layers in another size");
    }
    if is_a_lost_adapter(case) {
        return answer(
            State::Missing,
            "the run began with these adapters, and the weights after training lack them",
        );
    }
    let is_head = case.tensor.role == Role::Head;
    let (reason, has_lookalike, is_replaced) = match case.tensor.pairing {
        Pairing::Alone | Pairing::Paired(_) => return None,
        // Its start is known, so the earlier rules have judged it.
        Pairing::OnlyAfter(own) if case.adapter.is_some() && !own.has_lookalike => return None,
        Pairing::Unlike if case.adapter.is_some_and(|adapter| adapter.is_pruned_in_training) => return None,
        Pairing::OnlyAfter(own) => ("the weights before training lack them", own.has_lookalike, is_head),
        Pairing::OnlyBefore(own) => {
            ("the weights after training lack them", own.has_lookalike, is_head && case.run.has_new_head)
        }
        Pairing::Unlike => ("the two sides have them in different shapes, or quantised", false, is_head),
    };
    if is_replaced {
        answer(
            State::Unmatched,
            format!("{reason}, as when a head is replaced; nothing shows whether it trained"),
        )
    } else if has_lookalike {
        answer(
            State::Missing,
            format!("{reason}, but have unpaired ones of their shapes; give both sides the same names"),
        )
    } else if case.tensor.is_expected == Some(true) {
        answer(State::Missing, format!("they cannot be compared, since {reason}"))
    } else {
        answer(State::Unmatched, reason)
    }
}

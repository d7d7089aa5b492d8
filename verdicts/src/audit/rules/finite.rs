//! Is it finite? One infinity or NaN spreads to the whole output, so this holds for buffers too.

use super::case::{Answer, Case, answer};
use crate::audit::state::State;

pub(super) fn judge(case: &Case<'_>) -> Option<Answer> {
    let has_broken_alpha =
        case.adapter.and_then(|adapter| adapter.alpha).is_some_and(|alpha| !alpha.is_finite());
    if case.tensor.values?.is_broken || has_broken_alpha {
        return answer(State::NonFinite, "training overflowed or diverged; go back to an earlier save");
    }
    None
}

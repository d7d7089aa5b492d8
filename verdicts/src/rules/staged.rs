//! Is it its turn? With gradual unfreezing a layer stands still for a part of the run, and only a declaration tells
//! that from a layer that was forgotten. It must have trained by the end.

use super::answer::Answer;
use super::case::{Case, Seen};
use super::finite;
use crate::Verdict;

pub(super) fn judge(case: &Case<'_>) -> Answer {
    let is_waiting = case.param.is_exempt(Verdict::Staged) && !case.history.iter().any(Seen::has_moved);
    let may_train_unseen = case.run.is_under_way || case.run.is_resumed || case.facts.has_moved_unseen;
    if is_waiting && may_train_unseen && matches!(finite::judge(case), Answer::Pass) {
        Answer::Postponed
    } else {
        Answer::Pass
    }
}

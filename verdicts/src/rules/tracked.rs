//! Is it tracked, once? An optimizer passes over what autodiff does not track, and over all but the first of an id.

use super::answer::{Advice, Answer, Failure, fail};
use super::case::Case;
use crate::Verdict;

pub(super) const ADVICE: &[Advice] = &[
    Advice {
        verdict: Verdict::SharedId,
        cause: "a parameter or a layer was cloned, and Burn's optimizers update only the first of an id",
        fix: "keep one parameter and use it twice in the forward pass, or initialise each on its own",
    },
    Advice {
        verdict: Verdict::BrokenTie,
        cause: "the model was moved or loaded in a way that gives each place a new tensor",
        fix: "tie the two again after that, and before the optimizer is made",
    },
    Advice {
        verdict: Verdict::Untracked,
        cause: "the weight was frozen, imported as a constant, moved with `to_device`, or cast after it was built",
        fix: "move the model with `fork`, and make the weight trainable last, as `Techniques::train` does",
    },
];

pub(super) fn judge(case: &Case<'_>) -> Answer {
    if case.param.is_expected && case.facts.is_tracked == Some(false) {
        let failure = Failure::new(Verdict::Untracked, "expected to train, but not a trainable leaf");
        let may_be_early = case.run.is_under_way;
        return Answer::Fail(if may_be_early { failure.unless(Verdict::Staged) } else { failure });
    }
    if case.facts.shares_id {
        return fail(Verdict::SharedId, "another trainable parameter has the same id");
    }
    match &case.facts.lost_tie {
        Some(other) => {
            fail(Verdict::BrokenTie, format!("it was one tensor with `{other}`, and now each has its own"))
        }
        None => Answer::Pass,
    }
}

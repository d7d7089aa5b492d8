//! Is the loss finite, and that of the reference? If not, the forward pass depends on how it is run.

use super::answer::Advice;
use crate::facts::RunFacts;
use crate::observation::StepObservation;
use crate::{Finding, Verdict};

pub(super) const ADVICE: &[Advice] = &[Advice {
    verdict: Verdict::WrongLoss,
    cause: "the forward pass depends on checkpointing or on unseeded randomness, or the losses are not averaged",
    fix: "keep one forward path, and draw from the generator that is passed in",
}];

pub(super) fn judge(step: &StepObservation) -> Option<Finding> {
    for loss in step.ranks.iter().map(|rank| rank.loss) {
        if !loss.is_finite() {
            return Some(Finding::of_cell(Verdict::NonFinite, format!("the loss is {loss}")));
        }
        let Some(reference) = step.reference else { continue };
        if !reference.loss.is_finite() || (loss - reference.loss).abs() > reference.rounding {
            let detail = format!("the loss is {loss}, and the reference's {}", reference.loss);
            return Some(Finding::of_cell(Verdict::WrongLoss, detail));
        }
    }
    None
}

pub(super) fn judge_live(facts: &RunFacts) -> Option<Finding> {
    let (step, loss) = facts.broken_loss?;
    Some(Finding::of_cell(Verdict::NonFinite, format!("the loss is {loss} in step {step}")))
}

//! Is the gradient the slope of the loss? The reference uses the model's own backward pass, so a detached path or a
//! wrong hand-written gradient is wrong on both sides. Finite differences use only the forward pass.

use super::answer::{Answer, Failure};
use super::case::Case;
use crate::Verdict;
use crate::facts::Slope;

/// What a gradient may be off by, beside the measurement's own uncertainty. In f64 sound ones are within 1e-6.
const TOLERANCE: f64 = 1e-4;
/// A measurement that may be off by more than this proves nothing.
const RESOLUTION: f64 = 0.1;

/// How a gradient and a measured slope go together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fit {
    /// They agree within the tolerance.
    Exact,
    /// They agree within the measurement's uncertainty, and that is small enough to show a large error.
    Rough,
    /// The measurement is too uncertain to say.
    Unknown,
    /// They differ by more than the uncertainty.
    Wrong,
}

impl Slope {
    /// How its two values go together.
    pub fn fit(&self) -> Fit {
        let gap = (self.by_gradient - self.by_differences).abs();
        if gap <= TOLERANCE {
            Fit::Exact
        } else if gap > TOLERANCE + self.uncertainty {
            Fit::Wrong
        } else if self.uncertainty <= RESOLUTION && gap.is_finite() {
            Fit::Rough
        } else {
            Fit::Unknown
        }
    }
}

pub(super) fn judge(case: &Case<'_>) -> Answer {
    let Some(slope) = case.facts.slope.filter(|_| !case.param.is_exempt(Verdict::Surrogate)) else {
        return Answer::Pass;
    };
    match slope.fit() {
        Fit::Exact | Fit::Rough => Answer::Pass,
        Fit::Unknown => {
            Answer::NotChecked("finite differences of the tensors whose slopes could not be measured")
        }
        Fit::Wrong => {
            let Slope { by_gradient, by_differences, .. } = slope;
            let detail =
                format!("it gives a slope of {by_gradient:.4}, and finite differences {by_differences:.4}");
            Answer::Fail(Failure::new(Verdict::WrongGradient, detail).unless(Verdict::Surrogate))
        }
    }
}

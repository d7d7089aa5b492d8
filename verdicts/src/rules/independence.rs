//! Does an output depend only on what it may? A model that sees other samples or later positions has a falling loss
//! in training, and fails when it runs alone.

use super::answer::Advice;
use crate::facts::{Leak, RunFacts};
use crate::{Finding, Verdict};

pub(super) const ADVICE: &[Advice] = &[
    Advice {
        verdict: Verdict::BatchMixing,
        cause: "frames or heads are folded into the batch, and a `repeat` or a `reshape` deals the rows out in another order",
        fix: "repeat each sample's row next to itself, and reduce over no axis that holds the batch",
    },
    Advice {
        verdict: Verdict::FutureLeak,
        cause: "the causal mask is missing, transposed or off by one, or a norm or a convolution spans the axis",
        fix: "mask every later position, and pad convolutions only on the left",
    },
];

pub(super) fn judge_samples(facts: &RunFacts) -> Option<Finding> {
    let Leak { from, to, change, .. } = leaks(facts).find(|leak| leak.causal_axis.is_none())?;
    let detail = format!("sample {to}'s output changes by {change:.1e} with sample {from}'s input");
    Some(Finding::of_cell(Verdict::BatchMixing, detail))
}

pub(super) fn judge_causality(facts: &RunFacts) -> Option<Finding> {
    let (axis, Leak { from, to, change, .. }) =
        leaks(facts).find_map(|leak| Some((leak.causal_axis?, leak)))?;
    let detail = format!(
        "on axis {axis}, the output at position {to} changes by {change:.1e} with the input from {from} on"
    );
    Some(Finding::of_cell(Verdict::FutureLeak, detail))
}

fn leaks(facts: &RunFacts) -> impl Iterator<Item = Leak> {
    facts.leaks.iter().copied().filter(|leak| leak.change > leak.rounding || leak.change.is_nan())
}

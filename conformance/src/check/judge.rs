//! The rules that turn the observations of one step into verdicts.

use gradzoo_ops::{AnyTensor, stats};
use gradzoo_training::Gradients;

use super::ledger::Ledger;
use super::ranks::RankView;
use super::reference::Reference;
use crate::{Cell, Checkpointing, Verdict};

/// For the whole gradient in half precision, where sound runs have errors of up to 0.8 in single tensors.
const COARSE_TOLERANCE: f64 = 0.1;

/// How a parameter fared in a step in which it broke no rule.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Outcome {
    /// This step's gradient moved it.
    Moved,
    /// Its gradient is rounding noise.
    Noise,
    /// Its gradient is exactly zero, and it stayed as it was.
    Still,
    /// Its gradient is exactly zero, and weight decay or old momentum moved it.
    Coasted,
    /// Its gradient is sound and had no effect, in a step that allows that.
    Stalled,
}

impl Outcome {
    /// The verdict for a parameter that had to move and fared like this.
    pub(super) fn as_failure(self) -> Verdict {
        match self {
            Self::Coasted => Verdict::DecayOnly,
            Self::Stalled => Verdict::NotApplied,
            Self::Moved | Self::Noise | Self::Still => Verdict::ZeroGradient,
        }
    }

    pub(super) fn describe(self, when: &str) -> String {
        let gradient = match self {
            Self::Noise => "only rounding noise",
            Self::Stalled => "without effect",
            Self::Moved | Self::Still | Self::Coasted => "exactly zero",
        };
        format!("the gradient is {gradient} {when}")
    }
}

/// All that one step shows about one parameter.
pub(super) struct Evidence<'a> {
    pub(super) name: &'a str,
    pub(super) views: &'a [RankView],
    pub(super) reference: &'a Reference,
    /// The rank whose batches are declared not to reach it.
    pub(super) excused_rank: Option<usize>,
    pub(super) before: &'a AnyTensor,
    pub(super) after: &'a AnyTensor,
    /// The fingerprint that it would have now had its gradient been zero.
    pub(super) coasting: u128,
    pub(super) is_patient: bool,
    /// The relative error that its gradient may have.
    pub(super) tolerance: f64,
    /// The optimizer's update of a weight by a gradient.
    pub(super) preview: &'a dyn Fn(&AnyTensor, &AnyTensor) -> AnyTensor,
}

type Failure = (Verdict, String);

impl Evidence<'_> {
    /// Follows the parameter through the stages of the step, to the first at which it fails.
    pub(super) fn judge(&self) -> Result<Outcome, Failure> {
        self.check_presence()?;
        let gradient = self.views[0].averaged.get(self.name);
        let norm = gradient.map_or(0.0, stats::norm);
        if !norm.is_finite() {
            return Err((Verdict::NonFinite, "the gradient is not finite".to_owned()));
        }
        if !stats::norm(self.after).is_finite() {
            return Err((Verdict::NonFinite, "the weight is not finite after the step".to_owned()));
        }
        // Adam's first step is the gradient's sign, so the weights alone can agree although the gradients do not.
        let state = |view: &RankView| {
            (view.weights.get(self.name).copied(), view.averaged_fingerprints.get(self.name).copied())
        };
        if let Some(rank) =
            (1..self.views.len()).find(|&rank| state(&self.views[rank]) != state(&self.views[0]))
        {
            return Err((Verdict::ReplicaDrift, format!("rank {rank} differs from rank 0")));
        }

        let after = stats::fingerprint(self.after);
        let unchanged = after == stats::fingerprint(self.before);
        let idle = if unchanged { Outcome::Still } else { Outcome::Coasted };
        let wrong = |detail: &str| Err((Verdict::WrongGradient, detail.to_owned()));
        let (gradient, expected) = match (gradient, self.reference.gradient(self.name)) {
            (Some(gradient), Some(expected)) => (gradient, expected),
            (None, None) => return Ok(idle),
            (None, Some(_)) => return wrong("the reference has a gradient and the averaged step has none"),
            (Some(_), None) => return wrong("the step has a gradient and the reference has none"),
        };
        if self.reference.is_noise(self.name) || self.reference.is_zero(self.name) {
            return match norm {
                _ if norm > self.reference.noise_ceiling() => {
                    wrong("the reference's gradient is zero and this is not")
                }
                0.0 if self.reference.is_zero(self.name) => Ok(idle),
                _ => Ok(Outcome::Noise),
            };
        }
        if norm == 0.0 {
            return Err((idle.as_failure(), idle.describe("although the reference's is not")));
        }
        let error = stats::relative_error(gradient, expected);
        if error > self.tolerance {
            let factor = norm / stats::norm(expected);
            return wrong(&match stats::relative_error(gradient, &(expected.clone() * factor))
                <= self.tolerance
            {
                true => format!("it is {factor:.3} times the reference's"),
                false => format!("relative error {error:.1e}, where {:.0e} is allowed", self.tolerance),
            });
        }
        if unchanged || after == self.coasting {
            return if self.is_patient {
                Ok(Outcome::Stalled)
            } else {
                Err(self.explain_standstill(gradient))
            };
        }
        Ok(Outcome::Moved)
    }

    /// Judged on each rank before the reduction, since one rank can hide another's lost gradient.
    fn check_presence(&self) -> Result<(), Failure> {
        for (rank, view) in self.views.iter().enumerate() {
            match (view.local.get(self.name), self.excused_rank == Some(rank)) {
                (None, false) if view.loss_without_graph => {
                    return Err((
                        Verdict::NoGradient,
                        format!("the loss has no graph at all on rank {rank}"),
                    ));
                }
                (None, false) => {
                    return Err((Verdict::NoGradient, format!("the loss does not reach it on rank {rank}")));
                }
                (Some(local), true) if local.norm != 0.0 => {
                    let detail = "declared conditional, but it has a gradient under that condition";
                    return Err((Verdict::StaleExemption, detail.to_owned()));
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn explain_standstill(&self, gradient: &AnyTensor) -> Failure {
        if !self.views[0].applied {
            return (
                Verdict::NotApplied,
                "the step was refused, since other gradients are not finite".to_owned(),
            );
        }
        // On a weight of zeros nothing rounds, so this is the update that the optimizer wants.
        let update = (self.preview)(&self.before.zeros_like(), gradient);
        let moved = self.before.without_autodiff() + update.clone();
        // It is the next step's update, which may just move an element near zero that this one did not.
        let kept = stats::norm(&(moved + self.before.without_autodiff() * -1.0));
        if kept < 0.5 * stats::norm(&update) {
            (
                Verdict::RoundedAway,
                format!(
                    "0% of its elements moved: the update is below the spacing of {:?} values",
                    self.before.dtype()
                ),
            )
        } else {
            (Verdict::NotApplied, "the weight is what it would be with a zero gradient".to_owned())
        }
    }
}

/// The error that each tensor's gradient may have. In half precision that is any, as long as the whole is right.
pub(super) fn tolerance(reference: &Reference, averaged: &Gradients) -> f64 {
    if !reference.is_coarse {
        return reference.tolerances.gradient;
    }
    let (mut error, mut whole) = (0.0, 0.0);
    for (name, found) in
        averaged.iter().filter(|(name, _)| !(reference.is_noise(name) || reference.is_zero(name)))
    {
        if let Some(expected) = reference.gradient(name) {
            let norm = stats::norm(expected);
            error += (stats::relative_error(found, expected) * norm).powi(2);
            whole += norm * norm;
        }
    }
    if error <= COARSE_TOLERANCE.powi(2) * whole { f64::INFINITY } else { COARSE_TOLERANCE }
}

/// The rules that are about the whole step.
pub(super) fn judge_cell(cell: &Cell, reference: &Reference, views: &[RankView], ledger: &mut Ledger) {
    for RankView { loss, .. } in views {
        if !loss.is_finite() {
            ledger.fail_cell(Verdict::NonFinite, format!("the loss is {loss}"));
        } else if !reference.loss.is_finite()
            || (loss - reference.loss).abs() > reference.tolerances.forward * reference.loss_size
        {
            ledger.fail_cell(
                Verdict::WrongLoss,
                format!("the loss is {loss}, and the reference's {}", reference.loss),
            );
        }
    }
    let scaling = |view: &RankView| (view.loss_scale, view.skipped_steps);
    if let Some(rank) = views.iter().position(|view| scaling(view) != scaling(&views[0])) {
        ledger.fail_cell(
            Verdict::ReplicaDrift,
            format!("ranks 0 and {rank} differ in the steps that they skipped"),
        );
    }
    if cell.checkpointing == Checkpointing::Ops && views.iter().any(|view| view.loss_without_strategy) {
        ledger.fail_cell(Verdict::NoRecomputation, "the loss does not carry Burn's checkpointing strategy");
    }
    for (rank, view) in
        views.iter().enumerate().filter(|(_, view)| view.local.values().any(|local| local.norm > 0.0))
    {
        if let Some(twin) =
            views[..rank].iter().position(|other| are_twins(other, view, reference.tolerances.repeat))
        {
            ledger.fail_cell(
                Verdict::SameData,
                format!("ranks {twin} and {rank} have the same gradients before reduction"),
            );
        }
    }
}

/// Whether two ranks have the same gradients before reduction. Where a `repeat` may differ, their norms decide.
fn are_twins(a: &RankView, b: &RankView, repeat: f64) -> bool {
    let (mut difference, mut whole) = (0.0, 0.0);
    for (name, own) in &a.local {
        difference += b.local.get(name).map_or(f64::INFINITY, |other| (own.norm - other.norm).powi(2));
        whole += own.norm.powi(2);
    }
    a.local == b.local || difference < (10.0 * repeat).powi(2) * whole
}

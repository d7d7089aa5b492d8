//! Gradient descent, sound and broken.

use burn::optim::SgdState;
use burn::tensor::{Device, Tensor};
use gradzoo_training::Optimizer;

/// Where a step takes the weight.
#[derive(Clone, Copy)]
pub(super) enum Step {
    Down,
    Up,
    /// Down the transposed gradient, as when a layer's layout is taken for the other.
    Transposed,
}

pub(super) fn descent(step: Step) -> Optimizer {
    Optimizer::from_burn(step)
}

impl burn::optim::Optimizer for Step {
    type State<const D: usize> = SgdState<D>;

    fn step<const D: usize>(
        &self,
        rate: f64,
        weight: Tensor<D>,
        gradient: Tensor<D>,
        _: Option<SgdState<D>>,
    ) -> (Tensor<D>, Option<SgdState<D>>) {
        let update = match self {
            Self::Up => gradient,
            Self::Transposed if D == 2 => -gradient.transpose(),
            Self::Down | Self::Transposed => -gradient,
        };
        (weight + update * rate, None)
    }

    fn to_device<const D: usize>(state: SgdState<D>, _: &Device) -> SgdState<D> {
        state
    }
}

//! What is remembered of a first pass, to tell whether a replay drew the same numbers.

use burn::tensor::DType;
use gradzoo_ops::{AnyTensor, devices, stats};

/// The relative errors that a GPU may make between two runs, as when autotuning changes a kernel.
const FULL_PRECISION_TOLERANCE: f64 = 2e-3;
const HALF_PRECISION_TOLERANCE: f64 = 2e-2;

pub(crate) struct Witness(Vec<Expected>);

enum Expected {
    /// The CPU repeats every bit.
    Fingerprint(u128),
    Values(Box<AnyTensor>),
}

impl Witness {
    pub(crate) fn of(outputs: &[AnyTensor]) -> Self {
        Self(outputs.iter().map(Expected::of).collect())
    }

    pub(crate) fn agrees_with(&self, outputs: &[AnyTensor]) -> bool {
        self.0.len() == outputs.len()
            && self.0.iter().zip(outputs).all(|(expected, output)| expected.agrees_with(output))
    }
}

impl Expected {
    fn of(output: &AnyTensor) -> Self {
        let output = output.without_autodiff();
        if devices::is_cpu(&output.device()) {
            Self::Fingerprint(stats::fingerprint(&output))
        } else {
            Self::Values(Box::new(output))
        }
    }

    fn agrees_with(&self, output: &AnyTensor) -> bool {
        let output = output.without_autodiff();
        match self {
            Self::Fingerprint(fingerprint) => stats::fingerprint(&output) == *fingerprint,
            Self::Values(values) => {
                let is_half = matches!(values.dtype(), DType::F16 | DType::BF16);
                let tolerance = if is_half { HALF_PRECISION_TOLERANCE } else { FULL_PRECISION_TOLERANCE };
                stats::relative_error(&output, values) <= tolerance
            }
        }
    }
}

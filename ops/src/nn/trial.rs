//! An operation on any device against its twin in f64 on the CPU, forward and backward, on random inputs.
//!
//! The property tests are made of these. They are in the library so that `gradzoo parity --kernels` can try a card
//! whose machine has no Rust.

use burn::tensor::{DType, Device};

use crate::{AnyTensor, Precision, Rng, stats};

/// From the inputs to the output.
pub type Operation<'a> = &'a dyn Fn(&[AnyTensor]) -> AnyTensor;

/// The inputs of an operation, which are normal numbers.
#[derive(Clone, Copy, Debug)]
pub struct Trial<'a> {
    /// One for each input.
    pub shapes: &'a [&'a [usize]],
    /// Its bits say which inputs get a gradient.
    pub trained: u8,
}

impl Trial<'_> {
    /// The output, then each input's gradient. The inputs are rounded to the first type, and computed with in the second.
    pub fn results(
        self,
        operation: Operation<'_>,
        [stored, computed]: [DType; 2],
        device: &Device,
    ) -> Vec<Option<AnyTensor>> {
        let (device, mut rng) = (
            device.clone().without_autodiff().autodiff(),
            Rng::new(self.shapes[0].iter().sum::<usize>() as u64),
        );
        let mut draw = |shape: &[usize]| {
            rng.normal(shape, 1.0, &Device::flex()).cast(stored).cast(computed).constant_on(&device)
        };
        let leaf = |(index, shape): (usize, &&[usize])| draw(shape).into_leaf(self.trained >> index & 1 == 1);
        let inputs = Vec::from_iter(self.shapes.iter().enumerate().map(leaf));
        let output = operation(&inputs);
        let loss = (output.clone().flatten() * draw(&output.shape()).flatten()).sum();
        let mut gradients = loss.is_tracked().then(|| loss.backward());
        let gradients = inputs.iter().map(|input| input.take_gradient(gradients.as_mut()?));
        [Some(output)].into_iter().chain(gradients).collect()
    }

    /// The largest relative error of the `kernel`'s results, or which of them departs from the `twin`'s.
    pub fn compare(
        self,
        kernel: Operation<'_>,
        twin: Operation<'_>,
        precision: Precision,
        device: &Device,
    ) -> Result<f64, String> {
        let (dtype, cpu, mut worst) = (precision.dtype(), Device::flex(), 0.0f64);
        let (found, expected) =
            (self.results(kernel, [dtype; 2], device), self.results(twin, [dtype, DType::F64], &cpu));
        for (index, pair) in found.into_iter().zip(expected).enumerate() {
            let name = index
                .checked_sub(1)
                .map_or("the output".to_owned(), |input| format!("the gradient of input {input}"));
            let (found, expected) = match pair {
                (None, None) => continue,
                (Some(found), Some(expected))
                    if (found.dtype(), found.shape()) == (dtype, expected.shape()) =>
                {
                    (found, expected)
                }
                _ => return Err(format!("{name} is missing, unwanted, or of another type or shape")),
            };
            let difference = found.constant_on(&cpu).cast(DType::F64) + expected.without_autodiff() * -1.0;
            // The inputs are of size 1, so a result that is much smaller has cancelled.
            let (error, tolerance) =
                (stats::norm(&difference) / stats::norm(&expected).max(5.0), tolerance(precision));
            if error.is_nan() || error > tolerance {
                return Err(format!("{name} is off by {error:.1e}, where {tolerance:.1e} is allowed"));
            }
            worst = worst.max(error);
        }
        Ok(worst)
    }
}

/// f16 has three bits more than bf16.
fn tolerance(precision: Precision) -> f64 {
    match precision {
        Precision::Bf16 => 2e-2,
        Precision::F16 => 2.5e-3,
        Precision::F32 => 1e-5,
    }
}

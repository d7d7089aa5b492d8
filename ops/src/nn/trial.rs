//! An operation on any device against its twin in f64 on the CPU, forward and backward, on random inputs.
//!
//! The property tests are made of these. They are in the library so that `gradzoo parity --attention` can try a card
//! whose machine has no Rust.

use std::fmt;

use burn::tensor::{DType, Device, Tensor};

use super::attention::attention;
use super::bands::attention_in_bands;
use super::plain;
use crate::{AnyTensor, Precision, Rng, devices, stats};

const SAMPLES: usize = 3;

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
                (stats::norm(&difference) / stats::norm(&expected).max(5.0), tolerance(precision, device));
            if error.is_nan() || error > tolerance {
                return Err(format!("{name} is off by {error:.1e}, where {tolerance:.1e} is allowed"));
            }
            worst = worst.max(error);
        }
        Ok(worst)
    }
}

/// f16 and TF32 have three bits more than bf16.
fn tolerance(precision: Precision, device: &Device) -> f64 {
    match precision {
        Precision::Bf16 => 2e-2,
        Precision::F32 if !devices::uses_tf32(device) => 1e-5,
        Precision::F32 | Precision::F16 => 2.5e-3,
    }
}

/// Attention on three samples.
#[derive(Clone, Copy, Debug)]
pub struct AttentionTrial {
    /// The queries and the keys of a sample.
    pub tokens: [usize; 2],
    /// The number of heads, and the width of each.
    pub heads: [usize; 2],
    /// Which function it tries.
    pub way: Way,
    /// As in a [`Trial`].
    pub trained: u8,
}

/// How attention is called.
#[derive(Clone, Copy, Debug)]
pub enum Way {
    /// As a UNet calls it, so the device and the size choose the kernel.
    Usual,
    /// With a causal mask.
    Causal,
    /// In bands of this many queries.
    InBands(usize),
}

impl AttentionTrial {
    /// The widths of the zoo's heads and odd ones, in tiles that are whole and that are not.
    pub const CASES: [Self; 7] = [
        Self { tokens: [256, 256], heads: [2, 64], way: Way::Usual, trained: 7 },
        Self { tokens: [300, 283], heads: [2, 40], way: Way::Usual, trained: 7 },
        Self { tokens: [130, 77], heads: [1, 80], way: Way::InBands(37), trained: 1 },
        Self { tokens: [64, 128], heads: [1, 160], way: Way::InBands(128), trained: 7 },
        Self { tokens: [9, 21], heads: [3, 7], way: Way::InBands(4), trained: 6 },
        Self { tokens: [20, 1], heads: [2, 8], way: Way::InBands(100), trained: 7 },
        Self { tokens: [77, 77], heads: [2, 64], way: Way::Causal, trained: 7 },
    ];

    /// Whether its forward pass is the flash kernel there.
    #[cfg_attr(not(feature = "gpu"), allow(unused_variables, clippy::unused_self))]
    pub fn is_flash(self, precision: Precision, device: &Device) -> bool {
        #[cfg(feature = "gpu")]
        {
            let Self { tokens: [queries, keys], heads: [heads, width], way, .. } = self;
            let is_in_bands = match way {
                Way::Usual => super::attention::is_long([SAMPLES, heads, queries, keys]),
                Way::Causal => false,
                Way::InBands(_) => true,
            };
            let plain = device.clone().without_autodiff();
            let zeros = |tokens| Tensor::zeros([SAMPLES, heads, tokens, width], (&plain, precision.dtype()));
            is_in_bands && super::flash::forward([queries, keys, keys].map(zeros)).is_some()
        }
        #[cfg(not(feature = "gpu"))]
        false
    }

    /// See [`Trial::compare`].
    pub fn compare(self, precision: Precision, device: &Device) -> Result<f64, String> {
        let (Self { tokens: [queries, keys], heads: [heads, width], way, trained }, is_causal) =
            (self, matches!(self.way, Way::Causal));
        let ranked =
            |all: &[AnyTensor]| -> [Tensor<3>; 3] { [0, 1, 2].map(|index| all[index].clone().into_ranked()) };
        let kernel = |all: &[AnyTensor]| match (ranked(all), way) {
            ([queries, keys, values], Way::InBands(band)) => {
                attention_in_bands(queries, keys, values, heads, band).into()
            }
            ([queries, keys, values], _) => attention(queries, keys, values, heads, is_causal).into(),
        };
        let twin = |all: &[AnyTensor]| {
            let [queries, keys, values] = ranked(all);
            plain::attention(queries, keys, values, heads, is_causal).into()
        };
        let [of_queries, of_keys] = [queries, keys].map(|tokens| [SAMPLES, tokens, heads * width]);
        Trial { shapes: &[&of_queries, &of_keys, &of_keys], trained }
            .compare(&kernel, &twin, precision, device)
    }
}

impl fmt::Display for AttentionTrial {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { tokens: [queries, keys], heads: [heads, width], way, .. } = self;
        write!(f, "{queries} queries on {keys} keys, heads {heads}×{width}")?;
        match way {
            Way::Usual => Ok(()),
            Way::Causal => write!(f, ", causal"),
            Way::InBands(band) => write!(f, ", in bands of {band}"),
        }
    }
}

//! Each layer that has kernels, with its sizes, as a [`Trial`].

use std::fmt;

use burn::optim::{AdamWConfig, Optimizer};
use burn::tensor::ops::ConvOptions;
use burn::tensor::{Device, Tensor, module};

use super::trial::Trial;
use super::{FusedAdamW, plain};
use crate::{AnyTensor, Precision, nn, stats};

const SAMPLES: usize = 2;
/// With three, the last band may have fewer samples than the others.
const ATTENTION_SAMPLES: usize = 3;

/// A layer on a few samples, or a part of a step.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "the fields are the sizes of their names")]
pub enum Case {
    /// A `rank` of 0 is no adapter.
    Linear {
        rows: usize,
        inputs: usize,
        outputs: usize,
        rank: usize,
        has_bias: bool,
    },
    /// The `channels` are those that go in and those that come out.
    Conv {
        channels: [usize; 2],
        size: [usize; 2],
        kernel: [usize; 2],
        stride: [usize; 2],
        padding: [usize; 2],
    },
    /// The `tokens` are the queries and the keys, and the `heads` their number and their width.
    Attention {
        tokens: [usize; 2],
        heads: [usize; 2],
        way: Way,
    },
    /// The `groups` are their number and their channels.
    GroupNorm {
        frames: usize,
        groups: [usize; 2],
        size: [usize; 2],
        silu: bool,
    },
    LayerNorm {
        rows: usize,
        width: usize,
    },
    Geglu {
        rows: usize,
        width: usize,
    },
    /// The L2 norm of a tensor times a `unit`, over that unit. It has no gradient.
    Norm {
        length: usize,
        unit: f64,
    },
    /// How far three steps move a weight, times 10. It has no gradients.
    AdamW {
        length: usize,
    },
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

const fn conv(channels: [usize; 2], size: [usize; 2], kernel: usize, stride: usize) -> Case {
    Case::Conv { channels, size, kernel: [kernel; 2], stride: [stride; 2], padding: [kernel / 2; 2] }
}

impl Case {
    /// Whole tiles and odd ones, a GPU's large blocks and its layers of depth, and the widths of the zoo's heads.
    pub const ALL: [Self; 24] = [
        Self::Linear { rows: 77, inputs: 96, outputs: 40, rank: 4, has_bias: true },
        Self::Linear { rows: 5, inputs: 2063, outputs: 67, rank: 19, has_bias: true },
        Self::Linear { rows: 1100, inputs: 136, outputs: 1096, rank: 0, has_bias: false },
        conv([5, 7], [9, 11], 3, 1),
        conv([232, 24], [8, 12], 3, 2),
        conv([40, 24], [6, 8], 1, 1),
        conv([3, 136], [96, 92], 3, 1),
        Self::Attention { tokens: [256, 256], heads: [2, 64], way: Way::Usual },
        Self::Attention { tokens: [150, 83], heads: [2, 40], way: Way::Usual },
        Self::Attention { tokens: [70, 33], heads: [1, 160], way: Way::Usual },
        Self::Attention { tokens: [9, 21], heads: [3, 7], way: Way::Usual },
        Self::Attention { tokens: [20, 1], heads: [3, 7], way: Way::Usual },
        Self::Attention { tokens: [77, 77], heads: [2, 64], way: Way::Causal },
        Self::Attention { tokens: [130, 77], heads: [1, 80], way: Way::InBands(65) },
        Self::GroupNorm { frames: 1, groups: [4, 10], size: [48, 64], silu: true },
        Self::GroupNorm { frames: 3, groups: [2, 13], size: [5, 3], silu: false },
        Self::LayerNorm { rows: 50, width: 320 },
        Self::LayerNorm { rows: 7, width: 301 },
        Self::Geglu { rows: 30, width: 64 },
        Self::Geglu { rows: 11, width: 13 },
        Self::Norm { length: 70_001, unit: 1e-30 },
        Self::Norm { length: 70_001, unit: 1.0 },
        Self::Norm { length: 70_001, unit: 1e30 },
        Self::AdamW { length: 1001 },
    ];

    /// See [`Trial::compare`]. The bits of `trained` say which inputs get a gradient.
    pub fn compare(self, trained: u8, precision: Precision, device: &Device) -> Result<f64, String> {
        let shapes = self.shapes();
        let shapes = Vec::from_iter(shapes.iter().map(Vec::as_slice));
        let trained = if self.is_a_layer() { trained } else { 0 };
        let (kernel, twin) =
            (|all: &[AnyTensor]| self.run(all, true), |all: &[AnyTensor]| self.run(all, false));
        Trial { shapes: &shapes, trained }.compare(&kernel, &twin, precision, device)
    }

    /// Whether it is run in this type. An optimizer works in f32.
    pub fn suits(self, precision: Precision) -> bool {
        precision == Precision::F32 || self.is_a_layer()
    }

    fn is_a_layer(self) -> bool {
        !matches!(self, Self::Norm { .. } | Self::AdamW { .. })
    }

    fn shapes(self) -> Vec<Vec<usize>> {
        match self {
            Self::Linear { rows, inputs, outputs, rank, .. } => {
                let [down, up] = [vec![rank.max(1), inputs], vec![outputs, rank.max(1)]];
                vec![vec![SAMPLES, rows, inputs], vec![outputs, inputs], vec![outputs], down, up]
            }
            Self::Conv {
                channels: [inputs, outputs], size: [height, width], kernel: [tall, wide], ..
            } => {
                vec![vec![SAMPLES, inputs, height, width], vec![outputs, inputs, tall, wide], vec![outputs]]
            }
            Self::Attention { tokens: [queries, keys], heads: [heads, width], .. } => {
                [queries, keys, keys].map(|tokens| vec![ATTENTION_SAMPLES, tokens, heads * width]).into()
            }
            Self::GroupNorm { frames, groups: [groups, own], size: [height, width], .. } => {
                vec![
                    vec![SAMPLES * frames, groups * own, height, width],
                    vec![groups * own],
                    vec![groups * own],
                ]
            }
            Self::LayerNorm { rows, width } => vec![vec![SAMPLES, rows, width], vec![width], vec![width]],
            Self::Geglu { rows, width } => vec![vec![SAMPLES, rows, 2 * width]],
            Self::Norm { length, .. } => vec![vec![length]],
            Self::AdamW { length } => vec![vec![length]; 4],
        }
    }

    /// By the kernels, or else by their twin.
    fn run(self, all: &[AnyTensor], by_kernels: bool) -> AnyTensor {
        fn at<const D: usize>(all: &[AnyTensor], index: usize) -> Tensor<D> {
            all[index].clone().into_ranked()
        }
        match self {
            Self::Linear { rank, has_bias, .. } => {
                let linear = if by_kernels { nn::linear::<3> } else { plain::linear };
                let adapter = (rank > 0).then(|| (at(all, 3), at(all, 4), 1.5));
                linear(at(all, 0), at(all, 1), has_bias.then(|| at(all, 2)), adapter).into()
            }
            Self::Conv { stride, padding, .. } => {
                let conv2d = if by_kernels { nn::conv2d } else { module::conv2d };
                conv2d(at(all, 0), at(all, 1), Some(at(all, 2)), ConvOptions::new(stride, padding, [1, 1], 1))
                    .into()
            }
            Self::Attention { heads: [heads, _], way: Way::InBands(band), .. } if by_kernels => {
                nn::attention_in_bands(at(all, 0), at(all, 1), at(all, 2), heads, band).into()
            }
            Self::Attention { heads: [heads, _], way, .. } => {
                let attention = if by_kernels { nn::attention } else { plain::attention };
                attention(at(all, 0), at(all, 1), at(all, 2), heads, matches!(way, Way::Causal)).into()
            }
            Self::GroupNorm { frames, groups: [groups, _], silu, .. } => {
                let norm = if by_kernels { nn::group_norm } else { plain::group_norm };
                norm(at(all, 0), [at(all, 1), at(all, 2)], [frames, groups], 1e-2, silu).into()
            }
            Self::LayerNorm { .. } => {
                let norm = if by_kernels { nn::layer_norm::<3> } else { plain::layer_norm };
                norm(at(all, 0), [at(all, 1), at(all, 2)], 1e-2).into()
            }
            Self::Geglu { .. } => (if by_kernels { nn::geglu::<3> } else { plain::geglu })(at(all, 0)).into(),
            Self::Norm { unit, .. } => {
                let norm = stats::norm(&(all[0].clone() * unit)) / unit;
                Tensor::<1>::full([1], norm, (&all[0].device(), all[0].dtype())).into()
            }
            Self::AdamW { .. } if by_kernels => moved(&FusedAdamW::new([0.8, 0.95], 1e-3, 0.1), all),
            Self::AdamW { .. } => {
                let config = AdamWConfig::new().with_beta_1(0.8).with_beta_2(0.95).with_epsilon(1e-3);
                moved(&config.with_weight_decay(0.1).build(), all)
            }
        }
    }
}

/// The first tensor is the weight, and each other one a gradient.
fn moved(optimizer: &impl Optimizer, all: &[AnyTensor]) -> AnyTensor {
    let plain = |tensor: &AnyTensor| tensor.without_autodiff().into_ranked::<1>();
    let step = |(weight, state), gradient| optimizer.step(0.1, weight, plain(gradient), state);
    let (weight, _) = all[1..].iter().fold((plain(&all[0]), None), step);
    AnyTensor::from((weight - plain(&all[0])) * 10.0).constant_on(&all[0].device())
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Linear { rows, inputs, outputs, rank, .. } => {
                write!(f, "linear, {rows} rows from {inputs} to {outputs}, rank {rank}")
            }
            Self::Conv { channels: [inputs, outputs], size: [height, width], kernel, stride, .. } => {
                write!(
                    f,
                    "convolution, {height}×{width} from {inputs} to {outputs}, kernel {kernel:?}, stride {stride:?}"
                )
            }
            Self::Attention { tokens: [queries, keys], heads: [heads, width], way } => {
                write!(f, "attention, {queries} queries on {keys} keys, heads {heads}×{width}")?;
                match way {
                    Way::Usual => Ok(()),
                    Way::Causal => write!(f, ", causal"),
                    Way::InBands(band) => write!(f, ", in bands of {band}"),
                }
            }
            Self::GroupNorm { frames, groups: [groups, own], size: [height, width], .. } => {
                write!(f, "group norm, {frames}×{height}×{width}, groups {groups}×{own}")
            }
            Self::LayerNorm { rows, width } => write!(f, "layer norm, {rows}×{width}"),
            Self::Geglu { rows, width } => write!(f, "GEGLU, {rows}×{width}"),
            Self::Norm { length, unit } => write!(f, "L2 norm, {length} elements of about {unit:e}"),
            Self::AdamW { length } => write!(f, "AdamW, {length} weights"),
        }
    }
}

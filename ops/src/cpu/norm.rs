//! Group norm, perhaps with SiLU after it, and layer norm. Their backward passes need only the input.

use super::elements::silu;
use super::matrix::Matrix;
use super::product::column_sums;
use super::{spread, sums, vectorised, zeros};

/// The elements of one task, about.
const STRETCH: usize = 1 << 14;

/// On `[clips * frames, channels, pixels]`. The frames of a clip share their statistics.
#[derive(Clone, Copy, Debug)]
pub(crate) struct GroupNorm {
    pub(crate) frames: usize,
    pub(crate) channels: usize,
    pub(crate) groups: usize,
    pub(crate) pixels: usize,
    pub(crate) epsilon: f64,
    pub(crate) has_silu: bool,
}

impl GroupNorm {
    /// The output, and each group's mean and inverse deviation.
    pub(crate) fn forward(&self, x: &[f32], weight: &[f32], bias: &[f32]) -> (Vec<f32>, Vec<[f32; 2]>) {
        let length = self.channels / self.groups * self.pixels;
        let mut parts = vec![[0.0; 2]; x.len() / length];
        spread(4 * x.len(), x.chunks(length).zip(&mut parts), |(), (x, part)| {
            *part = vectorised(
                #[inline(always)]
                || moments(x),
            )
        });
        let moments = |group: usize| {
            let own = (0..self.frames).map(|frame| {
                parts[(group / self.groups * self.frames + frame) * self.groups + group % self.groups]
            });
            let mean = own.clone().map(|[mean, _]| mean).sum::<f64>() / self.frames as f64;
            let variance =
                own.map(|[own, variance]| variance + (own - mean).powi(2)).sum::<f64>() / self.frames as f64;
            [mean, (variance + self.epsilon).sqrt().recip()].map(|value| value as f32)
        };
        let (moments, mut out) =
            (Vec::from_iter((0..parts.len() / self.frames).map(moments)), zeros(x.len()));
        spread(
            16 * x.len(),
            x.chunks(length).zip(out.chunks_mut(length)).enumerate(),
            |(), (part, (x, out))| {
                let (channel, [mean, inverse]) = (self.first_channel(part), moments[self.group(part)]);
                vectorised(
                    #[inline(always)]
                    || {
                        for (channel, (x, out)) in
                            (channel..).zip(x.chunks(self.pixels).zip(out.chunks_mut(self.pixels)))
                        {
                            let (scale, bias) = (inverse * weight[channel], bias[channel]);
                            for (&x, out) in x.iter().zip(out) {
                                let value = (x - mean).mul_add(scale, bias);
                                *out = if self.has_silu { silu(value).0 } else { value };
                            }
                        }
                    },
                );
            },
        );
        (out, moments)
    }

    /// The gradients of the input, the weight and the bias.
    pub(crate) fn backward(
        &self,
        [x, weight, bias]: [&[f32]; 3],
        moments: &[[f32; 2]],
        gradient: &[f32],
    ) -> [Vec<f32>; 3] {
        let (planes, pixels) = (self.channels / self.groups, self.pixels);
        let (length, mut out, mut totals) =
            (planes * pixels, zeros(x.len()), vec![[0.0; 2]; x.len() / pixels]);
        let tasks = x
            .chunks(length)
            .zip(gradient.chunks(length))
            .zip(out.chunks_mut(length))
            .zip(totals.chunks_mut(planes));
        spread(16 * x.len(), tasks.enumerate(), |(), (part, (((x, gradient), out), totals))| {
            let (first, [mean, inverse]) = (self.first_channel(part), moments[self.group(part)]);
            vectorised(
                #[inline(always)]
                || {
                    for (plane, (out, totals)) in out.chunks_mut(pixels).zip(totals).enumerate() {
                        let (x, scale, bias) = (
                            &x[plane * pixels..][..pixels],
                            inverse * weight[first + plane],
                            bias[first + plane],
                        );
                        for ((&x, &gradient), out) in x.iter().zip(&gradient[plane * pixels..]).zip(&mut *out)
                        {
                            *out = if self.has_silu {
                                gradient * silu((x - mean).mul_add(scale, bias)).1
                            } else {
                                gradient
                            };
                        }
                        *totals = sums(
                            out,
                            x,
                            #[inline(always)]
                            |gradient, x| [gradient, gradient * (x - mean) * inverse],
                        );
                    }
                },
            );
        });
        let (mut of_bias, mut of_weight) = (vec![0.0; self.channels], vec![0.0; self.channels]);
        let mut means = vec![[0.0; 2]; moments.len()];
        for (plane, totals) in totals.iter().enumerate() {
            let (channel, means) = (plane % self.channels, &mut means[self.group(plane / planes)]);
            (of_bias[channel], of_weight[channel]) =
                (of_bias[channel] + totals[0] as f32, of_weight[channel] + totals[1] as f32);
            *means = [0, 1].map(|index| {
                means[index] + totals[index] * f64::from(weight[channel]) / (self.frames * length) as f64
            });
        }
        spread(
            4 * x.len(),
            x.chunks(length).zip(out.chunks_mut(length)).enumerate(),
            |(), (part, (x, out))| {
                let ([mean, inverse], [shift, tilt]) =
                    (moments[self.group(part)], means[self.group(part)].map(|value| value as f32));
                vectorised(
                    #[inline(always)]
                    || {
                        for (&weight, (x, out)) in weight[self.first_channel(part)..]
                            .iter()
                            .zip(x.chunks(pixels).zip(out.chunks_mut(pixels)))
                        {
                            for (&x, out) in x.iter().zip(out) {
                                *out = (*out * weight - shift - (x - mean) * inverse * tilt) * inverse;
                            }
                        }
                    },
                );
            },
        );
        [out, of_weight, of_bias]
    }

    /// A *part* is the channels of one group in one frame.
    fn group(&self, part: usize) -> usize {
        part / (self.groups * self.frames) * self.groups + part % self.groups
    }

    fn first_channel(&self, part: usize) -> usize {
        part % self.groups * (self.channels / self.groups)
    }
}

/// The mean and the variance.
#[inline(always)]
fn moments(x: &[f32]) -> [f64; 2] {
    let mean = (sums(
        x,
        x,
        #[inline(always)]
        |x, _| [x],
    )[0] / x.len() as f64) as f32;
    [
        mean.into(),
        sums(
            x,
            x,
            #[inline(always)]
            |x, _| [(x - mean) * (x - mean)],
        )[0] / x.len() as f64,
    ]
}

#[inline(always)]
fn mean_and_inverse(row: &[f32], epsilon: f64) -> (f32, f32) {
    let [mean, variance] = moments(row);
    (mean as f32, ((variance + epsilon) as f32).sqrt().recip())
}

pub(crate) fn layer_norm(x: &[f32], weight: &[f32], bias: &[f32], epsilon: f64) -> Vec<f32> {
    let (mut out, width) = (zeros(x.len()), weight.len());
    let length = STRETCH.next_multiple_of(width);
    spread(8 * x.len(), x.chunks(length).zip(out.chunks_mut(length)), |(), (x, out)| {
        vectorised(
            #[inline(always)]
            || {
                for (x, out) in x.chunks(width).zip(out.chunks_mut(width)) {
                    let (mean, inverse) = mean_and_inverse(x, epsilon);
                    for ((&x, out), (&weight, &bias)) in x.iter().zip(out).zip(weight.iter().zip(bias)) {
                        *out = ((x - mean) * inverse).mul_add(weight, bias);
                    }
                }
            },
        );
    });
    out
}

/// The gradients of the input, the weight and the bias.
pub(crate) fn layer_norm_backward(
    x: &[f32],
    weight: &[f32],
    gradient: &[f32],
    epsilon: f64,
) -> [Vec<f32>; 3] {
    let (width, length) = (weight.len(), STRETCH.next_multiple_of(weight.len()));
    let (mut out, mut parts) = (zeros(x.len()), vec![0.0; 2 * width * x.len().div_ceil(length)]);
    let tasks = x
        .chunks(length)
        .zip(gradient.chunks(length))
        .zip(out.chunks_mut(length))
        .zip(parts.chunks_mut(2 * width));
    spread(16 * x.len(), tasks, |(), (((x, gradient), out), part)| {
        let (of_weight, of_bias) = part.split_at_mut(width);
        vectorised(
            #[inline(always)]
            || {
                for ((x, gradient), out) in
                    x.chunks(width).zip(gradient.chunks(width)).zip(out.chunks_mut(width))
                {
                    let ((mean, inverse), x, gradient, out) =
                        (mean_and_inverse(x, epsilon), &x[..width], &gradient[..width], &mut out[..width]);
                    for index in 0..width {
                        out[index] = gradient[index] * weight[index];
                        of_weight[index] += gradient[index] * (x[index] - mean) * inverse;
                        of_bias[index] += gradient[index];
                    }
                    let [shift, tilt] = sums(
                        out,
                        x,
                        #[inline(always)]
                        |gradient, x| [gradient, gradient * (x - mean) * inverse],
                    );
                    let (shift, tilt) = ((shift / width as f64) as f32, (tilt / width as f64) as f32);
                    for (&x, out) in x.iter().zip(out) {
                        *out = (*out - shift - (x - mean) * inverse * tilt) * inverse;
                    }
                }
            },
        );
    });
    let mut of_weight = column_sums(&Matrix::new(&parts, 2 * width), [x.len().div_ceil(length), 2 * width]);
    let of_bias = of_weight.split_off(width);
    [out, of_weight, of_bias]
}

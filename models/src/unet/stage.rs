//! The down, mid and up blocks, which are one kind of thing.

use burn::module::Module;
use burn::tensor::ops::{InterpolateMode, InterpolateOptions};
use burn::tensor::{Tensor, module};
use gradzoo_checkpointing::{Block, Tensors};
use gradzoo_ops::AnyTensor;

use super::UnetConfig;
use super::config::Level;
use super::resnet::Resnet;
use super::transformer::Transformer;
use crate::layers::{Conv, Init};

/// What every layer is given beside its input.
#[derive(Clone)]
pub(super) struct Conditioning {
    /// `[B, T]`.
    pub(super) time: Tensor<2>,
    /// `[B, L, D]`.
    pub(super) context: Tensor<3>,
}

impl Tensors for Conditioning {
    fn map_floats(self, replace: &mut dyn FnMut(AnyTensor) -> AnyTensor) -> Self {
        let (time, context) = (self.time, self.context).map_floats(replace);
        Self { time, context }
    }
}

/// The running value `[B, C, H, W]`, and the stack of skip connections.
pub(super) type Flow = (Tensor<4>, Vec<Tensor<4>>);

/// Layers of a resnet and perhaps a transformer, then perhaps a change of resolution.
#[derive(Module, Debug)]
pub(super) struct Stage {
    attentions: Vec<Block<Transformer>>,
    resnets: Vec<Block<Resnet>>,
    downsamplers: Vec<Sampler>,
    upsamplers: Vec<Sampler>,
}

#[derive(Module, Debug)]
struct Sampler {
    conv: Conv,
}

impl Stage {
    /// One resnet for each of the widths in `inputs`, of which the first `transformers` get a transformer.
    pub(super) fn new(
        init: &mut Init,
        config: &UnetConfig,
        level: Level,
        inputs: &[usize],
        transformers: usize,
    ) -> Self {
        Self {
            attentions: (0..transformers)
                .map(|_| Block::deterministic(Transformer::new(init, config, level)))
                .collect(),
            resnets: inputs
                .iter()
                .map(|&width| Block::deterministic(Resnet::new(init, config, width, level.width)))
                .collect(),
            downsamplers: Vec::new(),
            upsamplers: Vec::new(),
        }
    }

    pub(super) fn add_downsampler(&mut self, init: &mut Init, width: usize) {
        self.downsamplers.push(Sampler { conv: Conv::new(init, width, width, 3).with_stride(2) });
    }

    pub(super) fn add_upsampler(&mut self, init: &mut Init, width: usize) {
        self.upsamplers.push(Sampler { conv: Conv::new(init, width, width, 3) });
    }

    /// Pushes a skip after every layer and after the downsampler.
    pub(super) fn down(&self, ((mut x, mut skips), conditioning): (Flow, Conditioning)) -> Flow {
        for index in 0..self.resnets.len() {
            x = self.layer(index, x, &conditioning);
            skips.push(x.clone());
        }
        for sampler in &self.downsamplers {
            x = sampler.conv.forward(x);
            skips.push(x.clone());
        }
        (x, skips)
    }

    pub(super) fn mid(&self, ((x, skips), conditioning): (Flow, Conditioning)) -> Flow {
        ((0..self.resnets.len()).fold(x, |x, index| self.layer(index, x, &conditioning)), skips)
    }

    /// Pops a skip before every layer, and ends at the size of the next one.
    pub(super) fn up(&self, ((mut x, mut skips), conditioning): (Flow, Conditioning)) -> Flow {
        for index in 0..self.resnets.len() {
            x = self.layer(
                index,
                Tensor::cat([x].into_iter().chain(skips.pop()).collect(), 1),
                &conditioning,
            );
        }
        if let (Some(sampler), Some(next)) = (self.upsamplers.first(), skips.last()) {
            x = sampler.conv.forward(enlarge(x, next.dims()));
        }
        (x, skips)
    }

    fn layer(&self, index: usize, x: Tensor<4>, conditioning: &Conditioning) -> Tensor<4> {
        let x = self.resnets[index].call((x, conditioning.time.clone()), Resnet::forward);
        match self.attentions.get(index) {
            Some(transformer) => transformer.call((x, conditioning.context.clone()), Transformer::forward),
            None => x,
        }
    }
}

/// Doubles every pixel, then drops the last row or column where the wanted size is odd.
fn enlarge(x: Tensor<4>, [.., height, width]: [usize; 4]) -> Tensor<4> {
    let doubled = [x.dims()[2] * 2, x.dims()[3] * 2];
    let x =
        module::interpolate(x, InterpolateOptions::new(InterpolateMode::Nearest).with_output_size(doubled));
    if doubled == [height, width] { x } else { x.narrow(2, 0, height).narrow(3, 0, width) }
}

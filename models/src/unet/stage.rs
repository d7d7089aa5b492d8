//! The down, mid and up blocks, which are one kind of thing: a *stage* of layers, then perhaps a change of resolution.
//!
//! The UNet runs the skip connections and the resampling. A family brings the layers, as a [`Stage`], and whatever they
//! need beside the picture, as a [`Cargo`].

use burn::module::{Module, ModuleDisplay};
use burn::tensor::Tensor;
use gradzoo_checkpointing::{Block, Tensors};
use gradzoo_ops::AnyTensor;

use super::conditioning::Conditioning;
use super::config::{Level, UnetConfig};
use super::resnet::Resnet;
use super::spatial::Spatial;
use crate::layers::{Conv, Init, enlarge};

/// The modules of one stage. Their fields have the published names, so each family declares its own.
pub(crate) trait Stage: Module + ModuleDisplay + 'static {
    /// How many layers it has. Each begins with a resnet.
    fn layers(&self) -> usize;

    /// The downsampler or the upsampler, if it has one.
    fn sampler(&self) -> Option<&Sampler>;
}

/// What passes through all stages `S` beside the picture. It decides what a layer does.
pub(crate) trait Cargo<S>: Tensors {
    /// The layer with this `index`: `[B * F, C, H, W]` to `[B * F, C', H, W]`.
    fn layer(&mut self, stage: &S, index: usize, x: Tensor<4>, conditioning: &Conditioning) -> Tensor<4>;
}

#[derive(Module, Debug)]
pub(crate) struct Sampler {
    conv: Conv,
}

/// Where in the UNet a stage is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Place {
    Down,
    Mid,
    Up,
}

/// What a stage is built from.
pub(crate) struct Blueprint<'a> {
    pub(crate) config: &'a UnetConfig,
    pub(crate) place: Place,
    /// The number of its resolution, from the finest.
    pub(crate) index: usize,
    /// The channels that go into each resnet.
    pub(crate) inputs: &'a [usize],
}

impl Blueprint<'_> {
    pub(crate) fn level(&self) -> Level {
        self.config.levels[self.index]
    }

    /// How many resnets may be followed by transformers. The mid block's second one stands alone.
    pub(crate) fn followed_resnets(&self) -> usize {
        if self.place == Place::Mid { 1 } else { self.inputs.len() }
    }

    pub(crate) fn attentions(&self, init: &mut Init) -> Vec<Block<Spatial>> {
        let attends = match self.place {
            Place::Down => self.level().attends_down,
            Place::Mid => true,
            Place::Up => self.level().attends_up,
        };
        let count = if attends { self.followed_resnets() } else { 0 };
        (0..count).map(|_| Block::deterministic(Spatial::spatial(init, self.config, self.level()))).collect()
    }

    pub(crate) fn resnets(&self, init: &mut Init) -> Vec<Block<Resnet>> {
        let resnet =
            |&inputs| Block::deterministic(Resnet::new(init, self.config, inputs, self.level().width));
        self.inputs.iter().map(resnet).collect()
    }

    /// One or none.
    pub(crate) fn downsamplers(&self, init: &mut Init) -> Vec<Sampler> {
        let has_coarser = self.index + 1 < self.config.levels.len();
        if self.place == Place::Down && has_coarser { vec![self.sampler(init, 2)] } else { Vec::new() }
    }

    /// One or none.
    pub(crate) fn upsamplers(&self, init: &mut Init) -> Vec<Sampler> {
        if self.place == Place::Up && self.index > 0 { vec![self.sampler(init, 1)] } else { Vec::new() }
    }

    fn sampler(&self, init: &mut Init, stride: usize) -> Sampler {
        let width = self.level().width;
        Sampler { conv: Conv::new(init, width, width, 3).with_stride(stride) }
    }
}

/// What one stage hands the next.
#[derive(Clone)]
pub(super) struct Flow<C> {
    /// `[B * F, C, H, W]`.
    pub(super) x: Tensor<4>,
    /// The stack of skip connections.
    pub(super) skips: Vec<Tensor<4>>,
    pub(super) cargo: C,
}

/// Pushes a skip after every layer and after the downsampler.
pub(super) fn down<S: Stage, C: Cargo<S>>(
    stage: &S,
    (mut flow, conditioning): (Flow<C>, Conditioning),
) -> Flow<C> {
    for index in 0..stage.layers() {
        flow.x = flow.cargo.layer(stage, index, flow.x, &conditioning);
        flow.skips.push(flow.x.clone());
    }
    if let Some(sampler) = stage.sampler() {
        flow.x = sampler.conv.forward(flow.x);
        flow.skips.push(flow.x.clone());
    }
    flow
}

pub(super) fn mid<S: Stage, C: Cargo<S>>(
    stage: &S,
    (mut flow, conditioning): (Flow<C>, Conditioning),
) -> Flow<C> {
    for index in 0..stage.layers() {
        flow.x = flow.cargo.layer(stage, index, flow.x, &conditioning);
    }
    flow
}

/// Pops a skip before every layer, and ends at the size of the next one.
pub(super) fn up<S: Stage, C: Cargo<S>>(
    stage: &S,
    (mut flow, conditioning): (Flow<C>, Conditioning),
) -> Flow<C> {
    for index in 0..stage.layers() {
        let skip = flow.skips.pop().expect("the way down has left a skip for each layer");
        flow.x = flow.cargo.layer(stage, index, Tensor::cat(vec![flow.x, skip], 1), &conditioning);
    }
    if let (Some(sampler), Some(next)) = (stage.sampler(), flow.skips.last()) {
        let [.., height, width] = next.dims();
        flow.x = sampler.conv.forward_beside_norm(enlarge(flow.x, height, width));
    }
    flow
}

impl<C: Tensors> Tensors for Flow<C> {
    fn map_floats(self, replace: &mut dyn FnMut(AnyTensor) -> AnyTensor) -> Self {
        let (x, skips, cargo) = (self.x, self.skips, self.cargo).map_floats(replace);
        Self { x, skips, cargo }
    }
}

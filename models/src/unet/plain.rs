//! The stage of diffusers' own UNet.

use burn::module::Module;
use burn::tensor::Tensor;
use gradzoo_checkpointing::Block;

use super::conditioning::Conditioning;
use super::resnet::Resnet;
use super::spatial::{Spatial, SpatialInput};
use super::stage::{Blueprint, Cargo, Sampler, Stage};
use crate::layers::Init;

/// A down, mid or up block of a [`Unet`](crate::Unet) in which each layer is a resnet, then perhaps a transformer.
#[derive(Module, Debug)]
pub struct PlainStage {
    pub(crate) attentions: Vec<Block<Spatial>>,
    pub(crate) resnets: Vec<Block<Resnet>>,
    downsamplers: Vec<Sampler>,
    upsamplers: Vec<Sampler>,
}

impl PlainStage {
    pub(crate) fn new(init: &mut Init, blueprint: &Blueprint<'_>) -> Self {
        Self {
            attentions: blueprint.attentions(init),
            resnets: blueprint.resnets(init),
            downsamplers: blueprint.downsamplers(init),
            upsamplers: blueprint.upsamplers(init),
        }
    }
}

impl Stage for PlainStage {
    fn layers(&self) -> usize {
        self.resnets.len()
    }

    fn sampler(&self) -> Option<&Sampler> {
        self.downsamplers.first().or(self.upsamplers.first())
    }
}

impl Cargo<PlainStage> for () {
    /// `[B * F, C, H, W]` to `[B * F, C', H, W]`.
    fn layer(
        &mut self,
        stage: &PlainStage,
        index: usize,
        x: Tensor<4>,
        conditioning: &Conditioning,
    ) -> Tensor<4> {
        let x = Resnet::call(&stage.resnets[index], x, conditioning);
        match stage.attentions.get(index) {
            Some(spatial) => spatial.call(SpatialInput::new(x, conditioning), Spatial::forward),
            None => x,
        }
    }
}

//! The conditional UNet. One skeleton serves the image models, Tune-A-Video and both of Hallo's.

mod audio;
mod build;
mod config;
mod context;
mod flow;
mod hallo_config;
mod motion;
mod parse;
mod presets;
mod resnet;
mod spatial;
mod stage;
mod supported;
mod time;
mod transformer;

use burn::module::Module;
use burn::tensor::Tensor;

use gradzoo_checkpointing::Block;
use gradzoo_ops::cast;

pub use config::UnetConfig;
use config::{TIME_IDS, Variant};
pub use context::Context;
pub(crate) use flow::{Animation, BLANK_MOTION_FRAMES};
use flow::{Conditioning, Flow};
pub(crate) use hallo_config::HalloLayers;
pub(crate) use parse::Role;
use stage::Stage;
use time::{TimeEmbedding, sinusoid};

use crate::InputError;
use crate::input::{ANY, check_shape};
use crate::layers::{Conv, GroupNorm, fold, repeat_rows, unfold};

/// The denoiser of Stable Diffusion, SDXL or Tune-A-Video. Each resnet and each transformer is a marked block.
#[derive(Module, Debug)]
pub struct Unet {
    conv_in: Block<Conv>,
    /// The sinusoid's width. It has no weights, and is marked so that its output can be observed.
    time_proj: Block<usize>,
    time_embedding: Block<TimeEmbedding>,
    add_time_proj: Option<Block<usize>>,
    add_embedding: Option<Block<TimeEmbedding>>,
    down_blocks: Vec<Block<Stage>>,
    mid_block: Block<Stage>,
    up_blocks: Vec<Block<Stage>>,
    conv_norm_out: Option<GroupNorm>,
    conv_out: Option<Conv>,
    #[module(skip)]
    config: UnetConfig,
}

impl Unet {
    /// The architecture.
    pub fn config(&self) -> &UnetConfig {
        &self.config
    }

    /// `sample` `[B, C, H, W]` of any height and width, `B` timesteps and the context to `[B, C, H, W]`.
    ///
    /// An inflated UNet takes each image as a clip of one frame.
    pub fn forward(
        &self,
        sample: Tensor<4>,
        timesteps: &[f32],
        context: impl Into<Context>,
    ) -> Result<Tensor<4>, InputError> {
        if !matches!(self.config.variant, Variant::Image | Variant::Inflated) {
            return Err(InputError::new(
                "sample",
                "a call through `Hallo`, whose UNet this is",
                "a direct one",
            ));
        }
        check_shape("sample", sample.dims(), [ANY, self.config.in_channels, ANY, ANY])?;
        check_shape("timestep", [timesteps.len()], [sample.dims()[0]])?;
        Ok(self.run(sample, timesteps, context.into(), None, Vec::new())?.x)
    }

    /// Like [`forward`](Self::forward) for clips `[B, C, F, H, W]`, on an [inflated](Self::inflate) UNet.
    ///
    /// All frames of a clip share its timestep and its context. Any other UNet takes only clips of one frame.
    pub fn forward_video(
        &self,
        sample: Tensor<5>,
        timesteps: &[f32],
        context: impl Into<Context>,
    ) -> Result<Tensor<5>, InputError> {
        let [batch, _, frames, ..] = sample.dims();
        if !self.config.is_inflated() {
            return match frames {
                1 => Ok(self.forward(sample.squeeze_dim(2), timesteps, context)?.unsqueeze_dim(2)),
                _ => Err(InputError::new("sample", "images, since the UNet is not inflated", "clips")),
            };
        }
        check_shape("sample", sample.dims(), [ANY, self.config.in_channels, ANY, ANY, ANY])?;
        check_shape("timestep", [timesteps.len()], [batch])?;
        Ok(unfold(self.run(fold(sample), timesteps, context.into(), None, Vec::new())?.x, frames))
    }

    /// The bank of a reference UNet for `images` `[B * R, C, H, W]`, with one row of `context` each.
    pub(crate) fn bank(&self, images: Tensor<4>, context: Tensor<3>) -> Result<Vec<Tensor<3>>, InputError> {
        let timesteps = vec![0.0; images.dims()[0]];
        Ok(self.run(images, &timesteps, context.into(), None, Vec::new())?.bank)
    }

    /// Hallo's prediction for `sample` `[B, C, F, H, W]`.
    pub(crate) fn animate(
        &self,
        sample: Tensor<5>,
        timesteps: &[f32],
        context: Tensor<3>,
        animation: Animation,
        bank: Vec<Tensor<3>>,
    ) -> Result<Tensor<5>, InputError> {
        let frames = sample.dims()[2];
        Ok(unfold(self.run(fold(sample), timesteps, context.into(), Some(animation), bank)?.x, frames))
    }

    /// The paths of the modules that the forward pass never calls.
    pub(crate) fn uncalled(&self) -> Vec<String> {
        let mut paths = Vec::new();
        for (name, stages) in [("down_blocks", &self.down_blocks), ("up_blocks", &self.up_blocks)] {
            let idle = stages.iter().enumerate().filter(|(_, stage)| stage.inner().skips_motion());
            paths.extend(idle.map(|(index, _)| format!("{name}.{index}.motion_modules")));
        }
        paths
    }

    /// The one forward path, on folded clips `[B * F, C, H, W]` with `B` timesteps.
    fn run(
        &self,
        sample: Tensor<4>,
        timesteps: &[f32],
        context: Context,
        animation: Option<Animation>,
        bank: Vec<Tensor<3>>,
    ) -> Result<Flow, InputError> {
        let (batch, frames) = (timesteps.len(), sample.dims()[0] / timesteps.len());
        check_shape("encoder_hidden_states", context.states.dims(), [batch, ANY, self.config.context_width])?;
        let norm_frames = if self.config.is_inflated() { frames } else { 1 };
        let time = repeat_rows(self.embed(timesteps, &context)?, frames);

        let mut x = self.conv_in.call(sample, Conv::forward);
        if let Some(animation) = &animation {
            x = x + animation.face.clone();
        }
        let context = repeat_rows(context.states, frames);
        let conditioning = Conditioning { time, context, frames, norm_frames, animation };
        let mut flow = Flow { x: x.clone(), skips: vec![x], bank };
        for stage in &self.down_blocks {
            flow = stage.call((flow, conditioning.clone()), Stage::down);
        }
        flow = self.mid_block.call((flow, conditioning.clone()), Stage::mid);
        for stage in &self.up_blocks {
            flow = stage.call((flow, conditioning.clone()), Stage::up);
        }
        if let (Some(norm), Some(conv)) = (&self.conv_norm_out, &self.conv_out) {
            flow.x = conv.forward(norm.then_silu(flow.x, norm_frames));
        }
        Ok(flow)
    }

    /// The embedding of the timesteps, and of SDXL's added conditioning, `[B, T]`.
    fn embed(&self, timesteps: &[f32], context: &Context) -> Result<Tensor<2>, InputError> {
        let (batch, device) = (timesteps.len(), context.states.device());
        let waves =
            |width: &Block<usize>, values| width.call(sinusoid(values, *width.inner(), &device), |_, x| x);
        let time = self.time_embedding.call(waves(&self.time_proj, timesteps), TimeEmbedding::forward);
        let layers = self.config.added.zip(self.add_time_proj.as_ref().zip(self.add_embedding.as_ref()));
        match (layers, &context.added) {
            (None, None) => Ok(time),
            (None, Some(_)) => {
                Err(InputError::new("text_embeds", "none, since the UNet is not SDXL's", "some"))
            }
            (Some(_), None) => {
                Err(InputError::new("text_embeds", "SDXL's pooled vector and time ids", "none"))
            }
            (Some((added, (projection, embedding))), Some((pooled, ids))) => {
                check_shape("text_embeds", pooled.dims(), [batch, added.pooled_width])?;
                check_shape("time_ids", [ids.len(), TIME_IDS], [batch, TIME_IDS])?;
                let ids = waves(projection, ids.as_flattened()).reshape([batch, TIME_IDS * added.id_width]);
                let joined = Tensor::cat(vec![pooled.clone(), cast(ids, pooled.dtype())], 1);
                Ok(time + embedding.call(joined, TimeEmbedding::forward))
            }
        }
    }
}

//! The conditional UNet. One skeleton serves every family, and one with other layers brings its own [`Stage`].

mod build;
mod conditioning;
mod config;
mod context;
mod parse;
mod plain;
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

pub(crate) use conditioning::Conditioning;
pub(crate) use config::Level;
pub use config::UnetConfig;
pub use context::Context;
use context::Pooled;
pub use plain::PlainStage;
pub(crate) use presets::{sd15_keys, tiny_keys};
pub(crate) use resnet::Resnet;
pub(crate) use spatial::{Spatial, SpatialInput};
use stage::Flow;
pub(crate) use stage::{Blueprint, Cargo, Place, Sampler, Stage};
use time::{TimeEmbedding, sinusoid};
pub(crate) use transformer::{Sizes, Transformer};

use crate::InputError;
use crate::input::{ANY, check_shape};
use crate::layers::{Conv, GroupNorm, fold, repeat_rows, unfold};

/// The denoiser of Stable Diffusion, SDXL or Tune-A-Video. Each resnet and each transformer is a marked block.
#[derive(Module, Debug)]
pub struct Unet<S: 'static = PlainStage> {
    conv_in: Block<Conv>,
    /// The sinusoid's width. It has no weights, and is marked so that its output can be observed.
    time_proj: Block<usize>,
    time_embedding: Block<TimeEmbedding>,
    add_time_proj: Option<Block<usize>>,
    add_embedding: Option<Block<TimeEmbedding>>,
    pub(crate) down_blocks: Vec<Block<S>>,
    mid_block: Block<S>,
    pub(crate) up_blocks: Vec<Block<S>>,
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
        check_shape("sample", sample.dims(), [ANY, self.config.in_channels, ANY, ANY])?;
        check_shape("timestep", [timesteps.len()], [sample.dims()[0]])?;
        Ok(self.run(sample, None, timesteps, context.into(), ())?.0)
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
        Ok(unfold(self.run(fold(sample), None, timesteps, context.into(), ())?.0, frames))
    }
}

impl<S> Unet<S> {
    /// The one forward path, on folded clips `[B * F, C, H, W]` with `B` timesteps. It returns the prediction, of the
    /// same shape, and what has become of the `cargo`.
    ///
    /// A `guide` `[B * F, C', H, W]` is added to the output of the first convolution.
    pub(crate) fn run<C: Cargo<S>>(
        &self,
        sample: Tensor<4>,
        guide: Option<Tensor<4>>,
        timesteps: &[f32],
        context: Context,
        cargo: C,
    ) -> Result<(Tensor<4>, C), InputError>
    where
        S: Stage,
    {
        let (batch, frames) = (timesteps.len(), sample.dims()[0] / timesteps.len());
        check_shape("encoder_hidden_states", context.states.dims(), [batch, ANY, self.config.context_width])?;
        let norm_frames = if self.config.is_inflated() { frames } else { 1 };
        let time = repeat_rows(self.embed(timesteps, &context)?, frames);

        let mut x = self.conv_in.call(sample, Conv::forward);
        if let Some(guide) = guide {
            x = x + guide;
        }
        let context = repeat_rows(context.states, frames);
        let conditioning = Conditioning { time, context, frames, norm_frames };
        let mut flow = Flow { x: x.clone(), skips: vec![x], cargo };
        for stage in &self.down_blocks {
            flow = stage.call((flow, conditioning.clone()), stage::down);
        }
        flow = self.mid_block.call((flow, conditioning.clone()), stage::mid);
        for stage in &self.up_blocks {
            flow = stage.call((flow, conditioning.clone()), stage::up);
        }
        if let (Some(norm), Some(conv)) = (&self.conv_norm_out, &self.conv_out) {
            flow.x = conv.forward(norm.then_silu(flow.x, norm_frames));
        }
        Ok((flow.x, flow.cargo))
    }

    /// The embedding of the timesteps, and of SDXL's added conditioning, `[B, T]`.
    fn embed(&self, timesteps: &[f32], context: &Context) -> Result<Tensor<2>, InputError> {
        let (batch, device) = (timesteps.len(), context.states.device());
        let waves = |width: &Block<usize>, values: &[f32]| {
            width.call(sinusoid(values, *width.inner(), &device), |_, x| x)
        };
        let time = self.time_embedding.call(waves(&self.time_proj, timesteps), TimeEmbedding::forward);
        let (Some(added), Some(projection), Some(embedding)) =
            (self.config.added, &self.add_time_proj, &self.add_embedding)
        else {
            if context.added.is_some() {
                return Err(InputError::new("text_embeds", "none, since the UNet is not SDXL's", "some"));
            }
            return Ok(time);
        };
        let Some(Pooled { text_embeds, time_ids }) = &context.added else {
            return Err(InputError::new("text_embeds", "SDXL's pooled vector and time ids", "none"));
        };
        let added = added.beside(text_embeds.dims()[1]).unwrap_or(added);
        check_shape("text_embeds", text_embeds.dims(), [batch, added.pooled_width()])?;
        check_shape("time_ids", [time_ids.len()], [batch])?;
        for ids in time_ids {
            check_shape("time_ids", [batch, ids.len()], [batch, added.time_ids])?;
        }
        let ids = waves(projection, &time_ids.concat()).reshape([batch, added.time_ids * added.id_width]);
        let joined = Tensor::cat(vec![text_embeds.clone(), cast(ids, text_embeds.dtype())], 1);
        Ok(time + embedding.call(joined, TimeEmbedding::forward))
    }
}

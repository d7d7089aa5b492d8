//! The conditional UNet.

mod config;
mod resnet;
mod stage;
mod time;
mod transformer;

use std::path::Path;

use burn::module::Module;
use burn::tensor::activation::silu;
use burn::tensor::{Device, Tensor};
use gradzoo_checkpointing::Block;
use gradzoo_ops::Rng;
use gradzoo_ops::files::FileError;

pub use config::UnetConfig;
use stage::{Conditioning, Stage};
use time::{TimeEmbedding, sinusoid};

use crate::input::{ANY, check_shape};
use crate::layers::{Conv, GroupNorm, Init};
use crate::weights::{CONFIG, Format};
use crate::{InputError, Precision};

/// The denoiser of Stable Diffusion. Each resnet and each transformer is a marked block.
#[derive(Module, Debug)]
pub struct Unet {
    conv_in: Block<Conv>,
    /// The sinusoid's width. It has no weights, and is marked so that its output can be observed.
    time_proj: Block<usize>,
    time_embedding: Block<TimeEmbedding>,
    down_blocks: Vec<Block<Stage>>,
    mid_block: Block<Stage>,
    up_blocks: Vec<Block<Stage>>,
    conv_norm_out: GroupNorm,
    conv_out: Conv,
    #[module(skip)]
    config: UnetConfig,
}

impl UnetConfig {
    /// Builds the UNet with random weights, which are not allocated until they are used.
    pub fn init(&self, rng: &Rng, device: &Device) -> Unet {
        let init = &mut Init::new(rng, "unet", device);
        let (first, last) = (self.levels[0].width, self.levels.len() - 1);
        // The widths of the running value and of the skips, as the forward pass will have them.
        let (mut width, mut skips) = (first, vec![first]);

        let mut down_blocks = Vec::new();
        for (index, &level) in self.levels.iter().enumerate() {
            let inputs: Vec<_> =
                (0..level.layers).map(|_| std::mem::replace(&mut width, level.width)).collect();
            let mut stage =
                Stage::new(init, self, level, &inputs, usize::from(level.attends_down) * inputs.len());
            skips.extend(std::iter::repeat_n(width, level.layers));
            if index < last {
                stage.add_downsampler(init, width);
                skips.push(width);
            }
            down_blocks.push(Block::probe(stage));
        }
        let mid_block = Block::probe(Stage::new(init, self, self.levels[last], &[width; 2], 1));
        let mut up_blocks = Vec::new();
        for (index, &level) in self.levels.iter().enumerate().rev() {
            let popped = skips.split_off(skips.len() - level.layers - 1).into_iter().rev();
            let inputs: Vec<_> =
                popped.map(|skip| skip + std::mem::replace(&mut width, level.width)).collect();
            let mut stage =
                Stage::new(init, self, level, &inputs, usize::from(level.attends_up) * inputs.len());
            if index > 0 {
                stage.add_upsampler(init, width);
            }
            up_blocks.push(Block::probe(stage));
        }

        Unet {
            conv_in: Block::probe(Conv::new(init, self.in_channels, first, 3)),
            time_proj: Block::probe(first),
            time_embedding: Block::probe(TimeEmbedding::new(init, first, self.time_width())),
            down_blocks,
            mid_block,
            up_blocks,
            conv_norm_out: GroupNorm::new(init, first, self.groups, self.epsilon),
            conv_out: Conv::new(init, first, self.out_channels, 3),
            config: self.clone(),
        }
    }
}

impl Unet {
    /// Loads a folder that has `config.json` and `diffusion_pytorch_model.safetensors`. Every tensor must fit.
    pub fn load(folder: &Path, device: &Device) -> Result<Self, FileError> {
        Format::DIFFUSERS
            .load(UnetConfig::from_file(&folder.join(CONFIG))?.init(&Rng::new(0), device), folder)
    }

    /// Writes a folder that [`load`](Self::load) and diffusers read. Merge any adapters first.
    pub fn save(&self, folder: &Path, precision: Precision) -> Result<(), FileError> {
        Format::DIFFUSERS.save(self, &self.config.json, folder, precision)
    }

    /// The architecture.
    pub fn config(&self) -> &UnetConfig {
        &self.config
    }

    /// `sample` `[B, C, H, W]` of any height and width, `B` timesteps and `context` `[B, L, D]` to `[B, C, H, W]`.
    pub fn forward(
        &self,
        sample: Tensor<4>,
        timesteps: &[f32],
        context: Tensor<3>,
    ) -> Result<Tensor<4>, InputError> {
        let batch = sample.dims()[0];
        check_shape("sample", sample.dims(), [ANY, self.config.in_channels, ANY, ANY])?;
        check_shape("timestep", [timesteps.len()], [batch])?;
        check_shape("encoder_hidden_states", context.dims(), [batch, ANY, self.config.context_width])?;

        let time = self
            .time_proj
            .call(sinusoid(timesteps, *self.time_proj.inner(), &sample.device()), |_, time| time);
        let conditioning =
            Conditioning { time: self.time_embedding.call(time, TimeEmbedding::forward), context };
        let x = self.conv_in.call(sample, Conv::forward);
        let mut flow = (x.clone(), vec![x]);
        for stage in &self.down_blocks {
            flow = stage.call((flow, conditioning.clone()), Stage::down);
        }
        flow = self.mid_block.call((flow, conditioning.clone()), Stage::mid);
        for stage in &self.up_blocks {
            flow = stage.call((flow, conditioning.clone()), Stage::up);
        }
        Ok(self.conv_out.forward(silu(self.conv_norm_out.forward(flow.0))))
    }
}

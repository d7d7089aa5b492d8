//! The autoencoder between pictures and latents.

mod config;
mod stage;

use std::path::Path;

use burn::module::Module;
use burn::tensor::{Device, Tensor};
use gradzoo_checkpointing::Block;
use gradzoo_ops::Rng;
use gradzoo_ops::files::FileError;

pub use config::VaeConfig;
use stage::{EPSILON, Stage};

use crate::input::{ANY, check_shape};
use crate::layers::{Conv, GroupNorm, Init};
use crate::weights::Format;
use crate::{InputError, ModelFolder, Precision};

/// Older files have other names in the attention.
const FORMAT: Format = Format {
    rename: |name| {
        let old = [
            (".query.", ".to_q."),
            (".key.", ".to_k."),
            (".value.", ".to_v."),
            (".proj_attn.", ".to_out.0."),
        ];
        Some(old.iter().fold(name.to_owned(), |name, (old, new)| name.replace(old, new)))
    },
    ..Format::DIFFUSERS
};

/// The variational autoencoder of Stable Diffusion and SDXL. It does not apply the scaling factor.
#[derive(Module, Debug)]
pub struct Vae {
    encoder: Half,
    decoder: Half,
    quant_conv: Conv,
    post_quant_conv: Conv,
    #[module(skip)]
    config: VaeConfig,
}

/// The encoder, which has no up blocks, or the decoder, which has no down blocks.
#[derive(Module, Debug)]
struct Half {
    conv_in: Block<Conv>,
    down_blocks: Vec<Block<Stage>>,
    up_blocks: Vec<Block<Stage>>,
    mid_block: Block<Stage>,
    conv_norm_out: GroupNorm,
    conv_out: Block<Conv>,
}

impl VaeConfig {
    /// Builds the autoencoder with random weights, which are not allocated until they are used.
    pub fn init(&self, rng: &Rng, device: &Device) -> Vae {
        let (init, latent) = (&mut Init::new(rng, "vae", device), self.latent_channels);
        Vae {
            encoder: Half::new(init, self, true),
            decoder: Half::new(init, self, false),
            quant_conv: Conv::new(init, 2 * latent, 2 * latent, 1),
            post_quant_conv: Conv::new(init, latent, latent, 1),
            config: self.clone(),
        }
    }
}

impl Vae {
    /// Loads the component `vae` of a folder. Every tensor must fit.
    pub fn load(folder: &ModelFolder, device: &Device) -> Result<Self, FileError> {
        folder.fill("vae", &FORMAT, VaeConfig::from_folder(folder)?.init(&Rng::new(0), device))
    }

    /// Writes the folder of the component, as diffusers reads it.
    pub fn save(&self, folder: &Path, precision: Precision) -> Result<(), FileError> {
        FORMAT.save(self, &self.config.json, folder, precision)
    }

    /// The architecture.
    pub fn config(&self) -> &VaeConfig {
        &self.config
    }

    /// Pictures `[B, 3, h, w]` from -1 to 1, to the mean and the log-variance of their latents, `[B, C, H, W]`.
    pub fn encode(&self, pictures: Tensor<4>) -> Result<(Tensor<4>, Tensor<4>), InputError> {
        check_shape("image", pictures.dims(), [ANY, 3, ANY, ANY])?;
        let ([.., height, width], least) = (pictures.dims(), self.config.reduction());
        if height.min(width) < least {
            return Err(InputError::new(
                "image",
                format!("at least {least} pixels a side"),
                format!("{width}×{height}"),
            ));
        }
        let (both, channels) =
            (self.quant_conv.forward(self.encoder.forward(pictures)), self.config.latent_channels);
        Ok((both.clone().narrow(1, 0, channels), both.narrow(1, channels, channels).clamp(-30.0, 20.0)))
    }

    /// Latents `[B, C, H, W]` to pictures `[B, 3, h, w]`.
    pub fn decode(&self, latents: Tensor<4>) -> Result<Tensor<4>, InputError> {
        check_shape("latent", latents.dims(), [ANY, self.config.latent_channels, ANY, ANY])?;
        Ok(self.decoder.forward(self.post_quant_conv.forward(latents)))
    }
}

impl Half {
    fn new(init: &mut Init, config: &VaeConfig, encodes: bool) -> Self {
        let (mut widths, latent) = (config.widths.clone(), config.latent_channels);
        let (last, (inputs, outputs)) =
            (widths.len() - 1, if encodes { (3, 2 * latent) } else { (latent, 3) });
        if !encodes {
            widths.reverse();
        }
        let stage = |(index, &width): (usize, &usize)| {
            let stage = Stage::new(
                init,
                config,
                widths[index.saturating_sub(1)],
                width,
                config.layers + usize::from(!encodes),
            );
            if index == last {
                return Block::probe(stage);
            }
            Block::probe(if encodes { stage.halving(init, width) } else { stage.doubling(init, width) })
        };
        let stages = widths.iter().enumerate().map(stage).collect();
        let (down_blocks, up_blocks) = if encodes { (stages, Vec::new()) } else { (Vec::new(), stages) };
        Self {
            conv_in: Block::probe(Conv::new(init, inputs, widths[0], 3)),
            down_blocks,
            up_blocks,
            mid_block: Block::probe(Stage::mid(init, config, config.widths[last])),
            conv_norm_out: GroupNorm::new(init, widths[last], config.groups, EPSILON),
            conv_out: Block::probe(Conv::new(init, widths[last], outputs, 3)),
        }
    }

    /// `[B, inputs, h, w]` to `[B, outputs, h', w']`. Each level but the last halves the sides, or doubles them.
    fn forward(&self, x: Tensor<4>) -> Tensor<4> {
        let stages = self.down_blocks.iter().chain([&self.mid_block]).chain(&self.up_blocks);
        let x = stages.fold(self.conv_in.call(x, Conv::forward), |x, stage| stage.call(x, Stage::forward));
        self.conv_out.call(self.conv_norm_out.then_silu(x, 1), Conv::forward)
    }
}

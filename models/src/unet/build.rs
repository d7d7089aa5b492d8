//! Making a UNet: from its config, from a folder, or from a 2D one.

use std::collections::HashMap;
use std::path::Path;

use burn::module::Module;
use burn::tensor::Device;
use gradzoo_checkpointing::Block;
use gradzoo_ops::files::FileError;
use gradzoo_ops::{Rng, params};

use super::plain::PlainStage;
use super::stage::{Blueprint, Place, Stage};
use super::time::TimeEmbedding;
use super::{Unet, UnetConfig};
use crate::Precision;
use crate::layers::{Conv, GroupNorm, Init};
use crate::weights::{CONFIG, Format, refuse_adapters};

impl UnetConfig {
    /// Builds the UNet with random weights, which are not allocated until they are used.
    pub fn init(&self, rng: &Rng, device: &Device) -> Unet {
        self.init_with(rng, device, PlainStage::new)
    }

    /// The same with a family's own stages.
    pub(crate) fn init_with<S: Stage>(
        &self,
        rng: &Rng,
        device: &Device,
        new_stage: impl Fn(&mut Init, &Blueprint<'_>) -> S,
    ) -> Unet<S> {
        let init = &mut Init::new(rng, "unet", device);
        let mut stage = |place, index, inputs: &[usize]| {
            Block::probe(new_stage(init, &Blueprint { config: self, place, index, inputs }))
        };
        let (first, last) = (self.first_width(), self.levels.len() - 1);
        // The widths of the running value and of the skips, as the forward pass will have them.
        let (mut width, mut skips) = (first, vec![first]);

        let mut down_blocks = Vec::new();
        for (index, level) in self.levels.iter().enumerate() {
            let inputs: Vec<_> =
                (0..level.layers).map(|_| std::mem::replace(&mut width, level.width)).collect();
            skips.extend(std::iter::repeat_n(width, level.layers + usize::from(index < last)));
            down_blocks.push(stage(Place::Down, index, &inputs));
        }
        let mid_block = stage(Place::Mid, last, &[width; 2]);
        let mut up_blocks = Vec::new();
        for (index, level) in self.levels.iter().enumerate().rev() {
            let popped = skips.split_off(skips.len() - level.layers - 1).into_iter().rev();
            let inputs: Vec<_> =
                popped.map(|skip| skip + std::mem::replace(&mut width, level.width)).collect();
            up_blocks.push(stage(Place::Up, index, &inputs));
        }

        let predicts = self.has_output_layers;
        Unet {
            conv_in: Block::probe(Conv::new(init, self.in_channels, first, 3)),
            time_proj: Block::probe(first),
            time_embedding: Block::probe(TimeEmbedding::new(init, first, self.time_width())),
            add_time_proj: self.added.map(|added| Block::probe(added.id_width)),
            add_embedding: self
                .added
                .map(|added| Block::probe(TimeEmbedding::new(init, added.width, self.time_width()))),
            down_blocks,
            mid_block,
            up_blocks,
            conv_norm_out: predicts.then(|| GroupNorm::new(init, first, self.groups, self.epsilon)),
            conv_out: predicts.then(|| Conv::new(init, first, self.out_channels, 3)),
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

    /// Tune-A-Video's UNet with these weights, all trainable, and new temporal attention. Merge any adapters first.
    ///
    /// As in the original, `attn_temp.to_out.0` starts with a zero weight but a random bias. So even on one frame
    /// the result differs from the 2D UNet.
    pub fn inflate(&self, rng: &Rng) -> Result<Self, FileError> {
        refuse_adapters(self, self.config.json.path())?;
        let device = self.conv_in.devices().into_iter().next().unwrap_or_default();
        let inflated = self.config.inflated()?.init(rng, &device);
        let mut values: HashMap<_, _> = params::values(self).into_iter().collect();
        Ok(params::load(inflated, |name| values.remove(name)))
    }
}

//! Stable Diffusion and its kin: text encoders, a UNet, and the loss that trains them.

mod config;
mod prompt;

use std::path::Path;

use burn::module::Module;
use burn::tensor::{Device, Tensor};
use gradzoo_ops::files::FileError;
use gradzoo_ops::{Rng, cast, widened};

pub use config::StableDiffusionConfig;
pub use prompt::Prompt;
use prompt::Source;

use crate::input::{ANY, check_shape};
use crate::weights::Format;
use crate::{ClipText, Context, DualClip, InputError, ModelFolder, NoiseSchedule, Precision, Unet, clip};

/// Stable Diffusion 1.5 or 2.1, SDXL, or Tune-A-Video, which is Stable Diffusion with an inflated UNet.
///
/// Parameter names begin with `text_encoder.`, `text_encoder_2.` and `unet.`.
#[derive(Module, Debug)]
#[doc(alias("Sdxl", "TuneAVideo"))]
pub struct StableDiffusion {
    text_encoder: Option<ClipText>,
    text_encoder_2: Option<ClipText>,
    unet: Unet,
    /// That of SDXL's [`DualClip`].
    skipped_layers: usize,
    #[module(skip)]
    schedule: NoiseSchedule,
}

impl StableDiffusionConfig {
    /// Builds the model with random weights, which are not allocated until they are used.
    pub fn init(&self, rng: &Rng, device: &Device) -> StableDiffusion {
        StableDiffusion {
            text_encoder: self.encoders.first().map(|config| config.init(rng, device)),
            text_encoder_2: self.encoders.get(1).map(|config| config.init(&rng.fork("second"), device)),
            unet: self.unet.init(rng, device),
            skipped_layers: DualClip::SKIPPED_LAYERS,
            schedule: self.schedule.clone(),
        }
    }

    /// Builds the model with the weights of a folder. Every tensor must fit.
    pub fn load(&self, folder: &ModelFolder, device: &Device) -> Result<StableDiffusion, FileError> {
        let lazy = self.init(&Rng::new(0), device);
        let fill = |name, encoder: Option<_>| {
            encoder.map(|encoder| folder.fill(name, &clip::FORMAT, encoder)).transpose()
        };
        Ok(StableDiffusion {
            text_encoder: fill("text_encoder", lazy.text_encoder)?,
            text_encoder_2: fill("text_encoder_2", lazy.text_encoder_2)?,
            unet: folder.fill("unet", &Format::DIFFUSERS, lazy.unet)?,
            ..lazy
        })
    }
}

impl StableDiffusion {
    /// Patterns for what Tune-A-Video trains. `norm_temp` is not among it.
    pub const TUNE_A_VIDEO_TRAINABLE: [&str; 3] = ["attn1.to_q", "attn2.to_q", "attn_temp"];

    /// Loads the configs and weights of a folder. Every tensor must fit.
    pub fn load(folder: &ModelFolder, device: &Device) -> Result<Self, FileError> {
        StableDiffusionConfig::from_folder(folder)?.load(folder, device)
    }

    /// Writes a subfolder for each component and for the `scheduler`. Merge any adapters first.
    pub fn save(&self, folder: &Path, precision: Precision) -> Result<(), FileError> {
        crate::weights::refuse_adapters(self, folder)?;
        self.unet.save(&folder.join("unet"), precision)?;
        for (name, encoder) in
            [("text_encoder", &self.text_encoder), ("text_encoder_2", &self.text_encoder_2)]
        {
            encoder.iter().try_for_each(|encoder| encoder.save(&folder.join(name), precision))?;
        }
        self.schedule.save(folder)
    }

    /// Makes Tune-A-Video of this model, by [inflating](Unet::inflate) its UNet.
    ///
    /// ```
    /// use burn::prelude::*;
    /// use gradzoo_models::{ModelFolder, StableDiffusion, Tokens};
    /// use gradzoo_ops::Rng;
    ///
    /// # let path = std::path::Path::new("../fixtures/sd15");
    /// let (device, mut rng) = (Device::flex().autodiff(), Rng::new(0));
    /// let model = StableDiffusion::load(&ModelFolder::open(path)?, &device)?.inflate(&rng)?;
    /// let clip = rng.normal(&[1, 4, 6, 9, 9], 1.0, &device).into_ranked();
    /// let loss = model.video_loss(clip, &Tokens::new([[1, 7, 21]])?.into(), &mut rng)?;
    /// assert!(loss.is_tracked());
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn inflate(self, rng: &Rng) -> Result<Self, FileError> {
        Ok(Self { unet: self.unet.inflate(rng)?, ..self })
    }

    /// Sets the layer that SDXL takes its context from, as [`DualClip::skip_layers`] does.
    pub fn skip_clip_layers(self, layers: usize) -> Result<Self, InputError> {
        let clip =
            self.dual_clip().ok_or_else(|| InputError::new("layers", "SDXL's two encoders", "fewer"))?;
        Ok(Self { skipped_layers: clip.skip_layers(layers)?.skipped_layers, ..self })
    }

    /// [Adds](ClipText::add_tokens) these `rows` to the first text encoder, or with `index` 1 to the second.
    pub fn add_tokens(mut self, index: usize, rows: Tensor<2>) -> Result<Self, InputError> {
        let place = [&mut self.text_encoder, &mut self.text_encoder_2]
            .into_iter()
            .nth(index)
            .filter(|place| place.is_some());
        let place = place.ok_or_else(|| InputError::new("index", "that of a text encoder", index))?;
        *place = place.take().map(|encoder| encoder.add_tokens(rows)).transpose()?;
        Ok(self)
    }

    /// How it is noised, and what it predicts.
    pub fn schedule(&self) -> &NoiseSchedule {
        &self.schedule
    }

    /// Its text encoders: none, one, or SDXL's two.
    pub fn text_encoders(&self) -> Vec<&ClipText> {
        self.text_encoder.iter().chain(&self.text_encoder_2).collect()
    }

    /// The keys of each component's config, as [`save`](Self::save) writes them.
    pub fn configs(&self) -> Vec<(&'static str, &serde_json::Map<String, serde_json::Value>)> {
        let mut configs =
            vec![("unet", self.unet.config().json.keys()), ("scheduler", self.schedule.json.keys())];
        for (name, encoder) in ["text_encoder", "text_encoder_2"].into_iter().zip(self.text_encoders()) {
            configs.push((name, encoder.config().json.keys()));
        }
        configs
    }

    /// The denoiser.
    pub fn unet(&self) -> &Unet {
        &self.unet
    }

    /// The text encoder, or SDXL's first, if the model has one.
    pub fn text_encoder(&self) -> Option<&ClipText> {
        self.text_encoder.as_ref()
    }

    /// SDXL's text encoders, if the model has them. They share their parameters with it.
    pub fn dual_clip(&self) -> Option<DualClip> {
        let (text_encoder_2, text_encoder) = (self.text_encoder_2.clone()?, self.text_encoder.clone()?);
        Some(DualClip { text_encoder, text_encoder_2, skipped_layers: self.skipped_layers })
    }

    /// The paths of the modules that the loss cannot reach. Only SDXL has [some](DualClip::unreachable).
    pub fn unreachable(&self) -> Vec<String> {
        self.dual_clip().map(|clip| clip.unreachable()).unwrap_or_default()
    }

    /// The UNet's context for a prompt.
    pub fn encode(&self, prompt: &Prompt) -> Result<Context, InputError> {
        let refuse = |expected, found| Err(InputError::new("input_ids", expected, found));
        match (&prompt.0, &self.text_encoder, self.dual_clip()) {
            (Source::Encoded(context), ..) => Ok(*context.clone()),
            (_, None, _) => refuse("encoded states, since the model has no text encoder", "tokens"),
            (Source::Tokens(tokens), Some(encoder), None) => Ok(encoder.forward(tokens)?.into()),
            (Source::Tokens(_), _, Some(_)) => refuse("a `Prompt::sdxl`, for two encoders", "tokens for one"),
            (Source::Sdxl(..), _, None) => refuse("tokens for one encoder", "a `Prompt::sdxl`"),
            (Source::Sdxl(tokens, tokens_2, time_ids), _, Some(clip)) => {
                let (states, pooled) = clip.forward(tokens, tokens_2)?;
                Ok(Context::from(states).with_added(pooled, time_ids))
            }
        }
    }

    /// The DDPM loss on clean `latents` `[B, C, H, W]`: draws a timestep for each sample and noise for each
    /// element, and returns the mean squared error of the prediction. The noising and the error are in f32 at least.
    ///
    /// A UNet that takes more channels than it predicts, as one for inpainting does, gets the further channels
    /// of `latents` without noise.
    pub fn loss(&self, latents: Tensor<4>, prompt: &Prompt, rng: &mut Rng) -> Result<Tensor<1>, InputError> {
        self.denoising_loss(latents, rng, |noisy, times| {
            self.unet.forward(noisy, times, self.encode(prompt)?)
        })
    }

    /// Tune-A-Video's loss: the [same](Self::loss) on clips `[B, C, F, H, W]`, with one timestep a clip.
    ///
    /// A model that is not inflated takes clips of one frame.
    pub fn video_loss(
        &self,
        latents: Tensor<5>,
        prompt: &Prompt,
        rng: &mut Rng,
    ) -> Result<Tensor<1>, InputError> {
        self.denoising_loss(latents, rng, |noisy, times| {
            self.unet.forward_video(noisy, times, self.encode(prompt)?)
        })
    }

    fn denoising_loss<const D: usize>(
        &self,
        latents: Tensor<D>,
        rng: &mut Rng,
        predict: impl FnOnce(Tensor<D>, &[f32]) -> Result<Tensor<D>, InputError>,
    ) -> Result<Tensor<1>, InputError> {
        let (channels, predicted) = (self.unet.config().in_channels(), self.unet.config().out_channels());
        check_shape(
            "latents",
            latents.dims(),
            std::array::from_fn(|dim| if dim == 1 { channels } else { ANY }),
        )?;
        if predicted > channels {
            let expected = format!("the {predicted} channels that the UNet predicts");
            return Err(InputError::new("latents", expected, channels));
        }
        let latents = widened(latents);
        let clean = latents.clone().narrow(1, 0, predicted);
        let timesteps = self.schedule.draw(clean.dims()[0], rng);
        let noise = cast(rng.normal(&clean.dims(), 1.0, &clean.device()).into_ranked::<D>(), clean.dtype());
        let mut noisy = self.schedule.add_noise(clean.clone(), noise.clone(), &timesteps)?;
        if channels > predicted {
            noisy = Tensor::cat(vec![noisy, latents.narrow(1, predicted, channels - predicted)], 1);
        }
        let times: Vec<_> = timesteps.iter().map(|&timestep| timestep as f32).collect();
        let prediction = cast(predict(noisy, &times)?, clean.dtype());
        Ok((prediction - self.schedule.target(clean, noise, &timesteps)?).square().mean())
    }
}

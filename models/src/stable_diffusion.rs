//! Stable Diffusion 1.5 and 2.1: a text encoder, a UNet, and the loss that trains them.

use std::path::Path;

use burn::module::Module;
use burn::tensor::{Device, Tensor};
use gradzoo_ops::Rng;
use gradzoo_ops::files::FileError;

use crate::input::{ANY, check_shape};
use crate::weights::{CONFIG, write_json};
use crate::{
    ClipText, ClipTextConfig, InputError, ModelFolder, NoiseSchedule, Precision, Tokens, Unet, UnetConfig,
};

const SCHEDULE: &str = "scheduler_config.json";

/// The architecture of a Stable Diffusion model.
#[derive(Clone, Debug)]
pub struct StableDiffusionConfig {
    text_encoder: Option<ClipTextConfig>,
    unet: UnetConfig,
    schedule: NoiseSchedule,
}

/// A text encoder and a UNet. Parameter names begin with `text_encoder.` and `unet.`.
#[derive(Module, Debug)]
pub struct StableDiffusion {
    text_encoder: Option<ClipText>,
    unet: Unet,
    #[module(skip)]
    schedule: NoiseSchedule,
}

/// What the UNet is conditioned on: [`Tokens`], or the encoder's states `[B, L, D]` if they are at hand.
#[derive(Clone, Debug)]
pub struct Prompt(Source);

#[derive(Clone, Debug)]
enum Source {
    Tokens(Tokens),
    States(Box<Tensor<3>>),
}

impl From<Tokens> for Prompt {
    fn from(tokens: Tokens) -> Self {
        Self(Source::Tokens(tokens))
    }
}

impl From<Tensor<3>> for Prompt {
    fn from(states: Tensor<3>) -> Self {
        Self(Source::States(Box::new(states)))
    }
}

impl StableDiffusionConfig {
    /// Reads the configs of a folder. It may lack a text encoder. Without a scheduler it predicts the noise.
    pub fn from_folder(folder: &ModelFolder) -> Result<Self, FileError> {
        let unet = UnetConfig::from_file(&folder.required("unet")?.join(CONFIG))?;
        let text_encoder =
            folder.component("text_encoder").map(|path| ClipTextConfig::from_file(&path.join(CONFIG)));
        let text_encoder = text_encoder.transpose()?;
        if let Some(encoder) = text_encoder.as_ref().filter(|encoder| encoder.width() != unet.context_width())
        {
            let expected = format!("the text encoder's `hidden_size`, {}", encoder.width());
            return Err(unet.json.refuse("cross_attention_dim", expected));
        }
        let schedule =
            folder.component("scheduler").map(|path| NoiseSchedule::from_file(&path.join(SCHEDULE)));
        Ok(Self {
            text_encoder,
            unet,
            schedule: schedule.transpose()?.unwrap_or_else(NoiseSchedule::epsilon),
        })
    }

    /// Stable Diffusion 1.5.
    pub fn sd15() -> Self {
        Self {
            text_encoder: Some(ClipTextConfig::vit_l()),
            unet: UnetConfig::sd15(),
            schedule: NoiseSchedule::epsilon(),
        }
    }

    /// Stable Diffusion 2.1, the model for 768 pixels.
    pub fn sd21() -> Self {
        Self {
            text_encoder: Some(ClipTextConfig::vit_h()),
            unet: UnetConfig::sd21(),
            schedule: NoiseSchedule::velocity(),
        }
    }

    /// The structure of Stable Diffusion 1.5 with 16 channels at most.
    pub fn sd15_tiny() -> Self {
        let text_encoder = Some(ClipTextConfig::tiny(12, 3, 2, "quick_gelu"));
        Self { text_encoder, unet: UnetConfig::sd15_tiny(), schedule: NoiseSchedule::epsilon() }
    }

    /// The structure of Stable Diffusion 2.1 with 16 channels at most.
    pub fn sd21_tiny() -> Self {
        let text_encoder = Some(ClipTextConfig::tiny(10, 2, 2, "gelu"));
        Self { text_encoder, unet: UnetConfig::sd21_tiny(), schedule: NoiseSchedule::velocity() }
    }

    /// The UNet's architecture.
    pub fn unet(&self) -> &UnetConfig {
        &self.unet
    }

    /// The text encoder's architecture, if the model has one.
    pub fn text_encoder(&self) -> Option<&ClipTextConfig> {
        self.text_encoder.as_ref()
    }

    /// Builds the model with random weights, which are not allocated until they are used.
    pub fn init(&self, rng: &Rng, device: &Device) -> StableDiffusion {
        StableDiffusion {
            text_encoder: self.text_encoder.as_ref().map(|config| config.init(rng, device)),
            unet: self.unet.init(rng, device),
            schedule: self.schedule.clone(),
        }
    }
}

impl StableDiffusion {
    /// Loads the configs and weights of a folder. Every tensor must fit.
    pub fn load(folder: &ModelFolder, device: &Device) -> Result<Self, FileError> {
        let StableDiffusionConfig { schedule, .. } = StableDiffusionConfig::from_folder(folder)?;
        let text_encoder =
            folder.component("text_encoder").map(|path| ClipText::load(&path, device)).transpose()?;
        Ok(Self { text_encoder, unet: Unet::load(&folder.required("unet")?, device)?, schedule })
    }

    /// Writes the subfolders `unet`, `text_encoder` and `scheduler`. Merge any adapters first.
    pub fn save(&self, folder: &Path, precision: Precision) -> Result<(), FileError> {
        crate::weights::refuse_adapters(self, folder)?;
        self.unet.save(&folder.join("unet"), precision)?;
        if let Some(encoder) = &self.text_encoder {
            encoder.save(&folder.join("text_encoder"), precision)?;
        }
        write_json(&folder.join("scheduler").join(SCHEDULE), self.schedule.json.keys().clone().into())
    }

    /// The denoiser.
    pub fn unet(&self) -> &Unet {
        &self.unet
    }

    /// The text encoder, if the model has one.
    pub fn text_encoder(&self) -> Option<&ClipText> {
        self.text_encoder.as_ref()
    }

    /// The UNet's context for a prompt, `[B, L, D]`.
    pub fn encode(&self, prompt: &Prompt) -> Result<Tensor<3>, InputError> {
        match (&prompt.0, &self.text_encoder) {
            (Source::States(states), _) => Ok(*states.clone()),
            (Source::Tokens(tokens), Some(encoder)) => encoder.forward(tokens),
            (Source::Tokens(_), None) => Err(InputError::new(
                "input_ids",
                "encoded states, since the model has no text encoder",
                "tokens",
            )),
        }
    }

    /// The DDPM loss on clean `latents` `[B, C, H, W]`: draws a timestep for each sample and noise for each
    /// element, and returns the mean squared error of the prediction.
    ///
    /// A UNet that takes more channels than it predicts, as one for inpainting does, gets the further channels
    /// of `latents` without noise.
    pub fn loss(&self, latents: Tensor<4>, prompt: &Prompt, rng: &mut Rng) -> Result<Tensor<1>, InputError> {
        let (channels, predicted) = (self.unet.config().in_channels(), self.unet.config().out_channels());
        check_shape("latents", latents.dims(), [ANY, channels, ANY, ANY])?;
        if predicted > channels {
            return Err(InputError::new(
                "latents",
                format!("the {predicted} channels that the UNet predicts"),
                channels,
            ));
        }
        let clean = latents.clone().narrow(1, 0, predicted);
        let timesteps: Vec<_> = (0..clean.dims()[0]).map(|_| rng.below(self.schedule.timesteps())).collect();
        let noise: Tensor<4> = rng.normal(&clean.dims(), 1.0, &clean.device()).into_ranked();
        let mut noisy = self.schedule.add_noise(clean.clone(), noise.clone(), &timesteps)?;
        if channels > predicted {
            noisy = Tensor::cat(vec![noisy, latents.narrow(1, predicted, channels - predicted)], 1);
        }
        let times: Vec<_> = timesteps.iter().map(|&timestep| timestep as f32).collect();
        let prediction = self.unet.forward(noisy, &times, self.encode(prompt)?)?;
        Ok((prediction - self.schedule.target(clean, noise, &timesteps)?).square().mean())
    }
}

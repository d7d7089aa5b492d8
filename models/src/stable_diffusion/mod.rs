//! Stable Diffusion and its kin: text encoders, a UNet, and the loss that trains them.

mod config;
mod loss;
mod prompt;
mod refiner;

use std::path::Path;

use burn::module::Module;
use burn::tensor::{Device, Tensor};
use gradzoo_ops::Rng;
use gradzoo_ops::files::FileError;

pub use config::StableDiffusionConfig;
pub use loss::LossOptions;
pub use prompt::Prompt;
use prompt::Source;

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
        let encoder = |name| self.encoders.iter().find(|config| config.component() == name);
        StableDiffusion {
            text_encoder: encoder("text_encoder").map(|config| config.init(rng, device)),
            text_encoder_2: encoder("text_encoder_2").map(|config| config.init(&rng.fork("second"), device)),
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
        for encoder in self.text_encoders() {
            encoder.save(&folder.join(encoder.config().component()), precision)?;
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
        if self.text_encoder_2.is_none() {
            return Err(InputError::new("layers", "a model of SDXL with its encoders", "another"));
        }
        let most = self.text_encoders().iter().map(|encoder| encoder.config().layers).min().unwrap_or(0);
        if layers > most {
            return Err(InputError::new(
                "layers",
                format!("at most the {most} that every encoder has"),
                layers,
            ));
        }
        Ok(Self { skipped_layers: layers, ..self })
    }

    /// [Adds](ClipText::add_tokens) these `rows` `[N, D]` to the [text encoder](Self::text_encoders) with this `index`.
    pub fn add_tokens(mut self, index: usize, rows: Tensor<2>) -> Result<Self, InputError> {
        let Some(encoder) = self.text_encoder.iter_mut().chain(&mut self.text_encoder_2).nth(index) else {
            return Err(InputError::new("index", "that of a text encoder", index));
        };
        *encoder = encoder.clone().add_tokens(rows)?;
        Ok(self)
    }

    /// Makes the [added tokens](Self::add_tokens) a part of each encoder's own table, so that it can be saved whole.
    pub fn merge_added_tokens(self) -> Self {
        Self {
            text_encoder: self.text_encoder.map(ClipText::merge_added_tokens),
            text_encoder_2: self.text_encoder_2.map(ClipText::merge_added_tokens),
            ..self
        }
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
        for encoder in self.text_encoders() {
            configs.push((encoder.config().component(), encoder.config().json.keys()));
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
        let (tokens, time_ids) = match &prompt.0 {
            Source::Encoded(context) => return Ok(*context.clone()),
            Source::Tokens { tokens, time_ids } => (tokens, time_ids),
        };
        let (states, pooled) = match (&tokens[..], &self.text_encoders()[..], self.dual_clip()) {
            ([first, second], _, Some(clip)) => clip.forward(first, second)?,
            ([only], [encoder], _) if self.text_encoder_2.is_some() => {
                encoder.states_and_pooled(only, self.skipped_layers)?
            }
            ([only], [encoder], _) => return Ok(encoder.forward(only)?.into()),
            (_, [], _) => {
                return Err(InputError::new(
                    "input_ids",
                    "encoded states, since the model has no text encoder",
                    "tokens",
                ));
            }
            (tokens, encoders, _) => {
                let expected =
                    format!("tokens for each of the model's text encoders, which are {}", encoders.len());
                return Err(InputError::new("input_ids", expected, format!("tokens for {}", tokens.len())));
            }
        };
        Ok(Context::from(states).with_added(pooled, time_ids))
    }
}

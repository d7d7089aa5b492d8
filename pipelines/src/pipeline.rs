//! A model with all that it needs to go from words to pictures.

use std::path::Path;

use burn::module::Module;
use burn::tensor::Device;
use gradzoo_lora::Lora;
use gradzoo_models::{Prompt, StableDiffusion, StableDiffusionConfig, Tokens, Vae, VaeConfig};
use gradzoo_ops::files::{FileError, JsonFile, write_json};
use gradzoo_ops::{Precision, Rng, devices, params};
use serde_json::json;

use crate::error::{refuse, within};
use crate::source::TOKENIZERS;
use crate::{ClipTokenizer, ModelSource, PipelineError, Size};

/// The most parameters that configs may ask for. SDXL has 3.5 billion.
const MOST_PARAMETERS: f64 = 2e10;

/// Stable Diffusion, SDXL or Tune-A-Video, with its VAE and tokenizers.
#[derive(Clone, Debug)]
pub struct Pipeline {
    pub(crate) model: StableDiffusion,
    pub(crate) vae: Vae,
    pub(crate) tokenizers: Vec<ClipTokenizer>,
    pub(crate) device: Device,
    /// Whether SDXL's guidance starts from zeros and not from an empty prompt.
    pub(crate) has_zero_negative: bool,
    pub(crate) notes: Vec<String>,
}

impl Pipeline {
    /// Reads and checks all configs and tokenizers, and then the weights.
    pub fn load(source: &ModelSource, device: &Device) -> Result<Self, PipelineError> {
        let (folder, root) = source.open()?;
        let (mut config, vae_config) =
            (StableDiffusionConfig::from_folder(&folder)?, VaeConfig::from_folder(&folder)?);
        let (unet, channels) = (config.unet(), vae_config.latent_channels());
        if config.text_encoders().is_empty() {
            return Err(FileError::malformed(&root, "a model with a `text_encoder`", "none").into());
        }
        if [unet.in_channels(), unet.out_channels()] != [channels; 2] {
            let found = format!(
                "{} in and {} out; inpainting models are not supported",
                unet.in_channels(),
                unet.out_channels()
            );
            return Err(FileError::malformed(
                &root,
                format!("a UNet with the VAE's {channels} channels"),
                found,
            )
            .into());
        }
        let mut notes = Vec::new();
        match source.predicts_velocity {
            Some(velocity) => config = config.clone().with_schedule(config.schedule().predicting_velocity(velocity)),
            None if folder.states_prediction() => {}
            None => notes.push(format!(
                "the model's files do not say what it predicts; assuming {}, which --prediction_type overrides",
                if config.schedule().predicts_velocity() { "v_prediction" } else { "epsilon" }
            )),
        }
        let (rng, plain) = (Rng::new(0), device.clone().without_autodiff());
        let (mut model, mut vae) = (config.init(&rng, device), vae_config.init(&rng, &plain));
        let (count, free) = (parameters(&model) + parameters(&vae), devices::memory(device));
        if count > MOST_PARAMETERS || 4.0 * count > free {
            let expected = format!(
                "configs of at most {MOST_PARAMETERS} parameters, which fit in {:.1} GB of free memory",
                free / 1e9
            );
            return Err(
                FileError::malformed(&root, expected, format!("{count}, or {:.1} GB", 4e-9 * count)).into()
            );
        }
        let tokenizers = source.tokenizers(&folder, &config)?;
        for (tokenizer, encoder) in tokenizers.iter().zip(config.text_encoders()) {
            if tokenizer.size() > encoder.vocabulary() {
                let expected = format!("ids below the text encoder's `vocab_size`, {}", encoder.vocabulary());
                return Err(FileError::malformed(tokenizer.folder(), expected, tokenizer.size() - 1).into());
            }
        }
        let index = root.join("model_index.json");
        let index = index.exists().then(|| JsonFile::open(&index)).transpose()?;
        let has_zero_negative = index
            .map(|index| index.get("force_zeros_for_empty_prompt", "true or false"))
            .transpose()?
            .flatten();
        if !source.random_weights {
            (vae, model) = (Vae::load(&folder, &plain)?, config.load(&folder, device)?);
        }
        let has_zero_negative = tokenizers.len() == 2 && has_zero_negative.unwrap_or(true);
        Ok(Self { model, vae, tokenizers, device: device.clone(), has_zero_negative, notes })
    }

    /// What had to be assumed about the model. Show it to the user.
    pub fn notes(&self) -> &[String] {
        &self.notes
    }

    /// The text encoders and the UNet.
    pub fn model(&self) -> &StableDiffusion {
        &self.model
    }

    /// Merges the adapters at `path`, of [any dialect](Lora::from_path), into the weights.
    pub fn with_adapters(self, path: &Path, strength: f64) -> Result<Self, PipelineError> {
        let (model, _) = Lora::from_path(path)?.strength(strength).attach(self.model, &Rng::new(0))?;
        Ok(Self { model: gradzoo_lora::merge(model)?, ..self })
    }

    /// Writes a diffusers folder, each file atomically.
    pub fn save(&self, folder: &Path, precision: Precision) -> Result<(), FileError> {
        self.model.save(folder, precision)?;
        self.vae.save(&folder.join("vae"), Precision::F32)?;
        let scheduler = JsonFile::open(&folder.join("scheduler/scheduler_config.json"))?
            .get::<String>("_class_name", "a name")?;
        let is_video = self.model.unet().config().is_inflated();
        let mut index = json!({
            "_class_name": if is_video { "TuneAVideoPipeline" } else { "StableDiffusionPipeline" },
            "unet": if is_video { ["models", "UNet3DConditionModel"] } else { ["diffusers", "UNet2DConditionModel"] },
            "vae": ["diffusers", "AutoencoderKL"], "text_encoder": ["transformers", "CLIPTextModel"],
            "scheduler": ["diffusers", scheduler.as_deref().unwrap_or("DDIMScheduler")], "gradzoo_version": 1,
        });
        for (name, tokenizer) in TOKENIZERS.iter().zip(&self.tokenizers) {
            tokenizer.save(&folder.join(name), self.positions())?;
            index[name] = json!(["transformers", "CLIPTokenizer"]);
        }
        if self.tokenizers.len() == 2 {
            index["_class_name"] = json!("StableDiffusionXLPipeline");
            index["text_encoder_2"] = json!(["transformers", "CLIPTextModelWithProjection"]);
            index["force_zeros_for_empty_prompt"] = json!(self.has_zero_negative);
        } else {
            for absent in ["safety_checker", "feature_extractor"] {
                index[absent] = json!([null, null]);
            }
            index["requires_safety_checker"] = json!(false);
        }
        write_json(&folder.join("model_index.json"), &index)
    }

    /// The length of a tokenized prompt.
    pub(crate) fn positions(&self) -> usize {
        self.model.text_encoders().iter().map(|encoder| encoder.config().positions()).min().unwrap_or(0)
    }

    /// The `size`, or the one that the model was made for, if its latents are whole and about fit in memory.
    ///
    /// `rows` is how many frames' activations are kept at once.
    pub(crate) fn size(&self, option: &str, size: Option<Size>, rows: f64) -> Result<Size, PipelineError> {
        let (unet, reduction) = (self.model.unet().config(), self.vae.config().reduction());
        let size = size.unwrap_or_else(|| Size::square(unet.sample_size().unwrap_or(64) * reduction));
        for side in [size.width, size.height] {
            within(option, side, reduction..=Size::MOST)?;
            if !side.is_multiple_of(reduction) {
                return refuse(option, format!("a multiple of {reduction}"), side);
            }
        }
        let needed = 4.0 * rows * unet.activations((size.width * size.height).isqrt() / reduction);
        let free = devices::memory(&self.device);
        if needed > free {
            let expected = format!("a size and a batch that fit in {:.1} GB of free memory", free / 1e9);
            return refuse(option, expected, format!("{size}, which needs about {:.1} GB", needed / 1e9));
        }
        Ok(size)
    }
}

/// A batch of `texts`, each with SDXL's time ids.
pub(crate) fn prompt(
    tokenizers: &[ClipTokenizer],
    length: usize,
    texts: &[&str],
    time_ids: &[[f32; 6]],
) -> Result<Prompt, PipelineError> {
    let tokens = |tokenizer: &ClipTokenizer| {
        let rows: Vec<_> =
            texts.iter().map(|text| tokenizer.encode(text, length)).collect::<Result<_, _>>()?;
        Ok::<_, PipelineError>(Tokens::new(rows)?)
    };
    Ok(match tokenizers.get(1) {
        Some(second) => Prompt::sdxl(tokens(&tokenizers[0])?, tokens(second)?, time_ids),
        None => tokens(&tokenizers[0])?.into(),
    })
}

fn parameters(module: &impl Module) -> f64 {
    params::layout(module)
        .iter()
        .map(|param| param.shape.iter().map(|&size| size as f64).product::<f64>())
        .sum()
}

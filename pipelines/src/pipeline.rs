//! A model with all that it needs to go from words to pictures.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use burn::tensor::Device;
use gradzoo_families::{AnyFamily, Family};
use gradzoo_lora::Lora;
use gradzoo_models::{NoiseSchedule, StableDiffusion, StableDiffusionConfig, Vae, VaeConfig};
use gradzoo_ops::files::{FileError, JsonFile, write_json};
use gradzoo_ops::{AnyTensor, Precision, Rng, devices, params};
use gradzoo_training::TrainError;
use serde_json::json;

use crate::error::refuse;
use crate::latents::Codec;
use crate::memory::{check_size, check_weights, parameters};
use crate::prompter::Prompter;
use crate::source::tokenizer_of;
use crate::{Event, ModelSource, PipelineError, Size};

const MOST_NAMED: usize = 8;
/// The key of `model_index.json` that says whether guidance starts from zeros.
const ZERO_NEGATIVE: &str = "force_zeros_for_empty_prompt";

/// Stable Diffusion or one of its kin, with its VAE and tokenizers.
#[derive(Clone, Debug)]
pub struct Pipeline {
    pub(crate) model: StableDiffusion,
    pub(crate) vae: Vae,
    pub(crate) prompter: Prompter,
    pub(crate) device: Device,
    /// Whether guidance starts from zeros and not from an empty prompt, in a family that has the choice.
    pub(crate) has_zero_negative: Option<bool>,
    pub(crate) notes: Vec<String>,
    pub(crate) embedded: Vec<Embedded>,
    pub(crate) is_adapted: bool,
}

/// A token that the user has added from a file.
#[derive(Clone, Debug)]
pub(crate) struct Embedded {
    pub(crate) token: String,
    /// Its first, in the first tokenizer.
    pub(crate) id: usize,
    pub(crate) file: PathBuf,
}

impl Pipeline {
    /// Reads and checks all configs and tokenizers, and then the weights.
    pub fn load(source: &ModelSource, device: &Device) -> Result<Self, PipelineError> {
        Self::load_telling(source, device, &|_| {})
    }

    /// Like [`load`](Self::load), and tells `tell` how any download goes.
    pub fn load_telling(
        source: &ModelSource,
        device: &Device,
        tell: &dyn Fn(Event<'_>),
    ) -> Result<Self, PipelineError> {
        Self::load_rounded(source, device, None, tell)
    }

    /// With a `precision`, the UNet and the text encoders never exist in another.
    pub(crate) fn load_rounded(
        source: &ModelSource,
        device: &Device,
        precision: Option<Precision>,
        tell: &dyn Fn(Event<'_>),
    ) -> Result<Self, PipelineError> {
        devices::check_fusion(device).map_err(TrainError::from)?;
        if source.is_hallo() {
            return Err(FileError::malformed(&source.model, "a model that takes a prompt", "Hallo").into());
        }
        let (mut folder, root) = source.open(tell)?;
        if let Some(precision) = precision {
            folder = folder.with_precision(precision);
        }
        let AnyFamily::Diffusion(family) = AnyFamily::of_folder(&folder)?[0] else {
            return Err(FileError::malformed(&root, "a model that takes a prompt", "Hallo").into());
        };
        let (mut config, vae_config) = (family.config(&folder)?, VaeConfig::from_folder(&folder)?);
        check_components(&root, &config, &vae_config)?;
        let mut notes = Vec::new();
        if let Some(velocity) = source.predicts_velocity {
            let schedule = config.schedule().predicting_velocity(velocity);
            config = config.with_schedule(schedule);
        } else if !folder.states_prediction() {
            let sidecar = source.model.with_extension("yaml");
            if source.model.is_file() && sidecar.exists() {
                let found = format!("none, and {} is not read", sidecar.display());
                return refuse(
                    "prediction_type",
                    "v_prediction if the YAML file has `parameterization: v`, else epsilon",
                    found,
                );
            }
            if family.prediction_varies() {
                let expected =
                    "epsilon for a base model of Stable Diffusion 2, or v_prediction for one of 768 pixels";
                return refuse("prediction_type", expected, "none, and the model's files do not say");
            }
            notes.push(format!(
                "the model's files do not say what it predicts; assuming {}, which --prediction_type overrides",
                if config.schedule().predicts_velocity() { "v_prediction" } else { "epsilon" }
            ));
        }
        if let [first, rest @ ..] = &folder.leftovers()[..] {
            let more = if rest.is_empty() { String::new() } else { format!(" and {} more", rest.len()) };
            notes.push(format!(
                "the file also has `{first}`{more}, which is no part of the model and is not read"
            ));
        }
        if family.timestep_share() < 1.0 {
            notes.push(format!(
                "{} is made for the last {:.0}% of the denoising, so it trains on those timesteps and draws poorly from pure noise",
                family.name(),
                100.0 * family.timestep_share()
            ));
        }
        let (rng, plain) = (Rng::new(0), device.clone().without_autodiff());
        let (mut model, mut vae) = (config.init(&rng, device), vae_config.init(&rng, &plain));
        check_weights(
            &root,
            parameters(&model) + parameters(&vae),
            precision.unwrap_or(Precision::F32),
            device,
        )?;

        let tokenizers = source.tokenizers(&folder, &config, tell)?;
        let positions = config.text_encoders().iter().map(|encoder| encoder.positions()).min().unwrap_or(0);
        let mut has_zero_negative = family.model_index()[ZERO_NEGATIVE].as_bool();
        let index = root.join("model_index.json");
        if has_zero_negative.is_some() && index.exists() {
            has_zero_negative =
                JsonFile::open(&index)?.get(ZERO_NEGATIVE, "true or false")?.or(has_zero_negative);
        }
        if index.exists() {
            notes.extend(compare_schedulers(&JsonFile::open(&index)?, config.schedule())?);
        }
        if !source.random_weights {
            (vae, model) = (Vae::load(&folder, &plain)?, config.load(&folder, device)?);
        } else if let Some(precision) = precision {
            model = params::cast(model, precision.dtype());
        }
        let prompter = Prompter { family, tokenizers, positions };
        Ok(Self { notes, ..Self::of(model, vae, prompter, device, has_zero_negative) })
    }

    pub(crate) fn of(
        model: StableDiffusion,
        vae: Vae,
        prompter: Prompter,
        device: &Device,
        has_zero_negative: Option<bool>,
    ) -> Self {
        let (notes, embedded) = (Vec::new(), Vec::new());
        Self {
            model,
            vae,
            prompter,
            device: device.clone(),
            has_zero_negative,
            notes,
            embedded,
            is_adapted: false,
        }
    }

    /// A copy that builds no graph. It shares the storage of the weights.
    pub(crate) fn for_inference(&self) -> Self {
        Self { model: params::independent_copy(&self.model, AnyTensor::constant), ..self.clone() }
    }

    /// What had to be assumed about the model, or was left out of its files. Show it to the user.
    pub fn notes(&self) -> &[String] {
        &self.notes
    }

    /// The text encoders and the UNet.
    pub fn model(&self) -> &StableDiffusion {
        &self.model
    }

    /// Merges the adapters at `path`, of [any dialect](Lora::from_path), into the weights.
    ///
    /// Embeddings that are bundled with them are added. Layers that a text encoder lacks get a [note](Self::notes).
    pub fn with_adapters(mut self, path: &Path, strength: f64) -> Result<Self, PipelineError> {
        let lora = Lora::from_path(path)?.lenient().strength(strength);
        if std::mem::replace(&mut self.is_adapted, true) && lora.is_residual() {
            let expected = "PiSSA or OLoRA as the first adapter, since it needs the weights as they were";
            return Err(FileError::malformed(path, expected, "another before it").into());
        }
        let (model, matches) = lora.attach(self.model, &Rng::new(0))?;
        self.model = gradzoo_lora::merge(model)?;
        let layers: BTreeSet<_> = matches.left_out().iter().map(|key| layer_in(key)).collect();
        if !layers.is_empty() {
            let named = Vec::from_iter(layers.iter().copied().take(MOST_NAMED)).join(", ");
            self.notes.push(format!(
                "{} has layers that the text encoder lacks, which are left out: {}, such as {named}",
                path.display(),
                layers.len()
            ));
        }
        lora.files().into_iter().try_fold(self, Self::with_bundled_embeddings)
    }

    /// Writes a diffusers folder, each file atomically.
    pub fn save(&self, folder: &Path, precision: Precision) -> Result<(), FileError> {
        self.model.save(folder, precision)?;
        self.vae.save(&folder.join("vae"), Precision::F32)?;
        let scheduler = JsonFile::open(&folder.join("scheduler/scheduler_config.json"))?
            .get::<String>("_class_name", "a name")?;
        let mut index = self.prompter.family.model_index();
        // diffusers warns of an unknown key, unless it begins like this.
        index["_gradzoo_version"] = json!(1);
        index["vae"] = json!(["diffusers", "AutoencoderKL"]);
        index["scheduler"] = json!(["diffusers", scheduler.as_deref().unwrap_or("DDIMScheduler")]);
        if let Some(has_zero_negative) = self.has_zero_negative {
            index[ZERO_NEGATIVE] = json!(has_zero_negative);
        }
        for component in ["text_encoder", "tokenizer"] {
            index[component] = json!([null, null]);
        }
        for (encoder, tokenizer) in self.model.text_encoders().iter().zip(&self.prompter.tokenizers) {
            let (config, name) = (encoder.config(), tokenizer_of(encoder.config()));
            tokenizer.save(&folder.join(&name), self.prompter.positions)?;
            index[name] = json!(["transformers", "CLIPTokenizer"]);
            index[config.component()] = json!(["transformers", config.class()]);
        }
        write_json(&folder.join("model_index.json"), &index)
    }

    /// The `size`, or the one that the model was made for, if its latents are whole and about fit in memory.
    ///
    /// `rows` is how many frames' activations are kept at once.
    pub(crate) fn size(&self, option: &str, size: Option<Size>, rows: f64) -> Result<Size, PipelineError> {
        let (unet, reduction) = (self.model.unet().config(), self.vae.config().reduction());
        let size = size.unwrap_or_else(|| Size::square(unet.sample_size().unwrap_or(64) * reduction));
        let encoders: f64 =
            self.model.text_encoders().iter().map(|encoder| encoder.config().activations()).sum();
        check_size(option, size, self.vae.config(), &self.device, |side| {
            rows * (unet.activations(side) + encoders)
        })
    }

    pub(crate) fn codec(&self) -> Codec {
        Codec::new(&self.vae, &self.device)
    }
}

/// An adapter's key without the name of its part.
fn layer_in(key: &str) -> &str {
    key.rfind(".lora").map_or(key.trim_end_matches(".alpha"), |end| &key[..end])
}

/// A note, if `model_index.json` names another scheduler than the scheduler's own config does.
fn compare_schedulers(index: &JsonFile, schedule: &NoiseSchedule) -> Result<Option<String>, FileError> {
    let Some(class) = index.keys().get("scheduler").and_then(|entry| entry.get(1)?.as_str()) else {
        return Ok(None);
    };
    let Some(other) = schedule.with_class(class) else {
        return Err(index.refuse("scheduler", "a scheduler of DDPM's kind, which its config fits"));
    };
    let (own, other) = (schedule.scheduler(), other.scheduler());
    Ok((own != other).then(|| {
        format!("`model_index.json` names {other}, which diffusers would take, and the scheduler's config {own}, which is taken without a --sampler")
    }))
}

fn check_components(root: &Path, config: &StableDiffusionConfig, vae: &VaeConfig) -> Result<(), FileError> {
    if config.text_encoders().is_empty() {
        return Err(FileError::malformed(root, "a model with a `text_encoder`", "none"));
    }
    let (inputs, outputs, channels) =
        (config.unet().in_channels(), config.unet().out_channels(), vae.latent_channels());
    if inputs != channels || outputs != channels {
        let found = format!("{inputs} in and {outputs} out; inpainting models are not supported");
        return Err(FileError::malformed(root, format!("a UNet with the VAE's {channels} channels"), found));
    }
    Ok(())
}

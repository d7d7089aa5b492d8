//! What a resumed run must share with the one that was saved, as `run.json` has it.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::path::Path;
use std::str::FromStr;

use burn::module::Module;
use gradzoo_models::Vae;
use gradzoo_ops::files::{FileError, JsonFile, write_json};
use gradzoo_ops::{AnyTensor, Precision, params};
use serde_json::{Map, Value, json};
use xxhash_rust::xxh3::{Xxh3, xxh3_128};

use super::optimizing::Optimizing;
use crate::{Decay, FineTune, Interpolation, Size};

const FILE: &str = "run.json";
const VERSION: u64 = 4;
const EARLY: &str = "began before version 3";
const FROZEN: &str = "frozen weights";
/// A stored run may lack this one.
const PASS: &str = "samples in a pass";
/// How many values of each frozen tensor version 1 has hashed.
const FIRST_VALUES: usize = 256;
/// The keys of a config that say how it was saved. So do those that begin with an underscore.
const PROVENANCE: [&str; 3] = ["dtype", "torch_dtype", "transformers_version"];

type Texts = BTreeMap<String, String>;

/// All are texts, which JSON does not round.
#[derive(Debug)]
pub(super) struct Settings {
    options: Texts,
    /// By component and key, such as `unet: act_fn`.
    configs: Texts,
    /// The hash of the frozen weights as versions 2 and 3 have it: as they were loaded, and not as they are trained with.
    unrounded: String,
    /// The hash of the frozen weights as version 1 has it.
    first_values: String,
}

/// What a run has worked out from its options.
pub(super) struct Derived<'a> {
    pub(super) optimizing: &'a Optimizing,
    pub(super) size: Size,
    pub(super) ranks: usize,
    /// Its hash, and the samples in a pass.
    pub(super) data: (u64, usize),
    pub(super) predicts_velocity: bool,
    /// The model's, by component.
    pub(super) configs: Vec<(&'static str, &'a Map<String, Value>)>,
    /// The hash of the captions' ids, if the model takes any.
    pub(super) tokens: Option<u128>,
    /// The settings that only this kind of run has.
    pub(super) further: Vec<(&'static str, String)>,
    /// Whether it is [migrated](super::migration).
    pub(super) is_early: bool,
}

/// The `run.json` of a checkpoint.
pub(super) struct Stored {
    file: JsonFile,
    version: u64,
    settings: JsonFile,
}

impl Stored {
    pub(super) fn open(checkpoint: &Path) -> Result<Self, FileError> {
        let file = JsonFile::open(&checkpoint.join(FILE))?;
        let version = file.require("version", "1 to 4")?;
        if !(1..=VERSION).contains(&version) {
            return Err(file.refuse("version", "1 to 4"));
        }
        Ok(Self { settings: part(&file, "settings")?, file, version })
    }

    /// Whether its run began with version 1 or 2.
    pub(super) fn is_early(&self) -> bool {
        self.version < 3 || self.settings.keys().contains_key(EARLY)
    }

    pub(super) fn hashes_unrounded_weights(&self) -> bool {
        self.version < 4
    }

    pub(super) fn setting<T: FromStr>(&self, key: &str) -> Option<T> {
        self.settings.keys().get(key)?.as_str()?.parse().ok()
    }
}

fn part(run: &JsonFile, key: &str) -> Result<JsonFile, FileError> {
    JsonFile::from_value(run.path(), run.require(key, "those of the run")?)
}

impl Settings {
    pub(super) fn of(tune: &FineTune, model: &impl Module, vae: &Vae, derived: Derived<'_>) -> Self {
        let [mut frozen, mut unrounded, mut first_values, mut trained] = [(); 4].map(|()| Xxh3::new());
        for (values, precision) in
            [(params::values(model), tune.precision), (params::values(vae), Precision::F32)]
        {
            for (name, value) in values {
                if value.is_trainable() {
                    trained.update(format!("{name}{:?}", value.shape()).as_bytes());
                    continue;
                }
                // Of the bytes on the host, since the device may change.
                let data = value.to_data();
                unrounded.update(data.as_bytes());
                frozen.update(precision.round(data).as_bytes());
                first_values.update(&hash_of_first_values(&value).to_le_bytes());
            }
        }
        let FineTune { data, selection, .. } = tune;
        let ([beta1, beta2], epsilon, decay) = tune.optimizer.settings();
        let prediction = if derived.predicts_velocity { "v_prediction" } else { "epsilon" };
        let options = [
            (FROZEN, format!("{:x}", frozen.digest())),
            ("trainable set", format!("{:x}", trained.digest())),
            ("pictures and captions", format!("{:x}", derived.data.0)),
            (PASS, derived.data.1.to_string()),
            ("lora_alpha", selection.alpha.map(|alpha| alpha.to_string()).unwrap_or_default()),
            ("prediction_type", prediction.to_owned()),
            ("seed", tune.seed.to_string()),
            ("ranks", derived.ranks.to_string()),
            ("resolution", derived.size.to_string()),
            ("train_batch_size", tune.batch_size.to_string()),
            ("gradient_accumulation_steps", tune.accumulation.to_string()),
            ("learning_rate", derived.optimizing.learning_rate.to_string()),
            ("lr_scheduler", format!("{:?}", tune.decay).to_lowercase()),
            ("lr_warmup_steps", tune.warm_up.to_string()),
            ("adam_beta1", beta1.to_string()),
            ("adam_beta2", beta2.to_string()),
            ("adam_epsilon", epsilon.to_string()),
            ("adam_weight_decay", decay.to_string()),
            ("max_grad_norm", tune.clip_norm.to_string()),
            ("mixed_precision", tune.precision.to_string()),
            ("center_crop", (data.center_crop || data.cache_latents).to_string()),
            ("random_flip", data.random_flip.to_string()),
        ];
        let mut configs = texts_of(derived.configs.iter().copied().chain([("vae", vae.config().keys())]));
        if let Some(tokens) = derived.tokens {
            configs.insert("tokenizer: the captions' ids".to_owned(), format!("{tokens:x}"));
        }
        Self {
            options: options
                .into_iter()
                .chain(later_options(tune, &derived))
                .chain(derived.further)
                .map(|(key, value)| (key.to_owned(), value))
                .collect(),
            configs,
            unrounded: format!("{:x}", unrounded.digest()),
            first_values: format!("{:x}", first_values.digest()),
        }
    }

    pub(super) fn save(&self, checkpoint: &Path) -> Result<(), FileError> {
        write_json(
            &checkpoint.join(FILE),
            &json!({"version": VERSION, "settings": self.options, "configs": self.configs}),
        )
    }

    /// Refuses a checkpoint of a run whose settings were other, since going on would not give that run.
    pub(super) fn check(&self, checkpoint: &Path) -> Result<(), FileError> {
        let (Stored { file, version, settings }, mut options) =
            (Stored::open(checkpoint)?, self.options.clone());
        if !settings.keys().contains_key(PASS) {
            options.remove(PASS);
        }
        if version < 3 {
            options.remove(EARLY);
        }
        if version < 4 {
            options.insert(FROZEN.to_owned(), self.unrounded.clone());
        }
        if version == 1 {
            options.insert(FROZEN.to_owned(), self.first_values.clone());
            return compare(&settings, &options);
        }
        compare(&settings, &options)?;
        compare(&part(&file, "configs")?, &self.configs)
    }
}

/// The settings that came with version 3. Each is there only if the run has it, so earlier files lack none.
fn later_options(tune: &FineTune, derived: &Derived<'_>) -> Vec<(&'static str, String)> {
    let (data, mut options) = (&tune.data, Vec::new());
    let mut add = |key, is_set: bool, value: &dyn Debug| {
        if is_set {
            options.push((key, format!("{value:?}").to_lowercase()));
        }
    };
    add(EARLY, derived.is_early, &true);
    add("image_interpolation_mode", data.interpolation != Interpolation::Bilinear, &data.interpolation);
    add("proportion_empty_prompts", data.caption_dropout > 0.0, &data.caption_dropout);
    add("shuffle_caption, keep_tokens", data.shuffle_caption, &data.keep_tokens);
    add("lr_num_cycles", tune.decay == Decay::CosineWithRestarts, &tune.cycles);
    add("lr_power", tune.decay == Decay::Polynomial, &tune.power);
    add("use_8bit_adam", tune.optimizer.is_in_8_bits(), &true);
    add("noise_offset", tune.loss.noise_offset > 0.0, &tune.loss.noise_offset);
    add("input_perturbation", tune.loss.input_perturbation > 0.0, &tune.loss.input_perturbation);
    add("lora_dropout", tune.lora_dropout > 0.0, &tune.lora_dropout);
    add("use_ema", tune.ema, &true);
    let split = tune.validation.as_ref().map_or(0.0, |validation| validation.split);
    add("validation_split", split > 0.0, &split);

    let numbers = [
        ("snr_gamma", tune.loss.snr_gamma),
        ("text_encoder_lr", derived.optimizing.text_encoder_rate),
        ("adam_weight_decay_text_encoder", tune.text_encoder_decay.map(f64::from)),
        ("prior_loss_weight", tune.prior.as_ref().map(|prior| prior.weight)),
    ];
    options.extend(numbers.into_iter().filter_map(|(key, value)| Some((key, value?.to_string()))));
    if let Some(prodigy) = tune.prodigy {
        options.push(("prodigy", format!("{:?}", prodigy.settings())));
    }
    options
}

fn compare(saved: &JsonFile, own: &Texts) -> Result<(), FileError> {
    let mut keys = Vec::from_iter(own.keys().chain(saved.keys().keys()));
    // Other settings have a part in that hash, and one of them is then the cause.
    keys.sort_by_key(|key| *key == FROZEN);
    for key in keys {
        let own = own.get(key).map(String::as_str);
        if saved.keys().get(key).map(|value| value.as_str()) != own.map(Some) {
            return Err(saved.refuse(key, format!("that of this command, {}", json!(own))));
        }
    }
    Ok(())
}

fn texts_of<'a>(configs: impl Iterator<Item = (&'static str, &'a Map<String, Value>)>) -> Texts {
    let mut texts = Texts::new();
    for (component, keys) in configs {
        for (key, value) in
            keys.iter().filter(|(key, _)| !key.starts_with('_') && !PROVENANCE.contains(&key.as_str()))
        {
            texts.insert(format!("{component}: {key}"), value.to_string());
        }
    }
    texts
}

fn hash_of_first_values(value: &AnyTensor) -> u128 {
    let flat = value.without_autodiff().flatten();
    let count = flat.dims()[0].min(FIRST_VALUES);
    xxh3_128(flat.narrow(0, 0, count).into_data().as_bytes())
}

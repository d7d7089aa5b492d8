//! DDPM noising, and the target that a denoiser learns.

use std::path::Path;

use burn::tensor::{Tensor, TensorData};
use gradzoo_ops::Rng;
use gradzoo_ops::files::{FileError, JsonFile, write_json};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::input::check_shape;
use crate::settings::{Flag, Fraction, Width, preset};
use crate::{InputError, ModelFolder};

const FILE: &str = "scheduler_config.json";

/// diffusers' schedulers whose models were trained as DDPM's, without `Flax` before or `Scheduler` after their names.
const DDPM_LIKE: [&str; 15] = [
    "DDIM",
    "DDIMInverse",
    "DDIMParallel",
    "DDPM",
    "DDPMParallel",
    "DEISMultistep",
    "DPMSolverMultistep",
    "DPMSolverMultistepInverse",
    "DPMSolverSinglestep",
    "EulerAncestralDiscrete",
    "EulerDiscrete",
    "LMSDiscrete",
    "PNDM",
    "SASolver",
    "UniPCMultistep",
];
/// More of those, whose default betas are not DDPM's.
const WITH_OTHER_BETAS: [&str; 6] =
    ["DPMSolverSDE", "HeunDiscrete", "KDPM2AncestralDiscrete", "KDPM2Discrete", "LCM", "TCD"];

/// How much noise each timestep has, and whether the model predicts that noise or the velocity.
#[derive(Clone, Debug)]
pub struct NoiseSchedule {
    pub(crate) json: JsonFile,
    /// The share of the signal's variance that is left at each timestep: `alphas_cumprod`.
    pub(crate) signal: std::sync::Arc<[f64]>,
    predicts_velocity: bool,
}

/// What all of diffusers' DDPM-like schedulers take, with their defaults.
#[derive(Deserialize)]
#[serde(default)]
struct Keys {
    num_train_timesteps: Width,
    beta_start: Fraction,
    beta_end: Fraction,
    beta_schedule: Betas,
    prediction_type: Prediction,
    rescale_betas_zero_snr: Flag,
}

impl Default for Keys {
    fn default() -> Self {
        Self {
            num_train_timesteps: Width::of::<1000>(),
            beta_start: Fraction(0.0001),
            beta_end: Fraction(0.02),
            beta_schedule: Betas::Linear,
            prediction_type: Prediction::Epsilon,
            rescale_betas_zero_snr: Flag(false),
        }
    }
}

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
enum Betas {
    Linear,
    ScaledLinear,
}

#[derive(Deserialize, PartialEq)]
enum Prediction {
    #[serde(rename = "epsilon")]
    Epsilon,
    #[serde(rename = "v_prediction")]
    Velocity,
}

impl NoiseSchedule {
    /// Reads the training schedule from the `scheduler_config.json` of any sampler.
    pub fn from_file(path: &Path) -> Result<Self, FileError> {
        Self::parse(JsonFile::open(path)?)
    }

    /// Stable Diffusion's 1,000 steps, predicting the noise.
    pub fn epsilon() -> Self {
        Self::preset(json!({}))
    }

    /// The same steps, predicting the velocity, as Stable Diffusion 2.1 does at 768 pixels.
    pub fn velocity() -> Self {
        Self::preset(json!({"prediction_type": "v_prediction"}))
    }

    /// Hallo's: the velocity, with no signal left at the last step.
    pub(crate) fn zero_snr() -> Self {
        Self::preset(json!({"prediction_type": "v_prediction", "rescale_betas_zero_snr": true}))
    }

    /// The schedule in the component `scheduler`, if the folder has one.
    pub(crate) fn from_folder(folder: &ModelFolder) -> Result<Option<Self>, FileError> {
        folder.component("scheduler").map(|path| Self::from_file(&path.join(FILE))).transpose()
    }

    /// Writes the component `scheduler` of a model folder.
    pub(crate) fn save(&self, folder: &Path) -> Result<(), FileError> {
        write_json(&folder.join("scheduler").join(FILE), &self.json.keys().clone().into())
    }

    /// The same steps, predicting the velocity or else the noise.
    pub fn predicting_velocity(&self, predicts_velocity: bool) -> Self {
        let json =
            self.json.with("prediction_type", if predicts_velocity { "v_prediction" } else { "epsilon" });
        Self { json, predicts_velocity, signal: self.signal.clone() }
    }

    /// The same with no signal left at the last step.
    pub(crate) fn without_last_signal(&self) -> Result<Self, FileError> {
        Self::parse(self.json.with("rescale_betas_zero_snr", true))
    }

    /// The same as diffusers' pipeline of Stable Diffusion 1 and 2 samples with it, whatever the file says: with a
    /// `steps_offset` of 1, and without clipping.
    pub fn as_stable_diffusion_has_it(&self) -> Self {
        Self { json: self.json.with("steps_offset", 1).with("clip_sample", false), ..self.clone() }
    }

    /// The same as Hallo samples with it: from the last timestep, and with linear betas, whatever it was trained on.
    pub(crate) fn as_hallo_samples(&self) -> Result<Self, FileError> {
        let json = self.json.with("beta_schedule", "linear").with("timestep_spacing", "trailing");
        Self::parse(json.with("set_alpha_to_one", true).with("clip_sample", false))
    }

    /// The same for a sampler that spaces its steps as Karras et al. do.
    pub fn with_karras_sigmas(&self) -> Self {
        Self { json: self.json.with("use_karras_sigmas", true), ..self.clone() }
    }

    /// The same for the scheduler `class` of diffusers, if that noises in the same way.
    pub fn with_class(&self, class: &str) -> Option<Self> {
        Self::parse(self.json.with("_class_name", class)).ok()
    }

    /// The scheduler that its file names, such as `PNDM`. Without a name that is `DDIM`.
    pub fn scheduler(&self) -> &str {
        scheduler_of(&self.json)
    }

    /// Whether the model predicts the velocity and not the noise.
    pub fn predicts_velocity(&self) -> bool {
        self.predicts_velocity
    }

    /// The number of timesteps.
    pub fn timesteps(&self) -> usize {
        self.signal.len()
    }

    /// Mixes `sample` and `noise`, both `[B, …]`, for one timestep a sample.
    pub fn add_noise<const D: usize>(
        &self,
        sample: Tensor<D>,
        noise: Tensor<D>,
        timesteps: &[usize],
    ) -> Result<Tensor<D>, InputError> {
        let [signal, rest] = self.factors(&sample, &noise, timesteps)?;
        Ok(sample * signal + noise * rest)
    }

    /// What the denoiser should return for the same arguments of [`add_noise`](Self::add_noise).
    pub fn target<const D: usize>(
        &self,
        sample: Tensor<D>,
        noise: Tensor<D>,
        timesteps: &[usize],
    ) -> Result<Tensor<D>, InputError> {
        let [signal, rest] = self.factors(&sample, &noise, timesteps)?;
        Ok(if self.predicts_velocity { noise * signal - sample * rest } else { noise })
    }

    /// One uniform timestep for each of `samples`.
    pub(crate) fn draw(&self, samples: usize, rng: &mut Rng) -> Vec<usize> {
        (0..samples).map(|_| rng.below(self.timesteps())).collect()
    }

    /// The min-SNR weight of a valid `timestep`: the ratio capped at `cap`, over the ratio.
    ///
    /// As in Hallo, one is added to the ratio first if the target is the velocity.
    pub(crate) fn min_snr_weight(&self, timestep: usize, cap: f64) -> f64 {
        let signal = self.signal[timestep];
        let ratio = signal / (1.0 - signal) + if self.predicts_velocity { 1.0 } else { 0.0 };
        (cap / ratio).min(1.0)
    }

    /// The same as the method's paper and diffusers have it: for the velocity, the capped ratio over the ratio plus one.
    pub(crate) fn capped_snr_weight(&self, timestep: usize, cap: f64) -> f64 {
        let signal = self.signal[timestep];
        let ratio = signal / (1.0 - signal);
        if self.predicts_velocity { ratio.min(cap) / (ratio + 1.0) } else { (cap / ratio).min(1.0) }
    }

    /// The deviations of the signal and of the noise, as `[B, 1, …]`.
    fn factors<const D: usize>(
        &self,
        sample: &Tensor<D>,
        noise: &Tensor<D>,
        timesteps: &[usize],
    ) -> Result<[Tensor<D>; 2], InputError> {
        check_shape("noise", noise.dims(), sample.dims())?;
        check_shape("timestep", [timesteps.len()], [sample.dims()[0]])?;
        if let Some(late) = timesteps.iter().find(|&&timestep| timestep >= self.timesteps()) {
            return Err(InputError::new("timestep", format!("values below {}", self.timesteps()), late));
        }
        let mut shape = [1; D];
        shape[0] = timesteps.len();
        let factor = |variance: fn(f64) -> f64| {
            let values = timesteps.iter().map(|&timestep| variance(self.signal[timestep]).sqrt()).collect();
            Tensor::from_data(TensorData::new::<f64, _>(values, shape), (&sample.device(), sample.dtype()))
        };
        Ok([factor(|signal| signal), factor(|signal| 1.0 - signal)])
    }

    fn preset(changes: Value) -> Self {
        let base = json!({
            "_class_name": "DDIMScheduler", "num_train_timesteps": 1000, "beta_start": 0.00085, "beta_end": 0.012,
            "beta_schedule": "scaled_linear", "prediction_type": "epsilon", "clip_sample": false,
            "steps_offset": 1, "set_alpha_to_one": false,
        });
        preset(base, changes, Self::parse)
    }

    fn parse(mut json: JsonFile) -> Result<Self, FileError> {
        refuse_other_noising(&json)?;
        // That is the default, and it has no spelling in the JSON that we write.
        if json.keys().get("lambda_min_clipped") == Some(&json!("-Infinity")) {
            json = json.without("lambda_min_clipped");
        }
        let keys: Keys = json.parse()?;
        let steps = keys.num_train_timesteps.0;
        if steps < 2 {
            return Err(json.refuse("num_train_timesteps", "at least 2"));
        }
        let power = if keys.beta_schedule == Betas::ScaledLinear { 2.0 } else { 1.0 };
        let (first, last) = (keys.beta_start.0.powf(1.0 / power), keys.beta_end.0.powf(1.0 / power));
        let (mut signal, mut left) = (Vec::new(), 1.0);
        for step in 0..steps {
            left *= 1.0 - (first + (last - first) * step as f64 / (steps - 1) as f64).powf(power);
            signal.push(left);
        }
        if keys.rescale_betas_zero_snr.0 {
            // Shifts and stretches the deviations so that the first stays and the last is zero.
            let (first, last) = (signal[0].sqrt(), signal[steps - 1].sqrt());
            for left in &mut signal {
                *left = ((left.sqrt() - last) * first / (first - last)).powi(2);
            }
        }
        Ok(Self {
            signal: signal.into(),
            predicts_velocity: keys.prediction_type == Prediction::Velocity,
            json,
        })
    }
}

fn scheduler_of(json: &JsonFile) -> &str {
    let class = json.keys().get("_class_name").map_or("DDIM", |class| class.as_str().unwrap_or_default());
    class.trim_start_matches("Flax").trim_end_matches("Scheduler")
}

fn refuse_other_noising(json: &JsonFile) -> Result<(), FileError> {
    let scheduler = scheduler_of(json);
    if WITH_OTHER_BETAS.contains(&scheduler) {
        let betas = ["beta_start", "beta_end", "beta_schedule"];
        if let Some(key) = betas.into_iter().find(|key| !json.keys().contains_key(*key)) {
            return Err(json.refuse(
                key,
                "a value, since this scheduler's default is not the one that training assumes",
            ));
        }
    } else if !DDPM_LIKE.contains(&scheduler) {
        let expected = "a scheduler of DDPM's kind (those of EDM and of flow matching are not supported)";
        return Err(json.refuse("_class_name", expected));
    }
    // It means nothing for a model that predicts the noise.
    if json.keys().get("prediction_type") == Some(&json!("v_prediction")) {
        json.only("timestep_type", &[json!("discrete")])?;
    }
    json.only_as_in(&json!({"trained_betas": null, "use_flow_sigmas": false}))
}

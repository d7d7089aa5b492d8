//! Times whole optimizer steps of a denoiser with random weights: batch 1, a given context, and AdamW.
//!
//! ```
//! use gradzoo_benches::StepBenchmark;
//!
//! let timing = StepBenchmark::new("sd15").tiny().latent(9).steps(1).run(&burn::tensor::Device::flex())?;
//! assert!(timing.seconds() > 0.0);
//! # Ok::<(), gradzoo_training::TrainError>(())
//! ```

mod timing;
mod work;

use std::time::Instant;

use burn::module::Module;
use burn::tensor::Device;
use gradzoo_lora::Lora;
use gradzoo_ops::{AnyTensor, Precision, Rng, params};
use gradzoo_training::threads::{joined, on_threads};
use gradzoo_training::{Objective, StepConfig, Techniques, TrainError, Trainer};

pub use timing::Timing;

/// The first step has no optimizer state to read, so on a GPU the second still compiles kernels.
const WARM_UP: u64 = 2;
const LORA_TARGETS: [&str; 4] = ["to_q", "to_k", "to_v", "to_out.0"];

/// What to time. Each setter is an option of `gradzoo bench`.
#[derive(Clone, Debug, clap::Args)]
pub struct StepBenchmark {
    /// sd15, sd21, sdxl, tune-a-video or hallo
    #[arg(long, value_name = "NAME", default_value = "sd15")]
    family: String,
    /// Take the tiny preset and not the real one
    #[arg(long = "tiny")]
    is_tiny: bool,
    /// The side of the latent
    #[arg(long, value_name = "N", default_value_t = 64)]
    latent: usize,
    /// The frames of a video model's clip
    #[arg(long, value_name = "N", default_value_t = 4)]
    frames: usize,
    /// unet for rank-4 adapters on the attention projections, or off for the family's own trainable set
    #[arg(long, value_name = "L", default_value = "unet")]
    lora: String,
    /// off, ops or block
    #[arg(long = "ckpt", value_name = "C", default_value = "off")]
    checkpointing: String,
    /// f32, or bf16 or f16 for mixed precision
    #[arg(long, value_name = "P", default_value = "f32")]
    precision: Precision,
    /// How many steps are timed, after two that are not
    #[arg(long, value_name = "N", default_value_t = 3)]
    steps: usize,
}

impl StepBenchmark {
    /// Three steps of the family's real preset at a 64×64 latent, with adapters, in f32 and without checkpointing.
    pub fn new(family: &str) -> Self {
        Self {
            family: family.to_owned(),
            is_tiny: false,
            latent: 64,
            frames: 4,
            lora: "unet".to_owned(),
            checkpointing: "off".to_owned(),
            precision: Precision::F32,
            steps: 3,
        }
    }

    /// Takes the tiny preset.
    pub fn tiny(self) -> Self {
        Self { is_tiny: true, ..self }
    }

    /// Sets the side of the latent.
    pub fn latent(self, latent: usize) -> Self {
        Self { latent, ..self }
    }

    /// Sets the frames of a video model's clip. The default is 4.
    pub fn frames(self, frames: usize) -> Self {
        Self { frames, ..self }
    }

    /// `unet` trains rank-4 adapters on the attention projections, and `off` the family's own trainable set.
    pub fn lora(self, lora: &str) -> Self {
        Self { lora: lora.to_owned(), ..self }
    }

    /// `off`, `ops` or `block`.
    pub fn checkpointing(self, checkpointing: &str) -> Self {
        Self { checkpointing: checkpointing.to_owned(), ..self }
    }

    /// Sets the [mixed precision](StepConfig::precision).
    pub fn precision(self, precision: Precision) -> Self {
        Self { precision, ..self }
    }

    /// Sets how many steps are timed, after two that are not. Skipped ones do not count.
    pub fn steps(self, steps: usize) -> Self {
        Self { steps, ..self }
    }

    /// Builds the model on `device` and steps it.
    pub fn run(&self, device: &Device) -> Result<Timing, TrainError> {
        for (setting, value, most, expected) in [
            ("latent", self.latent, 256, "1 to 256"),
            ("frames", self.frames, 256, "1 to 256"),
            ("steps", self.steps, usize::MAX, "at least 1"),
        ] {
            if !(1..=most).contains(&value) {
                return Err(TrainError::setting(setting, expected, value));
            }
        }
        let device = device.clone().without_autodiff().autodiff();
        let device = match self.checkpointing.as_str() {
            "off" | "block" => device,
            "ops" => device.gradient_checkpointing(),
            other => return Err(TrainError::setting("ckpt", "off, ops or block", other)),
        };
        joined(on_threads("steps", [&device], |device| work::time(self, device)).remove(0))
    }

    /// `trained` is the family's own trainable set, and `denoiser` the path of what gets adapters.
    fn time<M: Module>(
        &self,
        model: M,
        (denoiser, trained): (&str, &[&str]),
        objective: &impl Objective<M, Batch = ()>,
        device: &Device,
    ) -> Result<Timing, TrainError> {
        let techniques = match self.lora.as_str() {
            "off" => Techniques::new().train(trained.iter().copied()),
            "unet" => Techniques::new().adapters(Lora::new(4, 4.0).within(denoiser).targets(LORA_TARGETS)),
            other => return Err(TrainError::setting("lora", "off or unet", other)),
        };
        let techniques =
            if self.checkpointing == "block" { techniques.checkpoint(["*"]) } else { techniques };
        let config = StepConfig::new().learning_rate(1e-4).precision(self.precision);
        let mut trainer = Trainer::new(&techniques.apply(model, &Rng::new(0))?, device, config)?;

        let (began, mut warm_up, mut times) = (Instant::now(), 0.0, Vec::new());
        loop {
            let start = Instant::now();
            let step = trainer.step(objective, &[()])?;
            device.sync().map_err(|error| TrainError::Loss(error.into()))?;
            if trainer.steps() <= WARM_UP {
                warm_up = began.elapsed().as_secs_f64();
            } else if !step.is_skipped() {
                times.push(start.elapsed().as_secs_f64());
            }
            if times.len() == self.steps {
                let size = |(_, value): (String, AnyTensor)| {
                    value.shape().iter().product::<usize>() * value.dtype().size()
                };
                let weight_bytes = params::values(trainer.model()).into_iter().map(size).sum();
                return Ok(Timing::new(self, device, warm_up, weight_bytes, times, step.loss()));
            }
        }
    }
}

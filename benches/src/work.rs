//! The steps that are timed.

use std::time::Instant;

use burn::module::Module;
use burn::tensor::{DType, Device};
use gradzoo_conformance::{Adapters, BatchRequest, Lora};
use gradzoo_families::{AnyFamily, BatchShape, Family, Preset, Targets, Trainable};
use gradzoo_ops::{AnyTensor, Rng, devices, params};
use gradzoo_training::threads::{joined, on_threads};
use gradzoo_training::{StepConfig, TrainError, Trainer, stored_in};

use crate::{StepBenchmark, Timing};

/// The first step has no optimizer state to read, so on a GPU the second still compiles kernels.
const WARM_UP: u64 = 2;
const CONTEXT_TOKENS: usize = 77;

impl StepBenchmark {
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
        let Some(family) = AnyFamily::named(&self.family) else {
            return Err(TrainError::setting(
                "family",
                format!("one of {}", AnyFamily::names()),
                &self.family,
            ));
        };
        let device = device.clone().without_autodiff().autodiff();
        let device = match self.checkpointing.as_str() {
            "off" | "block" => device,
            "ops" => device.gradient_checkpointing(),
            other => return Err(TrainError::setting("ckpt", "off, ops or block", other)),
        };
        let time = |device| match family {
            AnyFamily::Diffusion(family) => self.time(family, device),
            AnyFamily::Hallo(family) => self.time(family, device),
        };
        joined(on_threads("steps", [&device], time).remove(0))
    }

    fn time<F: Family>(&self, family: &F, device: &Device) -> Result<Timing, TrainError> {
        let config = family.without_text_encoders(family.preset(if self.is_tiny {
            Preset::Tiny
        } else {
            Preset::Real
        }));
        let frames = if family.most_frames(&config) == 1 { 1 } else { self.frames };
        let latents = [1, family.denoiser(&config).in_channels(), frames, self.latent, self.latent];
        let model = family.init(&config, &Rng::new(0), device);
        self.check_memory(&model, family.activations(&config, self.latent, frames), device)?;
        let mut request = BatchRequest::new(Rng::new(0), device.clone(), DType::F32);
        let batch = [family.random_batch(
            &model,
            BatchShape { latents, context_tokens: CONTEXT_TOKENS },
            &mut request,
        )];
        let mut trainer = self.trainer(family, model, device)?;

        let (began, mut warm_up, mut times) = (Instant::now(), 0.0, Vec::new());
        loop {
            let start = Instant::now();
            let step = trainer.step(family, &batch)?;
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

    /// Refuses a `lazy` model that with these `activations` would not fit.
    fn check_memory(&self, lazy: &impl Module, activations: f64, device: &Device) -> Result<(), TrainError> {
        let weights: f64 =
            params::layout(lazy).iter().map(|param| param.shape.iter().product::<usize>() as f64).sum();
        let kept = if self.checkpointing == "block" { activations / 8.0 } else { activations / 2.0 };
        let (needed, free) =
            (self.precision.dtype().size() as f64 * (weights + kept), devices::memory(device));
        if needed > free {
            let expected = format!("a size that fits in {:.1} GB of free memory", free / 1e9);
            return Err(TrainError::setting(
                "latent",
                expected,
                format!("one that needs about {:.1} GB", needed / 1e9),
            ));
        }
        Ok(())
    }

    /// It trains what the family's cell of the same options trains.
    fn trainer<F: Family>(
        &self,
        family: &F,
        mut model: F::Model,
        device: &Device,
    ) -> Result<Trainer<F::Model>, TrainError> {
        let setting = match self.lora.as_str() {
            "off" => Adapters::Off,
            "unet" => Adapters::Unet,
            other => return Err(TrainError::setting("lora", "off or unet", other)),
        };
        let lora = |targets: &Targets| {
            Lora::new(4, 4.0).in_f32().within(targets.component).targets(targets.layers.iter().copied())
        };
        let trainable = Trainable::of_cell(family, &model, setting, lora)
            .map_err(|reason| TrainError::setting("lora", "a setting that the family has", reason))?;
        let mut techniques = trainable.recipe(&model, family.exemptions(&model))?.preparation();
        if self.checkpointing == "block" {
            techniques = techniques.checkpoint(["*"]);
        }
        if setting == Adapters::Unet {
            model = params::cast(model, self.precision.dtype());
        }
        let config = StepConfig::new().learning_rate(1e-4).precision(self.precision);
        Trainer::new(&stored_in(techniques.apply(model, &Rng::new(0))?, self.precision), device, config)
    }
}

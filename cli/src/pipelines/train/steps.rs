//! The options of the steps: how many, at what rate, and with which loss.

use clap::{Args, ValueEnum};
use gradzoo_conformance::Precision;
use gradzoo_pipelines::{Decay, FineTune};

use super::script::Defaults;

/// That of all diffusers' scripts.
const USUAL_WARM_UP: u64 = 500;
/// What DreamBooth's `--offset_noise` stands for.
const USUAL_NOISE_OFFSET: f64 = 0.1;

#[derive(Args)]
#[command(rename_all = "snake_case", next_help_heading = "Steps")]
pub(super) struct StepOptions {
    /// The number of optimizer steps [default: by epochs, or 5000 for a token alone]
    #[arg(long, visible_alias = "steps", value_name = "N")]
    max_train_steps: Option<u64>,
    /// Without that, the number of epochs [default: 100, or 500 for a clip]
    #[arg(long, value_name = "N")]
    num_train_epochs: Option<u64>,
    /// The samples of a micro-batch [default: 1]
    #[arg(long, value_name = "N")]
    train_batch_size: Option<usize>,
    /// The micro-batches of each rank in a step
    #[arg(long, value_name = "N", default_value_t = 1)]
    gradient_accumulation_steps: usize,
    /// [default: 1e-4 for adapters, 5e-4 for a token alone, 3e-5 for a clip, 1 with Prodigy, otherwise 1e-5]
    #[arg(long, value_name = "RATE", allow_negative_numbers = true)]
    learning_rate: Option<f64>,
    /// Multiply it by the samples in a step
    #[arg(long)]
    scale_lr: bool,
    /// That of the text encoders [default: 5e-6 for their adapters beside those of SDXL's UNet, otherwise the UNet's]
    #[arg(long, value_name = "RATE", allow_negative_numbers = true)]
    text_encoder_lr: Option<f64>,
    /// How it changes; constant has no warm-up
    #[arg(long, value_name = "NAME", default_value = "constant")]
    lr_scheduler: Scheduler,
    /// The steps in which it rises from zero [default: 500]
    #[arg(long, value_name = "N")]
    lr_warmup_steps: Option<u64>,
    /// The falls of cosine_with_restarts
    #[arg(long, value_name = "N", default_value_t = 1)]
    lr_num_cycles: u64,
    /// The exponent of polynomial
    #[arg(long, value_name = "X", default_value_t = 1.0)]
    lr_power: f64,
    /// The most that the gradient's norm may be, or 0 for no limit [default: 1, or 0 for a token alone]
    #[arg(long, value_name = "X")]
    max_grad_norm: Option<f64>,
    /// Weight each timestep as if its signal-to-noise ratio were at most this; 5 is usual
    #[arg(long, visible_alias = "min_snr_gamma", value_name = "X")]
    snr_gamma: Option<f64>,
    /// Add noise of this deviation that is the same all over a channel [default: 0; Hallo always has 0.05]
    #[arg(long, value_name = "X")]
    pub(super) noise_offset: Option<f64>,
    /// The same as --noise_offset 0.1
    #[arg(long, conflicts_with = "noise_offset")]
    offset_noise: bool,
    /// Give the input further noise of this deviation, which the target lacks
    #[arg(long, value_name = "X", default_value_t = 0.0)]
    input_perturbation: f64,
    /// The share of their inputs that the adapters miss
    #[arg(long, value_name = "X", default_value_t = 0.0)]
    lora_dropout: f64,
    /// Make the result an exponential moving average of the weights
    #[arg(long)]
    use_ema: bool,
    /// Recompute blocks in the backward pass, to save memory
    #[arg(long)]
    gradient_checkpointing: bool,
    /// no, bf16 or fp16
    #[arg(long, visible_alias = "precision", value_name = "P", default_value = "no")]
    mixed_precision: Precision,
    /// The seed of the adapters, the order of the data and the noise
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
#[value(rename_all = "snake_case")]
enum Scheduler {
    Constant,
    ConstantWithWarmup,
    Linear,
    Cosine,
    CosineWithRestarts,
    Polynomial,
}

impl StepOptions {
    /// It returns a note on a warm-up that is asked for in vain.
    pub(super) fn apply(self, tune: &mut FineTune, defaults: &Defaults) -> Option<&'static str> {
        tune.steps = self.max_train_steps;
        (tune.epochs, tune.seed) = (self.num_train_epochs.or(defaults.epochs), self.seed);
        tune.batch_size = self.train_batch_size.unwrap_or(defaults.batch_size);
        tune.accumulation = self.gradient_accumulation_steps;
        tune.learning_rate = self.learning_rate.or(defaults.learning_rate.filter(|_| tune.prodigy.is_none()));
        (tune.scales_rate, tune.text_encoder_rate) =
            (self.scale_lr, self.text_encoder_lr.or(defaults.text_encoder_rate));
        tune.decay = match self.lr_scheduler {
            Scheduler::Constant | Scheduler::ConstantWithWarmup => Decay::Constant,
            Scheduler::Linear => Decay::Linear,
            Scheduler::Cosine => Decay::Cosine,
            Scheduler::CosineWithRestarts => Decay::CosineWithRestarts,
            Scheduler::Polynomial => Decay::Polynomial,
        };
        (tune.cycles, tune.power) = (self.lr_num_cycles, self.lr_power);
        tune.clip_norm = self.max_grad_norm.unwrap_or(defaults.clip_norm);
        (tune.loss.snr_gamma, tune.loss.input_perturbation) = (self.snr_gamma, self.input_perturbation);
        tune.loss.noise_offset =
            if self.offset_noise { USUAL_NOISE_OFFSET } else { self.noise_offset.unwrap_or(0.0) };
        (tune.lora_dropout, tune.ema) = (self.lora_dropout, self.use_ema);
        (tune.recompute, tune.precision) = (self.gradient_checkpointing, self.mixed_precision);

        if self.lr_scheduler != Scheduler::Constant {
            tune.warm_up = self.lr_warmup_steps.unwrap_or(USUAL_WARM_UP);
            return None;
        }
        let note = "--lr_scheduler constant has no warm-up, as in diffusers; constant_with_warmup has one";
        self.lr_warmup_steps.is_some_and(|steps| steps > 0).then_some(note)
    }
}

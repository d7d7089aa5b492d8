//! From the options of a fine-tune to the settings of its step.

use burn::module::Module;
use gradzoo_ops::{Pattern, params};
use gradzoo_training::{StepConfig, TrainError, ema_decay};

use super::FineTune;
use super::selection::RunKind;
use crate::error::refuse;
use crate::{Event, PipelineError};

const TEXT_ENCODERS: &str = "^{text_encoder,text_encoder_2}";
/// That of diffusers' DreamBooth script for SDXL.
const SDXL_TEXT_RATE: f64 = 5e-6;
/// Below this, diffusers warns that a rate was not meant for Prodigy.
const LEAST_PRODIGY_RATE: f64 = 0.1;

pub(super) struct Optimizing {
    pub(super) config: StepConfig,
    pub(super) learning_rate: f64,
    /// Only if it is another.
    pub(super) text_encoder_rate: Option<f64>,
}

impl Optimizing {
    /// A step has this many `samples`. Only some runs of SDXL have a usual rate for their text encoders.
    pub(super) fn of(
        tune: &FineTune,
        model: &impl Module,
        kind: RunKind,
        samples: u64,
        has_usual_text_rate: bool,
        tell: &dyn Fn(Event<'_>),
    ) -> Result<Self, PipelineError> {
        let usual = if tune.prodigy.is_some() { 1.0 } else { kind.default_learning_rate() };
        let learning_rate =
            tune.learning_rate.unwrap_or(usual) * if tune.scales_rate { samples as f64 } else { 1.0 };

        let mut text_encoder_rate = tune.text_encoder_rate.or(has_usual_text_rate.then_some(SDXL_TEXT_RATE));
        // Zero is the UNet's rate in diffusers too.
        text_encoder_rate.take_if(|rate| *rate == learning_rate || *rate == 0.0);

        let mut config = StepConfig::new().precision(tune.precision).seed(tune.seed).finite_loss_only();
        match tune.prodigy {
            Some(prodigy) => {
                config = config.optimizer(prodigy.like(tune.optimizer));
                if text_encoder_rate.take().is_some() && tune.text_encoder_rate.is_some() {
                    tell(Event::Note(
                        "--text_encoder_lr is not used, since Prodigy has one step size for all",
                    ));
                }
                if learning_rate <= LEAST_PRODIGY_RATE {
                    tell(Event::Note(
                        "Prodigy multiplies the learning rate by its own estimate, so the rate should be about 1",
                    ));
                }
            }
            None => config = config.optimizer(tune.optimizer),
        }
        if tune.clip_norm > 0.0 {
            config = config.clip_norm(tune.clip_norm);
        }
        if tune.ema {
            config = config.ema(ema_decay);
        }

        let pattern = Pattern::new(TEXT_ENCODERS).map_err(TrainError::from)?;
        let trains_text =
            params::values(model).iter().any(|(name, value)| value.is_trainable() && pattern.matches(name));
        if !trains_text && text_encoder_rate.take().is_some() {
            tell(Event::Note("--text_encoder_lr is not used, since no text encoder trains"));
        }
        if text_encoder_rate.is_some() && learning_rate == 0.0 {
            return refuse("learning_rate", "more than 0; --freeze_unet holds the UNet still", 0);
        }
        if trains_text {
            let share = text_encoder_rate.map_or(1.0, |rate| rate / learning_rate);
            config = config.group(TEXT_ENCODERS, share, tune.text_encoder_decay);
        }
        if let Some(rate) = text_encoder_rate.filter(|_| tune.text_encoder_rate.is_none()) {
            tell(Event::Note(&format!(
                "the text encoders train at {rate:e}, which --text_encoder_lr changes"
            )));
        }
        Ok(Self { config, learning_rate, text_encoder_rate })
    }
}

//! The options of the optimizer.

use clap::builder::BoolishValueParser;
use clap::{ArgAction, Args, ValueEnum};
use gradzoo_conformance::{AdamW, Prodigy};
use gradzoo_pipelines::FineTune;

use super::script::Defaults;

#[derive(Args)]
#[command(rename_all = "snake_case", next_help_heading = "Optimizer")]
pub(super) struct OptimizerOptions {
    /// The update rule; Prodigy finds its own step size
    #[arg(
        long,
        visible_alias = "optimizer_type",
        value_name = "NAME",
        default_value = "adamw",
        ignore_case = true
    )]
    optimizer: Rule,
    /// Keep AdamW's moments in a quarter of the memory
    #[arg(long)]
    use_8bit_adam: bool,
    /// The decay rate of AdamW's first moment
    #[arg(long, value_name = "X", default_value_t = 0.9)]
    adam_beta1: f32,
    /// That of its second
    #[arg(long, value_name = "X", default_value_t = 0.999)]
    adam_beta2: f32,
    /// What is added to the root of the second
    #[arg(long, value_name = "X", default_value = "1e-8")]
    adam_epsilon: f32,
    /// The weight decay [default: 0.01]
    #[arg(long, value_name = "X")]
    adam_weight_decay: Option<f32>,
    /// That of the text encoders [default: the same]
    #[arg(long, value_name = "X")]
    adam_weight_decay_text_encoder: Option<f32>,
    /// The decay rate of the sums behind Prodigy's estimate [default: the root of --adam_beta2]
    #[arg(long, value_name = "X")]
    prodigy_beta3: Option<f64>,
    /// Prodigy's weight decay is always apart from the gradient, as in diffusers' script
    #[arg(long, value_name = "BOOL", default_value_t = true, action = ArgAction::Set, value_parser = BoolishValueParser::new())]
    prodigy_decouple: bool,
    /// Whether it undoes the moments' start at zero
    #[arg(long, value_name = "BOOL", default_value_t = true, action = ArgAction::Set, value_parser = BoolishValueParser::new())]
    prodigy_use_bias_correction: bool,
    /// Whether it keeps a warm-up from inflating the estimate
    #[arg(long, value_name = "BOOL", default_value_t = true, action = ArgAction::Set, value_parser = BoolishValueParser::new())]
    prodigy_safeguard_warmup: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
#[value(rename_all = "lower")]
enum Rule {
    AdamW,
    AdamW8Bit,
    Prodigy,
}

impl OptimizerOptions {
    /// It returns the options that have no effect.
    pub(super) fn apply(self, tune: &mut FineTune, defaults: &Defaults) -> Vec<&'static str> {
        tune.optimizer = AdamW::new()
            .betas(self.adam_beta1, self.adam_beta2)
            .epsilon(self.adam_epsilon)
            .weight_decay(self.adam_weight_decay.unwrap_or(defaults.weight_decay));
        tune.text_encoder_decay = self.adam_weight_decay_text_encoder.or(defaults.text_encoder_decay);
        if self.optimizer != Rule::Prodigy {
            if self.use_8bit_adam || self.optimizer == Rule::AdamW8Bit {
                tune.optimizer = tune.optimizer.in_8_bits();
            }
            return Vec::new();
        }
        let prodigy = Prodigy::new()
            .bias_correction(self.prodigy_use_bias_correction)
            .safeguard_warmup(self.prodigy_safeguard_warmup);
        tune.prodigy = Some(self.prodigy_beta3.map_or(prodigy, |beta3| prodigy.beta3(beta3)));
        let idle = [
            self.use_8bit_adam.then_some("use_8bit_adam"),
            (!self.prodigy_decouple).then_some("prodigy_decouple"),
        ];
        idle.into_iter().flatten().collect()
    }
}

//! The options of `train`, named as in diffusers' scripts.

mod data;
mod foreign;
mod optimizer;
mod prior;
mod script;
mod selection;
mod steps;
mod validation;

use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use data::DataOptions;
use foreign::Idle;
pub(crate) use foreign::unsupported;
use gradzoo_pipelines::{Dialect, FineTune, Resume};
use optimizer::OptimizerOptions;
use prior::PriorOptions;
use script::Defaults;
use selection::SelectionOptions;
use steps::StepOptions;
use validation::ValidationOptions;

use super::model::Model;
use crate::link::Link;

#[derive(Args)]
#[command(rename_all = "snake_case")]
pub(crate) struct Train {
    /// The one of diffusers' scripts whose defaults to take, such as train_dreambooth.py; it is not read
    #[arg(value_name = "SCRIPT", value_parser = script::defaults_of)]
    script: Option<Defaults>,
    #[command(flatten)]
    model: Model,
    #[command(flatten)]
    data: DataOptions,
    #[command(flatten)]
    selection: SelectionOptions,
    #[command(flatten)]
    steps: StepOptions,
    #[command(flatten)]
    optimizer: OptimizerOptions,
    #[command(flatten)]
    prior: PriorOptions,
    #[command(flatten)]
    validation: ValidationOptions,
    #[command(flatten)]
    idle: Idle,
    /// The folder for the checkpoints and the result
    #[arg(long, visible_alias = "output", value_name = "DIR", help_heading = "Saving")]
    output_dir: PathBuf,
    /// diffusers, kohya or peft; may be a list
    #[arg(
        long,
        value_name = "NAME",
        value_delimiter = ',',
        default_value = "diffusers",
        help_heading = "Saving"
    )]
    lora_format: Vec<Dialect>,
    /// Add kohya to that list
    #[arg(long, help_heading = "Saving")]
    output_kohya_format: bool,
    /// Also save the whole model, with the adapters or the token in it
    #[arg(long, help_heading = "Saving")]
    save_as_full_pipeline: bool,
    /// The steps between checkpoints; with 0 there are only the timed ones, and one after Ctrl-C
    #[arg(long, value_name = "N", default_value_t = 500, help_heading = "Saving")]
    checkpointing_steps: u64,
    /// The same, as textual inversion calls it; the smaller of the two counts
    #[arg(long, value_name = "N", help_heading = "Saving")]
    save_steps: Option<u64>,
    /// The longest time without a checkpoint, or 0 for no limit; the next checkpoint replaces a timed one
    #[arg(long, value_name = "MINUTES", default_value = "15", value_parser = minutes, help_heading = "Saving")]
    checkpointing_minutes: Duration,
    /// How many checkpoints are kept [default: all]
    #[arg(long, value_name = "N", help_heading = "Saving")]
    checkpoints_total_limit: Option<usize>,
    /// Go on from this checkpoint, or from the latest
    #[arg(long, visible_alias = "resume", value_name = "DIR", num_args = 0..=1, default_missing_value = "latest", help_heading = "Saving")]
    resume_from_checkpoint: Option<PathBuf>,
    /// The number of ranks [default: one for each process or device]
    #[arg(long, visible_alias = "num_processes", value_name = "N", help_heading = "Ranks")]
    ranks: Option<usize>,
    #[command(flatten, next_help_heading = "Ranks")]
    pub(super) link: Link,
}

impl Train {
    /// The run, and notes on the options that do not do what they seem to.
    pub(super) fn fine_tune(self) -> (FineTune, Vec<String>) {
        let mut selection = self.selection.selection();
        let source = self.model.source();
        let defaults = match self.script {
            Some(own) => own,
            None if source.is_hallo() => script::HALLO,
            None if selection.is_token_alone() => script::TOKEN,
            None => script::OURS,
        };
        selection.full |= defaults.is_full && selection.is_default();
        let mut tune = FineTune::new(source, self.data.data(&defaults), self.output_dir);
        (tune.selection, tune.dialects, tune.ranks) = (selection, self.lora_format, self.ranks);
        if self.output_kohya_format && !tune.dialects.contains(&Dialect::Kohya) {
            tune.dialects.push(Dialect::Kohya);
        }
        tune.saves_pipeline = self.save_as_full_pipeline;
        let intervals = [self.checkpointing_steps].into_iter().chain(self.save_steps);
        tune.checkpoint_every = intervals.filter(|&steps| steps > 0).min().unwrap_or(0);
        tune.checkpoints_kept = self.checkpoints_total_limit;
        tune.checkpoint_interval = Some(self.checkpointing_minutes).filter(|interval| !interval.is_zero());
        tune.resume = match self.resume_from_checkpoint {
            None => Resume::No,
            Some(name) if name.as_os_str() == "latest" => Resume::Latest,
            Some(folder) => Resume::From(folder),
        };

        let Idle(mut idle) = self.idle;
        idle.extend(self.optimizer.apply(&mut tune, &defaults));
        if self.steps.noise_offset == Some(0.0) && tune.model.is_hallo() {
            idle.push("noise_offset");
        }
        let notes = [
            self.steps.apply(&mut tune, &defaults),
            self.prior.apply(&mut tune),
            self.validation.apply(&mut tune, &defaults),
        ];
        let mut notes = Vec::from_iter(notes.into_iter().flatten().map(String::from));
        if !idle.is_empty() {
            notes.push(format!("these options change nothing here: --{}", idle.join(", --")));
        }
        (tune, notes)
    }
}

fn minutes(text: &str) -> Result<Duration, &'static str> {
    let seconds =
        text.parse::<f64>().ok().and_then(|minutes| Duration::try_from_secs_f64(60.0 * minutes).ok());
    seconds.ok_or("expected a number of minutes, zero or more")
}

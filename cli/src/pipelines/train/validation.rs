//! The options of validation and of the logs.

use std::path::PathBuf;

use clap::{Args, ValueEnum};
use gradzoo_pipelines::{FineTune, Interval, Method, Validation};

use super::script::Defaults;

#[derive(Args)]
#[command(rename_all = "snake_case", next_help_heading = "Validation and logs")]
pub(super) struct ValidationOptions {
    /// Draw this during the run and at its end; may be repeated
    #[arg(long, value_name = "TEXT")]
    validation_prompt: Vec<String>,
    /// Several of those
    #[arg(long, value_name = "TEXT", num_args = 1..)]
    validation_prompts: Vec<String>,
    /// The pictures of each prompt [default: 4, or 1 with --validation_prompts]
    #[arg(long, value_name = "N")]
    num_validation_images: Option<usize>,
    /// Their sampler [default: the model's own]
    #[arg(long, value_name = "NAME")]
    validation_scheduler: Option<Scheduler>,
    /// The steps between validations, each of which also takes a loss on fixed samples [default: 100]
    #[arg(long, value_name = "N")]
    validation_steps: Option<u64>,
    /// The epochs between them, from the end of the first on
    #[arg(long, value_name = "N", conflicts_with = "validation_steps")]
    validation_epochs: Option<u64>,
    /// The share of the pictures that is kept out of training, for that loss
    #[arg(long, value_name = "X", default_value_t = 0.0)]
    validation_split: f64,
    /// The most samples in that loss [default: all that are kept out, or else 4]
    #[arg(long, value_name = "N")]
    max_validation_steps: Option<usize>,
    /// Any but none gives TensorBoard's logs
    #[arg(long, value_name = "NAME", default_value = "tensorboard", ignore_case = true)]
    report_to: Tracker,
    /// Their folder, within the output folder
    #[arg(long, value_name = "DIR", default_value = "logs")]
    logging_dir: PathBuf,
}

#[derive(Clone, Copy, ValueEnum)]
enum Scheduler {
    #[value(name = "DPMSolverMultistepScheduler")]
    DpmSolver,
    #[value(name = "DDPMScheduler")]
    Ddpm,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
#[value(rename_all = "snake_case")]
enum Tracker {
    Tensorboard,
    Wandb,
    CometMl,
    All,
    None,
}

impl ValidationOptions {
    /// It returns a note on a tracker that gets nothing.
    pub(super) fn apply(self, tune: &mut FineTune, defaults: &Defaults) -> Option<&'static str> {
        let mut validation = Validation::default();
        if !self.validation_prompts.is_empty() {
            validation.pictures = 1;
        }
        validation.pictures = self.num_validation_images.unwrap_or(validation.pictures);
        validation.prompts = [self.validation_prompt, self.validation_prompts].concat();
        validation.method = self.validation_scheduler.map(|scheduler| match scheduler {
            Scheduler::DpmSolver => Method::DpmSolver,
            Scheduler::Ddpm => Method::Ddpm,
        });
        let interval =
            self.validation_steps.map(Interval::Steps).or(self.validation_epochs.map(Interval::Epochs));
        validation.interval = interval.unwrap_or(defaults.interval);
        (validation.split, validation.samples) = (self.validation_split, self.max_validation_steps);
        let asks_for_a_loss = interval.is_some() || validation.split != 0.0 || validation.samples.is_some();
        tune.validation = (asks_for_a_loss || !validation.prompts.is_empty()).then_some(validation);

        tune.tensorboard = (self.report_to != Tracker::None).then_some(self.logging_dir);
        let is_a_service = matches!(self.report_to, Tracker::Wandb | Tracker::CometMl);
        is_a_service.then_some("--report_to sends nothing to a service; the logs are TensorBoard's")
    }
}

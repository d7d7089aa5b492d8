//! The options of prior preservation.

use std::path::PathBuf;

use clap::Args;
use gradzoo_pipelines::{FineTune, Prior};

#[derive(Args)]
#[command(rename_all = "snake_case", next_help_heading = "Prior preservation")]
pub(super) struct PriorOptions {
    /// Also train on pictures of the subject's class, so that the model keeps what it knew of that
    #[arg(long, requires_all = ["class_data_dir", "class_prompt"])]
    with_prior_preservation: bool,
    /// Their folder; the model draws those that are missing
    #[arg(long, value_name = "DIR")]
    class_data_dir: Option<PathBuf>,
    /// What they show
    #[arg(long, value_name = "TEXT")]
    class_prompt: Option<String>,
    /// How many are used
    #[arg(long, value_name = "N", default_value_t = 100)]
    num_class_images: usize,
    /// What their loss is multiplied by
    #[arg(long, value_name = "X", default_value_t = 1.0)]
    prior_loss_weight: f64,
}

impl PriorOptions {
    /// It returns a note on class pictures that are named in vain.
    pub(super) fn apply(self, tune: &mut FineTune) -> Option<&'static str> {
        if !self.with_prior_preservation {
            let is_meant = self.class_data_dir.is_some() || self.class_prompt.is_some();
            return is_meant.then_some("no class pictures are used without --with_prior_preservation");
        }
        let mut prior = Prior::new(self.class_data_dir?, self.class_prompt?);
        (prior.count, prior.weight) = (self.num_class_images, self.prior_loss_weight);
        tune.prior = Some(prior);
        None
    }
}

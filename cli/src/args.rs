//! The command line.

use std::path::PathBuf;

use clap::{Args, Parser, Subcommand};
use gradzoo_conformance::zoo::Suite;

/// Proves that every trainable parameter really trains under checkpointing, LoRA and DDP.
#[derive(Parser)]
#[command(
    version,
    after_help = "Exit status: 0 all is well, 1 findings, 2 bad usage, bad input or nothing ran."
)]
pub(crate) struct Cli {
    #[command(subcommand)]
    pub(crate) command: Command,
}

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Print the ids of the matrix's cells
    List {
        /// Print the faults that `check --inject` takes instead
        #[arg(long)]
        faults: bool,
    },
    /// Run the matrix, on tiny presets or on a model folder
    Check(Check),
    /// Compare outputs, traces and gradients with those that PyTorch gave
    Parity {
        /// A folder with case.json, inputs.safetensors and expected.safetensors
        case_dir: PathBuf,
    },
}

#[derive(Args)]
pub(crate) struct Check {
    /// Run only this family; may be repeated
    #[arg(long, value_name = "NAME")]
    family: Vec<String>,
    /// Run only the cells whose id matches, such as '*/ckpt-block/*'; may be repeated
    #[arg(long, value_name = "GLOB")]
    cell: Vec<String>,
    /// Check a diffusers folder or a parity case instead of the presets
    #[arg(long, value_name = "DIR")]
    model: Option<PathBuf>,
    /// Read only the folder's configs, and draw the weights
    #[arg(long, requires = "model")]
    random_weights: bool,
    /// Start these modules as new and not from the folder, such as audio_modules; may be repeated
    #[arg(long, value_name = "PATTERN", requires = "model")]
    fresh: Vec<String>,
    /// Run only the set-up of a known fault, to see it caught
    #[arg(long, value_name = "FAULT")]
    inject: Option<String>,
    /// The side of the latent [default: 16 for a real-size model, the least possible for a small one]
    #[arg(long, value_name = "N")]
    latent: Option<usize>,
    /// The seed of the random weights and the data
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// Also write the report as JSON
    #[arg(long, value_name = "FILE")]
    pub(crate) json: Option<PathBuf>,
}

impl Check {
    pub(crate) fn suite(&self) -> Suite {
        let suite = Suite::new().random_weights(self.random_weights).seed(self.seed);
        let suite = self.family.iter().fold(suite, Suite::family);
        let suite = self.cell.iter().fold(suite, Suite::cell);
        let suite = self.model.iter().fold(suite, Suite::model);
        let suite = self.fresh.iter().fold(suite, Suite::fresh);
        let suite = self.inject.iter().fold(suite, Suite::inject);
        self.latent.into_iter().fold(suite, Suite::latent)
    }
}

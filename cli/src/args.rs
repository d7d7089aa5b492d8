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
    /// Find what did not train in the weight files of any trainer
    Audit(Audit),
}

#[derive(Args)]
pub(crate) struct Audit {
    /// A safetensors or PyTorch file, or a folder of them. With AFTER, the weights before training
    pub(crate) file: PathBuf,
    /// The weights after training
    pub(crate) after: Option<PathBuf>,
    /// What should have trained, such as attn2.to_k; nothing else may have changed. May be repeated
    #[arg(long, value_name = "PATTERN", requires = "after")]
    pub(crate) expect: Vec<String>,
    /// List every tensor that fails
    #[arg(long, short)]
    pub(crate) verbose: bool,
    /// Also write the result as JSON
    #[arg(long, value_name = "FILE")]
    pub(crate) json: Option<PathBuf>,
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
    /// Run the fault's repaired twin instead, to see it pass
    #[arg(long, requires = "inject")]
    repaired: bool,
    /// Run every Nth of the selected cells, starting with the Mth
    #[arg(long, value_name = "M/N", value_parser = shard)]
    shard: Option<(usize, usize)>,
    /// The side of the latent [default: 16 for a real-size model, the least possible for a small one]
    #[arg(long, value_name = "N")]
    latent: Option<usize>,
    /// The seed of the random weights and the data
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// List every tensor that fails
    #[arg(long, short)]
    pub(crate) verbose: bool,
    /// Also write the report as JSON
    #[arg(long, value_name = "FILE")]
    pub(crate) json: Option<PathBuf>,
    /// Also write the report as JUnit XML
    #[arg(long, value_name = "FILE")]
    pub(crate) junit: Option<PathBuf>,
    /// Also write the report as one HTML page
    #[arg(long, value_name = "FILE")]
    pub(crate) html: Option<PathBuf>,
}

fn shard(text: &str) -> Result<(usize, usize), &'static str> {
    let numbers =
        text.split_once('/').and_then(|(number, count)| number.parse().ok().zip(count.parse().ok()));
    numbers.ok_or("expected two whole numbers, such as 1/4")
}

impl Check {
    pub(crate) fn suite(&self) -> Suite {
        let suite = Suite::new().random_weights(self.random_weights).repaired(self.repaired).seed(self.seed);
        let suite = self.shard.into_iter().fold(suite, |suite, (number, count)| suite.shard(number, count));
        let suite = self.family.iter().fold(suite, Suite::family);
        let suite = self.cell.iter().fold(suite, Suite::cell);
        let suite = self.model.iter().fold(suite, Suite::model);
        let suite = self.fresh.iter().fold(suite, Suite::fresh);
        let suite = self.inject.iter().fold(suite, Suite::inject);
        self.latent.into_iter().fold(suite, Suite::latent)
    }
}

//! The command line.

use std::path::PathBuf;

use clap::error::ErrorKind;
use clap::{Args, CommandFactory, FromArgMatches, Parser, Subcommand};
use gradzoo_benches::StepBenchmark;
use gradzoo_conformance::Precision;
use gradzoo_zoo::Suite;

use crate::link::Link;
use crate::parity::Parity;
use crate::pipelines::{Demo, Sample, Train, unsupported};

/// Proves that every trainable parameter really trains under checkpointing, LoRA and DDP.
#[derive(Parser)]
#[command(
    version,
    after_help = "Exit status: 0 all is well, 1 findings, 2 bad usage, bad input or nothing ran."
)]
pub(crate) struct Cli {
    #[command(subcommand)]
    pub(crate) command: Command,
    /// cpu, cuda:N or vulkan:N; for several ranks also a list, such as cuda:0,cuda:1 [default: $GRADZOO_DEVICE, or cpu]
    #[arg(long, global = true, value_name = "DEVICE")]
    pub(crate) device: Option<String>,
}

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Print the ids of the matrix's cells
    List {
        /// Print the faults that `check --inject` takes instead
        #[arg(long)]
        faults: bool,
        /// Print the devices instead, and what is found of CUDA
        #[arg(long, conflicts_with = "faults")]
        devices: bool,
    },
    /// Run the matrix, on tiny presets or on a model folder
    Check(Box<Check>),
    /// Compare outputs, traces and gradients with those that PyTorch gave
    Parity(Parity),
    /// Find what did not train in the weight files of any trainer
    Audit(Audit),
    /// Time the training step of a denoiser with random weights, and print a line of JSON
    Bench(StepBenchmark),
    /// Fine-tune a model on pictures or on a clip, and stop if it is not training
    Train(Box<Train>),
    /// Draw a picture, edit a clip with Tune-A-Video, or animate a portrait with Hallo
    Sample(Box<Sample>),
    /// Train three tiny models on data that it draws, without any download
    Demo(Demo),
}

impl Cli {
    /// Parses the command line, on which `_` and `-` in an option's name are the same.
    ///
    /// The error names all options that `train` lacks. Any other mistake ends the process with clap's message.
    pub(crate) fn read() -> Result<Self, String> {
        let with_twins = |option: clap::Arg| {
            let names = option.get_long_and_visible_aliases().unwrap_or_default();
            let twins = Vec::from_iter(names.iter().filter(|name| name.contains(['_', '-'])).map(|name| {
                &*if name.contains('_') { name.replace('_', "-") } else { name.replace('-', "_") }.leak()
            }));
            option.aliases(twins)
        };
        let mut command = Self::command().mut_subcommands(|command| command.mut_args(with_twins));
        let arguments = Vec::from_iter(std::env::args_os());
        let parsed =
            command.try_get_matches_from_mut(&arguments).and_then(|matches| Self::from_arg_matches(&matches));
        parsed.map_err(|error| {
            // clap stops at the first option that it lacks.
            let texts = Vec::from_iter(arguments.iter().map(|own| own.to_string_lossy().into_owned()));
            let name = texts.iter().skip(1).find(|text| command.find_subcommand(text).is_some());
            let is_foreign =
                error.kind() == ErrorKind::UnknownArgument && name.is_some_and(|name| name == "train");
            let train = command.find_subcommand("train").filter(|_| is_foreign);
            train.and_then(|train| unsupported(train, &texts)).unwrap_or_else(|| error.exit())
        })
    }
}

#[derive(Args)]
pub(crate) struct Audit {
    /// A safetensors or PyTorch file, or a folder of them. With AFTER, the weights before training
    pub(crate) file: PathBuf,
    /// The weights after training, or an adapter for FILE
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
    /// Also write the result as one HTML page
    #[arg(long, value_name = "FILE")]
    pub(crate) html: Option<PathBuf>,
}

#[derive(Args)]
pub(crate) struct Check {
    /// Run only this family; may be repeated
    #[arg(long, value_name = "NAME")]
    family: Vec<String>,
    /// Run only the cells whose id matches, such as '*/ckpt-block/*'; may be repeated
    #[arg(long, value_name = "GLOB")]
    cell: Vec<String>,
    /// Check the cells with this technique of `train`, such as dora, and not the plain ones; may be a list, or all
    #[arg(long, value_name = "TECHNIQUE", value_delimiter = ',', conflicts_with = "inject")]
    with: Vec<String>,
    /// Check a diffusers folder or a parity case instead of the presets
    #[arg(long, value_name = "DIR")]
    pub(crate) model: Option<PathBuf>,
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
    /// bf16 or f16 for mixed precision, or f32; may be repeated
    #[arg(long, value_name = "P", value_delimiter = ',')]
    precision: Vec<Precision>,
    /// Cast everything to bf16 or f16 instead, without f32 weights for the optimizer
    #[arg(long, value_name = "P", conflicts_with = "precision")]
    dtype: Option<Precision>,
    /// The learning rate at which everything must move [default: 1e-3]
    #[arg(long, value_name = "RATE", allow_negative_numbers = true)]
    learning_rate: Option<f64>,
    /// The ranks of the cells that have several [default: one for each process or device, and at least 2]
    #[arg(long, value_name = "N")]
    ranks: Option<usize>,
    #[command(flatten)]
    pub(crate) link: Link,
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
        let mut suite =
            Suite::new().random_weights(self.random_weights).repaired(self.repaired).seed(self.seed);
        for name in &self.family {
            suite = suite.family(name);
        }
        for glob in &self.cell {
            suite = suite.cell(glob);
        }
        for name in &self.with {
            suite = suite.with(name);
        }
        for pattern in &self.fresh {
            suite = suite.fresh(pattern);
        }
        for &precision in &self.precision {
            suite = suite.precision(precision);
        }
        if let Some((number, count)) = self.shard {
            suite = suite.shard(number, count);
        }
        if let Some(folder) = &self.model {
            suite = suite.model(folder);
        }
        if let Some(fault) = &self.inject {
            suite = suite.inject(fault);
        }
        if let Some(dtype) = self.dtype {
            suite = suite.dtype(dtype);
        }
        if let Some(rate) = self.learning_rate {
            suite = suite.learning_rate(rate);
        }
        if let Some(ranks) = self.ranks {
            suite = suite.ranks(ranks);
        }
        if let Some(side) = self.latent {
            suite = suite.latent(side);
        }
        suite
    }
}

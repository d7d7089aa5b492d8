//! The options of `train`, named as in diffusers' scripts.

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, ValueEnum};
use gradzoo_conformance::{AdamW, Precision};
use gradzoo_pipelines::{Data, Decay, Dialect, FineTune, Resume, Selection, Size};

use super::model::Model;
use crate::link::Link;

#[derive(Args)]
#[command(rename_all = "snake_case")]
pub(crate) struct Train {
    #[command(flatten)]
    model: Model,
    #[command(flatten)]
    data: DataOptions,
    #[command(flatten)]
    selection: SelectionOptions,
    #[command(flatten)]
    steps: StepOptions,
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
    /// The steps between checkpoints; with 0 there are only the timed ones, and one after Ctrl-C
    #[arg(long, value_name = "N", default_value_t = 500, help_heading = "Saving")]
    checkpointing_steps: u64,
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
    #[arg(long, value_name = "N", help_heading = "Ranks")]
    ranks: Option<usize>,
    #[command(flatten, next_help_heading = "Ranks")]
    pub(super) link: Link,
}

#[derive(Args)]
#[command(rename_all = "snake_case", next_help_heading = "Data")]
struct DataOptions {
    /// A folder of pictures, with a .txt caption beside each unless there is one prompt
    #[arg(long, visible_aliases = ["instance_data_dir", "data"], value_name = "DIR", required_unless_present = "video")]
    train_data_dir: Option<PathBuf>,
    /// A folder of frames or a GIF, for Tune-A-Video
    #[arg(long, value_name = "PATH", conflicts_with = "train_data_dir", requires = "instance_prompt")]
    video: Option<PathBuf>,
    /// One prompt for all
    #[arg(long, visible_alias = "prompt", value_name = "TEXT")]
    instance_prompt: Option<String>,
    /// The key of the captions in a metadata.jsonl
    #[arg(long, value_name = "KEY", default_value = "text")]
    caption_column: String,
    /// A side, or WIDTHxHEIGHT [default: the model's own]
    #[arg(long, value_name = "SIZE")]
    resolution: Option<Size>,
    /// Cut pictures around their centre, and not at random
    #[arg(long)]
    center_crop: bool,
    /// Mirror half of them
    #[arg(long)]
    random_flip: bool,
    /// Put each through the VAE only once, cut around its centre
    #[arg(long)]
    cache_latents: bool,
    /// How many frames are used [default: all, up to 24]
    #[arg(long, value_name = "N", requires = "video")]
    n_sample_frames: Option<usize>,
    /// The first of them, from 0
    #[arg(long, value_name = "N", default_value_t = 0)]
    sample_start_idx: usize,
    /// The distance between them
    #[arg(long, value_name = "N", default_value_t = 1)]
    sample_frame_rate: usize,
}

#[derive(Args)]
#[command(
    rename_all = "snake_case",
    next_help_heading = "What trains (by default rank-4 adapters, or Tune-A-Video's own set)"
)]
struct SelectionOptions {
    /// The rank of new adapters
    #[arg(long, value_name = "N")]
    rank: Option<usize>,
    /// Their alpha [default: the rank]
    #[arg(long, value_name = "ALPHA")]
    lora_alpha: Option<f64>,
    /// The UNet's layers that get them [default: to_q,to_k,to_v,to_out.0]
    #[arg(long, value_name = "PATTERNS", value_parser = some_pattern)]
    lora_layers: Vec<String>,
    /// The text encoders' layers that get them [default: q_proj,k_proj,v_proj,out_proj]
    #[arg(long, value_name = "PATTERNS", value_parser = some_pattern)]
    text_lora_layers: Vec<String>,
    /// Train these adapters further, and not new ones
    #[arg(long, value_name = "PATH")]
    lora: Option<PathBuf>,
    /// Train all weights, and not adapters
    #[arg(long)]
    full: bool,
    /// Train the weights that match, such as attn2.to_k,attn2.to_v
    #[arg(long, value_name = "PATTERNS", value_parser = some_pattern)]
    train: Vec<String>,
    /// Put adapters on the text encoders too, or with --full train all of them
    #[arg(long)]
    train_text_encoder: bool,
    /// Leave the UNet out of the adapters or of --full
    #[arg(long)]
    freeze_unet: bool,
    /// Train the embedding of this new token
    #[arg(long, value_name = "TOKEN", requires = "initializer_token")]
    placeholder_token: Option<String>,
    /// The word whose embedding it starts with
    #[arg(long, value_name = "WORD", requires = "placeholder_token")]
    initializer_token: Option<String>,
    /// How many embeddings it stands for
    #[arg(long, value_name = "N", default_value_t = 1)]
    num_vectors: usize,
}

#[derive(Args)]
#[command(rename_all = "snake_case", next_help_heading = "Steps")]
struct StepOptions {
    /// The number of optimizer steps
    #[arg(long, visible_alias = "steps", value_name = "N")]
    max_train_steps: Option<u64>,
    /// Without that, the passes over the data [default: 100, or 500 for a clip]
    #[arg(long, value_name = "N")]
    num_train_epochs: Option<u64>,
    /// The samples of a micro-batch
    #[arg(long, value_name = "N", default_value_t = 1)]
    train_batch_size: usize,
    /// The micro-batches of each rank in a step
    #[arg(long, value_name = "N", default_value_t = 1)]
    gradient_accumulation_steps: usize,
    /// [default: 1e-4 for adapters, 5e-4 for a token alone, 3e-5 for a clip, otherwise 1e-5]
    #[arg(long, value_name = "RATE", allow_negative_numbers = true)]
    learning_rate: Option<f64>,
    /// How it falls after the warm-up
    #[arg(long, value_name = "NAME", default_value = "constant")]
    lr_scheduler: Scheduler,
    /// The steps in which it rises from zero
    #[arg(long, value_name = "N", default_value_t = 0)]
    lr_warmup_steps: u64,
    /// The decay rate of AdamW's first moment
    #[arg(long, value_name = "X", default_value_t = 0.9)]
    adam_beta1: f32,
    /// That of its second
    #[arg(long, value_name = "X", default_value_t = 0.999)]
    adam_beta2: f32,
    /// What is added to the root of the second
    #[arg(long, value_name = "X", default_value = "1e-8")]
    adam_epsilon: f32,
    /// The decoupled weight decay
    #[arg(long, value_name = "X", default_value_t = 0.01)]
    adam_weight_decay: f32,
    /// The most that the gradient's norm may be, or 0 for no limit
    #[arg(long, value_name = "X", default_value_t = 1.0)]
    max_grad_norm: f64,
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

#[derive(Clone, Copy, ValueEnum)]
enum Scheduler {
    #[value(alias = "constant_with_warmup")]
    Constant,
    Linear,
    Cosine,
}

impl Train {
    pub(super) fn fine_tune(self) -> FineTune {
        let (mut tune, steps) =
            (FineTune::new(self.model.source(), self.data.data(), self.output_dir), self.steps);
        (tune.selection, tune.dialects, tune.ranks) =
            (self.selection.selection(), self.lora_format, self.ranks);
        (tune.checkpoint_every, tune.checkpoints_kept) =
            (self.checkpointing_steps, self.checkpoints_total_limit);
        tune.checkpoint_interval = Some(self.checkpointing_minutes).filter(|interval| !interval.is_zero());
        tune.resume = match self.resume_from_checkpoint {
            None => Resume::No,
            Some(name) if name.as_os_str() == "latest" => Resume::Latest,
            Some(folder) => Resume::From(folder),
        };
        (tune.steps, tune.epochs, tune.seed) = (steps.max_train_steps, steps.num_train_epochs, steps.seed);
        (tune.batch_size, tune.accumulation) = (steps.train_batch_size, steps.gradient_accumulation_steps);
        (tune.learning_rate, tune.warm_up, tune.clip_norm) =
            (steps.learning_rate, steps.lr_warmup_steps, steps.max_grad_norm);
        tune.decay = match steps.lr_scheduler {
            Scheduler::Constant => Decay::Constant,
            Scheduler::Linear => Decay::Linear,
            Scheduler::Cosine => Decay::Cosine,
        };
        tune.optimizer = AdamW::new()
            .betas(steps.adam_beta1, steps.adam_beta2)
            .epsilon(steps.adam_epsilon)
            .weight_decay(steps.adam_weight_decay);
        (tune.recompute, tune.precision) = (steps.gradient_checkpointing, steps.mixed_precision);
        tune
    }
}

impl DataOptions {
    fn data(self) -> Data {
        let is_clip = self.video.is_some();
        let mut data = Data::pictures(self.video.or(self.train_data_dir).unwrap_or_default());
        (data.is_clip, data.prompt, data.caption_column) =
            (is_clip, self.instance_prompt, self.caption_column);
        (data.size, data.center_crop, data.random_flip) =
            (self.resolution, self.center_crop, self.random_flip);
        (data.frames, data.first_frame, data.frame_step) =
            (self.n_sample_frames, self.sample_start_idx, self.sample_frame_rate);
        data.cache_latents = self.cache_latents;
        data
    }
}

impl SelectionOptions {
    fn selection(self) -> Selection {
        let mut selection = Selection::default();
        (selection.rank, selection.alpha, selection.adapters) = (self.rank, self.lora_alpha, self.lora);
        (selection.unet_layers, selection.text_layers) =
            (patterns(&self.lora_layers), patterns(&self.text_lora_layers));
        (selection.unet, selection.text_encoders) = (!self.freeze_unet, self.train_text_encoder);
        (selection.full, selection.patterns) = (self.full, patterns(&self.train));
        (selection.token, selection.vectors) =
            (self.placeholder_token.zip(self.initializer_token), self.num_vectors);
        selection
    }
}

fn minutes(text: &str) -> Result<Duration, &'static str> {
    let seconds =
        text.parse::<f64>().ok().and_then(|minutes| Duration::try_from_secs_f64(60.0 * minutes).ok());
    seconds.ok_or("expected a number of minutes, zero or more")
}

/// An empty list, as from a shell variable that is not set, would choose the default in silence.
fn some_pattern(list: &str) -> Result<String, &'static str> {
    if patterns(&[list.to_owned()]).is_empty() {
        Err("expected at least one pattern")
    } else {
        Ok(list.to_owned())
    }
}

/// Splits lists at their commas, except those within `{a,b}`.
fn patterns(lists: &[String]) -> Vec<String> {
    let mut depth = 0;
    let mut separates = |letter: char| {
        depth += i32::from(letter == '{') - i32::from(letter == '}');
        letter == ',' && depth == 0
    };
    lists
        .join(",")
        .split(&mut separates)
        .map(|text| text.trim().to_owned())
        .filter(|text| !text.is_empty())
        .collect()
}

//! The options that name a model.

use std::path::PathBuf;

use clap::{Args, ValueEnum};
use gradzoo_pipelines::ModelSource;

#[derive(Args, Clone)]
#[command(rename_all = "snake_case", next_help_heading = "Model")]
pub(super) struct Model {
    /// A diffusers folder, a single-file checkpoint, a Hugging Face name, or Hallo's download folder
    #[arg(long, visible_alias = "model", value_name = "MODEL")]
    pretrained_model_name_or_path: PathBuf,
    /// The branch, tag or commit of a Hugging Face name
    #[arg(long)]
    revision: Option<String>,
    /// The variant of the weights, such as fp16 [default: the plain ones, if they are there]
    #[arg(long)]
    variant: Option<String>,
    /// For a single file, a diffusers folder with its configs and tokenizers [default: those of the published models]
    #[arg(long, value_name = "DIR")]
    config: Option<PathBuf>,
    /// Take the tokenizer from this folder
    #[arg(long, visible_alias = "tokenizer", value_name = "DIR")]
    tokenizer_name: Option<PathBuf>,
    /// Take the VAE from this folder or file
    #[arg(long, visible_alias = "vae", value_name = "PATH")]
    pretrained_vae_model_name_or_path: Option<PathBuf>,
    /// What the model predicts [default: what its files say]
    #[arg(long, value_name = "TYPE")]
    prediction_type: Option<Prediction>,
    /// Read only the configs, and draw the weights
    #[arg(long)]
    random_weights: bool,
    /// For Hallo, take wav2vec2 from this folder or Hugging Face name
    #[arg(long, value_name = "DIR")]
    wav2vec: Option<PathBuf>,
    /// For Hallo, take the weights from this net.pth, or from the one in this folder
    #[arg(long, visible_alias = "checkpoint", value_name = "PATH")]
    audio_ckpt_dir: Option<PathBuf>,
    /// For Hallo, start from the four .pth files of stage 1 in this folder
    #[arg(long, value_name = "DIR")]
    stage1_ckpt_dir: Option<PathBuf>,
    /// The motion module beside those [default: that of the download folder]
    #[arg(long, value_name = "FILE")]
    mm_path: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Prediction {
    Epsilon,
    #[value(name = "v_prediction", alias = "v")]
    Velocity,
}

impl Model {
    pub(super) fn source(self) -> ModelSource {
        let mut source = ModelSource::new(self.pretrained_model_name_or_path);
        (source.revision, source.variant, source.config) = (self.revision, self.variant, self.config);
        (source.tokenizer, source.vae) = (self.tokenizer_name, self.pretrained_vae_model_name_or_path);
        source.predicts_velocity = self.prediction_type.map(|kind| kind == Prediction::Velocity);
        source.random_weights = self.random_weights;
        (source.wav2vec, source.hallo_weights) = (self.wav2vec, self.audio_ckpt_dir);
        (source.stage_1, source.motion_module) = (self.stage1_ckpt_dir, self.mm_path);
        source
    }
}

//! The options that say what trains.

use std::path::PathBuf;

use clap::Args;
use gradzoo_pipelines::Selection;

#[derive(Args)]
#[command(
    rename_all = "snake_case",
    next_help_heading = "What trains (by default rank-4 adapters, or Tune-A-Video's or Hallo's own set)"
)]
pub(super) struct SelectionOptions {
    /// The rank of new adapters
    #[arg(long, value_name = "N")]
    rank: Option<usize>,
    /// Their alpha [default: the rank]
    #[arg(long, value_name = "ALPHA")]
    lora_alpha: Option<f64>,
    /// Make them DoRA, with a magnitude for each output
    #[arg(long)]
    use_dora: bool,
    /// The UNet's layers that get them [default: to_q,to_k,to_v,to_out.0]
    #[arg(long, value_name = "PATTERNS", value_parser = some_pattern)]
    lora_layers: Vec<String>,
    /// The text encoders' layers that get them [default: q_proj,k_proj,v_proj,out_proj]
    #[arg(long, value_name = "PATTERNS", value_parser = some_pattern)]
    text_lora_layers: Vec<String>,
    /// Train these adapters further, and not new ones
    #[arg(long, value_name = "PATH")]
    lora: Option<PathBuf>,
    /// Train all weights of the UNet, and not adapters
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

impl SelectionOptions {
    pub(super) fn selection(self) -> Selection {
        let mut selection = Selection::default();
        (selection.rank, selection.alpha, selection.adapters) = (self.rank, self.lora_alpha, self.lora);
        (selection.unet_layers, selection.text_layers) =
            (patterns(&self.lora_layers), patterns(&self.text_lora_layers));
        (selection.unet, selection.text_encoders) = (!self.freeze_unet, self.train_text_encoder);
        (selection.full, selection.patterns) = (self.full, patterns(&self.train));
        (selection.token, selection.vectors) =
            (self.placeholder_token.zip(self.initializer_token), self.num_vectors);
        selection.dora = self.use_dora;
        selection
    }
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

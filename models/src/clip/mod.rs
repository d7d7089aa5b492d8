//! The CLIP text encoder.

mod config;
mod dual;
mod layer;

use std::path::Path;

use burn::module::Module;
use burn::tensor::{Device, Int, Tensor};
use gradzoo_checkpointing::Block;
use gradzoo_ops::files::FileError;
use gradzoo_ops::{AnyTensor, Rng};

pub use config::ClipTextConfig;
pub use dual::DualClip;
use layer::Layer;

use crate::input::{ANY, check_shape};
use crate::layers::{Dense, Embedding, Init, LayerNorm, take_rows};
use crate::weights::{self, Format};
use crate::{InputError, Precision, Tokens};

/// A CLIP text encoder. Each layer is a marked block.
#[derive(Module, Debug)]
pub struct ClipText {
    text_model: TextModel,
    text_projection: Option<Dense>,
    #[module(skip)]
    config: ClipTextConfig,
}

#[derive(Module, Debug)]
struct TextModel {
    embeddings: Block<Embeddings>,
    encoder: Encoder,
    final_layer_norm: Block<LayerNorm>,
}

#[derive(Module, Debug)]
struct Embeddings {
    token_embedding: Embedding,
    position_embedding: Embedding,
    /// A table of its own, so that no optimizer can touch the rows of the other tokens.
    added_tokens: Option<Embedding>,
}

#[derive(Module, Debug)]
struct Encoder {
    layers: Vec<Block<Layer>>,
}

/// Older files hold `position_ids`, which only counts from 0. transformers 5 leaves `text_model.` out.
pub(crate) const FORMAT: Format = Format {
    stems: ["model", "pytorch_model"],
    rename: |name| {
        let bare =
            ["embeddings.", "encoder.", "final_layer_norm."].iter().any(|start| name.starts_with(start));
        let name = if bare { format!("text_model.{name}") } else { name.to_owned() };
        (name != "text_model.embeddings.position_ids").then_some(name)
    },
};

impl ClipTextConfig {
    /// Builds the encoder with random weights, which are not allocated until they are used.
    pub fn init(&self, rng: &Rng, device: &Device) -> ClipText {
        let init = &mut Init::new(rng, "text encoder", device);
        let embeddings = Embeddings {
            token_embedding: Embedding::new(init, self.vocabulary, self.width),
            position_embedding: Embedding::new(init, self.positions, self.width),
            added_tokens: None,
        };
        let text_model = TextModel {
            embeddings: Block::probe(embeddings),
            encoder: Encoder {
                layers: (0..self.layers).map(|_| Block::deterministic(Layer::new(init, self))).collect(),
            },
            final_layer_norm: Block::probe(LayerNorm::new(init, self.width).with_epsilon(self.epsilon)),
        };
        let text_projection =
            self.pooling.map(|pooling| Dense::without_bias(init, self.width, pooling.width));
        ClipText { text_model, text_projection, config: self.clone() }
    }
}

impl ClipText {
    /// Loads a folder that has `config.json` and `model.safetensors`. Every tensor must fit.
    pub fn load(folder: &Path, device: &Device) -> Result<Self, FileError> {
        let config = ClipTextConfig::from_file(&folder.join(weights::CONFIG))?;
        FORMAT.load(config.init(&Rng::new(0), device), folder)
    }

    /// Writes a folder that [`load`](Self::load) and transformers read. Merge any adapters first.
    pub fn save(&self, folder: &Path, precision: Precision) -> Result<(), FileError> {
        if self.added_tokens().is_some() {
            return Err(FileError::value(
                folder,
                "added_tokens",
                "none in an encoder that is saved whole",
                "some",
            ));
        }
        FORMAT.save(self, &self.config.json, folder, precision)
    }

    /// Gives the next free ids, from the size of the vocabulary on, the embeddings `rows` `[N, D]`.
    ///
    /// All added rows are one trainable parameter, `text_model.embeddings.added_tokens.weight`.
    pub fn add_tokens(mut self, rows: Tensor<2>) -> Result<Self, InputError> {
        check_shape("embedding", rows.dims(), [ANY, self.config.width])?;
        let mut embeddings = self.text_model.embeddings.inner().clone();
        let table = AnyTensor::from(embeddings.token_embedding.first_rows(1));
        let rows =
            self.added_tokens().into_iter().chain([rows]).map(|rows| {
                AnyTensor::from(rows).constant_on(&table.device()).cast(table.dtype()).into_ranked()
            });
        embeddings.added_tokens = Some(Embedding::of(Tensor::cat(rows.collect(), 0)));
        self.text_model.embeddings = Block::probe(embeddings);
        Ok(self)
    }

    /// Puts the added rows at the end of the token table, whose vocabulary grows by them.
    pub(crate) fn merge_added_tokens(mut self) -> Self {
        let mut embeddings = self.text_model.embeddings.inner().clone();
        let Some(added) = embeddings.added_tokens.take() else { return self };
        let table = AnyTensor::from(embeddings.token_embedding.table()).constant();
        let added = AnyTensor::from(added.table()).constant().cast(table.dtype());
        let table: Tensor<2> = Tensor::cat(vec![table.into_ranked(), added.into_ranked()], 0);
        self.config.vocabulary = table.dims()[0];
        self.config.json = self.config.json.with("vocab_size", self.config.vocabulary);
        embeddings.token_embedding = Embedding::of(table);
        self.text_model.embeddings = Block::probe(embeddings);
        self
    }

    /// The rows that were [added](Self::add_tokens), `[N, D]`.
    pub fn added_tokens(&self) -> Option<Tensor<2>> {
        self.text_model.embeddings.inner().added_tokens.as_ref().map(Embedding::table)
    }

    /// The embeddings of `tokens` `[B, L]`, without those of their positions: `[B, L, D]`.
    pub fn embed(&self, tokens: &Tokens) -> Result<Tensor<3>, InputError> {
        Ok(self.text_model.embeddings.inner().look_up(self.ids(tokens)?))
    }

    /// The start of a new token of this many `vectors`, `[N, D]`: each is the mean embedding of the ids of `words`.
    pub fn token_like(&self, words: &[usize], vectors: usize) -> Result<Tensor<2>, InputError> {
        let mean: Tensor<2> = self.embed(&Tokens::new([words])?)?.mean_dim(1).squeeze_dim(0);
        Ok(mean.repeat_dim(0, vectors))
    }

    fn ids(&self, tokens: &Tokens) -> Result<Tensor<2, Int>, InputError> {
        let added = self.added_tokens().map_or(0, |rows| rows.dims()[0]);
        let device = self.text_model.embeddings.inner().token_embedding.device();
        tokens.to_tensor(self.config.vocabulary + added, self.config.positions, &device)
    }

    /// The architecture.
    pub fn config(&self) -> &ClipTextConfig {
        &self.config
    }

    /// Tokens `[B, L]` to the last layer's states after the final norm, `[B, L, D]`.
    pub fn forward(&self, tokens: &Tokens) -> Result<Tensor<3>, InputError> {
        Ok(self.finish(self.begin(tokens, 0)?, 0))
    }

    /// What SDXL takes from its second encoder for tokens `[B, L]`: the states `[B, L, D]` from before the last
    /// `skipped` layers, and the projection `[B, P]` of the normed state at the end token.
    pub(crate) fn states_and_pooled(
        &self,
        tokens: &Tokens,
        skipped: usize,
    ) -> Result<(Tensor<3>, Tensor<2>), InputError> {
        let of_second = |error: InputError| error.of("input_ids_2");
        let end_token = self.config.pooling.and_then(|pooling| pooling.end_token);
        let ends = tokens.ends(end_token).map_err(of_second)?;
        let states = self.begin(tokens, skipped).map_err(of_second)?;

        let normed: Tensor<2> = self.finish(states.clone(), skipped).flatten(0, 1);
        let rows = ends.into_iter().enumerate().map(|(prompt, end)| prompt * tokens.dims()[1] + end);
        let mut pooled = take_rows(normed, rows);
        if let Some(projection) = &self.text_projection {
            pooled = projection.forward(pooled);
        }
        Ok((states, pooled))
    }

    /// Tokens `[B, L]` to the states `[B, L, D]` before the last `skipped` layers, without a norm.
    fn begin(&self, tokens: &Tokens, skipped: usize) -> Result<Tensor<3>, InputError> {
        let TextModel { embeddings, encoder, .. } = &self.text_model;
        let x = embeddings.call(self.ids(tokens)?, Embeddings::forward);
        Ok(through(&encoder.layers[..self.config.layers - skipped], x))
    }

    /// Takes the states `[B, L, D]` that [`begin`](Self::begin) returned through the skipped layers and the final norm.
    fn finish(&self, x: Tensor<3>, skipped: usize) -> Tensor<3> {
        let x = through(&self.text_model.encoder.layers[self.config.layers - skipped..], x);
        self.text_model.final_layer_norm.call(x, LayerNorm::forward)
    }
}

/// `[B, L, D]` to the same.
fn through(layers: &[Block<Layer>], x: Tensor<3>) -> Tensor<3> {
    layers.iter().fold(x, |x, layer| layer.call(x, Layer::forward))
}

impl Embeddings {
    /// `[B, L]` to `[B, L, D]`.
    fn forward(&self, ids: Tensor<2, Int>) -> Tensor<3> {
        let positions = self.position_embedding.first_rows(ids.dims()[1]);
        self.look_up(ids) + positions
    }

    /// `[B, L]` to `[B, L, D]`. Ids past the vocabulary are those of added tokens.
    fn look_up(&self, ids: Tensor<2, Int>) -> Tensor<3> {
        let Some(added) = &self.added_tokens else {
            return self.token_embedding.forward(ids);
        };
        let first_added = self.token_embedding.table().dims()[0] as i64;
        let known = self.token_embedding.forward(ids.clone().clamp_max(first_added - 1));
        let is_added =
            ids.clone().greater_equal_elem(first_added).unsqueeze_dim::<3>(2).expand(known.shape());
        known.mask_where(is_added, added.forward((ids - first_added).clamp_min(0)))
    }
}

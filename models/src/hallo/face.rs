//! The two small components that describe the face: whose it is, and where.

use burn::module::Module;
use burn::tensor::Tensor;
use burn::tensor::activation::silu;
use gradzoo_ops::files::{FileError, JsonFile};
use serde_json::json;

use crate::layers::{Conv, Dense, Init, LayerNorm, repeat_rows};
use crate::settings::{MAX_WIDTH, count};

const MAX_LOCATOR_LEVELS: usize = 6;

#[derive(Clone, Debug)]
pub(super) struct ImageProjectionConfig {
    pub(super) json: JsonFile,
    pub(super) embedding_width: usize,
    tokens: usize,
    pub(super) width: usize,
}

/// Turns a face embedding into the tokens that both UNets attend to.
#[derive(Module, Debug)]
pub(super) struct ImageProjection {
    proj: Dense,
    norm: LayerNorm,
    tokens: usize,
}

impl ImageProjectionConfig {
    pub(super) fn parse(json: JsonFile) -> Result<Self, FileError> {
        json.only("_class_name", &[json!("ImageProjModel")])?;
        Ok(Self {
            embedding_width: count(&json, "clip_embeddings_dim", None, MAX_WIDTH)?,
            tokens: count(&json, "clip_extra_context_tokens", None, MAX_WIDTH)?,
            width: count(&json, "cross_attention_dim", None, MAX_WIDTH)?,
            json,
        })
    }

    pub(super) fn init(&self, init: &mut Init) -> ImageProjection {
        let proj = Dense::new(init, self.embedding_width, self.tokens * self.width);
        ImageProjection { proj, norm: LayerNorm::new(init, self.width), tokens: self.tokens }
    }
}

impl ImageProjection {
    /// `[B, clip_embeddings_dim]` to `[B, L, D]`.
    pub(super) fn forward(&self, face_emb: Tensor<2>) -> Tensor<3> {
        let x = self.proj.forward(face_emb);
        let [batch, joined] = x.dims();
        self.norm.forward(x.reshape([batch, self.tokens, joined / self.tokens]))
    }
}

#[derive(Clone, Debug)]
pub(super) struct FaceLocatorConfig {
    pub(super) json: JsonFile,
    pub(super) in_channels: usize,
    widths: Vec<usize>,
    pub(super) out_channels: usize,
}

/// Brings the picture of the face's region down to the latent's size.
#[derive(Module, Debug)]
pub(super) struct FaceLocator {
    conv_in: Conv,
    blocks: Vec<Conv>,
    conv_out: Conv,
}

impl FaceLocatorConfig {
    pub(super) fn parse(json: JsonFile) -> Result<Self, FileError> {
        json.only("_class_name", &[json!("FaceLocator")])?;
        let expected = format!("1 to {MAX_LOCATOR_LEVELS} widths from 1 to {MAX_WIDTH}");
        let widths: Vec<usize> = json.require("block_out_channels", &expected)?;
        let fits = widths.iter().all(|width| (1..=MAX_WIDTH).contains(width));
        if !(fits && (1..=MAX_LOCATOR_LEVELS).contains(&widths.len())) {
            return Err(json.refuse("block_out_channels", expected));
        }
        Ok(Self {
            in_channels: count(&json, "conditioning_channels", Some(3), MAX_WIDTH)?,
            widths,
            out_channels: count(&json, "conditioning_embedding_channels", None, MAX_WIDTH)?,
            json,
        })
    }

    /// The pixels of the picture along one of the latent.
    pub(super) fn scale(&self) -> usize {
        1 << (self.widths.len() - 1)
    }

    pub(super) fn init(&self, init: &mut Init) -> FaceLocator {
        let conv_in = Conv::new(init, self.in_channels, self.widths[0], 3);
        let halve = |pair: &[usize]| {
            [Conv::new(init, pair[0], pair[0], 3), Conv::new(init, pair[0], pair[1], 3).with_stride(2)]
        };
        let blocks = self.widths.windows(2).flat_map(halve).collect();
        let conv_out = Conv::new(init, self.widths[self.widths.len() - 1], self.out_channels, 3).zeroed();
        FaceLocator { conv_in, blocks, conv_out }
    }
}

impl FaceLocator {
    /// `[B, 3, 8 * H, 8 * W]` to `[B * frames, C, H, W]`. The region is the same in all frames, so it runs once.
    pub(super) fn forward(&self, (face_region, frames): (Tensor<4>, usize)) -> Tensor<4> {
        let x = [&self.conv_in]
            .into_iter()
            .chain(&self.blocks)
            .fold(face_region, |x, conv| silu(conv.forward(x)));
        repeat_rows(self.conv_out.forward(x), frames)
    }
}

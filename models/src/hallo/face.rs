//! The two small components that describe the face: whose it is, and where.

use burn::module::Module;
use burn::tensor::Tensor;
use gradzoo_ops::files::{FileError, JsonFile};
use gradzoo_ops::nn::silu;
use serde::Deserialize;
use serde_json::json;

use crate::layers::{Conv, Dense, Init, LayerNorm, repeat_rows};
use crate::settings::{Width, Widths};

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

#[derive(Deserialize)]
struct ImageProjectionKeys {
    clip_embeddings_dim: Width,
    clip_extra_context_tokens: Width,
    cross_attention_dim: Width,
}

impl ImageProjectionConfig {
    pub(super) fn parse(json: JsonFile) -> Result<Self, FileError> {
        json.only("_class_name", &[json!("ImageProjModel")])?;
        let keys: ImageProjectionKeys = json.parse()?;
        Ok(Self {
            embedding_width: keys.clip_embeddings_dim.0,
            tokens: keys.clip_extra_context_tokens.0,
            width: keys.cross_attention_dim.0,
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
    pub(super) widths: Vec<usize>,
    pub(super) out_channels: usize,
}

/// Brings the picture of the face's region down to the latent's size.
#[derive(Module, Debug)]
pub(super) struct FaceLocator {
    conv_in: Conv,
    blocks: Vec<Conv>,
    conv_out: Conv,
}

#[derive(Deserialize)]
struct FaceLocatorKeys {
    #[serde(default = "Width::of::<3>")]
    conditioning_channels: Width,
    block_out_channels: Widths<MAX_LOCATOR_LEVELS>,
    conditioning_embedding_channels: Width,
}

impl FaceLocatorConfig {
    pub(super) fn parse(json: JsonFile) -> Result<Self, FileError> {
        json.only("_class_name", &[json!("FaceLocator")])?;
        let keys: FaceLocatorKeys = json.parse()?;
        Ok(Self {
            in_channels: keys.conditioning_channels.0,
            widths: keys.block_out_channels.0,
            out_channels: keys.conditioning_embedding_channels.0,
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

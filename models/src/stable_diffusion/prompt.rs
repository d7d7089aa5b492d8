//! A prompt, as tokens or already encoded.

use burn::tensor::Tensor;

use crate::{Context, Tokens};

/// What a sample shows: [`Tokens`], or a [`Context`] or the states `[B, L, D]` if they are at hand.
#[derive(Clone, Debug)]
pub struct Prompt(pub(super) Source);

#[derive(Clone, Debug)]
pub(super) enum Source {
    Tokens(Tokens),
    Sdxl(Tokens, Tokens, Vec<[f32; 6]>),
    Encoded(Box<Context>),
}

impl Prompt {
    /// The tokens of SDXL's two encoders, and each sample's [time ids](Context::with_added).
    pub fn sdxl(tokens: Tokens, tokens_2: Tokens, time_ids: &[[f32; 6]]) -> Self {
        Self(Source::Sdxl(tokens, tokens_2, time_ids.to_vec()))
    }
}

impl From<Tokens> for Prompt {
    fn from(tokens: Tokens) -> Self {
        Self(Source::Tokens(tokens))
    }
}

impl From<Context> for Prompt {
    fn from(context: Context) -> Self {
        Self(Source::Encoded(Box::new(context)))
    }
}

impl From<Tensor<3>> for Prompt {
    fn from(states: Tensor<3>) -> Self {
        Context::from(states).into()
    }
}

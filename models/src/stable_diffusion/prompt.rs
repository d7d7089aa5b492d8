//! A prompt, as tokens or already encoded.

use burn::tensor::Tensor;

use crate::{Context, Tokens};

/// What a sample shows: [`Tokens`], or a [`Context`] or the states `[B, L, D]` if they are at hand.
#[derive(Clone, Debug)]
pub struct Prompt(pub(super) Source);

#[derive(Clone, Debug)]
pub(super) enum Source {
    Tokens { tokens: Vec<Tokens>, time_ids: Vec<Vec<f32>> },
    Encoded(Box<Context>),
}

impl Prompt {
    /// The tokens of each text encoder, and each sample's [time ids](Context::with_added) if the UNet takes any.
    pub fn new(tokens: Vec<Tokens>, time_ids: Vec<Vec<f32>>) -> Self {
        Self(Source::Tokens { tokens, time_ids })
    }

    /// The same for SDXL's two encoders and six time ids.
    pub fn sdxl(tokens: Tokens, tokens_2: Tokens, time_ids: &[[f32; 6]]) -> Self {
        Self::new(vec![tokens, tokens_2], time_ids.iter().map(|ids| ids.to_vec()).collect())
    }
}

impl From<Tokens> for Prompt {
    fn from(tokens: Tokens) -> Self {
        Self::new(vec![tokens], Vec::new())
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

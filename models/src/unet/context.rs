//! What a UNet is conditioned on.

use burn::tensor::Tensor;

use super::config::TIME_IDS;

/// An encoded prompt: the states `[B, L, D]` that the UNet attends to, and for SDXL its added conditioning.
#[derive(Clone, Debug)]
pub struct Context {
    pub(super) states: Tensor<3>,
    pub(super) added: Option<(Tensor<2>, Vec<[f32; TIME_IDS]>)>,
}

impl From<Tensor<3>> for Context {
    fn from(states: Tensor<3>) -> Self {
        Self { states, added: None }
    }
}

impl Context {
    /// Adds SDXL's pooled text vector `[B, D]`, and each sample's time ids: the original height and width, the top
    /// and left of the crop, and the target height and width, in pixels.
    pub fn with_added(self, text_embeds: Tensor<2>, time_ids: &[[f32; 6]]) -> Self {
        Self { added: Some((text_embeds, time_ids.to_vec())), ..self }
    }

    /// The states.
    pub fn states(&self) -> &Tensor<3> {
        &self.states
    }

    /// The pooled text vector, if there is one.
    pub fn text_embeds(&self) -> Option<&Tensor<2>> {
        self.added.as_ref().map(|(text_embeds, _)| text_embeds)
    }
}

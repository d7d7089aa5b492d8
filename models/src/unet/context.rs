//! What a UNet is conditioned on.

use burn::tensor::Tensor;

/// An encoded prompt: the states `[B, L, D]` that the UNet attends to, and for SDXL its added conditioning.
#[derive(Clone, Debug)]
pub struct Context {
    pub(super) states: Tensor<3>,
    pub(super) added: Option<Pooled>,
}

#[derive(Clone, Debug)]
pub(super) struct Pooled {
    /// `[B, D]`.
    pub(super) text_embeds: Tensor<2>,
    pub(super) time_ids: Vec<Vec<f32>>,
}

impl From<Tensor<3>> for Context {
    fn from(states: Tensor<3>) -> Self {
        Self { states, added: None }
    }
}

impl Context {
    /// Adds SDXL's pooled text vector `[B, D]`, and each sample's time ids: the original height and width, the top
    /// and left of the crop, and the target height and width, in pixels. A model with five has an aesthetic score in
    /// the place of the last two.
    pub fn with_added(self, text_embeds: Tensor<2>, time_ids: &[impl AsRef<[f32]>]) -> Self {
        let time_ids = time_ids.iter().map(|ids| ids.as_ref().to_vec()).collect();
        Self { added: Some(Pooled { text_embeds, time_ids }), ..self }
    }

    /// One batch of its samples and then those of `other`, which is a prompt for the same model.
    pub fn followed_by(self, other: Self) -> Self {
        let added = self.added.zip(other.added).map(|(first, second)| Pooled {
            text_embeds: Tensor::cat(vec![first.text_embeds, second.text_embeds], 0),
            time_ids: [first.time_ids, second.time_ids].concat(),
        });
        Self { states: Tensor::cat(vec![self.states, other.states], 0), added }
    }

    /// The states, `[B, L, D]`.
    pub fn states(&self) -> &Tensor<3> {
        &self.states
    }

    /// The pooled text vector `[B, D]`, if there is one.
    pub fn text_embeds(&self) -> Option<&Tensor<2>> {
        self.added.as_ref().map(|added| &added.text_embeds)
    }
}

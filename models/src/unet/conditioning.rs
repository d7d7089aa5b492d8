//! The time and the prompt, as the layers take them.

use burn::tensor::Tensor;
use gradzoo_checkpointing::Tensors;
use gradzoo_ops::AnyTensor;

/// What every stage is given.
#[derive(Clone)]
pub(crate) struct Conditioning {
    /// `[B * F, T]`.
    pub(crate) time: Tensor<2>,
    /// `[B * F, L, D]`.
    pub(crate) context: Tensor<3>,
    pub(crate) frames: usize,
    /// How many frames a resnet's norms span.
    pub(crate) norm_frames: usize,
}

impl Tensors for Conditioning {
    fn map_floats(self, replace: &mut dyn FnMut(AnyTensor) -> AnyTensor) -> Self {
        let (time, context) = (self.time, self.context).map_floats(replace);
        Self { time, context, ..self }
    }
}

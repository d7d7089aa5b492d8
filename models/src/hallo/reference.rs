//! The reference UNet: a plain one without output layers, which is run for what goes into its self-attentions.

use burn::tensor::Tensor;
use gradzoo_checkpointing::Tensors;
use gradzoo_ops::AnyTensor;

use crate::unet::{Cargo, Conditioning, PlainStage, Resnet, Spatial, SpatialInput};
use crate::{InputError, Unet};

/// One entry `[B * R, H * W, C]` for each spatial transformer, in the order in which they run. A clip has `R` rows:
/// its reference image, then its motion frames.
#[derive(Clone, Default)]
pub(super) struct Bank(pub(super) Vec<Tensor<3>>);

impl Bank {
    /// Of `images` `[B * R, C, H, W]`, with one row of `context` `[B * R, L, D]` each.
    pub(super) fn of(reference: &Unet, images: Tensor<4>, context: Tensor<3>) -> Result<Self, InputError> {
        let timesteps = vec![0.0; images.dims()[0]];
        let (_, bank) = reference.run(images, None, &timesteps, context.into(), Self::default())?;
        Ok(bank)
    }
}

impl Cargo<PlainStage> for Bank {
    /// `[B * F, C, H, W]` to `[B * F, C', H, W]`.
    fn layer(
        &mut self,
        stage: &PlainStage,
        index: usize,
        x: Tensor<4>,
        conditioning: &Conditioning,
    ) -> Tensor<4> {
        let x = Resnet::call(&stage.resnets[index], x, conditioning);
        let Some(spatial) = stage.attentions.get(index) else {
            return x;
        };
        let (x, entries) = spatial.call(SpatialInput::new(x, conditioning), Spatial::forward_with_tokens);
        self.0.extend(entries);
        x
    }
}

impl Tensors for Bank {
    fn map_floats(self, replace: &mut dyn FnMut(AnyTensor) -> AnyTensor) -> Self {
        Self(self.0.map_floats(replace))
    }
}

//! SDXL's two text encoders.

use burn::module::Module;
use burn::tensor::{Device, Tensor};
use gradzoo_ops::files::FileError;

use super::ClipText;
use crate::input::check_shape;
use crate::{InputError, ModelFolder, Tokens};

/// SDXL's two text encoders as one module. Parameter names begin with `text_encoder.` and `text_encoder_2.`.
///
/// ```
/// use burn::prelude::*;
/// use gradzoo_models::{DualClip, ModelFolder, Tokens};
///
/// # let path = std::path::Path::new("../fixtures/sdxl");
/// let clip = DualClip::load(&ModelFolder::open(path)?, &Device::flex())?;
/// // The first tokenizer pads with the end token, and the second with 0.
/// let (first, second) = (Tokens::new([[98, 7, 99, 99]])?, Tokens::new([[98, 7, 99, 0]])?);
/// let (states, pooled) = clip.forward(&first, &second)?;
/// assert_eq!((states.dims(), pooled.dims()), ([1, 4, 8 + 12], [1, 10]));
///
/// // Leave these out of an optimizer: no loss can reach them.
/// assert_eq!(
///     clip.unreachable(),
///     ["text_encoder.text_model.encoder.layers.2", "text_encoder.text_model.final_layer_norm"],
/// );
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Module, Debug)]
pub struct DualClip {
    pub(crate) text_encoder: ClipText,
    pub(crate) text_encoder_2: ClipText,
    pub(crate) skipped_layers: usize,
}

impl DualClip {
    /// SDXL takes the states of the second-to-last layer.
    pub(crate) const SKIPPED_LAYERS: usize = 1;

    /// Joins two encoders. The second must have a projection, and the first none.
    pub fn new(text_encoder: ClipText, text_encoder_2: ClipText) -> Result<Self, FileError> {
        text_encoder.config.expect_projection(false)?;
        text_encoder_2.config.expect_projection(true)?;
        Ok(Self { text_encoder, text_encoder_2, skipped_layers: Self::SKIPPED_LAYERS })
    }

    /// Loads the components `text_encoder` and `text_encoder_2` of a folder.
    pub fn load(folder: &ModelFolder, device: &Device) -> Result<Self, FileError> {
        let load = |name| ClipText::load(&folder.required(name)?, device);
        Self::new(load("text_encoder")?, load("text_encoder_2")?)
    }

    /// Takes the states from before the last `layers` layers of each encoder. The default is 1.
    pub fn skip_layers(self, layers: usize) -> Result<Self, InputError> {
        let most = self.text_encoder.config.layers.min(self.text_encoder_2.config.layers);
        if layers > most {
            return Err(InputError::new(
                "layers",
                format!("at most the {most} that both encoders have"),
                layers,
            ));
        }
        Ok(Self { skipped_layers: layers, ..self })
    }

    /// The paths of the modules that neither output depends on: the first encoder's skipped layers and final norm.
    ///
    /// Those of the second encoder lead to the pooled vector.
    pub fn unreachable(&self) -> Vec<String> {
        let layers = self.text_encoder.config.layers;
        let skipped = (layers - self.skipped_layers..layers).map(|layer| format!("encoder.layers.{layer}"));
        skipped
            .chain(["final_layer_norm".to_owned()])
            .map(|path| format!("text_encoder.text_model.{path}"))
            .collect()
    }

    /// The tokens `[B, L]` of each encoder to the joined states `[B, L, D1 + D2]` and the pooled vector `[B, D]`.
    ///
    /// The states have no final norm. The pooled vector projects the second encoder's normed state at the end token.
    pub fn forward(&self, tokens: &Tokens, tokens_2: &Tokens) -> Result<(Tensor<3>, Tensor<2>), InputError> {
        check_shape("input_ids_2", tokens_2.dims(), tokens.dims())?;
        let first = self.text_encoder.begin(tokens, self.skipped_layers)?;
        let (second, pooled) = self.text_encoder_2.states_and_pooled(tokens_2, self.skipped_layers)?;
        Ok((Tensor::cat(vec![first, second], 2), pooled))
    }
}

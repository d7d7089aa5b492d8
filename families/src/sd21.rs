//! Stable Diffusion 2.x, whose transformers project with linear layers.

use gradzoo_models::StableDiffusionConfig;

use crate::diffusion::Diffusion;
use crate::family::Fit;
use crate::sd15::{SD15, is_plain};

pub(crate) const SD21: Diffusion = Diffusion {
    name: "sd21",
    real: StableDiffusionConfig::sd21,
    tiny: StableDiffusionConfig::sd21_tiny,
    fit: |unet| if is_plain(unet) && unet.uses_linear_projection() { Fit::Own } else { Fit::Foreign },
    prediction_varies: true,
    ..SD15
};

//! Stable Diffusion 1.x.

use gradzoo_models::{NoiseSchedule, StableDiffusionConfig, UnetConfig};
use serde_json::{Value, json};

use crate::diffusion::Diffusion;
use crate::family::Fit;

pub(crate) const SD15: Diffusion = Diffusion {
    name: "sd15",
    real: StableDiffusionConfig::sd15,
    tiny: StableDiffusionConfig::sd15_tiny,
    fit: |unet| if is_plain(unet) && !unet.uses_linear_projection() { Fit::Own } else { Fit::Foreign },
    is_video: false,
    trainable: &["*"],
    timestep_share: 1.0,
    prediction_varies: false,
    for_sampling: NoiseSchedule::as_stable_diffusion_has_it,
    time_ids: |_, _| Vec::new(),
    model_index,
};

/// Whether it is an image UNet that takes nothing but a timestep and a context.
pub(crate) fn is_plain(unet: &UnetConfig) -> bool {
    !unet.is_inflated() && unet.time_ids() == 0
}

pub(crate) fn model_index() -> Value {
    json!({
        "_class_name": "StableDiffusionPipeline", "unet": ["diffusers", "UNet2DConditionModel"],
        "safety_checker": [null, null], "feature_extractor": [null, null], "requires_safety_checker": false,
    })
}

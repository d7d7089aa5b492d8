//! The base model of SDXL, which is told how each image was cut to its size.

use gradzoo_models::StableDiffusionConfig;
use serde_json::json;

use crate::diffusion::Diffusion;
use crate::family::Fit;

pub(crate) const SDXL: Diffusion = Diffusion {
    name: "sdxl",
    real: StableDiffusionConfig::sdxl,
    tiny: StableDiffusionConfig::sdxl_tiny,
    fit: |unet| if unet.time_ids() == 6 { Fit::Own } else { Fit::Foreign },
    is_video: false,
    trainable: &["*"],
    timestep_share: 1.0,
    prediction_varies: false,
    for_sampling: Clone::clone,
    time_ids: |framing, _| [framing.original, framing.crop, framing.target].concat(),
    model_index: || {
        json!({
            "_class_name": "StableDiffusionXLPipeline", "unet": ["diffusers", "UNet2DConditionModel"],
            "force_zeros_for_empty_prompt": true,
        })
    },
};

//! SDXL's refiner, which takes over from the base model when little noise is left.

use gradzoo_models::StableDiffusionConfig;
use serde_json::json;

use crate::diffusion::{Diffusion, Framing, Guidance};
use crate::family::Fit;

pub(crate) const SDXL_REFINER: Diffusion = Diffusion {
    name: "sdxl-refiner",
    real: StableDiffusionConfig::sdxl_refiner,
    tiny: StableDiffusionConfig::sdxl_refiner_tiny,
    fit: |unet| if unet.time_ids() == 5 { Fit::Own } else { Fit::Foreign },
    is_video: false,
    trainable: &["*"],
    // The published model has learnt the first 200 of its 1,000 timesteps.
    timestep_share: 0.2,
    prediction_varies: false,
    for_sampling: Clone::clone,
    time_ids,
    model_index: || {
        json!({
            "_class_name": "StableDiffusionXLImg2ImgPipeline", "unet": ["diffusers", "UNet2DConditionModel"],
            "force_zeros_for_empty_prompt": false, "requires_aesthetics_score": true,
        })
    },
};

/// The aesthetic scores are diffusers' defaults.
fn time_ids(framing: &Framing, guidance: Guidance) -> Vec<f32> {
    let score = match guidance {
        Guidance::Toward => 6.0,
        Guidance::Away => 2.5,
    };
    [&framing.original[..], &framing.crop, &[score]].concat()
}

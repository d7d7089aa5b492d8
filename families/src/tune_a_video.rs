//! Tune-A-Video: Stable Diffusion with an inflated UNet.

use gradzoo_models::{StableDiffusion, StableDiffusionConfig, UnetConfig};
use serde_json::{Value, json};

use crate::diffusion::Diffusion;
use crate::family::Fit;
use crate::sd15::{self, SD15, is_plain};

/// The family that an image model joins when it is trained on a clip.
pub const TUNE_A_VIDEO: Diffusion = Diffusion {
    name: "tune-a-video",
    real: StableDiffusionConfig::tune_a_video,
    tiny: StableDiffusionConfig::tune_a_video_tiny,
    fit,
    is_video: true,
    trainable: &StableDiffusion::TUNE_A_VIDEO_TRAINABLE,
    model_index,
    ..SD15
};

fn fit(unet: &UnetConfig) -> Fit {
    if unet.is_inflated() {
        Fit::Own
    } else if is_plain(unet) {
        Fit::Convertible
    } else {
        Fit::Foreign
    }
}

fn model_index() -> Value {
    let mut index = sd15::model_index();
    index["_class_name"] = json!("TuneAVideoPipeline");
    index["unet"] = json!(["models", "UNet3DConditionModel"]);
    index
}

//! diffusers' training scripts, and the defaults in which they differ from each other.

use std::path::Path;

use gradzoo_pipelines::{Interpolation, Interval, Property};

/// What an option is if it is not given. `None` leaves the choice to [`FineTune`](gradzoo_pipelines::FineTune).
#[derive(Clone, Copy)]
pub(super) struct Defaults {
    /// Whether all weights train, and not adapters.
    pub(super) is_full: bool,
    pub(super) learning_rate: Option<f64>,
    /// Zero stands for the UNet's.
    pub(super) text_encoder_rate: Option<f64>,
    pub(super) weight_decay: f32,
    pub(super) text_encoder_decay: Option<f32>,
    pub(super) clip_norm: f64,
    pub(super) batch_size: usize,
    pub(super) epochs: Option<u64>,
    pub(super) repeats: usize,
    pub(super) flips: bool,
    pub(super) interpolation: Interpolation,
    pub(super) property: Option<Property>,
    /// Whether a `--caption_column` goes before the `--instance_prompt`.
    pub(super) prefers_captions: bool,
    pub(super) interval: Interval,
}

/// Without a script's name.
pub(super) const OURS: Defaults = Defaults {
    is_full: false,
    learning_rate: None,
    text_encoder_rate: None,
    weight_decay: 0.01,
    text_encoder_decay: None,
    clip_norm: 1.0,
    batch_size: 1,
    epochs: None,
    repeats: 1,
    flips: false,
    interpolation: Interpolation::Lanczos,
    property: None,
    prefers_captions: false,
    interval: Interval::Steps(100),
};
/// The same if a new token is all that trains.
pub(super) const TOKEN: Defaults = Defaults { clip_norm: 0.0, repeats: 100, flips: true, ..OURS };
/// The same for Hallo.
pub(super) const HALLO: Defaults = Defaults { interpolation: Interpolation::Bilinear, ..OURS };

const DREAMBOOTH: Defaults =
    Defaults { batch_size: 4, epochs: Some(1), interval: Interval::Epochs(50), ..OURS };
const TEXT_TO_IMAGE: Defaults = Defaults {
    learning_rate: Some(1e-4),
    text_encoder_rate: Some(0.0),
    batch_size: 16,
    interval: Interval::Epochs(1),
    ..OURS
};
const INVERSION: Defaults = Defaults {
    learning_rate: Some(1e-4),
    batch_size: 16,
    interpolation: Interpolation::Bicubic,
    property: Some(Property::Object),
    ..TOKEN
};

const SCRIPTS: [(&str, Defaults); 9] = [
    (
        "train_dreambooth",
        Defaults {
            is_full: true,
            learning_rate: Some(5e-6),
            interpolation: Interpolation::Bilinear,
            interval: Interval::Steps(100),
            ..DREAMBOOTH
        },
    ),
    ("train_dreambooth_lora", Defaults { learning_rate: Some(5e-4), ..DREAMBOOTH }),
    (
        "train_dreambooth_lora_sdxl",
        Defaults {
            learning_rate: Some(1e-4),
            weight_decay: 1e-4,
            text_encoder_decay: Some(1e-3),
            prefers_captions: true,
            ..DREAMBOOTH
        },
    ),
    ("train_text_to_image", Defaults { is_full: true, interval: Interval::Epochs(5), ..TEXT_TO_IMAGE }),
    ("train_text_to_image_lora", TEXT_TO_IMAGE),
    ("train_text_to_image_sdxl", Defaults { is_full: true, ..TEXT_TO_IMAGE }),
    ("train_text_to_image_lora_sdxl", TEXT_TO_IMAGE),
    ("textual_inversion", INVERSION),
    ("textual_inversion_sdxl", INVERSION),
];

/// Those of the script at this `path`, which need not exist. One for Flax counts as its twin for PyTorch.
pub(super) fn defaults_of(path: &str) -> Result<Defaults, String> {
    let stem = Path::new(path).file_stem().unwrap_or_default().to_string_lossy();
    let found = SCRIPTS.iter().find(|(name, _)| *name == stem.trim_end_matches("_flax"));
    let names = || SCRIPTS.map(|(name, _)| format!("{name}.py")).join(", ");
    found.map(|(_, defaults)| *defaults).ok_or_else(|| format!("expected an option, or one of {}", names()))
}

//! The techniques of `train` that change its step. Each has cells of its own, outside the default matrix.

use gradzoo_conformance::{AdamW, Adapters, BatchRequest, Checker, Prodigy, ema_decay};
use gradzoo_families::{BatchShape, PromptedClips};
use gradzoo_lora::Lora;

use crate::ZooError;

/// What stands between a family and a technique in the id of a cell.
pub(crate) const JOINER: char = '+';

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Extra {
    Buckets,
    MinSnr,
    NoiseOffset,
    Prior,
    Prodigy,
    SmallAdam,
    TextRate,
    LoraDropout,
    Ema,
    Dora,
}

const NAMES: [(&str, Extra); 10] = [
    ("buckets", Extra::Buckets),
    ("min-snr", Extra::MinSnr),
    ("noise-offset", Extra::NoiseOffset),
    ("prior", Extra::Prior),
    ("prodigy", Extra::Prodigy),
    ("adam-8bit", Extra::SmallAdam),
    ("text-rate", Extra::TextRate),
    ("lora-dropout", Extra::LoraDropout),
    ("ema", Extra::Ema),
    ("dora", Extra::Dora),
];

/// The names that [`Suite::with`](crate::Suite::with) takes.
pub fn techniques() -> Vec<&'static str> {
    NAMES.map(|(name, _)| name).into()
}

impl Extra {
    pub(crate) fn named(name: &str) -> Result<Self, ZooError> {
        let unknown = || {
            ZooError::option(
                "with",
                format!("all, or some of {}", techniques().join(", ")),
                format!("`{name}`"),
            )
        };
        NAMES.iter().find(|(own, _)| *own == name).map(|(_, extra)| *extra).ok_or_else(unknown)
    }

    /// The family and the technique in the first part of a cell's id.
    pub(crate) fn split(name: &str) -> Result<(&str, Option<Self>), ZooError> {
        match name.split_once(JOINER) {
            Some((family, extra)) => Ok((family, Some(Self::named(extra)?))),
            None => Ok((name, None)),
        }
    }

    /// Whether it changes a cell with these `adapters`.
    pub(crate) fn applies_to(self, adapters: Adapters) -> bool {
        match self {
            Self::Dora | Self::LoraDropout => {
                matches!(adapters, Adapters::Unet | Adapters::Text | Adapters::Both)
            }
            Self::TextRate => adapters == Adapters::Both,
            _ => true,
        }
    }

    pub(crate) fn in_checker(self, checker: Checker) -> Checker {
        match self {
            Self::Prodigy => checker.optimizer(Prodigy::new()).learning_rate(1.0),
            Self::SmallAdam => checker.optimizer(AdamW::new().in_8_bits()),
            // The ratio of the two rates in diffusers' script for SDXL.
            Self::TextRate => checker.group("^text_encoder*", 0.05, Some(1e-3)),
            Self::Ema => checker.ema(ema_decay),
            _ => checker,
        }
    }

    pub(crate) fn in_lora(self, lora: Lora) -> Lora {
        if self == Self::Dora { lora.dora() } else { lora }
    }

    /// With buckets, a micro-batch is square, wide or tall.
    pub(crate) fn in_shape(self, mut shape: BatchShape, request: &mut BatchRequest) -> BatchShape {
        if self == Self::Buckets {
            let [.., height, width] = &mut shape.latents;
            match request.rng().fork("bucket").below(3) {
                0 => *height += *height / 2,
                1 => *width += *width / 2,
                _ => {}
            }
        }
        shape
    }

    pub(crate) fn in_clips(self, mut clips: PromptedClips, request: &mut BatchRequest) -> PromptedClips {
        match self {
            Self::MinSnr => clips.options.snr_gamma = Some(5.0),
            Self::NoiseOffset => (clips.options.noise_offset, clips.options.input_perturbation) = (0.1, 0.1),
            Self::LoraDropout => clips.lora_dropout = 0.1,
            // A micro-batch is of the subjects or of the class.
            Self::Prior => {
                let [subjects, class] = PromptedClips::with_prior(clips.clone(), clips, 0.3);
                return if request.rng().fork("class").below(2) == 0 { subjects } else { class };
            }
            _ => {}
        }
        clips
    }
}

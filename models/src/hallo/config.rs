//! The configs of Hallo's five components, and that they fit together.

use burn::tensor::Device;
use gradzoo_checkpointing::Block;
use gradzoo_ops::Rng;
use gradzoo_ops::files::{FileError, JsonFile};
use serde_json::{Value, json};

use super::face::{FaceLocatorConfig, ImageProjectionConfig};
use super::files::{COMPONENTS, checkpoint_in};
use super::{AudioProjectionConfig, Hallo};
use crate::layers::Init;
use crate::settings::preset;
use crate::unet::{HalloLayers, Role};
use crate::weights::CONFIG;
use crate::{ModelFolder, NoiseSchedule, UnetConfig};

/// The architecture of Hallo's second stage.
#[derive(Clone, Debug)]
pub struct HalloConfig {
    pub(super) reference: UnetConfig,
    pub(super) denoiser: UnetConfig,
    pub(super) locator: FaceLocatorConfig,
    pub(super) image: ImageProjectionConfig,
    pub(super) audio: AudioProjectionConfig,
    pub(super) schedule: NoiseSchedule,
}

impl HalloConfig {
    /// Whether the folder is Hallo's: it has one of its components, or a `net.pth`.
    pub fn describes(folder: &ModelFolder) -> bool {
        has_components(folder) || checkpoint_in(folder).is_some()
    }

    /// Reads the configs of the five components. A folder with a `net.pth` and no component has the published ones.
    pub fn from_folder(folder: &ModelFolder) -> Result<Self, FileError> {
        let schedule = NoiseSchedule::from_folder(folder)?.unwrap_or_else(NoiseSchedule::zero_snr);
        if !has_components(folder) && checkpoint_in(folder).is_some() {
            return Ok(Self { schedule, ..Self::stage2() });
        }
        let open = |name| JsonFile::open(&folder.required(name)?.join(CONFIG));
        let config = Self {
            reference: UnetConfig::parse_as(open("reference_unet")?, Role::Reference)?,
            denoiser: UnetConfig::parse_as(open("denoising_unet")?, Role::Animated)?,
            locator: FaceLocatorConfig::parse(open("face_locator")?)?,
            image: ImageProjectionConfig::parse(open("imageproj")?)?,
            audio: AudioProjectionConfig::from_file(&folder.required("audioproj")?.join(CONFIG))?,
            schedule,
        };
        config.check_fit()?;
        Ok(config)
    }

    /// The published model.
    pub fn stage2() -> Self {
        Self::preset(UnetConfig::hallo(), &[16, 32, 64, 128], 512, json!({}))
    }

    /// The structure of the published model with 16 channels at most.
    pub fn tiny() -> Self {
        let audio =
            json!({"blocks": 3, "channels": 4, "intermediate_dim": 16, "output_dim": 6, "context_tokens": 3});
        Self::preset(UnetConfig::hallo_tiny(), &[4, 6, 8, 10], 9, audio)
    }

    fn preset(
        [reference, denoiser]: [UnetConfig; 2],
        locator: &[usize],
        face_width: usize,
        audio: Value,
    ) -> Self {
        let locator = json!({
            "_class_name": "FaceLocator", "conditioning_channels": 3, "block_out_channels": locator,
            "conditioning_embedding_channels": denoiser.first_width(),
        });
        let image = json!({
            "_class_name": "ImageProjModel", "clip_embeddings_dim": face_width, "clip_extra_context_tokens": 4,
            "cross_attention_dim": denoiser.context_width(),
        });
        Self {
            reference,
            denoiser,
            locator: preset(locator, json!({}), FaceLocatorConfig::parse),
            image: preset(image, json!({}), ImageProjectionConfig::parse),
            audio: AudioProjectionConfig::preset(audio),
            schedule: NoiseSchedule::zero_snr(),
        }
    }

    /// The denoiser's architecture.
    pub fn denoiser(&self) -> &UnetConfig {
        &self.denoiser
    }

    /// The noise that it is trained on.
    pub fn schedule(&self) -> &NoiseSchedule {
        &self.schedule
    }

    /// The most frames that a clip may have, its motion frames included.
    pub fn max_frames(&self) -> usize {
        self.layers().max_frames
    }

    /// Builds the model with random weights, which are not allocated until they are used.
    ///
    /// As in the original, the zero convolutions and the last layers of the motion modules and of the face locator
    /// start at zero.
    pub fn init(&self, rng: &Rng, device: &Device) -> Hallo {
        let init = &mut Init::new(rng, "face", device);
        Hallo {
            reference_unet: self.reference.init(&rng.fork("reference"), device),
            denoising_unet: self.denoiser.init(rng, device),
            face_locator: Block::probe(self.locator.init(init)),
            imageproj: Block::probe(self.image.init(init)),
            audioproj: Block::probe(self.audio.init(rng, device)),
            config: self.clone(),
        }
    }

    fn layers(&self) -> &HalloLayers {
        self.denoiser.hallo_layers().expect("the denoiser was read as Hallo's")
    }

    fn check_fit(&self) -> Result<(), FileError> {
        let Self { denoiser, locator, image, audio, .. } = self;
        denoiser.check_reference(&self.reference)?;
        for (json, key, found, expected, source) in [
            (
                &denoiser.json,
                "out_channels",
                denoiser.out_channels(),
                denoiser.in_channels(),
                "`in_channels`",
            ),
            (
                &image.json,
                "cross_attention_dim",
                image.width,
                denoiser.context_width(),
                "`cross_attention_dim`",
            ),
            (&audio.json, "output_dim", audio.width, self.layers().audio_width, "`audio_attention_dim`"),
            (
                &locator.json,
                "conditioning_embedding_channels",
                locator.out_channels,
                denoiser.first_width(),
                "first width",
            ),
        ] {
            if found != expected {
                return Err(json.refuse(key, format!("the denoiser's {source}, {expected}")));
            }
        }
        Ok(())
    }
}

fn has_components(folder: &ModelFolder) -> bool {
    COMPONENTS.iter().any(|name| folder.component(name).is_some())
}

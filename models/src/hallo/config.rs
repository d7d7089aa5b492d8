//! The configs of Hallo's five components, and that they fit together.

use std::path::PathBuf;

use gradzoo_ops::files::{FileError, JsonFile};
use serde_json::{Map, Value, json};

use super::AudioProjectionConfig;
use super::denoiser_config::HalloLayers;
use super::face::{FaceLocatorConfig, ImageProjectionConfig};
use crate::settings::preset;
use crate::unet::{sd15_keys, tiny_keys};
use crate::weights::CONFIG;
use crate::{ModelFolder, NoiseSchedule, UnetConfig};

pub(super) const COMPONENTS: [&str; 5] =
    ["reference_unet", "denoising_unet", "face_locator", "imageproj", "audioproj"];

/// The architecture of Hallo's second stage.
#[derive(Clone, Debug)]
pub struct HalloConfig {
    pub(super) reference: UnetConfig,
    pub(super) denoiser: UnetConfig,
    pub(super) layers: HalloLayers,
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

    /// Reads the configs of the five components. A folder without any of them has the published ones.
    pub fn from_folder(folder: &ModelFolder) -> Result<Self, FileError> {
        let schedule = NoiseSchedule::from_folder(folder)?.unwrap_or_else(NoiseSchedule::zero_snr);
        if !has_components(folder) {
            return Ok(Self { schedule, ..Self::stage2() });
        }
        let open = |name| JsonFile::open(&folder.required(name)?.join(CONFIG));
        let reference = parse_reference(open("reference_unet")?)?;
        let (denoiser, layers) = parse_denoiser(open("denoising_unet")?)?;
        let config = Self {
            reference,
            denoiser,
            layers,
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
        let motion = json!({"num_attention_heads": 8, "temporal_position_encoding_max_len": 32});
        Self::preset(preset_unets(json!({}), 768, motion), &[16, 32, 64, 128], 512, json!({}))
    }

    /// The structure of the published model with 16 channels at most.
    pub fn tiny() -> Self {
        let audio =
            json!({"blocks": 3, "channels": 4, "intermediate_dim": 16, "output_dim": 6, "context_tokens": 3});
        let motion =
            json!({"num_attention_heads": 4, "temporal_position_encoding_max_len": 12, "norm_num_groups": 2});
        Self::preset(preset_unets(tiny_keys(), 6, motion), &[4, 6, 8, 10], 9, audio)
    }

    fn preset(
        Unets { reference, denoiser, layers }: Unets,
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
            layers,
            locator: preset(locator, json!({}), FaceLocatorConfig::parse),
            image: preset(image, json!({}), ImageProjectionConfig::parse),
            audio: AudioProjectionConfig::preset(audio),
            schedule: NoiseSchedule::zero_snr(),
        }
    }

    /// The skeleton of the denoiser, without its audio and motion modules.
    pub fn denoiser(&self) -> &UnetConfig {
        &self.denoiser
    }

    /// The noise that it is trained on.
    pub fn schedule(&self) -> &NoiseSchedule {
        &self.schedule
    }

    /// The noise that it is sampled with. As in the original, its betas are linear, and not those of training.
    pub fn sampling_schedule(&self) -> Result<NoiseSchedule, FileError> {
        self.schedule.as_hallo_samples()
    }

    /// The numbers in a face's embedding.
    pub fn face_width(&self) -> usize {
        self.image.embedding_width
    }

    /// The channels of the face's region, and how many of its pixels lie along one of the latent.
    pub fn region_form(&self) -> [usize; 2] {
        [self.locator.in_channels, self.locator.scale()]
    }

    /// The layers of the speech encoder, and their width.
    pub fn audio_features(&self) -> [usize; 2] {
        [self.audio.window[1], self.audio.window[2]]
    }

    /// The steps of the speech encoder that a `frame` hears: its own and those around it, within the `steps` that there are.
    pub fn audio_window(&self, frame: usize, steps: usize) -> impl Iterator<Item = usize> + use<> {
        let length = self.audio.window[0];
        (frame..frame + length).map(move |step| step.saturating_sub(length / 2).min(steps.saturating_sub(1)))
    }

    /// The keys of each config, by component.
    pub fn configs(&self) -> Vec<(&'static str, &Map<String, Value>)> {
        let components = COMPONENTS.into_iter().zip(self.files());
        components
            .chain([("scheduler", &self.schedule.json)])
            .map(|(name, json)| (name, json.keys()))
            .collect()
    }

    /// In the order of [`COMPONENTS`].
    pub(super) fn files(&self) -> [&JsonFile; 5] {
        [&self.reference.json, &self.denoiser.json, &self.locator.json, &self.image.json, &self.audio.json]
    }

    /// Roughly how many values a clip of these `frames` keeps for the backward pass, at a latent of this `side`.
    pub fn activations(&self, side: usize, frames: usize) -> f64 {
        // The reference UNet keeps no graph. It sees an image and two motion frames, and the locator the whole image.
        let face = (side as f64 * self.locator.scale() as f64).powi(2) * 4.0 * self.locator.widths[0] as f64;
        frames as f64 * self.denoiser.activations(side) + 3.0 * self.reference.activations(side) / 10.0 + face
    }

    /// The most frames that a clip may have, its motion frames included.
    pub fn max_frames(&self) -> usize {
        self.layers.max_frames
    }

    fn check_fit(&self) -> Result<(), FileError> {
        let Self { denoiser, locator, image, audio, .. } = self;
        denoiser.check_same_skeleton(&self.reference)?;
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
            (&audio.json, "output_dim", audio.width, self.layers.audio_width, "`audio_attention_dim`"),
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

/// Its file does not say that it has no output layers.
fn parse_reference(json: JsonFile) -> Result<UnetConfig, FileError> {
    json.only("_class_name", &[json!("UNet2DConditionModel")])?;
    json.only("addition_embed_type", &[Value::Null])?;
    let mut config = UnetConfig::parse(json)?;
    config.has_output_layers = false;
    Ok(config)
}

fn parse_denoiser(json: JsonFile) -> Result<(UnetConfig, HalloLayers), FileError> {
    let mut config = UnetConfig::parse_skeleton(json, true)?;
    config.activation_factor = 4.0;
    let layers = HalloLayers::parse(&config.json, &config.levels)?;
    Ok((config, layers))
}

struct Unets {
    reference: UnetConfig,
    denoiser: UnetConfig,
    layers: HalloLayers,
}

/// The two UNets on Stable Diffusion 1.5 with these `changes`.
fn preset_unets(changes: Value, audio_width: usize, mut motion: Value) -> Unets {
    let reference = preset(sd15_keys(), changes, parse_reference);
    motion["attention_block_types"] = json!(["Temporal_Self", "Temporal_Self"]);
    motion["num_transformer_block"] = json!(1);
    motion["temporal_position_encoding"] = json!(true);
    let stage2 = json!({
        "use_inflated_groupnorm": true, "use_audio_module": true, "audio_attention_dim": audio_width,
        "stack_enable_blocks_name": ["up", "down", "mid"], "stack_enable_blocks_depth": [0, 1, 2, 3],
        "use_motion_module": true, "motion_module_type": "Vanilla", "motion_module_mid_block": true,
        "motion_module_resolutions": [1, 2, 4, 8], "motion_module_kwargs": motion,
    });
    let (denoiser, layers) = preset(reference.keys_in_3d(), stage2, parse_denoiser);
    Unets { reference, denoiser, layers }
}

fn has_components(folder: &ModelFolder) -> bool {
    COMPONENTS.iter().any(|name| folder.component(name).is_some())
}

pub(super) fn checkpoint_in(folder: &ModelFolder) -> Option<PathBuf> {
    folder.component("net.pth")
}

//! Loading and saving Hallo, its VAE and its speech encoder.

use std::path::Path;

use burn::tensor::Device;
use gradzoo_models::{Hallo, HalloConfig, Vae, VaeConfig, Wav2Vec2, Wav2Vec2Config};
use gradzoo_ops::files::FileError;
use gradzoo_ops::{Precision, Rng, devices};
use gradzoo_training::TrainError;

use super::files::{Files, VAE, WAV2VEC, Weights};
use crate::latents::Codec;
use crate::memory::{check_size, check_weights, parameters};
use crate::{Event, ModelSource, PipelineError, Size};

/// Hallo, with its VAE and wav2vec2.
///
/// ```no_run
/// use burn::tensor::Device;
/// use gradzoo_pipelines::{Animation, Face, HalloPipeline, ModelSource, Portrait, Sound, VideoWriter};
///
/// let portrait = Portrait::open("anna.png".as_ref(), &Face::from_file("anna.json"))?;
/// let sound = Sound::open("speech.wav".as_ref())?;
/// let mut video = VideoWriter::create("anna.mp4".as_ref(), HalloPipeline::FRAME_RATE, Some(sound.path()))?;
/// let pipeline = HalloPipeline::load(&ModelSource::new("pretrained_models"), &Device::flex())?;
/// pipeline.animate(&Animation::new(portrait, sound), |_, _| {}, |clip| video.add(&clip))?;
/// video.finish()?;
/// # Ok::<(), gradzoo_pipelines::PipelineError>(())
/// ```
#[derive(Clone, Debug)]
pub struct HalloPipeline {
    pub(crate) model: Hallo,
    pub(crate) codec: Codec,
    /// A fine-tune whose data has all its features needs none.
    pub(crate) wav2vec: Option<Wav2Vec2>,
    pub(crate) device: Device,
}

impl HalloPipeline {
    /// The frames in a second of its videos.
    pub const FRAME_RATE: u32 = 25;

    /// Reads and checks all configs, and then the weights.
    pub fn load(source: &ModelSource, device: &Device) -> Result<Self, PipelineError> {
        Self::load_telling(source, device, &|_| {})
    }

    /// Like [`load`](Self::load), and tells `tell` how any download goes.
    pub fn load_telling(
        source: &ModelSource,
        device: &Device,
        tell: &dyn Fn(Event<'_>),
    ) -> Result<Self, PipelineError> {
        Self::load_seeded(source, &Rng::new(0), device, tell)
    }

    /// The modules that stage 1 lacks are drawn from `rng`.
    pub(crate) fn load_seeded(
        source: &ModelSource,
        rng: &Rng,
        device: &Device,
        tell: &dyn Fn(Event<'_>),
    ) -> Result<Self, PipelineError> {
        devices::check_fusion(device).map_err(TrainError::from)?;
        let Files { folder, weights, wav2vec: wav2vec_folder } = Files::find(source, tell)?;
        let (config, vae_config) = (HalloConfig::from_folder(&folder)?, VaeConfig::from_folder(&folder)?);
        check_vae(&source.model, &config, &vae_config)?;
        let wav2vec_config = wav2vec_folder.as_deref().map(|own| wav2vec_config(own, &config)).transpose()?;

        let (fixed, plain) = (Rng::new(0), device.clone().without_autodiff());
        let (mut model, mut vae) = (config.init(&fixed, device), vae_config.init(&fixed, &plain));
        let mut wav2vec = wav2vec_config.map(|config| config.init(&fixed, &plain));
        check_weights(
            &source.model,
            parameters(&model) + parameters(&vae) + parameters(&wav2vec),
            Precision::F32,
            device,
        )?;
        if !source.random_weights {
            vae = Vae::load(&folder, &plain)?;
            wav2vec = wav2vec_folder.map(|folder| Wav2Vec2::load(&folder, &plain)).transpose()?;
            model = match &weights {
                Weights::InTheFolder => Hallo::load(&folder, device)?,
                Weights::File(path) => Hallo::load_checkpoint(&config, path, device)?,
                Weights::Stage1 { folder, motion_module } => {
                    Hallo::from_stage_1(&config, folder, motion_module, rng, device)?
                }
            };
        }
        Ok(Self { model, codec: Codec::new(&vae, device), wav2vec, device: device.clone() })
    }

    /// The five networks.
    pub fn model(&self) -> &Hallo {
        &self.model
    }

    /// Writes a folder that [`load`](Self::load) takes, each file atomically. Its `net.pth` loads in the original.
    pub fn save(&self, folder: &Path) -> Result<(), FileError> {
        self.model.save_checkpoint(folder)?;
        self.codec.vae.save(&folder.join(VAE[0]), Precision::F32)?;
        self.wav2vec.iter().try_for_each(|wav2vec| wav2vec.save(&folder.join(WAV2VEC[0]), Precision::F32))
    }

    /// The `size`, or the one that the model was made for, if this `share` of a clip's activations about fits in memory.
    pub(crate) fn size(&self, size: Option<Size>, frames: usize, share: f64) -> Result<Size, PipelineError> {
        let (config, vae) = (self.model.config(), self.codec.vae.config());
        let usual = Size::square(config.denoiser().sample_size().unwrap_or(64) * vae.reduction());
        let denoising = |side| share * config.activations(side, frames);
        check_size("resolution", size.unwrap_or(usual), vae, &self.device, denoising)
    }
}

fn check_vae(root: &Path, config: &HalloConfig, vae: &VaeConfig) -> Result<(), FileError> {
    let form =
        |[channels, scale]: [usize; 2]| format!("{channels} channels at 1/{scale} of the picture's side");
    let needed = [config.denoiser().in_channels(), config.region_form()[1]];
    match [vae.latent_channels(), vae.reduction()] {
        own if own == needed => Ok(()),
        own => Err(FileError::malformed(root, format!("a VAE with {}", form(needed)), form(own))),
    }
}

fn wav2vec_config(folder: &Path, hallo: &HalloConfig) -> Result<Wav2Vec2Config, FileError> {
    let config = Wav2Vec2Config::from_folder(folder)?;
    let form = |[layers, width]: [usize; 2]| format!("{layers} layers of {width} channels");
    if config.features() == hallo.audio_features() {
        return Ok(config);
    }
    let expected = format!("a wav2vec2 with the {} that `audioproj` takes", form(hallo.audio_features()));
    Err(FileError::malformed(folder, expected, form(config.features())))
}

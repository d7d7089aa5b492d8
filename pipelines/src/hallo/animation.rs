//! From a portrait and a sound to a video, clip after clip.

use std::path::PathBuf;

use burn::tensor::{Int, Tensor, TensorData};
use gradzoo_models::{HalloConditions, Method, Sampler};
use gradzoo_ops::Rng;
use gradzoo_ops::files::FileError;

use super::{ClipInputs, FaceInputs, HalloPipeline, Portrait};
use crate::error::within;
use crate::fitting::{Fitted, Interpolation};
use crate::latents::read_noise;
use crate::{Frames, PipelineError, Size, Sound};

const USUAL_CLIP_FRAMES: usize = 16;

/// What to animate, and how. The defaults are the original's.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Animation {
    /// Who speaks. The picture is stretched to the size.
    pub portrait: Portrait,
    /// What they say. The video is as long.
    pub sound: Sound,
    /// The default is DDIM.
    pub method: Method,
    /// Those of each clip. The default is 40.
    pub steps: usize,
    /// The default is 3.5. At 1 or below there is no guidance.
    pub guidance: f64,
    /// The default is what the model was made for.
    pub size: Option<Size>,
    /// The frames that are made at once. The default is 16, or as many as the model takes.
    pub clip_frames: Option<usize>,
    /// How many of the frames before a clip it sees. The default is 2.
    pub motion_frames: usize,
    /// How strongly the sound moves the pose, the face and the lips. Each is 1 by default.
    pub weights: [f64; 3],
    /// What the sides of the face's rectangle are multiplied by. The default is 1.2.
    pub face_expansion: f64,
    /// That of the noise.
    pub seed: u64,
    /// A file whose tensor `latents`, `[1, C, F, H, W]`, is the noise of all clips, one after the other.
    pub latents: Option<PathBuf>,
    /// Whether guidance [mixes its two clips up](HalloConditions::with_original_tiling), as in the original.
    pub original_tiling: bool,
}

impl Animation {
    /// The original's guidance.
    pub const USUAL_GUIDANCE: f64 = 3.5;

    /// These two, with the defaults.
    pub fn new(portrait: Portrait, sound: Sound) -> Self {
        Self {
            portrait,
            sound,
            method: Method::Ddim,
            steps: 40,
            guidance: Self::USUAL_GUIDANCE,
            size: None,
            clip_frames: None,
            motion_frames: 2,
            weights: [1.0; 3],
            face_expansion: 1.2,
            seed: 0,
            latents: None,
            original_tiling: false,
        }
    }

    /// What in its inputs is unusual. Show it to the user.
    pub fn notes(&self) -> Vec<String> {
        let (samples, (source, embedding), mut notes) =
            (self.sound.samples(), &self.portrait.embedding, Vec::new());
        if samples.iter().all(|&sample| sample == samples[0]) {
            notes.push(format!("{} is silent", self.sound.path().display()));
        }
        if embedding.is_none() {
            notes.push(format!(
                "{} has no embedding, so zeros stand in, as in the original",
                source.display()
            ));
        }
        notes
    }

    /// Refuses the settings that no model would take.
    pub fn validate(&self) -> Result<(), PipelineError> {
        within("guidance_scale", self.guidance, 0.0..=1000.0)?;
        within("face_expand_ratio", self.face_expansion, 0.1..=10.0)?;
        for (option, weight) in ["pose_weight", "face_weight", "lip_weight"].into_iter().zip(self.weights) {
            within(option, weight, 0.0..=1000.0)?;
        }
        Ok(self.portrait.masks(self.face_expansion).map(drop)?)
    }
}

impl HalloPipeline {
    /// Makes the video, at [25 frames a second](Self::FRAME_RATE), and gives `take` each clip as it is done.
    ///
    /// `progress` gets the number of each step as it ends, and that of all steps. Only the sound's features are kept
    /// for the whole length.
    pub fn animate(
        &self,
        animation: &Animation,
        mut progress: impl FnMut(usize, usize),
        mut take: impl FnMut(Frames) -> Result<(), FileError>,
    ) -> Result<(), PipelineError> {
        animation.validate()?;
        let (config, motion_frames) = (self.model.config(), animation.motion_frames);
        within("n_motion_frames", motion_frames, 0..=config.max_frames() - 1)?;
        let room = config.max_frames() - motion_frames;
        let frames = animation.clip_frames.unwrap_or(USUAL_CLIP_FRAMES.min(room));
        within("num_frames", frames, 1..=room)?;
        // Without a graph, only about a tenth of the activations are alive at once.
        let size = self.size(animation.size, frames, 0.1)?;
        let sampler = Sampler::new(animation.method, &config.sampling_schedule()?, animation.steps)?;
        let (length, shape) = (animation.sound.frames(), self.latent_shape(frames, size));
        let given_noise = self.given_noise(animation, shape)?;
        let face = self.face_inputs(animation, size)?;
        let features = self.features(&animation.sound, frames)?;

        let portrait = Fitted::stretched(&animation.portrait.picture, size, Interpolation::Bilinear);
        let reference = self.codec.encode([portrait.to_tensor(&self.codec.device)])?.mean();
        // The first clip follows copies of the portrait.
        let mut images = vec![reference; 1 + motion_frames];
        let (mut rng, mut done) = (Rng::new(animation.seed).fork("latents"), 0);
        for first in (0..length).step_by(frames) {
            let audio = self.windows(&features, first..first + frames);
            let inputs =
                ClipInputs { face: face.clone(), images: Tensor::cat(images.clone(), 2), audio, frames };
            let mut conditions =
                ClipInputs::stack(&[inputs], &self.device).with_motion_scale(animation.weights);
            if animation.original_tiling {
                conditions = conditions.with_original_tiling();
            }
            let noise = match &given_noise {
                Some(all) => all.clone().narrow(2, first, frames),
                None => rng.normal(&shape, 1.0, &self.device).into_ranked(),
            };
            let pixels =
                self.sample_clip(&conditions, noise, &sampler, animation.guidance, &mut rng, &mut || {
                    done += 1;
                    progress(done, sampler.calls() * length.div_ceil(frames));
                })?;
            for frame in frames.saturating_sub(motion_frames)..frames {
                images.remove(1);
                images.push(self.codec.encode([pixels.clone().narrow(0, frame, 1).clamp(-1.0, 1.0)])?.mean());
            }
            take(Frames::from_tensor(pixels.narrow(0, 0, frames.min(length - first)), None))?;
        }
        Ok(())
    }

    /// `noise` `[1, C, F, H, W]` to pixels `[F, 3, h, w]`. It calls `beat` after each call of the denoiser.
    pub(crate) fn sample_clip(
        &self,
        conditions: &HalloConditions,
        noise: Tensor<5>,
        sampler: &Sampler,
        guidance: f64,
        rng: &mut Rng,
        beat: &mut dyn FnMut(),
    ) -> Result<Tensor<4>, PipelineError> {
        let shape = noise.dims();
        let guided = self.model.guided(conditions, shape, guidance)?;
        let draw = || rng.normal(&shape, 1.0, &self.device).into_ranked();
        let latents = sampler.run_with(noise, draw, |latents, timestep| {
            let prediction = guided.predict(latents, timestep).map(Tensor::detach);
            beat();
            prediction
        })?;
        self.codec.decode(latents)
    }

    fn latent_shape(&self, frames: usize, size: Size) -> [usize; 5] {
        let vae = self.codec.vae.config();
        [1, vae.latent_channels(), frames, size.height / vae.reduction(), size.width / vae.reduction()]
    }

    /// That of all clips, each of which has this `shape`.
    fn given_noise(
        &self,
        animation: &Animation,
        mut shape: [usize; 5],
    ) -> Result<Option<Tensor<5>>, FileError> {
        let Some(path) = &animation.latents else { return Ok(None) };
        shape[2] = animation.sound.frames().next_multiple_of(shape[2]);
        let noise = read_noise(path, shape[1], &self.device)?;
        if noise.dims() != shape {
            let expected = format!("the shape {shape:?}, for all clips");
            return Err(FileError::value(path, "latents", expected, format!("{:?}", noise.dims())));
        }
        Ok(Some(noise))
    }

    fn face_inputs(&self, animation: &Animation, size: Size) -> Result<FaceInputs, FileError> {
        let (config, (source, embedding)) = (self.model.config(), &animation.portrait.embedding);
        let embedding = embedding.clone().unwrap_or_else(|| vec![0.0; config.face_width()]);
        let masks = animation.portrait.masks(animation.face_expansion)?;
        FaceInputs::new(config, (source, embedding), &masks, size, &self.codec.device)
    }

    /// `[steps, layers, D]` to what these `frames` hear, `[F * window, layers, D]`.
    fn windows(&self, features: &Tensor<3>, frames: std::ops::Range<usize>) -> Tensor<3> {
        let steps = frames.flat_map(|frame| self.model.config().audio_window(frame, features.dims()[0]));
        let steps = Vec::from_iter(steps.map(|step| step as i64));
        let shape = [steps.len()];
        features
            .clone()
            .select(0, Tensor::<1, Int>::from_data(TensorData::new(steps, shape), &features.device()))
    }
}

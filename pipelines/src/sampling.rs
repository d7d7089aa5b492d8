//! From a prompt to a picture or a clip.

use std::path::PathBuf;

use burn::tensor::Tensor;
use gradzoo_families::{Framing, Guidance};
use gradzoo_models::{Context, Sampler};
use gradzoo_ops::files::{FileError, TensorFile};
use gradzoo_ops::{Rng, stats, widened};

use crate::error::{refuse, within};
use crate::{Frames, Pipeline, PipelineError, Size};

/// A sampler.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Method {
    /// DDIM, with eta 0.
    Ddim,
    /// Euler's method, without added noise.
    Euler,
}

/// What to draw.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Sampling {
    /// What the picture shows.
    pub prompt: String,
    /// What the guidance leads away from. The default is an empty prompt, or for SDXL zeros.
    pub negative_prompt: Option<String>,
    /// The default is Euler if the model's scheduler is of that family, and otherwise DDIM.
    pub method: Option<Method>,
    /// The default is 30.
    pub steps: usize,
    /// The default is 7.5. At 1 or below there is no guidance.
    pub guidance: f64,
    /// The default is what the model was made for.
    pub size: Option<Size>,
    /// For Tune-A-Video. The default is 8.
    pub frames: Option<usize>,
    /// That of the noise.
    pub seed: u64,
    /// A file whose tensor `latents`, `[1, C, H, W]` or `[1, C, F, H, W]`, is the noise. It gives the size too.
    pub latents: Option<PathBuf>,
}

impl Sampling {
    /// This prompt, with the defaults.
    pub fn new(prompt: impl Into<String>) -> Self {
        Self {
            prompt: prompt.into(),
            negative_prompt: None,
            method: None,
            steps: 30,
            guidance: 7.5,
            size: None,
            frames: None,
            seed: 0,
            latents: None,
        }
    }
}

impl Pipeline {
    /// Draws a picture, or with Tune-A-Video a clip. `progress` gets the number of each step as it ends.
    pub fn sample(
        &self,
        sampling: &Sampling,
        mut progress: impl FnMut(usize),
    ) -> Result<Frames, PipelineError> {
        within("guidance_scale", sampling.guidance, 0.0..=1000.0)?;
        let (schedule, unet) = (self.model.schedule(), self.model.unet());
        let sampler = match sampling.method {
            None => Sampler::usual(schedule, sampling.steps),
            Some(Method::Ddim) => Sampler::ddim(schedule, sampling.steps),
            Some(Method::Euler) => Sampler::euler(schedule, sampling.steps),
        }?;
        let noise = self.noise(sampling)?;
        let [.., height, width] = noise.dims().map(|side| (side * self.vae.config().reduction()) as f32);
        let framing = Framing { original: [height, width], crop: [0.0; 2], target: [height, width] };
        let wanted = self.encode(&sampling.prompt, framing, Guidance::Toward)?;
        let unwanted = match (&sampling.negative_prompt, wanted.text_embeds()) {
            (None, Some(pooled)) if self.has_zero_negative == Some(true) => {
                let time_ids = [self.prompter.family.time_ids(&framing, Guidance::Away)];
                Context::from(wanted.states().zeros_like()).with_added(pooled.zeros_like(), &time_ids)
            }
            (text, _) => self.encode(text.as_deref().unwrap_or(""), framing, Guidance::Away)?,
        };

        let predict = |input: Tensor<5>, timestep: f32, context: &Context| {
            let output = unet.forward_video(input, &[timestep], context.clone())?;
            Ok::<_, PipelineError>(widened(output).detach())
        };
        let mut done = 0;
        let latents = sampler.run(noise, |input, timestep| {
            let mut output = predict(input.clone(), timestep, &wanted)?;
            if sampling.guidance > 1.0 {
                let plain = predict(input, timestep, &unwanted)?;
                output = plain.clone() + (output - plain) * sampling.guidance;
            }
            done += 1;
            progress(done);
            Ok::<_, PipelineError>(output)
        })?;

        let latents = latents.without_autodiff() / self.vae.config().scaling_factor();
        let frames = (0..latents.dims()[2])
            .map(|frame| self.vae.decode(latents.clone().narrow(2, frame, 1).squeeze_dim(2)));
        let pixels = Tensor::cat(frames.collect::<Result<_, _>>()?, 0);
        if !stats::norm(&pixels.clone().into()).is_finite() {
            return refuse(
                "pretrained_model_name_or_path",
                "weights that give finite pixels",
                "a NaN or an infinity",
            );
        }
        Ok(Frames::from_tensor(pixels))
    }

    fn encode(&self, text: &str, framing: Framing, guidance: Guidance) -> Result<Context, PipelineError> {
        Ok(self.model.encode(&self.prompter.prompt(&[text], &[framing], guidance)?)?)
    }

    /// `[1, C, F, H, W]`.
    fn noise(&self, sampling: &Sampling) -> Result<Tensor<5>, PipelineError> {
        let (vae, is_video) = (self.vae.config(), self.prompter.family.is_video());
        let (channels, reduction) = (vae.latent_channels(), vae.reduction());
        let (mut frames, mut size, mut given) =
            (sampling.frames.unwrap_or(if is_video { 8 } else { 1 }), sampling.size, None);
        if let Some(path) = &sampling.latents {
            let noise = TensorFile::open_any(path)?.floats("latents", &self.device)?;
            let (own, height, width) = match noise.shape()[..] {
                [1, own, height, width] if own == channels => (1, height, width),
                [1, own, frames, height, width] if own == channels => (frames, height, width),
                ref other => {
                    return Err(FileError::value(
                        path,
                        "latents",
                        format!("the shape [1, {channels}, height, width]"),
                        format!("{other:?}"),
                    )
                    .into());
                }
            };
            let own_size = Size::new(width * reduction, height * reduction);
            if let Some(other) = size.filter(|size| *size != own_size) {
                return refuse("resolution", format!("that of the latents, {own_size}"), other);
            }
            (frames, size, given) = (own, Some(own_size), Some(noise));
        }
        within("num_frames", frames, 1..=if is_video { 256 } else { 1 })?;
        // Without a graph, only about a tenth of the activations are alive at once.
        let size = self.size("resolution", size, frames as f64 / 10.0)?;
        let shape = [1, channels, frames, size.height / reduction, size.width / reduction];
        let noise = given
            .unwrap_or_else(|| Rng::new(sampling.seed).fork("latents").normal(&shape, 1.0, &self.device));
        Ok(noise.reshape(&shape).into_ranked())
    }
}

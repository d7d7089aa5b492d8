//! From a prompt to a picture or a clip.

use std::path::PathBuf;

use burn::tensor::Tensor;
use gradzoo_families::{Framing, Guidance};
use gradzoo_models::{Context, Method, Sampler};
use gradzoo_ops::{AnyTensor, Rng, widened};

use crate::error::{refuse, within};
use crate::latents::read_noise;
use crate::pipeline::Embedded;
use crate::{Frames, Pipeline, PipelineError, Size};

/// What to draw.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Sampling {
    /// What the picture shows.
    pub prompt: String,
    /// What the guidance leads away from. The default is an empty prompt, or for SDXL zeros.
    pub negative_prompt: Option<String>,
    /// The default is the one that the model's scheduler names, and without a scheduler DDIM.
    pub method: Option<Method>,
    /// Whether the steps are spaced as Karras et al. do, even if the model's scheduler does not say so.
    pub karras_sigmas: bool,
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
    /// A file whose tensor `latents`, or a `.pt` whose only tensor, is the noise: `[1, C, H, W]` or `[1, C, F, H, W]`.
    /// It gives the size too.
    pub latents: Option<PathBuf>,
    /// The same from memory.
    pub(crate) start: Option<Inverted>,
}

/// The noise of which DDIM makes about a given clip again, from [`Pipeline::invert`].
#[derive(Clone, Debug)]
pub struct Inverted {
    /// `[1, C, F, H, W]`.
    pub(crate) noise: Tensor<5>,
    pub(crate) steps: usize,
}

impl Sampling {
    /// This prompt, with the defaults.
    pub fn new(prompt: impl Into<String>) -> Self {
        Self {
            prompt: prompt.into(),
            negative_prompt: None,
            method: None,
            karras_sigmas: false,
            steps: 30,
            guidance: 7.5,
            size: None,
            frames: None,
            seed: 0,
            latents: None,
            start: None,
        }
    }

    /// An edit of the `inverted` clip, as Tune-A-Video makes it: DDIM in the steps of the inversion, with a guidance of 12.5.
    pub fn edit(prompt: impl Into<String>, inverted: &Inverted) -> Self {
        let (method, steps) = (Some(Method::Ddim), inverted.steps);
        Self { method, steps, guidance: 12.5, start: Some(inverted.clone()), ..Self::new(prompt) }
    }

    /// The text that AUTOMATIC1111's web UI keeps in a PNG, and that other tools read.
    fn parameters(&self, method: Method, size: Size) -> String {
        let Self { prompt, steps, guidance, seed, .. } = self;
        let negative = self
            .negative_prompt
            .as_ref()
            .map(|text| format!("Negative prompt: {text}\n"))
            .unwrap_or_default();
        let sampler = match method {
            Method::Euler => "Euler".to_owned(),
            Method::EulerAncestral => "Euler a".to_owned(),
            Method::DpmSolver => "DPM++ 2M".to_owned(),
            other => format!("{other:?}").to_uppercase(),
        };
        let spacing = if self.karras_sigmas { " Schedule type: Karras," } else { "" };
        format!(
            "{prompt}\n{negative}Steps: {steps}, Sampler: {sampler},{spacing} CFG scale: {guidance}, Seed: {seed}, Size: {size}"
        )
    }

    /// For how many samples the activations are alive at once. Without a graph that is about a tenth of them.
    pub(crate) fn rows(&self, frames: usize) -> f64 {
        let is_doubled = frames == 1 && self.guidance > 1.0;
        if is_doubled { 0.2 } else { frames as f64 / 10.0 }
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
        let ((method, sampler), unet) = (self.sampler(sampling)?, self.model.unet());
        let noise = self.noise(sampling)?;
        let framing = self.framing(&noise);
        let [height, width] = framing.target;
        let wanted = self.encode(&sampling.prompt, framing, Guidance::Toward)?;
        let unwanted = match (&sampling.negative_prompt, wanted.text_embeds()) {
            (None, Some(pooled)) if self.has_zero_negative == Some(true) => {
                let time_ids = [self.prompter.family.time_ids(&framing, Guidance::Away)];
                Context::from(wanted.states().zeros_like()).with_added(pooled.zeros_like(), &time_ids)
            }
            (text, _) => self.encode(text.as_deref().unwrap_or(""), framing, Guidance::Away)?,
        };

        let predict = |input: Tensor<5>, timestep: f32, context: &Context| {
            let timesteps = vec![timestep; input.dims()[0]];
            Ok::<_, PipelineError>(widened(unet.forward_video(input, &timesteps, context.clone())?).detach())
        };
        let both = unwanted.clone().followed_by(wanted.clone());
        let guided = |input: Tensor<5>, timestep: f32| {
            // One batch reads the weights once. A clip is a batch already, and would take twice the memory.
            let [plain, output] = if input.dims()[2] == 1 {
                let outputs = predict(input.repeat_dim(0, 2), timestep, &both)?;
                [0, 1].map(|row| outputs.clone().narrow(0, row, 1))
            } else {
                [predict(input.clone(), timestep, &unwanted)?, predict(input, timestep, &wanted)?]
            };
            Ok(plain.clone() + (output - plain) * sampling.guidance)
        };
        let mut done = 0;
        let (mut rng, shape) = (Rng::new(sampling.seed).fork("sampler"), noise.dims());
        let draw = || rng.normal(&shape, 1.0, &self.device).into_ranked();
        let latents = sampler.run_with(noise, draw, |input, timestep| {
            let output = if sampling.guidance > 1.0 {
                guided(input, timestep)
            } else {
                predict(input, timestep, &wanted)
            }?;
            done += 1;
            // The calls that a sampler makes beyond its steps come first.
            progress((done + sampling.steps).saturating_sub(sampler.calls()).max(1));
            Ok::<_, PipelineError>(output)
        })?;

        let parameters = sampling.parameters(method, Size::new(width as usize, height as usize));
        Ok(Frames::from_tensor(self.codec().decode(latents)?, Some(parameters)))
    }

    /// How a fine-tune draws this `prompt`: as by default, but with DDIM if the model's own sampler is not one of ours.
    pub(crate) fn usual_sampling(&self, prompt: &str) -> Sampling {
        let mut sampling = Sampling::new(prompt);
        if self.sampler(&sampling).is_err() {
            sampling.method = Some(Method::Ddim);
        }
        // That of SDXL's pipeline in diffusers.
        if self.model.unet().config().time_ids() > 0 {
            sampling.guidance = 5.0;
        }
        sampling
    }

    /// What in the prompts will not have its effect. Show it to the user.
    pub fn notes_on(&self, sampling: &Sampling) -> Result<Vec<String>, PipelineError> {
        let (tokenizer, room) = (&self.prompter.tokenizers[0], self.prompter.room());
        let (mut notes, mut used) = (Vec::new(), Vec::new());
        let negative = sampling.negative_prompt.as_deref().unwrap_or_default();
        for (name, text) in [("prompt", sampling.prompt.as_str()), ("negative prompt", negative)] {
            let ids = tokenizer.first_words(text, room + 1)?;
            if ids.len() > room {
                notes.push(format!(
                    "the {name} is cut to its first {room} tokens, which is all that the text encoder takes"
                ));
            }
            used.extend(ids.into_iter().take(room));
        }
        for Embedded { token, file, .. } in
            self.embedded.iter().filter(|embedded| !used.contains(&embedded.id))
        {
            notes.push(format!("{} has no effect, since no prompt has its token `{token}`", file.display()));
        }
        Ok(notes)
    }

    pub(crate) fn sampler(&self, sampling: &Sampling) -> Result<(Method, Sampler), PipelineError> {
        let mut schedule = self.prompter.family.for_sampling(self.model.schedule());
        let method = match sampling.method {
            Some(method) => method,
            None => Method::of(&schedule)?,
        };
        if sampling.karras_sigmas {
            if !method.takes_karras_sigmas() {
                return refuse("use_karras_sigmas", "the sampler euler or dpm++", format!("{method:?}"));
            }
            schedule = schedule.with_karras_sigmas();
        }
        Ok((method, Sampler::new(method, &schedule, sampling.steps)?))
    }

    /// That of a sample with these `latents`, which is not cut.
    pub(crate) fn framing(&self, latents: &Tensor<5>) -> Framing {
        let [.., height, width] = latents.dims().map(|side| (side * self.vae.config().reduction()) as f32);
        Framing { original: [height, width], crop: [0.0; 2], target: [height, width] }
    }

    pub(crate) fn encode(
        &self,
        text: &str,
        framing: Framing,
        guidance: Guidance,
    ) -> Result<Context, PipelineError> {
        Ok(self.model.encode(&self.prompter.prompt(&[text], &[framing], guidance)?)?)
    }

    /// `[1, C, F, H, W]`.
    fn noise(&self, sampling: &Sampling) -> Result<Tensor<5>, PipelineError> {
        let (vae, is_video) = (self.vae.config(), self.prompter.family.is_video());
        let (channels, reduction) = (vae.latent_channels(), vae.reduction());
        let given = match (&sampling.start, &sampling.latents) {
            (Some(_), Some(_)) => return refuse("latents", "none beside an inverted clip", "a file"),
            (Some(start), None) => {
                Some(AnyTensor::from(start.noise.clone()).constant_on(&self.device).into_ranked())
            }
            (None, path) => path.as_ref().map(|path| read_noise(path, channels, &self.device)).transpose()?,
        };
        let (mut frames, mut size) = (sampling.frames.unwrap_or(if is_video { 8 } else { 1 }), sampling.size);
        if let Some(noise) = &given {
            let [_, _, own_frames, height, width] = noise.dims();
            let own_size = Size::new(width * reduction, height * reduction);
            if let Some(other) = size.filter(|size| *size != own_size) {
                return refuse("resolution", format!("that of the latents, {own_size}"), other);
            }
            (frames, size) = (own_frames, Some(own_size));
        }
        within("num_frames", frames, 1..=if is_video { 256 } else { 1 })?;
        let size = self.size("resolution", size, sampling.rows(frames))?;
        let shape = [1, channels, frames, size.height / reduction, size.width / reduction];
        let draw = || Rng::new(sampling.seed).fork("latents").normal(&shape, 1.0, &self.device).into_ranked();
        Ok(given.unwrap_or_else(draw))
    }
}

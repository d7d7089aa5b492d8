//! From a clip back to its noise, so that Tune-A-Video can edit it.

use burn::tensor::Tensor;
use gradzoo_families::Guidance;
use gradzoo_models::Sampler;
use gradzoo_ops::{AnyTensor, Rng, widened};

use crate::data::{Catalogue, Dataset, Scope, Turn};
use crate::error::refuse;
use crate::{Data, Event, Inverted, Pipeline, PipelineError};

impl Inverted {
    /// Tune-A-Video's number of steps.
    pub const USUAL_STEPS: usize = 50;
}

impl Pipeline {
    /// DDIM inversion of a [`clip`](Data::clip), which is read as for a fine-tune. [`Sampling::edit`](crate::Sampling::edit) takes the result.
    ///
    /// It runs without guidance under the clip's prompt, which Tune-A-Video leaves empty. The `seed` is that of the
    /// VAE's samples, and `progress` gets the number of each step as it ends.
    pub fn invert(
        &self,
        clip: &Data,
        steps: usize,
        seed: u64,
        tell: &dyn Fn(Event<'_>),
        progress: impl FnMut(usize),
    ) -> Result<Inverted, PipelineError> {
        if !(self.prompter.family.is_video() && clip.is_clip) {
            let expected = "a clip, and a model that `train --video` has made";
            return refuse("video", expected, if clip.is_clip { "a model of pictures" } else { "pictures" });
        }
        clip.validate()?;
        let catalogue = Catalogue::of(clip, &Scope { except: &[], token: None, split: 0.0, seed }, tell)?;
        // Without a graph, only about a tenth of the activations are alive at once.
        let read = Dataset::read(catalogue, clip, self, 0.1, Rng::new(seed).fork("inversion"), tell)?;
        let sample = read.sample(Turn { round: 0, offset: 0, width: 1 })?;
        self.invert_latents(sample.latents, &sample.caption, steps, progress)
    }

    /// The same from `latents` `[1, C, F, H, W]`.
    pub(crate) fn invert_latents(
        &self,
        latents: Tensor<5>,
        prompt: &str,
        steps: usize,
        mut progress: impl FnMut(usize),
    ) -> Result<Inverted, PipelineError> {
        let sampler =
            Sampler::ddim_inversion(&self.prompter.family.for_sampling(self.model.schedule()), steps)?;
        let latents = AnyTensor::from(latents).constant_on(&self.device).into_ranked();
        let (context, mut done) = (self.encode(prompt, self.framing(&latents), Guidance::Toward)?, 0);
        let noise = sampler.run(latents, |input, timestep| {
            let output = self.model.unet().forward_video(input, &[timestep], context.clone())?;
            done += 1;
            progress(done);
            Ok::<_, PipelineError>(widened(output).detach())
        })?;
        Ok(Inverted { noise, steps })
    }
}

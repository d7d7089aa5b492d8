//! The loss that trains Stable Diffusion.

use burn::tensor::{Tensor, TensorData};
use gradzoo_ops::{Rng, cast, widened};

use super::{Prompt, StableDiffusion};
use crate::InputError;
use crate::input::{ANY, check_shape};

/// How a loss departs from DDPM's. By default it does not.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct LossOptions {
    /// Min-SNR weighting: a timestep counts as if its signal-to-noise ratio were at most this. 5 is usual.
    pub snr_gamma: Option<f64>,
    /// The deviation of further noise that is the same all over a channel, so that the model learns brightness.
    pub noise_offset: f64,
    /// The deviation of further noise that the input gets and the target does not.
    pub input_perturbation: f64,
}

impl StableDiffusion {
    /// The DDPM loss on clean `latents` `[B, C, H, W]`: draws a timestep for each sample and noise for each
    /// element, and returns the mean squared error of the prediction. The noising and the error are in f32 at least.
    ///
    /// A UNet that takes more channels than it predicts, as one for inpainting does, gets the further channels
    /// of `latents` without noise.
    pub fn loss(&self, latents: Tensor<4>, prompt: &Prompt, rng: &mut Rng) -> Result<Tensor<1>, InputError> {
        let timesteps = self.schedule.draw(latents.dims()[0], rng);
        self.denoising_loss(latents, &timesteps, LossOptions::default(), rng, |noisy, times| {
            self.unet.forward(noisy, times, self.encode(prompt)?)
        })
    }

    /// Tune-A-Video's loss: the [same](Self::loss) on clips `[B, C, F, H, W]`, with one timestep a clip.
    ///
    /// A model that is not inflated takes clips of one frame.
    pub fn video_loss(
        &self,
        latents: Tensor<5>,
        prompt: &Prompt,
        rng: &mut Rng,
    ) -> Result<Tensor<1>, InputError> {
        let timesteps = self.schedule.draw(latents.dims()[0], rng);
        self.video_loss_at(latents, &timesteps, prompt, LossOptions::default(), rng)
    }

    /// The [same](Self::video_loss) at given timesteps, one for each of the clips `[B, C, F, H, W]`.
    pub fn video_loss_at(
        &self,
        latents: Tensor<5>,
        timesteps: &[usize],
        prompt: &Prompt,
        options: LossOptions,
        rng: &mut Rng,
    ) -> Result<Tensor<1>, InputError> {
        self.denoising_loss(latents, timesteps, options, rng, |noisy, times| {
            self.unet.forward_video(noisy, times, self.encode(prompt)?)
        })
    }

    fn denoising_loss<const D: usize>(
        &self,
        latents: Tensor<D>,
        timesteps: &[usize],
        options: LossOptions,
        rng: &mut Rng,
        predict: impl FnOnce(Tensor<D>, &[f32]) -> Result<Tensor<D>, InputError>,
    ) -> Result<Tensor<1>, InputError> {
        let (channels, predicted) = (self.unet.config().in_channels(), self.unet.config().out_channels());
        check_shape(
            "latents",
            latents.dims(),
            std::array::from_fn(|dim| if dim == 1 { channels } else { ANY }),
        )?;
        if predicted > channels {
            let expected = format!("the {predicted} channels that the UNet predicts");
            return Err(InputError::new("latents", expected, channels));
        }
        let latents = widened(latents);
        let clean = latents.clone().narrow(1, 0, predicted);
        let (shape, device, dtype) = (clean.dims(), clean.device(), clean.dtype());
        let mut draw = |shape: [usize; D]| cast(rng.normal(&shape, 1.0, &device).into_ranked::<D>(), dtype);
        let mut noise = draw(shape);
        if options.noise_offset != 0.0 {
            noise = noise
                + draw(std::array::from_fn(|dim| if dim < 2 { shape[dim] } else { 1 }))
                    * options.noise_offset;
        }
        let mut input_noise = noise.clone();
        if options.input_perturbation != 0.0 {
            input_noise = input_noise + draw(shape) * options.input_perturbation;
        }
        let mut noisy = self.schedule.add_noise(clean.clone(), input_noise, timesteps)?;
        if channels > predicted {
            noisy = Tensor::cat(vec![noisy, latents.narrow(1, predicted, channels - predicted)], 1);
        }
        let times: Vec<_> = timesteps.iter().map(|&timestep| timestep as f32).collect();
        let prediction = cast(predict(noisy, &times)?, dtype);
        let mut errors = (prediction - self.schedule.target(clean, noise, timesteps)?).square();
        if let Some(gamma) = options.snr_gamma {
            let weights = timesteps.iter().map(|&timestep| self.schedule.capped_snr_weight(timestep, gamma));
            let by_sample: [usize; D] = std::array::from_fn(|dim| if dim == 0 { shape[0] } else { 1 });
            errors =
                errors * Tensor::from_data(TensorData::new(weights.collect(), by_sample), (&device, dtype));
        }
        Ok(errors.mean())
    }
}

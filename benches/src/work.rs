//! Each family's model, inputs and loss.

use burn::tensor::{Device, Tensor};
use gradzoo_models::{
    Context, Hallo, HalloConditions, HalloConfig, InputError, StableDiffusion, StableDiffusionConfig, Unet,
};
use gradzoo_ops::{Rng, widened};
use gradzoo_training::{LossError, Objective, TrainError};

use crate::{StepBenchmark, Timing};

const CONTEXT_TOKENS: usize = 77;

pub(crate) fn time(benchmark: &StepBenchmark, device: &Device) -> Result<Timing, TrainError> {
    let presets: [fn() -> StableDiffusionConfig; 2] = match benchmark.family.as_str() {
        "sd15" => [StableDiffusionConfig::sd15, StableDiffusionConfig::sd15_tiny],
        "sd21" => [StableDiffusionConfig::sd21, StableDiffusionConfig::sd21_tiny],
        "sdxl" => [StableDiffusionConfig::sdxl, StableDiffusionConfig::sdxl_tiny],
        "tune-a-video" => [StableDiffusionConfig::tune_a_video, StableDiffusionConfig::tune_a_video_tiny],
        "hallo" => return time_hallo(benchmark, device),
        other => {
            return Err(TrainError::setting("family", "one of sd15, sd21, sdxl, tune-a-video, hallo", other));
        }
    };
    let (config, mut rng) = (presets[usize::from(benchmark.is_tiny)]().unet().clone(), Rng::new(0));
    let (frames, trained) = if config.is_inflated() {
        (benchmark.frames, &StableDiffusion::TUNE_A_VIDEO_TRAINABLE[..])
    } else {
        (1, &["*"][..])
    };
    let mut normal = |shape: &[usize]| rng.normal(shape, 1.0, device);
    let shape = [1, config.in_channels(), frames, benchmark.latent, benchmark.latent];
    let [noisy, noise] = [(); 2].map(|()| normal(&shape).into_ranked::<5>());
    let mut context = Context::from(normal(&[1, CONTEXT_TOKENS, config.context_width()]).into_ranked::<3>());
    if let Some(width) = config.pooled_width() {
        context = context
            .with_added(normal(&[1, width]).into_ranked(), &[[1024.0, 1024.0, 0.0, 0.0, 1024.0, 1024.0]]);
    }
    let loss = Loss(|unet: &Unet, _: &mut Rng| {
        let prediction = unet.forward_video(noisy.clone(), &[500.0], context.clone())?;
        Ok((widened(prediction) - noise.clone()).square().mean())
    });
    benchmark.time(config.init(&Rng::new(0), device), ("", trained), &loss, device)
}

fn time_hallo(benchmark: &StepBenchmark, device: &Device) -> Result<Timing, TrainError> {
    let (config, mut rng) =
        (if benchmark.is_tiny { HalloConfig::tiny() } else { HalloConfig::stage2() }, Rng::new(0));
    let shape = [1, config.denoiser().in_channels(), benchmark.frames, benchmark.latent, benchmark.latent];
    let latents = rng.normal(&shape, 1.0, device).into_ranked::<5>();
    let conditions = HalloConditions::random(&config, shape, |shape| rng.normal(shape, 1.0, device));
    let loss = Loss(|model: &Hallo, rng: &mut Rng| model.loss(latents.clone(), &conditions, rng));
    benchmark.time(config.init(&Rng::new(0), device), ("denoising_unet", &Hallo::TRAINABLE), &loss, device)
}

struct Loss<F>(F);

impl<M, F: Fn(&M, &mut Rng) -> Result<Tensor<1>, InputError>> Objective<M> for Loss<F> {
    type Batch = ();

    fn loss(&self, model: &M, _: &(), rng: &mut Rng) -> Result<Tensor<1>, LossError> {
        Ok(self.0(model, rng)?)
    }

    fn draws_from_burn(&self) -> bool {
        false
    }
}

//! The noising, the loss, and inputs that do not fit.

use burn::prelude::*;
use gradzoo_models::{NoiseSchedule, Prompt, StableDiffusionConfig, Tokens};
use gradzoo_ops::files::TensorFile;
use gradzoo_ops::{Rng, stats};
use rstest::rstest;

use crate::fixture;

#[rstest]
fn the_noising_is_that_of_diffusers(#[values(false, true)] zero_snr: bool) {
    let config = tempfile::NamedTempFile::new().unwrap();
    let keys = serde_json::json!({
        "beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear",
        "prediction_type": "v_prediction", "rescale_betas_zero_snr": zero_snr,
    });
    std::fs::write(config.path(), keys.to_string()).unwrap();
    let schedule =
        if zero_snr { NoiseSchedule::from_file(config.path()).unwrap() } else { NoiseSchedule::velocity() };

    let file = TensorFile::open(&fixture("schedulers.safetensors")).unwrap();
    let read = |name: &str| file.floats(name, &crate::device()).unwrap();
    let [sample, noise] = ["sample", "noise"].map(|name| read(name).into_ranked::<4>());
    let (timesteps, prefix) =
        (file.indices("timestep").unwrap(), if zero_snr { "ddpm_zero_snr" } else { "ddpm" });
    let noised = schedule.add_noise(sample.clone(), noise.clone(), &timesteps).unwrap();
    assert!(stats::relative_error(&noised.into(), &read(&format!("{prefix}.add_noise"))) < 1e-6);
    let velocity = schedule.target(sample, noise, &timesteps).unwrap();
    assert!(stats::relative_error(&velocity.into(), &read(&format!("{prefix}.velocity"))) < 1e-6);
}

#[rstest]
#[case(StableDiffusionConfig::sd15_tiny(), false)]
#[case(StableDiffusionConfig::sd21_tiny(), true)]
fn the_loss_is_the_error_of_the_prediction(#[case] config: StableDiffusionConfig, #[case] velocity: bool) {
    let (device, schedule) = (crate::device(), NoiseSchedule::velocity());
    let model = config.init(&Rng::new(0), &device);
    let latents: Tensor<4> = Rng::new(1).normal(&[2, 4, 9, 10], 1.0, &device).into_ranked();
    let prompt = Prompt::from(Tokens::new([[1, 2, 3], [4, 5, 6]]).unwrap());

    let mut rng = Rng::new(2);
    let timesteps = [rng.below(1000), rng.below(1000)];
    let noise: Tensor<4> = rng.normal(&latents.dims(), 1.0, &device).into_ranked();
    let noisy = schedule.add_noise(latents.clone(), noise.clone(), &timesteps).unwrap();
    let prediction =
        model.unet().forward(noisy, &timesteps.map(|step| step as f32), model.encode(&prompt).unwrap());
    let target = if velocity { schedule.target(latents.clone(), noise, &timesteps).unwrap() } else { noise };
    let expected = (prediction.unwrap() - target).square().mean();

    let loss = model.loss(latents, &prompt, &mut Rng::new(2)).unwrap();
    assert!(stats::relative_error(&loss.into(), &expected.into()) < 1e-6);
}

#[test]
fn an_input_that_does_not_fit_is_named() {
    let device = crate::device();
    let model = StableDiffusionConfig::sd15_tiny().init(&Rng::new(0), &device);
    let unet = |sample, timesteps: &[f32], context| {
        model
            .unet()
            .forward(
                Tensor::zeros::<[usize; 4]>(sample, &device),
                timesteps,
                Tensor::zeros::<[usize; 3]>(context, &device),
            )
            .unwrap_err()
    };
    let message = "input `sample`: expected the shape [any, 4, any, any], found [1, 3, 8, 8]";
    assert_eq!(unet([1, 3, 8, 8], &[0.0], [1, 2, 12]).to_string(), message);
    assert_eq!(unet([1, 4, 0, 8], &[0.0], [1, 2, 12]).input(), "sample");
    assert_eq!(unet([2, 4, 8, 8], &[0.0], [2, 2, 12]).input(), "timestep");
    assert_eq!(unet([1, 4, 8, 8], &[0.0], [1, 2, 11]).input(), "encoder_hidden_states");
    assert_eq!(unet([1, 4, 8, 8], &[0.0], [2, 2, 12]).input(), "encoder_hidden_states");

    let encode = |ids: &[usize]| model.encode(&Tokens::new([ids]).unwrap().into()).unwrap_err().to_string();
    assert_eq!(encode(&[100]), "input `input_ids`: expected ids below 100, found 100");
    assert_eq!(encode(&[1; 8]), "input `input_ids`: expected at most 7 tokens a prompt, found 8");
    assert!(Tokens::new([vec![1], vec![1, 2]]).is_err());
    let zeros = Tensor::<2>::zeros([1, 2], &device);
    assert_eq!(
        NoiseSchedule::epsilon().add_noise(zeros.clone(), zeros, &[1000]).unwrap_err().input(),
        "timestep"
    );
}

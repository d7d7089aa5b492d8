//! The models in half precision.

use burn::prelude::*;
use burn::tensor::DType;
use gradzoo_models::{
    HalloConditions, HalloConfig, ModelFolder, Precision, StableDiffusion, StableDiffusionConfig,
    TemporalAttention, Tokens, Vae,
};
use gradzoo_ops::{AnyTensor, Rng, params, stats};
use rstest::rstest;

use crate::{device, distance, normal};

fn in_dtype<M: Module>(model: &M, dtype: DType) -> M {
    params::independent_copy(model, |value| value.constant().cast(dtype).in_place_of(value))
}

/// The loss is f32, and it and the whole gradient are close to those of the model in f32.
fn assert_follows_f32<M: Module>(model: &M, dtype: DType, tolerance: f64, loss: impl Fn(&M) -> Tensor<1>) {
    let run = |model: M| {
        let loss = loss(&model);
        let gradients = (loss.clone() * 1024.0).backward();
        let found = params::values(&model).into_iter().filter_map(|(_, leaf)| leaf.gradient(&gradients));
        (loss, Tensor::cat(found.map(|gradient| gradient.cast(DType::F32).flatten()).collect(), 0))
    };
    let ((half_loss, half), (loss, full)) = (run(in_dtype(model, dtype)), run(in_dtype(model, DType::F32)));
    assert_eq!(half_loss.dtype(), DType::F32);
    let errors = [distance(&half_loss, &loss), distance(&half, &full)];
    assert!(errors.iter().all(|&error| error > 0.0 && error < tolerance), "{errors:?}");
}

/// The inputs are f32 throughout.
#[rstest]
#[case(DType::BF16, 0.1)]
#[case(DType::F16, 0.0125)]
fn the_gradient_is_that_of_f32_within_the_rounding(#[case] dtype: DType, #[case] tolerance: f64) {
    let (device, shape) = (device().autodiff(), [2, 4, 3, 9, 9]);
    if !device.supports_dtype(dtype) {
        return;
    }
    let latents = || Rng::new(1).normal(&shape, 1.0, &device).into_ranked::<5>();
    let prompt = Tokens::new([[1, 7, 21], [1, 9, 21]]).unwrap().into();
    let model = StableDiffusionConfig::tune_a_video_tiny().init(&Rng::new(0), &device);
    assert_follows_f32(&model, dtype, tolerance, |model| {
        model.video_loss(latents(), &prompt, &mut Rng::new(2)).unwrap()
    });

    let (config, mut rng) = (HalloConfig::tiny(), Rng::new(3));
    let conditions = HalloConditions::random(&config, shape, |shape| rng.normal(shape, 1.0, &device));
    assert_follows_f32(&config.init(&Rng::new(0), &device), dtype, tolerance, |model| {
        model.loss(latents(), &conditions, &mut Rng::new(2)).unwrap()
    });
}

#[test]
fn scores_beyond_f16_do_not_overflow() {
    let attention = in_dtype(&TemporalAttention::new(16, 1, &Rng::new(0), &device()).unwrap(), DType::F16);
    let output = attention.forward((normal([1, 16, 5, 2, 2], 0) * 1000.0).cast(DType::F16)).unwrap();
    assert!(output.dtype() == DType::F16 && stats::norm(&AnyTensor::from(output)).is_finite());
}

#[test]
fn variances_beyond_f16_do_not_overflow() {
    let config = StableDiffusionConfig::sd15_tiny().unet().clone();
    let unet = config.init(&Rng::new(0), &device());
    let (sample, context) = (normal([1, 4, 9, 9], 0) * 2000.0, normal([1, 3, config.context_width()], 1));
    let [half, full] = [DType::F16, DType::F32].map(|dtype| {
        in_dtype(&unet, dtype).forward(sample.clone(), &[500.0], context.clone()).unwrap().cast(DType::F32)
    });
    assert!(distance(&half, &full) < 0.02, "{}", distance(&half, &full));
}

#[rstest]
fn a_folder_is_rounded_as_it_is_read(#[values(Precision::Bf16, Precision::F16)] precision: Precision) {
    let folder = ModelFolder::open(&crate::fixture("pipelines/sdxl")).unwrap();
    let rounding = folder.clone().with_precision(precision);
    let [early, late] = [&rounding, &folder].map(|folder| StableDiffusion::load(folder, &device()).unwrap());
    let bits = |model: &StableDiffusion| {
        Vec::from_iter(
            params::values(model).iter().map(|(_, value)| (value.dtype(), stats::fingerprint(value))),
        )
    };
    assert_eq!(bits(&early), bits(&in_dtype(&late, precision.dtype())));
    let vae = Vae::load(&rounding, &device()).unwrap();
    assert!(params::values(&vae).iter().all(|(_, value)| value.dtype() == DType::F32));
}

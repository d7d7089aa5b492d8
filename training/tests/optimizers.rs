//! Prodigy, AdamW in 8 bits, groups and the EMA.

use burn::module::Param;
use burn::prelude::*;
use gradzoo_ops::{Rng, stats};
use gradzoo_training::{AdamW, LossError, Objective, Prodigy, StepConfig, Trainer, ema_decay};
use rstest::rstest;
use tempfile::NamedTempFile;

#[derive(Module, Debug)]
struct Pair {
    first: Param<Tensor<1>>,
    second: Param<Tensor<1>>,
}

/// The squared distance of all weights from 3, with noise of this deviation on that target.
struct Pull(f32);

impl Objective<Pair> for Pull {
    type Batch = ();

    fn loss(&self, pair: &Pair, (): &(), rng: &mut Rng) -> Result<Tensor<1>, LossError> {
        let all = weights(pair);
        let noise = rng.normal(&all.dims(), self.0, &all.device()).into_ranked::<1>();
        Ok((all - noise - 3.0).square().sum())
    }
}

fn weights(pair: &Pair) -> Tensor<1> {
    Tensor::cat(vec![pair.first.val(), pair.second.val()], 0)
}

fn values(pair: &Pair) -> Vec<f64> {
    weights(pair).into_data().iter().collect()
}

/// The first weights are 0 and the second 0.5.
fn trainer(length: usize, config: StepConfig) -> Trainer<Pair> {
    let device = Device::flex().autodiff();
    let full = |value: f32| Param::from_tensor(Tensor::full([length], value, &device));
    Trainer::new(&Pair { first: full(0.0), second: full(0.5) }, &device, config).unwrap()
}

fn after(steps: usize, noise: f32, mut trainer: Trainer<Pair>) -> Trainer<Pair> {
    for _ in 0..steps {
        trainer.step(&Pull(noise), &[()]).unwrap();
    }
    trainer
}

/// The expected weights are those of prodigyopt 1.1.2, in f64.
#[rstest]
#[case(Prodigy::new(), [7.657_930e-4, 0.500_765_3])]
#[case(Prodigy::new().bias_correction(false).safeguard_warmup(false).beta3(0.9), [2.79766, 3.24334])]
fn prodigy_takes_the_steps_of_the_original(#[case] prodigy: Prodigy, #[case] expected: [f64; 2]) {
    let device = Device::flex().autodiff();
    let start =
        |value: f64| Param::from_tensor(Tensor::from_data([value], (&device, burn::tensor::DType::F64)));
    struct Exact;
    impl Objective<Pair> for Exact {
        type Batch = ();

        fn loss(&self, pair: &Pair, (): &(), _: &mut Rng) -> Result<Tensor<1>, LossError> {
            Ok((weights(pair) - 3.0).square().sum())
        }
    }
    let config = StepConfig::new().optimizer(prodigy).learning_rate(0.8);
    let mut trainer = Trainer::new(&Pair { first: start(0.0), second: start(0.5) }, &device, config).unwrap();
    for _ in 0..60 {
        trainer.step(&Exact, &[()]).unwrap();
    }
    for (found, expected) in values(trainer.model()).into_iter().zip(expected) {
        assert!((found / expected - 1.0).abs() < 1e-3, "{found} for {expected}");
    }
}

#[test]
fn adamw_in_8_bits_goes_the_same_way_in_under_three_tenths_of_the_state() {
    const LENGTH: usize = 20_000;
    let [(whole, whole_bytes), (small, small_bytes)] = [AdamW::new(), AdamW::new().in_8_bits()].map(|adam| {
        let config = StepConfig::new().optimizer(adam).learning_rate(1e-2);
        let (trainer, file) = (after(100, 5.0, trainer(LENGTH, config)), NamedTempFile::new().unwrap());
        trainer.save_state(file.path()).unwrap();
        (trainer.model().first.val(), file.path().metadata().unwrap().len() - 8 * LENGTH as u64)
    });
    assert!((small_bytes as f64) < 0.26 * whole_bytes as f64, "{small_bytes} of {whole_bytes}");
    assert!((small.clone().mean() / whole.clone().mean() - 1.0).abs().into_scalar::<f64>() < 0.01);
    assert!(stats::relative_error(&small.into(), &whole.into()) < 0.1);
}

#[test]
fn a_group_has_its_own_rate_and_decay() {
    let config = StepConfig::new().learning_rate(0.1).optimizer(AdamW::new().weight_decay(0.0));
    let found = values(after(1, 0.0, trainer(1, config.group("second", 0.5, Some(2.0)))).model());
    assert!((found[0] - 0.1).abs() < 1e-5 && (found[1] - (0.5 * 0.9 + 0.05)).abs() < 1e-5, "{found:?}");
}

#[rstest]
#[case(StepConfig::new().group("third", 1.0, None), "`third` matches no")]
#[case(StepConfig::new().group("first", -1.0, None), "zero or more")]
#[case(StepConfig::new().group("first", 0.5, None).optimizer(Prodigy::new()), "one step size")]
#[case(StepConfig::new().optimizer(Prodigy::new().beta3(1.0)), "beta3")]
fn a_setting_that_makes_no_sense_is_refused(#[case] config: StepConfig, #[case] words: &str) {
    let pair = trainer(1, StepConfig::new()).into_model();
    let error = Trainer::new(&pair, &Device::flex().autodiff(), config).unwrap_err().to_string();
    assert!(error.contains(words), "{error}");
}

#[test]
fn the_ema_follows_the_weights_as_diffusers_does() {
    let (mut trainer, mut expected) = (trainer(1, StepConfig::new().learning_rate(0.1).ema(ema_decay)), 0.0);
    for decay in [0.0, 2.0 / 11.0, 3.0 / 12.0, 4.0 / 13.0] {
        trainer = after(1, 0.0, trainer);
        expected = decay * expected + (1.0 - decay) * values(trainer.model())[0];
        assert!((values(&trainer.averaged_model())[0] - expected).abs() < 1e-6);
    }
    assert_eq!(ema_decay(1_000_000), 0.9999);
}

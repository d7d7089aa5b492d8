//! The step's arithmetic, on a model whose gradients can be worked out by hand.

use std::time::Duration;

use burn::module::Param;
use burn::optim::SgdConfig;
use burn::prelude::*;
use gradzoo_ops::{Rng, params};
use gradzoo_training::{
    Collective, CollectiveError, LossError, Objective, Optimizer, StepConfig, Techniques, ThreadRank,
    TrainError, Trainer,
};
use rstest::rstest;

/// Three numbers.
type Model = [Param<Tensor<1>>; 3];

fn model(values: [f32; 3]) -> Model {
    values.map(|value| Param::from_data([value], &device()))
}

fn device() -> Device {
    plain_device().autodiff()
}

fn numbers(model: &Model) -> [f32; 3] {
    model.each_ref().map(|param| param.val().into_scalar())
}

/// The gradient of each number, or none for one that the loss leaves out, and the batch's weight.
type Batch = ([Option<f32>; 3], f64);

struct Slopes;

impl Objective<Model> for Slopes {
    type Batch = Batch;

    fn loss(&self, model: &Model, (slopes, _): &Batch, _: &mut Rng) -> Result<Tensor<1>, LossError> {
        assert!(slopes[0] != Some(-666.0), "this rank dies");
        if slopes[0] == Some(-1.0) {
            return Err("this batch is bad".into());
        }
        let terms = model.iter().zip(slopes).filter_map(|(param, slope)| Some(param.val() * (*slope)?));
        Ok(terms.fold(Tensor::zeros([1], &device()), |sum, term| sum + term))
    }

    fn weight(&self, (_, weight): &Batch) -> f64 {
        *weight
    }
}

/// Subtracts the gradient itself.
fn plain_descent() -> StepConfig {
    StepConfig::new().optimizer(Optimizer::from_burn(SgdConfig::new().build())).learning_rate(1.0)
}

fn on_ranks<T: Send>(ranks: Vec<ThreadRank>, work: impl Fn(usize, ThreadRank) -> T + Sync) -> Vec<Option<T>> {
    std::thread::scope(|scope| {
        let threads: Vec<_> = ranks.into_iter().map(|rank| scope.spawn(|| work(rank.rank(), rank))).collect();
        threads.into_iter().map(|thread| thread.join().ok()).collect()
    })
}

fn assert_close(found: [f32; 3], expected: [f32; 3]) {
    assert!(found.iter().zip(expected).all(|(found, expected)| (found - expected).abs() < 2e-6), "{found:?}");
}

#[test]
fn the_defaults_are_those_of_torchs_adamw() {
    let mut trainer =
        Trainer::new(&model([10.0, 1.0, 1.0]), &device(), StepConfig::new().learning_rate(0.1)).unwrap();
    trainer.step(&Slopes, &[([Some(2.0), Some(1e-8), None], 1.0)]).unwrap();
    // Decay takes 0.1%, a gradient as small as epsilon makes half a step, and no gradient makes none at all.
    assert_close(numbers(trainer.model()), [9.89, 0.949, 1.0]);
    trainer.step(&Slopes, &[([Some(0.0), None, None], 1.0)]).unwrap();
    let coast = (0.18f32 / 0.19) / (0.003996f32 / 0.001999).sqrt();
    assert_close(numbers(trainer.model()), [9.89 * 0.999 - 0.1 * coast, 0.949, 1.0]);
}

#[test]
fn micro_batches_are_averaged_by_weight() {
    let mut trainer = Trainer::new(&model([1.0; 3]), &device(), plain_descent()).unwrap();
    let step = trainer
        .step(&Slopes, &[([Some(4.0), Some(8.0), None], 1.0), ([Some(8.0), None, None], 3.0)])
        .unwrap();
    assert_eq!((numbers(trainer.model()), step.loss()), ([-6.0, -1.0, 1.0], 9.0));
}

#[rstest]
#[case(1.0, 1.0, [-0.6, -0.8, 0.0])]
#[case(1.0, 10.0, [-3.0, -4.0, 0.0])]
#[case::squares_overflow(1e25, 1.0, [-0.6, -0.8, 0.0])]
fn clipping_is_by_the_global_norm(#[case] size: f32, #[case] limit: f64, #[case] expected: [f32; 3]) {
    let mut trainer = Trainer::new(&model([0.0; 3]), &device(), plain_descent().clip_norm(limit)).unwrap();
    let step = trainer.step(&Slopes, &[([Some(3.0 * size), Some(4.0 * size), None], 1.0)]).unwrap();
    assert!((step.gradient_norm() / f64::from(5.0 * size) - 1.0).abs() < 1e-6);
    assert_close(numbers(trainer.model()), expected);
}

#[test]
fn ranks_start_from_rank_0_and_may_take_different_branches() {
    let batches: [&[Batch]; 3] = [
        &[([Some(4.0), None, None], 1.0)],
        &[([Some(2.0), Some(6.0), None], 1.0), ([Some(1.0), None, None], 2.0)],
        &[],
    ];
    let results = on_ranks(ThreadRank::group(3), |index, rank| {
        let start = model([10.0 + index as f32; 3]);
        let mut trainer = Trainer::distributed(&start, &device(), plain_descent(), Box::new(rank)).unwrap();
        let step = trainer.step(&Slopes, batches[index]).unwrap();
        (numbers(trainer.model()), step.loss())
    });
    assert_eq!(results, [Some(([8.0, 8.5, 10.0], 35.0)); 3]);
}

#[test]
fn a_parameter_that_no_rank_reaches_does_not_decay() {
    let results = on_ranks(ThreadRank::group(2), |_, rank| {
        let mut trainer =
            Trainer::distributed(&model([1.0; 3]), &device(), StepConfig::new(), Box::new(rank)).unwrap();
        trainer.step(&Slopes, &[([Some(1.0), Some(0.0), None], 1.0)]).unwrap();
        numbers(trainer.model()).map(|number| number == 1.0)
    });
    assert_eq!(results, [Some([false, false, true]); 2]);
}

#[test]
fn sums_are_in_the_order_of_the_ranks_whoever_comes_first() {
    let results = on_ranks(ThreadRank::group(3), |index, mut rank| {
        std::thread::sleep(Duration::from_millis(30 * (2 - index as u64)));
        let own = Tensor::<1>::from_floats([[1e8, -1e8, 1.0][index]], &plain_device());
        rank.sum(vec![own.into()]).unwrap().remove(0).flatten().into_scalar::<f32>()
    });
    assert_eq!(results, [Some(1.0); 3]);
}

#[rstest]
#[case::panics(Some(-666.0))]
#[case::fails_and_lingers(Some(-1.0))]
#[case::ends_early(None)]
fn a_lost_rank_is_an_error_and_not_a_hang(#[case] slope: Option<f32>) {
    let results = on_ranks(ThreadRank::group(3), |index, rank| {
        let mut trainer =
            Trainer::distributed(&model([1.0; 3]), &device(), plain_descent(), Box::new(rank)).unwrap();
        let slope = if index == 1 { slope? } else { 1.0 };
        let result = trainer.step(&Slopes, &[([Some(slope), None, None], 1.0)]);
        assert_eq!(numbers(trainer.model()), [1.0; 3]);
        Some((result.unwrap_err(), trainer))
    });
    for index in [0, 2] {
        assert!(matches!(results[index], Some(Some((TrainError::Collective(CollectiveError::Lost(_)), _)))));
    }
}

#[test]
fn a_stalled_rank_times_out_and_a_rank_out_of_step_is_noticed() {
    let mut ranks = ThreadRank::group(2);
    let timeout = Duration::from_millis(50);
    assert_eq!(
        ranks.remove(0).timeout(timeout).gather(Vec::new()),
        Err(CollectiveError::Timeout(1, timeout))
    );
    assert!(matches!(ranks[0].sum(Vec::new()), Err(CollectiveError::OutOfStep(_))));
}

#[test]
fn ranks_with_different_models_name_the_difference() {
    let results = on_ranks(ThreadRank::group(2), |index, rank| {
        let own = params::set_trainable(model([1.0; 3]), |name| index == 0 || name != "2");
        Trainer::distributed(&own, &device(), StepConfig::new(), Box::new(rank)).unwrap_err().to_string()
    });
    let message = "rank 1 has `2` (frozen, F32, [1]) where rank 0 has `2` (trainable, F32, [1])";
    assert_eq!(results, [Some(message.to_owned()), Some(message.to_owned())]);
}

#[rstest]
#[case(&[([None; 3], 1.0)], "no trainable parameter got a gradient")]
#[case(&[([Some(1.0), Some(f32::NAN), None], 1.0)], "1 tensors are not finite, first `1`")]
#[case(&[([Some(-1.0), None, None], 1.0)], "this batch is bad")]
#[case(&[([Some(1.0), None, None], 0.0)], "weights: expected positive numbers")]
#[case(&[], "expected at least one")]
fn a_refused_step_changes_nothing(#[case] batches: &[Batch], #[case] message: &str) {
    let mut trainer = Trainer::new(&model([1.0; 3]), &device(), plain_descent()).unwrap();
    let error = trainer.step(&Slopes, batches).unwrap_err().to_string();
    assert!(error.contains(message), "{error}");
    trainer.step(&Slopes, &[([Some(1.0), None, None], 1.0)]).unwrap();
    assert_eq!(numbers(trainer.model()), [0.0, 1.0, 1.0]);
}

#[test]
fn a_set_up_that_cannot_train_is_refused() {
    let refusal =
        |model: &Model, device, config| Trainer::new(model, &device, config).unwrap_err().to_string();
    let [a, b, _] = model([1.0; 3]);
    assert!(refusal(&[a.clone(), b, a], device(), StepConfig::new()).contains("`0` and `2` share one id"));
    let sound = model([1.0; 3]);
    assert!(
        refusal(&sound.clone().no_grad(), device(), StepConfig::new()).contains("no parameter is trainable")
    );
    assert!(refusal(&sound, plain_device(), StepConfig::new()).contains("one with autodiff"));
    assert!(refusal(&sound, device(), StepConfig::new().learning_rate(-1.0)).contains("learning rate"));
    assert!(refusal(&sound, device(), StepConfig::new().clip_norm(0.0)).contains("clip norm"));
    assert!(
        refusal(
            &sound,
            device(),
            StepConfig::new().optimizer(gradzoo_training::AdamW::new().betas(1.0, 0.5))
        )
        .contains("betas")
    );
}

#[test]
fn techniques_apply_in_their_own_order() {
    let layers = || [(); 3].map(|()| nn::LinearConfig::new(2, 2).init(&device()));
    let lora = gradzoo_lora::Lora::new(1, 1.0).targets(["0", "1"]);
    let techniques = Techniques::new().freeze(["1.lora_A"]).train(["2.bias"]).adapters(lora);
    let trainable = params::values(&techniques.apply(layers(), &Rng::new(0)).unwrap())
        .into_iter()
        .filter(|(_, value)| value.is_trainable());
    let names: Vec<_> = trainable.map(|(name, _)| name).collect();
    assert_eq!(names, ["0.lora_A.weight", "0.lora_B.weight", "1.lora_B.weight", "2.bias"]);
    assert!(matches!(
        Techniques::new().train(["3"]).apply(layers(), &Rng::new(0)),
        Err(TrainError::NoMatch(_))
    ));
}

#[rstest]
#[case::nothing(Techniques::new(), [true, true, false])]
#[case::frozen(Techniques::new().freeze(["1.0"]), [false, true, false])]
#[case::half_frozen(Techniques::new().freeze(["gamma"]), [true, true, false])]
#[case::weights_frozen(Techniques::new().freeze(["1.1.gamma", "1.1.beta"]), [true, false, false])]
#[case::statistics_frozen(Techniques::new().freeze(["1.1.running_*"]), [true, false, false])]
#[case::not_selected(Techniques::new().train(["1.0", "1.2"]), [true, false, false])]
#[case::adapters(with_adapters(), [false, false, false])]
#[case::selected_beside_adapters(with_adapters().train(["1.1.gamma", "1.2"]), [false, true, false])]
fn a_norm_updates_its_statistics_only_while_it_trains(
    #[case] techniques: Techniques,
    #[case] updates: [bool; 3],
) {
    let (_, norms, dropout) = techniques.apply(with_norms(), &Rng::new(0)).unwrap();
    assert_eq!(norms.map(|norm| norm.training.is_enabled()), updates);
    assert!(dropout.training.is_enabled());
}

#[test]
fn a_norm_that_earlier_adapters_froze_can_train_again() {
    let adapted = with_adapters().apply(with_norms(), &Rng::new(0)).unwrap();
    let (_, norms, _) = Techniques::new().train(["1.0"]).apply(adapted, &Rng::new(0)).unwrap();
    assert_eq!(norms.map(|norm| norm.training.is_enabled()), [true, false, false]);
}

/// The user has switched the last norm off, and left its weights trainable.
fn with_norms() -> (nn::Linear, [nn::BatchNorm; 3], nn::Dropout) {
    let mut norms = [(); 3].map(|()| nn::BatchNormConfig::new(2).init(&device()));
    norms[2].training = Param::from_bool(false);
    (nn::LinearConfig::new(2, 2).init(&device()), norms, nn::DropoutConfig::new(0.5).init())
}

fn with_adapters() -> Techniques {
    Techniques::new().adapters(gradzoo_lora::Lora::new(1, 1.0).targets(["0"]))
}

fn plain_device() -> Device {
    gradzoo_ops::devices::from_env().unwrap().remove(0)
}

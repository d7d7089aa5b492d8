//! Mixed precision and its loss scale.

use std::path::Path;

use burn::module::Param;
use burn::optim::SgdConfig;
use burn::prelude::*;
use burn::tensor::DType;
use gradzoo_ops::files::{TensorFile, write_tensors};
use gradzoo_ops::{Rng, devices, params, widened};
use gradzoo_training::{
    LossError, Objective, Optimizer, Precision, StepConfig, ThreadRank, TrainError, Trainer,
};
use rstest::rstest;
use tempfile::NamedTempFile;

/// A trainable 1 and a frozen 1.
type Model = [Param<Tensor<1>>; 2];

/// The loss is their product times the batch, which is therefore the gradient.
struct Slope;

impl Objective<Model> for Slope {
    type Batch = f64;

    fn loss(&self, [trained, frozen]: &Model, slope: &f64, _: &mut Rng) -> Result<Tensor<1>, LossError> {
        assert!(trained.val().dtype() != DType::F32 && trained.val().dtype() == frozen.val().dtype());
        Ok(widened(trained.val() * frozen.val()) * *slope)
    }
}

fn device() -> Device {
    devices::from_env().unwrap().remove(0).autodiff()
}

fn on_rank(rank: ThreadRank, precision: Precision, learning_rate: f64) -> Result<Trainer<Model>, TrainError> {
    let model =
        params::set_trainable([(); 2].map(|()| Param::from_data([1.0], &device())), |name| name == "0");
    let config = StepConfig::new().optimizer(Optimizer::from_burn(SgdConfig::new().build()));
    Trainer::distributed(
        &model,
        &device(),
        config.precision(precision).learning_rate(learning_rate),
        Box::new(rank),
    )
}

fn alone(precision: Precision, learning_rate: f64) -> Trainer<Model> {
    on_rank(ThreadRank::group(1).remove(0), precision, learning_rate).unwrap()
}

fn state(trainer: &Trainer<Model>) -> (f32, u64, u64, f64) {
    (trainer.model()[0].val().into_scalar(), trainer.steps(), trainer.skipped_steps(), trainer.loss_scale())
}

#[rstest]
fn steps_below_the_spacing_of_half_precision_add_up(
    #[values(Precision::Bf16, Precision::F16)] precision: Precision,
) {
    if !device().supports_dtype(precision.dtype()) {
        let error = on_rank(ThreadRank::group(1).remove(0), precision, 1.0).unwrap_err();
        return assert!(error.to_string().contains("one that the device computes in"));
    }
    let mut trainer = alone(precision, 2f64.powi(-18));
    (0..8).for_each(|_| assert!(!trainer.step(&Slope, &[0.25]).unwrap().is_skipped()));
    assert_eq!(state(&trainer).0, 1.0 - 2f32.powi(-17));
    assert_eq!(trainer.model().each_ref().map(|param| param.val().dtype()), [DType::F32, precision.dtype()]);
}

#[test]
fn a_gradient_below_the_range_of_f16_survives() {
    let mut trainer = alone(Precision::F16, 2f64.powi(28));
    let step = trainer.step(&Slope, &[2f64.powi(-30)]).unwrap();
    assert_eq!((state(&trainer).0, step.gradient_norm()), (0.75, 2f64.powi(-30)));
}

#[test]
fn an_overflow_on_one_rank_is_skipped_by_all() {
    let run = |rank: ThreadRank, slope: f64| {
        let mut trainer = on_rank(rank, Precision::F16, 0.125).unwrap();
        let states = (0..4).map(|_| (trainer.step(&Slope, &[slope]).unwrap().is_skipped(), state(&trainer)));
        Vec::from_iter(states)
    };
    let states = std::thread::scope(|scope| {
        let ranks = ThreadRank::group(2).into_iter().zip([0.0, 8.0]);
        let threads = Vec::from_iter(ranks.map(|(rank, slope)| scope.spawn(move || run(rank, slope))));
        Vec::from_iter(threads.into_iter().map(|thread| thread.join().unwrap()))
    });
    // The second rank's share of the gradient is 4, and f16 ends just below 65,536.
    let expected = [
        (true, (1.0, 0, 1, 32_768.0)),
        (true, (1.0, 0, 2, 16_384.0)),
        (true, (1.0, 0, 3, 8_192.0)),
        (false, (0.5, 1, 3, 8_192.0)),
    ];
    assert_eq!(states, [expected; 2]);
}

#[rstest]
#[case::the_gradient_is_too_large_unscaled(1e6, 16)]
#[case::the_loss_is_not_finite(f64::INFINITY, 0)]
fn skipping_ends_where_no_scale_would_help(#[case] slope: f64, #[case] skips: u64) {
    let mut trainer = alone(Precision::F16, 1.0);
    let error = (0..20).find_map(|_| trainer.step(&Slope, &[slope]).err());
    assert!(matches!(error, Some(TrainError::NonFinite(names)) if names == ["0"]));
    assert_eq!((state(&trainer).0, trainer.steps(), trainer.skipped_steps()), (1.0, 0, skips));
}

#[test]
fn ranks_of_different_precisions_are_refused() {
    let errors = std::thread::scope(|scope| {
        let ranks = ThreadRank::group(2).into_iter().zip([Precision::F32, Precision::F16]);
        let threads =
            Vec::from_iter(ranks.map(|(rank, precision)| scope.spawn(move || on_rank(rank, precision, 1.0))));
        Vec::from_iter(threads.into_iter().map(|thread| thread.join().unwrap().unwrap_err().to_string()))
    });
    assert_eq!(errors, ["rank 1 has the precision f16 where rank 0 has the precision f32"; 2]);
}

fn after_overflows() -> Trainer<Model> {
    let mut trainer = alone(Precision::F16, 0.125);
    (0..4).for_each(|_| _ = trainer.step(&Slope, &[4.0]).unwrap());
    trainer
}

#[test]
fn the_loss_scale_is_saved_and_a_state_of_version_2_opens() {
    let (first, file) = (after_overflows(), NamedTempFile::new().unwrap());
    first.save_state(file.path()).unwrap();
    let stored = Path::new(env!("CARGO_MANIFEST_DIR")).join("../fixtures/states/version-2.safetensors");
    for path in [file.path(), &stored] {
        let mut resumed = alone(Precision::F16, 0.125);
        resumed.load_state(path).unwrap();
        assert_eq!(state(&resumed), (0.5, 1, 3, 8_192.0));
    }
}

#[rstest]
fn a_loss_scale_that_no_run_reaches_is_refused(
    #[values(&[33, 0, 0][..], &[1, 2000, 0], &[1, 0], &[-1, 0, 0])] scale: &[i64],
) {
    let scratch = NamedTempFile::new().unwrap();
    after_overflows().save_state(scratch.path()).unwrap();
    let file = TensorFile::open(scratch.path()).unwrap();
    let entry = |name: &str| match name {
        "loss_scale" => (name.to_owned(), TensorData::new(scale.to_vec(), [scale.len()])),
        _ => (name.to_owned(), file.data(name).unwrap()),
    };
    write_tensors(scratch.path(), &Vec::from_iter(file.names().map(entry))).unwrap();
    let mut resumed = alone(Precision::F16, 0.125);
    assert!(resumed.load_state(scratch.path()).unwrap_err().to_string().contains("`loss_scale`"));
    assert_eq!(state(&resumed), (1.0, 0, 0, 65_536.0));
}

//! A trainer's state in a file.

use std::path::Path;

use burn::nn::{BatchNorm, BatchNormConfig, Linear, LinearConfig};
use burn::optim::SgdConfig;
use burn::prelude::*;
use gradzoo_ops::files::{TensorFile, write_tensors};
use gradzoo_ops::{Rng, params, stats};
use gradzoo_training::{AdamW, LossError, Objective, Optimizer, Prodigy, StepConfig, Trainer, ema_decay};
use rstest::rstest;
use tempfile::NamedTempFile;

type Net = (Linear, BatchNorm);

struct Noisy;

impl Objective<Net> for Noisy {
    type Batch = ();

    fn loss(&self, (linear, norm): &Net, (): &(), rng: &mut Rng) -> Result<Tensor<1>, LossError> {
        let x: Tensor<2> = rng.normal(&[6, 3], 1.0, &linear.weight.device()).into_ranked();
        Ok((norm.forward(linear.forward(x.clone())) - x).square().mean())
    }
}

fn trainer(seed: u64, config: StepConfig) -> Trainer<Net> {
    let (device, rng) = (gradzoo_ops::devices::from_env().unwrap().remove(0).autodiff(), Rng::new(seed));
    let linear = LinearConfig::new(3, 3).with_bias(false).init(&device);
    let linear = params::load(linear, |name| Some(rng.fork(name).normal(&[3, 3], 0.5, &device)));
    Trainer::new(&(linear, BatchNormConfig::new(3).init(&device)), &device, config).unwrap()
}

fn after(steps: usize, mut trainer: Trainer<Net>) -> Trainer<Net> {
    for _ in 0..steps {
        trainer.step(&Noisy, &[()]).unwrap();
    }
    trainer
}

fn bits(trainer: &Trainer<Net>) -> (u64, Vec<u128>) {
    let values = [params::values(trainer.model()), params::values(&trainer.averaged_model())].concat();
    (trainer.steps(), values.iter().map(|(_, value)| stats::fingerprint(value)).collect())
}

fn momentum() -> StepConfig {
    let sgd = SgdConfig::new().with_momentum(Some(burn::optim::momentum::MomentumConfig::new()));
    StepConfig::new().optimizer(Optimizer::from_burn(sgd.build()))
}

fn prodigy() -> StepConfig {
    StepConfig::new().optimizer(Prodigy::new()).learning_rate(1.0).ema(ema_decay)
}

fn small() -> StepConfig {
    StepConfig::new().optimizer(AdamW::new().in_8_bits())
}

#[rstest]
fn a_resumed_run_has_the_bits_of_a_straight_one(
    #[values(StepConfig::new(), momentum(), prodigy(), small())] config: StepConfig,
    #[values(0, 3, 9)] saved_at: usize,
) {
    let (file, first) = (NamedTempFile::new().unwrap(), after(saved_at, trainer(0, config.clone())));
    first.save_state(file.path()).unwrap();
    let mut resumed = trainer(1, config);
    resumed.load_state(file.path()).unwrap();
    assert_eq!(bits(&after(2, resumed)), bits(&after(2, first)));
}

#[rstest]
#[case("version-1", StepConfig::new())]
#[case("version-3-prodigy", prodigy())]
#[case("version-3-8bit", small())]
fn a_stored_state_opens(#[case] name: &str, #[case] config: StepConfig) {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("../fixtures/states/{name}.safetensors"));
    let mut resumed = trainer(1, config.clone());
    resumed.load_state(&path).unwrap();
    let [resumed, straight] = [after(2, resumed), after(5, trainer(0, config))];
    assert_eq!(resumed.steps(), 5);
    for ((name, found), (_, expected)) in
        params::values(resumed.model()).iter().zip(params::values(straight.model()))
    {
        assert!(stats::relative_error(found, &expected) < 1e-5, "{name}");
    }
}

#[rstest]
#[case("version", Some(TensorData::from([4i64])), "`version`: expected 1 to 3, found 4")]
#[case("version", Some(TensorData::from([2i64])), "`loss_scale`")]
#[case("loss_scale", Some(TensorData::from([1i64, 0, 0])), "the state of a weight")]
#[case("steps", None, "`steps`")]
#[case("weight/1.running_var", None, "missing: 1.running_var")]
#[case("weight/1.gamma", Some(TensorData::from([1f32; 4])), "misshapen: 1.gamma")]
#[case("weight/1.gamma", Some(TensorData::from([1f64; 3])), "expected F32, found F64")]
#[case("tensor/1.gamma/momentum.moment_2", None, "the state of this trainer's optimizer")]
#[case("tensor/1.gamma/momentum.moment_2", Some(TensorData::from([1f64; 3])), "expected F32, the only type")]
#[case("tensor/1.gamma/momentum.moment_2", Some(TensorData::from([1f32; 2])), "the state of this trainer's optimizer")]
#[case("average/1.gamma", Some(TensorData::from([1f32; 3])), "unused: average/1.gamma")]
#[case("tensor/1.gamma/more", Some(TensorData::from([1f32; 3])), "the state of this trainer's optimizer")]
#[case("tensor/2.gamma/more", Some(TensorData::from([1f32; 3])), "the state of a weight")]
fn a_state_that_does_not_fit_changes_nothing(
    #[case] key: &str,
    #[case] value: Option<TensorData>,
    #[case] message: &str,
) {
    let scratch = NamedTempFile::new().unwrap();
    after(2, trainer(0, StepConfig::new())).save_state(scratch.path()).unwrap();
    let file = TensorFile::open(scratch.path()).unwrap();
    let others =
        file.names().filter(|&name| name != key).map(|name| (name.to_owned(), file.data(name).unwrap()));
    write_tensors(scratch.path(), &Vec::from_iter(others.chain(value.map(|value| (key.to_owned(), value)))))
        .unwrap();

    let mut resumed = after(1, trainer(1, StepConfig::new()));
    let error = resumed.load_state(scratch.path()).unwrap_err().to_string();
    assert!(error.contains(message), "{error}");
    assert_eq!(bits(&after(1, resumed)), bits(&after(2, trainer(1, StepConfig::new()))));
}

#[rstest]
#[case(StepConfig::new(), momentum(), "this trainer's optimizer")]
#[case(StepConfig::new(), small(), "this trainer's optimizer")]
#[case(small(), StepConfig::new(), "this trainer's optimizer")]
#[case(StepConfig::new(), prodigy(), "prodigy")]
#[case(StepConfig::new(), StepConfig::new().ema(ema_decay), "missing: average/")]
fn the_state_of_another_optimizer_is_refused(
    #[case] saved: StepConfig,
    #[case] own: StepConfig,
    #[case] words: &str,
) {
    let file = NamedTempFile::new().unwrap();
    after(1, trainer(0, saved)).save_state(file.path()).unwrap();
    let error = trainer(0, own).load_state(file.path()).unwrap_err().to_string();
    assert!(error.contains(words), "{error}");
}

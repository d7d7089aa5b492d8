//! Cases made from `sd15-lora` by an AdamW in f64, whose gradients are the model's own plus noise.

use std::path::Path;

use gradzoo_models::StableDiffusion;
use gradzoo_ops::files::write_tensors;
use gradzoo_ops::stats;
use gradzoo_training::Techniques;
use rstest::rstest;

use super::*;
use crate::case::Case;
use crate::parity::inputs::Inputs;
use crate::parity::stable_diffusion::forward;

const STEPS: u8 = 5;
const SETTINGS: Settings = Settings {
    lr: 2e-3,
    betas: (0.9, 0.999),
    eps: 1e-8,
    weight_decay: 0.1,
    steps: NonZeroU8::new(STEPS).unwrap(),
    gradient_clipping: None,
};

/// How a case is made.
struct Original {
    settings: Settings,
    /// For each of the two moments.
    corrects_bias: [bool; 2],
    /// The relative error of each gradient.
    noise: f64,
    /// Whether the adapters start with `lora_B` at zero. Step 2 is then the first with a gradient for `lora_A`.
    starts_at_zero: bool,
    seed: u64,
}

const SOUND: Original =
    Original { settings: SETTINGS, corrects_bias: [true; 2], noise: 7e-6, starts_at_zero: false, seed: 0 };

struct Outcome {
    comparisons: Vec<Comparison>,
    /// The worst relative error of a displacement, if the model takes every step with its own gradients and every
    /// element counts in full.
    naive_error: f64,
}

impl Outcome {
    fn departures(&self) -> Vec<String> {
        self.comparisons.iter().filter(|comparison| !comparison.passed()).map(Comparison::to_string).collect()
    }
}

fn floats(tensor: &AnyTensor) -> Vec<f64> {
    tensor.to_data().iter().collect()
}

fn data(values: &[f64], shape: &[usize]) -> TensorData {
    TensorData::new(Vec::from_iter(values.iter().map(|&value| value as f32)), shape.to_vec())
}

impl Original {
    /// Makes the case, and compares an AdamW with `ours` with it.
    fn compare(&self, ours: &Settings) -> Outcome {
        let case = Case::open(&Path::new(env!("CARGO_MANIFEST_DIR")).join("../fixtures/sd15-lora")).unwrap();
        let inputs = Inputs::open(&case, &Device::flex()).unwrap();
        let base = StableDiffusion::load(&case.folder, &inputs.device).unwrap();
        let techniques = case.adapters().unwrap().into_values().fold(Techniques::new(), Techniques::adapters);
        let model = params::map(techniques.apply(base, &Rng::new(0)).unwrap(), |name, value| {
            (self.starts_at_zero && name.contains("lora_B")).then(|| value.zeros_like().in_place_of(value))
        });
        let forward = |model: &StableDiffusion| forward(model, &inputs);
        let objective = MeanSquaredError::new(&inputs, &forward);

        let folder = tempfile::tempdir().unwrap();
        self.write(&model, &objective, folder.path());
        let [first_step, steps] =
            ["first", "steps"].map(|name| Expected::open(&folder.path().join(name)).unwrap());
        Outcome {
            comparisons: compare(&model, &objective, ours, &first_step, &steps).unwrap(),
            naive_error: naive_error(&model, &objective, ours, &steps),
        }
    }

    fn write<M: Module>(&self, model: &M, objective: &MeanSquaredError<'_, M>, folder: &Path) {
        let device = &objective.inputs.device;
        let mut model = model.clone();
        let mut rng = Rng::new(self.seed);
        let mut moments = BTreeMap::new();
        let (mut first_step, mut steps, mut losses) = (Vec::new(), Vec::new(), Vec::new());
        for number in 1..=STEPS {
            let seen =
                step(&mut Trainer::new(&model, device, StepConfig::new()).unwrap(), objective).unwrap();
            losses.push(seen.loss);
            model = params::map(model, |name, weight| {
                let exact = seen.gradients.get(name)?;
                let shape = weight.shape();
                let count = shape.iter().product::<usize>();
                let deviation = self.noise * stats::norm(exact) / (count as f64).sqrt();
                let noise = rng.normal(&shape, 1.0, &Device::flex()) * deviation;
                let gradient = floats(&(exact.clone() + noise));

                let moments = moments.entry(name.to_owned()).or_insert_with(|| vec![[0.0; 2]; count]);
                let mut values = floats(weight);
                for index in 0..count {
                    values[index] = self.update(values[index], gradient[index], &mut moments[index], number);
                }
                if number == 1 {
                    first_step.push((format!("grad.{name}"), data(&gradient, &shape)));
                }
                if number == 1 || number == STEPS {
                    steps.push((format!("step{number}.{name}"), data(&values, &shape)));
                }
                Some(AnyTensor::from_data(data(&values, &shape), &Device::flex()).in_place_of(weight))
            });
        }
        steps.push(("losses".to_owned(), data(&losses, &[losses.len()])));
        write_tensors(&folder.join("first"), &first_step).unwrap();
        write_tensors(&folder.join("steps"), &steps).unwrap();
    }

    fn update(&self, weight: f64, gradient: f64, moments: &mut [f64; 2], step: u8) -> f64 {
        let Settings { lr, betas, eps, weight_decay, .. } = self.settings;
        let betas = [f64::from(betas.0), f64::from(betas.1)];
        let mut corrected = [0.0; 2];
        for (index, power) in [gradient, gradient * gradient].into_iter().enumerate() {
            moments[index] = betas[index] * moments[index] + (1.0 - betas[index]) * power;
            let correction =
                if self.corrects_bias[index] { 1.0 - betas[index].powi(step.into()) } else { 1.0 };
            corrected[index] = moments[index] / correction;
        }
        let decayed = weight * (1.0 - lr * f64::from(weight_decay));
        decayed - lr * corrected[0] / (corrected[1].sqrt() + f64::from(eps))
    }
}

fn naive_error<M: Module>(
    model: &M,
    objective: &MeanSquaredError<'_, M>,
    ours: &Settings,
    steps: &Expected,
) -> f64 {
    let mut trainer = Trainer::new(model, &objective.inputs.device, ours.step_config()).unwrap();
    let (mut after, mut losses) = (Vec::new(), Vec::new());
    for _ in 0..STEPS {
        losses.push(step(&mut trainer, objective).unwrap().loss);
        after.push(Stepped { weights: params::values(trainer.model()), shares: BTreeMap::new() });
    }
    let comparisons = steps.steps(&params::values(model), &after, objective.row(&losses)).unwrap();
    comparisons.into_iter().map(|comparison| comparison.result.unwrap().0).fold(0.0, f64::max)
}

#[rstest]
#[case::f32(7e-6)]
#[case::half_the_gradient_tolerance(5e-5)]
fn a_sound_case_passes_although_it_is_ill_conditioned(
    #[case] noise: f64,
    #[values(false, true)] starts_at_zero: bool,
) {
    for seed in 0..3 {
        let outcome = Original { noise, starts_at_zero, seed, ..SOUND }.compare(&SETTINGS);
        assert!(outcome.naive_error > DISPLACEMENT, "seed {seed}: {}", outcome.naive_error);
        assert_eq!(outcome.departures(), [""; 0], "seed {seed}");
    }
}

#[test]
fn weight_decay_of_a_few_bits_is_told_from_rounding_and_from_none() {
    let gentle = || Settings { lr: 1e-4, weight_decay: 0.01, ..SETTINGS };
    let original = Original { settings: gentle(), starts_at_zero: true, ..SOUND };
    assert_eq!(original.compare(&gentle()).departures(), [""; 0]);
    assert_ne!(original.compare(&Settings { weight_decay: 0.0, ..gentle() }).departures(), [""; 0]);
}

fn has_a_wrong_weight(outcome: &Outcome, step: u8) -> bool {
    outcome.departures().iter().any(|departure| departure.contains(&format!(" in step{step}.")))
}

#[rstest]
#[case::epsilon(Settings { eps: 1e-7, ..SETTINGS }, [true, true])]
#[case::weight_decay(Settings { weight_decay: 0.09, ..SETTINGS }, [true, true])]
#[case::learning_rate(Settings { lr: 2.002e-3, ..SETTINGS }, [true, true])]
#[case::first_bias_correction(SETTINGS, [false, true])]
#[case::second_bias_correction(SETTINGS, [true, false])]
fn another_rule_fails_the_first_step(#[case] settings: Settings, #[case] corrects_bias: [bool; 2]) {
    let outcome = Original { settings, corrects_bias, ..SOUND }.compare(&SETTINGS);
    assert!(has_a_wrong_weight(&outcome, 1));
}

/// The betas cancel in the first step.
#[rstest]
#[case::first((0.89, 0.999))]
#[case::second((0.9, 0.99))]
fn another_beta_fails_the_last_step(#[case] betas: (f32, f32)) {
    let outcome = Original { settings: Settings { betas, ..SETTINGS }, ..SOUND }.compare(&SETTINGS);
    assert!(has_a_wrong_weight(&outcome, STEPS));
}

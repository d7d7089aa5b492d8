//! The monitor around loops that climb, scale their loss, average a teacher or route.

use burn::nn::{BatchNormConfig, LinearConfig};
use burn::optim::{AdamWConfig, GradientsParams};
use burn::prelude::*;
use burn::tensor::activation::softmax;
use gradzoo_conformance::{CellReport, Monitor, Recipe, Status, Verdict};
use gradzoo_ops::{Rng, params, seeded};
use rstest::rstest;

use crate::parts::{Parts, WIDTH, error};
use crate::toy::assert_findings;

const FIRST: &[&str] = &["layers.0.weight", "layers.0.bias"];
const BOTH: &[&str] = &["layers.0.weight", "layers.0.bias", "layers.1.weight", "layers.1.bias"];

struct Loop {
    build: fn(&Device) -> Parts,
    forward: fn(&Parts, Tensor<2>) -> Tensor<2>,
    rate: f64,
    /// What the loss of each step is multiplied by. A step whose gradients overflow is skipped.
    scale: fn(usize) -> f64,
    after_step: fn(Parts) -> Parts,
}

impl Default for Loop {
    fn default() -> Self {
        Self {
            build: |device| Parts::new(2, device),
            forward: |parts, x| parts.layer(1, parts.layer(0, x).tanh()),
            rate: 1e-3,
            scale: |_| 1.0,
            after_step: |parts| parts,
        }
    }
}

impl Loop {
    fn watch(&self, recipe: Recipe) -> CellReport {
        let (device, mut rng) = (Device::flex().autodiff(), Rng::new(0));
        seeded(0, &device, || {
            let (mut parts, mut optimizer) = ((self.build)(&device), AdamWConfig::new().init());
            let mut monitor = Monitor::new(recipe);
            for step in 1..100 {
                let x: Tensor<2> = rng.normal(&[5, WIDTH], 1.0, &device).into_ranked();
                let scale = (self.scale)(step);
                let gradients = (error((self.forward)(&parts, x.clone()), &x) * scale).backward();
                monitor.after_backward(&parts, &gradients);
                if scale.is_finite() {
                    let gradients = GradientsParams::from_grads(gradients, &parts);
                    parts = (self.after_step)(optimizer.step(self.rate, parts, gradients));
                }
                if let Some(report) = monitor.after_update(&parts, self.rate) {
                    return report.cells()[0].clone();
                }
            }
            panic!("the monitor never reported");
        })
    }
}

fn everything() -> Recipe {
    Recipe::expecting(["*"])
}

#[test]
fn a_negative_rate_is_uphill() {
    assert_findings(&Loop::default().watch(everything()), &[]);
    assert_findings(&Loop { rate: -1e-3, ..Loop::default() }.watch(everything()), &[(Verdict::Uphill, BOTH)]);
}

#[test]
fn steps_that_overflow_and_are_skipped_pass_unless_all_do() {
    let scale = |step: usize| if step.is_multiple_of(3) { 1024.0 } else { f64::INFINITY };
    assert_findings(&Loop { scale, ..Loop::default() }.watch(everything()), &[]);
    let always = Loop { scale: |_| f64::INFINITY, ..Loop::default() };
    assert_findings(&always.watch(everything()), &[(Verdict::NonFinite, BOTH)]);
}

#[test]
fn an_unused_half_is_partly_trained() {
    let build = |device: &Device| Parts {
        layers: vec![LinearConfig::new(WIDTH, 2 * WIDTH).init(device)],
        ..Parts::default()
    };
    let training =
        Loop { build, forward: |parts, x| parts.layer(0, x).narrow(1, 0, WIDTH), ..Loop::default() };
    assert_findings(&training.watch(everything()), &[(Verdict::PartlyTrained, FIRST)]);
}

#[rstest]
#[case::frozen(|device: &Device| with_norm(device, Module::freeze), &[])]
#[case::still_in_training(|device: &Device| with_norm(device, Module::no_grad), &["norm.running_mean", "norm.running_var"])]
fn a_frozen_norm_must_keep_its_statistics(#[case] build: fn(&Device) -> Parts, #[case] drifting: &[&str]) {
    let forward = |parts: &Parts, x| parts.layer(0, parts.norm.as_ref().unwrap().forward(x));
    let report = Loop { build, forward, ..Loop::default() }.watch(Recipe::expecting(["layers"]));
    assert_eq!((report.params_with(Verdict::FrozenMoved), report.updated()), (drifting.to_vec(), 2));
}

fn with_norm(device: &Device, freeze: fn(nn::BatchNorm) -> nn::BatchNorm) -> Parts {
    Parts { norm: Some(freeze(BatchNormConfig::new(WIDTH).init(device))), ..Parts::new(1, device) }
}

fn with_teacher(device: &Device) -> Parts {
    Parts { teacher: Some(LinearConfig::new(WIDTH, 200).init(device).no_grad()), ..Parts::new(2, device) }
}

/// Only its last value changes, which is the 1,600th.
fn moving_the_teacher(parts: Parts) -> Parts {
    params::map(parts, |name, value| {
        let moved =
            |weight: Tensor<2>| weight.clone().slice_assign(s![-1, -1], weight.slice(s![-1, -1]) * 0.99);
        (name == "teacher.weight").then(|| moved(value.clone().into_ranked()).into())
    })
}

#[test]
fn an_averaged_teacher_must_be_declared_and_must_move() {
    let averaging = Loop { build: with_teacher, after_step: moving_the_teacher, ..Loop::default() };
    let report = averaging.watch(Recipe::expecting(["layers"]));
    assert_findings(&report, &[(Verdict::FrozenMoved, &["teacher.weight"])]);
    assert_eq!(report.findings()[0].exemption(), Some(r#".averaged(["teacher"], "why")"#));

    let declared = || Recipe::expecting(["layers"]).averaged(["teacher"], "an EMA");
    assert_findings(&averaging.watch(declared()), &[]);
    let forgotten = Loop { build: with_teacher, ..Loop::default() }.watch(declared());
    assert_findings(&forgotten, &[(Verdict::StaleExemption, &["teacher.weight", "teacher.bias"])]);
}

#[test]
fn noise_is_judged_as_in_the_gate() {
    let forward =
        |parts: &Parts, x: Tensor<2>| softmax(parts.layer(1, x.clone()) + parts.layer(0, x).sum_dim(1), 1);
    let training = Loop { forward, ..Loop::default() };
    assert_findings(&training.watch(everything()), &[(Verdict::ZeroGradient, &["layers.0.weight"])]);
    assert_findings(&training.watch(everything().inert(["layers.0"], "a softmax ignores it")), &[]);
    let stale = Loop::default().watch(everything().inert(["layers.0"], "why"));
    assert_findings(&stale, &[(Verdict::StaleExemption, FIRST)]);
}

#[test]
fn a_run_in_which_only_an_inert_bias_trains_is_no_pass() {
    let training = Loop {
        build: |device| params::set_trainable(Parts::new(1, device), |name| name.ends_with("bias")),
        forward: |parts, x| {
            let output = parts.layer(0, x);
            output.clone() - output.mean_dim(0)
        },
        ..Loop::default()
    };
    assert_eq!(training.watch(Recipe::expecting(["bias"])).status(), Status::Inconclusive);
}

#[test]
fn a_monitor_that_saw_no_step_gives_no_pass() {
    let device = Device::flex().autodiff();
    let parts = seeded(0, &device, || params::replica(&Parts::new(1, &device), &device));
    assert_eq!(Monitor::new(everything()).finish(&parts).unwrap().status(), Status::Inconclusive);
    assert_eq!(Monitor::new(Recipe::expecting(["haed"])).finish(&parts).unwrap().status(), Status::Fail);

    let mut monitor = Monitor::new(everything());
    monitor.after_backward(&parts, &parts.layer(0, Tensor::ones([2, WIDTH], &device)).sum().backward());
    assert_eq!(monitor.finish(&parts).unwrap().status(), Status::Inconclusive);
}

//! Finite differences, independent samples and resuming: each fails where it should.

use burn::module::Param;
use burn::nn::{Linear, LinearConfig};
use burn::optim::{RecordState, StateSink, StateSource};
use burn::prelude::*;
use burn::tensor::Distribution;
use gradzoo_conformance::{CellReport, Checker, Checkpointing, Gate, Optimizer, Recipe, Report, Verdict};
use gradzoo_ops::{AnyTensor, custom_vjp};
use rstest::rstest;

use crate::toy::{Net, STEM, Toy, assert_findings};

/// Shifts the features by one place. Its backward pass shifts them by `back`, where -1 is right, times `factor`.
fn shift(x: Tensor<2>, back: i64, factor: f64) -> Tensor<2> {
    let output = AnyTensor::from(x.clone().without_autodiff().roll(&[1], &[1])).constant_on(&x.device());
    let backward = move |mut gradients: Vec<Option<AnyTensor>>| {
        vec![
            gradients
                .remove(0)
                .map(|gradient| (gradient.into_ranked::<2>().roll(&[back], &[1]) * factor).into()),
        ]
    };
    custom_vjp(vec![output], &[x.into()], backward).remove(0).into_ranked()
}

fn shifted(net: &Net, x: Tensor<2>, back: i64, factor: f64) -> Tensor<2> {
    net.head.forward(net.middle(shift(net.stem.forward(x), back, factor)))
}

fn by_differences(forward: fn(&Net, Tensor<2>) -> Tensor<2>) -> CellReport {
    Toy::computing(forward).check()
}

#[rstest]
#[case::transposed(|net: &Net, x| shifted(net, x, 1, 1.0))]
#[case::a_tenth_of_a_percent(|net: &Net, x| shifted(net, x, -1, 1.001))]
#[case::partly_detached(|net: &Net, x| { let x = net.stem.forward(x); net.head.forward(net.middle(x.clone() * x.detach().sin())) })]
fn only_finite_differences_find_a_wrong_backward_pass(#[case] forward: fn(&Net, Tensor<2>) -> Tensor<2>) {
    let without = Toy::computing(forward).check_with(
        Checker::new().without_finite_differences(),
        Checkpointing::Off,
        1,
    );
    assert_findings(&without, &[]);
    assert!(Report::new(vec![without]).unchecked().iter().any(|what| what.contains("finite differences")));
    assert_findings(&by_differences(forward), &[(Verdict::WrongGradient, STEM)]);
    assert_findings(&by_differences(|net, x| shifted(net, x, -1, 1.0)), &[]);
}

#[test]
fn a_model_that_cannot_run_in_f64_is_checked_in_f32_and_the_report_says_so() {
    fn narrow(net: &Net, x: Tensor<2>, factor: f64) -> Tensor<2> {
        shifted(net, x.clone().matmul(Tensor::eye(4, &x.device())), -1, factor)
    }
    let sound = by_differences(|net, x| narrow(net, x, 1.0));
    assert_findings(&sound, &[]);
    assert!(Report::new(vec![sound]).to_string().contains("f32 finds only large errors"));
    assert_findings(&by_differences(|net, x| narrow(net, x, 1.2)), &[(Verdict::WrongGradient, STEM)]);
}

fn with_samples(output: fn(&Linear, &Tensor<2>) -> Tensor<2>) -> Result<CellReport, String> {
    with_output(Checker::new().independent_samples(3), output)
}

fn with_output(checker: Checker, output: fn(&Linear, &Tensor<2>) -> Tensor<2>) -> Result<CellReport, String> {
    let gate = Gate::new(
        "clips",
        |device| LinearConfig::new(4, 4).init(device),
        |data| data.normal([3, 4]),
        move |model, x| output(model, x).square().mean(),
    );
    let gate = gate.output(output).recipe(Recipe::expecting(["*"])).checker(checker);
    gate.cell("*off/*1").run().map(|report| report.cells()[0].clone()).map_err(|error| error.to_string())
}

#[test]
fn rows_that_go_to_the_wrong_sample_are_batch_mixing() {
    let side_by_side =
        |model: &Linear, x: &Tensor<2>| model.forward(x.clone().repeat_dim(1, 2).reshape([6, 4]));
    assert_findings(&with_samples(side_by_side).unwrap(), &[]);
    let tiled = |model: &Linear, x: &Tensor<2>| model.forward(x.clone().repeat_dim(0, 2));
    assert_findings(&with_samples(tiled).unwrap(), &[(Verdict::BatchMixing, &[])]);
    let leaks = |model: &Linear, x: &Tensor<2>| model.forward(x.clone() + x.clone().narrow(0, 2, 1) * 1e-3);
    assert_findings(&with_samples(leaks).unwrap(), &[(Verdict::BatchMixing, &[])]);
    let ignores_its_input = |model: &Linear, x: &Tensor<2>| model.forward(x.ones_like());
    assert!(with_samples(ignores_its_input).unwrap_err().contains("changes nothing"));
    let is_dead = |model: &Linear, x: &Tensor<2>| model.forward(x.clone()) * 0.0;
    assert_findings(&with_samples(is_dead).unwrap(), &[(Verdict::DecayOnly, &["weight", "bias"])]);
}

#[test]
fn mixing_is_found_without_a_setter() {
    let mixes = |model: &Linear, x: &Tensor<2>| model.forward(x.clone() + x.clone().mean_dim(0));
    assert_findings(&with_output(Checker::new(), mixes).unwrap(), &[(Verdict::BatchMixing, &[])]);
}

#[test]
fn a_causal_axis_that_the_output_lacks_is_an_error() {
    let error = with_output(Checker::new().causal(2), |model, x| model.forward(x.clone())).unwrap_err();
    assert!(error.contains("the causal axis") && error.contains("[3, 4]"), "{error}");
}

/// Random features, which are drawn anew for each model.
#[derive(Module, Debug)]
struct Features {
    constant: Option<Tensor<2>>,
    frozen: Option<Param<Tensor<2>>>,
    head: Linear,
}

fn resuming(as_param: bool, checker: Checker) -> CellReport {
    let build = |device: &Device| {
        let matrix = Tensor::random([4, 4], Distribution::Default, device);
        Features {
            constant: (!as_param).then(|| matrix.clone()),
            frozen: as_param.then(|| Param::from_tensor(matrix).set_require_grad(false)),
            head: LinearConfig::new(4, 4).init(device),
        }
    };
    let loss = |model: &Features, x: &Tensor<2>| {
        let matrix = model.constant.clone().or(model.frozen.as_ref().map(Param::val)).unwrap();
        model.head.forward(x.clone().matmul(matrix).cos()).square().mean()
    };
    let gate =
        Gate::new("features", build, |data| data.normal([3, 4]), loss).recipe(Recipe::expecting(["head"]));
    gate.checker(checker).cell("*off/*1").run().unwrap().cells()[0].clone()
}

#[test]
fn a_random_tensor_that_is_not_saved_makes_the_reloaded_model_differ() {
    assert_findings(&resuming(true, Checker::new()), &[]);
    let report = resuming(false, Checker::new());
    assert_findings(&report, &[(Verdict::ReloadDiffers, &[])]);
    assert!(report.findings()[0].detail().contains("the output differs"));
}

/// Descends at a rate that falls with a count, which it does not save.
#[derive(Clone)]
struct Forgetful;

#[derive(Clone)]
struct Count(u32);

impl RecordState for Count {
    fn state_flatten(&self, _: &str, _: &mut StateSink) {}

    fn state_unflatten(_: &str, _: &mut StateSource, _: &Device) -> Option<Self> {
        Some(Self(0))
    }
}

impl burn::optim::Optimizer for Forgetful {
    type State<const D: usize> = Count;

    fn step<const D: usize>(
        &self,
        rate: f64,
        weight: Tensor<D>,
        gradient: Tensor<D>,
        state: Option<Count>,
    ) -> (Tensor<D>, Option<Count>) {
        let count = state.map_or(1, |Count(count)| count + 1);
        (weight - gradient * (rate / f64::from(count)), Some(Count(count)))
    }

    fn to_device<const D: usize>(state: Count, _: &Device) -> Count {
        state
    }
}

#[test]
fn an_optimizer_that_loses_its_state_makes_the_resumed_run_differ() {
    let report = resuming(true, Checker::new().optimizer(Optimizer::from_burn(Forgetful)));
    assert_findings(&report, &[(Verdict::ReloadDiffers, &[])]);
    assert!(report.findings()[0].detail().contains("after resuming"));
}

#[test]
fn an_error_while_saving_is_reported_as_that() {
    let report = Toy { cannot_save: true, ..Toy::default() }.check();
    assert_findings(&report, &[(Verdict::SaveFailed, &[])]);
    assert!(report.findings()[0].detail().contains("the disk is full"));
}

//! Faults in places where a check that looks at one batch, one axis or the first values would miss them.

use burn::module::Param;
use burn::nn::{BatchNormConfig, Initializer, LinearConfig};
use burn::optim::SgdState;
use burn::prelude::*;
use burn::tensor::activation::{relu, softmax};
use gradzoo_conformance::{CellReport, Checker, Gate, Optimizer, Recipe, Verdict};
use rstest::rstest;

use crate::parts::{Parts, WIDTH, error, gate};
use crate::toy::assert_findings;

const FIRST: &[&str] = &["layers.0.weight", "layers.0.bias"];

fn run(gate: Gate<'_, Parts, Tensor<2>>, checker: Checker) -> CellReport {
    gate.checker(checker).cell("*/ckpt-off/lora-off/ddp-1").run().unwrap().cells()[0].clone()
}

fn with_bias(mut layer: nn::Linear, bias: &[f32], device: &Device) -> nn::Linear {
    layer.bias = Some(Param::from_tensor(Tensor::from_floats(bias, device)));
    layer
}

fn router(last_bias: f32, device: &Device) -> Option<nn::Linear> {
    Some(with_bias(LinearConfig::new(WIDTH, 4).init(device), &[0.1, -0.1, 0.2, last_bias], device))
}

/// The experts' `outputs` are `[rows, 4 * 4]`. A top-1 router takes one, and a soft one mixes them.
fn routed_error(parts: &Parts, x: &Tensor<2>, outputs: Tensor<2>, is_top_1: bool) -> Tensor<1> {
    let mut odds = softmax(parts.router.as_ref().unwrap().forward(x.clone()), 1);
    if is_top_1 {
        odds = odds.clone().mask_fill(odds.clone().lower(odds.max_dim(1).expand([16, 4])), 0.0);
    }
    let mixed = (outputs.reshape([16, 4, 4]) * odds.unsqueeze_dim(2)).sum_dim(1).reshape([16, 4]);
    error(mixed.repeat_dim(1, 2), x)
}

#[rstest]
fn an_expert_that_a_bias_shuts_out_is_found_on_any_axis(
    #[values((-10.0, true), (-1e4, true), (-30.0, false))] routing: (f32, bool),
    #[values(false, true)] is_flat: bool,
) {
    let (bias, is_top_1) = routing;
    let check = |bias| {
        let build = |device: &Device| Parts {
            router: router(bias, device),
            layers: Vec::from_iter(
                is_flat.then(|| LinearConfig::new(WIDTH, 16).with_bias(false).init(device)),
            ),
            stack: (!is_flat)
                .then(|| Initializer::Normal { mean: 0.0, std: 0.3 }.init([WIDTH, 4, 4], device)),
            ..Parts::default()
        };
        let loss = |parts: &Parts, x: &Tensor<2>| {
            let weight = parts
                .stack
                .as_ref()
                .map_or_else(|| parts.layers[0].weight.val(), |stack| stack.val().flatten(1, 2));
            routed_error(parts, x, x.clone().matmul(weight), is_top_1)
        };
        run(gate(16, build, loss), Checker::new())
    };
    assert_findings(&check(0.0), &[]);
    let (name, slices) = if is_flat {
        ("layers.0.weight", "12..16 of 16 on axis 1")
    } else {
        ("stack", "3..4 of 4 on axis 1")
    };
    let report = check(bias);
    assert_findings(&report, &[(Verdict::PartlyTrained, &[name])]);
    assert_eq!(report.dead_slices(name)[0].to_string(), slices);
}

#[test]
fn a_run_of_dead_relus_passes() {
    let build = |device: &Device| {
        let bias = Vec::from_iter((0..32).map(|unit| if unit < 16 { -100.0 } else { 0.1 }));
        let first = with_bias(LinearConfig::new(WIDTH, 32).init(device), &bias, device);
        Parts { layers: vec![first, LinearConfig::new(32, WIDTH).init(device)], ..Parts::default() }
    };
    let loss = |parts: &Parts, x: &Tensor<2>| error(parts.layer(1, relu(parts.layer(0, x.clone()))), x);
    assert_findings(&run(gate(5, build, loss), Checker::new()), &[]);
}

/// Descends in the first half of a matrix's rows, and multiplies the step by this in the second.
#[derive(Clone)]
struct SecondHalf(f64);

impl burn::optim::Optimizer for SecondHalf {
    type State<const D: usize> = SgdState<D>;

    fn step<const D: usize>(
        &self,
        rate: f64,
        weight: Tensor<D>,
        gradient: Tensor<D>,
        _: Option<SgdState<D>>,
    ) -> (Tensor<D>, Option<SgdState<D>>) {
        let mut halves = (gradient.sign() * rate).chunk(2, 0);
        if D == 2 {
            halves[1] = halves[1].clone() * self.0;
        }
        (weight - Tensor::cat(halves, 0), None)
    }

    fn to_device<const D: usize>(state: SgdState<D>, _: &Device) -> SgdState<D> {
        state
    }
}

#[rstest]
#[case::sound(1.0, &[])]
#[case::climbs(-1.0, &[(Verdict::Uphill, &FIRST[..1])])]
#[case::stands_still(0.0, &[(Verdict::NotApplied, &FIRST[..1])])]
fn an_optimizer_is_judged_on_all_of_a_tensor(
    #[case] factor: f64,
    #[case] findings: &[(Verdict, &[&str])],
    #[values(WIDTH, 1024)] outputs: usize,
) {
    let build = |device: &Device| Parts {
        layers: vec![LinearConfig::new(WIDTH, outputs).init(device)],
        ..Parts::default()
    };
    let gate = gate(5, build, |parts, x| parts.layer(0, x.clone()).square().mean());
    assert_findings(&run(gate, Checker::new().optimizer(Optimizer::from_burn(SecondHalf(factor)))), findings);
}

fn takes_the_branch(x: &Tensor<2>) -> bool {
    x.clone().sum().into_scalar::<f32>() > 0.0
}

#[test]
fn a_cut_in_a_branch_that_half_of_the_batches_take_is_found() {
    let loss = |parts: &Parts, x: &Tensor<2>| {
        let output = parts.layer(0, x.clone());
        error(if takes_the_branch(x) { output.clone() + output.detach() } else { output }, x)
    };
    for seed in 0..10 {
        let report = run(gate(5, |device| Parts::new(1, device), loss), Checker::new().seed(seed));
        assert_findings(&report, &[(Verdict::WrongGradient, FIRST)]);
    }
}

#[test]
fn a_frozen_norm_that_drifts_in_such_a_branch_is_found() {
    let build = |device: &Device| Parts {
        norm: Some(BatchNormConfig::new(WIDTH).init(device).no_grad()),
        ..Parts::new(1, device)
    };
    let loss = |parts: &Parts, x: &Tensor<2>| {
        let input =
            if takes_the_branch(x) { parts.norm.as_ref().unwrap().forward(x.clone()) } else { x.clone() };
        error(parts.layer(0, input), x)
    };
    for seed in 0..10 {
        let report =
            run(gate(5, build, loss).recipe(Recipe::expecting(["layers"])), Checker::new().seed(seed));
        assert_findings(&report, &[(Verdict::FrozenMoved, &["norm.running_mean", "norm.running_var"])]);
    }
}

#[test]
fn a_constant_in_the_loss_hides_no_cut() {
    let loss = |parts: &Parts, x: &Tensor<2>| {
        let output = parts.layer(0, x.clone());
        error(output.clone() + output.detach(), x) + 1e5
    };
    let report = run(gate(5, |device| Parts::new(1, device), loss), Checker::new());
    assert_findings(&report, &[(Verdict::WrongGradient, FIRST)]);
}

#[test]
fn a_masked_logit_hides_no_mixing() {
    let output = |parts: &Parts, x: &Tensor<2>| {
        parts.layer(0, x.clone() + x.clone().mean_dim(0)).slice_fill(s![.., 0..1], -1e9)
    };
    let gate = gate(5, |device| Parts::new(1, device), |parts, x| error(parts.layer(0, x.clone()), x));
    assert_findings(&run(gate.output(output), Checker::new()), &[(Verdict::BatchMixing, &[])]);
}

#[rstest]
#[case::cancels(|bias: Tensor<2>, y: Tensor<2>| (y.clone() + bias.clone()) - (y.cos() + bias), Verdict::Inert)]
#[case::times_zero(|bias: Tensor<2>, y| y + bias * 0.0, Verdict::DecayOnly)]
#[case::behind_a_clamp(|bias: Tensor<2>, y| y + (bias - 5.0).clamp(0.0, 1.0), Verdict::DecayOnly)]
fn a_bias_without_a_gradient_is_inert_only_if_it_cancels(
    #[case] combine: fn(Tensor<2>, Tensor<2>) -> Tensor<2>,
    #[case] verdict: Verdict,
    #[values(0.01, 1.0, 100.0)] loss_scale: f64,
) {
    let loss = |parts: &Parts, x: &Tensor<2>| {
        let layer = &parts.layers[0];
        let bias = layer.bias.as_ref().unwrap().val().unsqueeze();
        error(combine(bias, x.clone().matmul(layer.weight.val())), x) * loss_scale
    };
    let report = run(gate(5, |device| Parts::new(1, device), loss), Checker::new());
    assert_eq!(report.params_with(verdict), ["layers.0.bias"]);
}

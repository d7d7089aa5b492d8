//! Sound designs that look like faults: some pass as they are, and some once they are declared.

use burn::nn::{BatchNormConfig, EmbeddingConfig, Initializer, LinearConfig, LinearLayout};
use burn::optim::{AdamWConfig, LionConfig, SgdConfig};
use burn::prelude::*;
use burn::tensor::Distribution;
use burn::tensor::activation::{relu, softmax};
use gradzoo_conformance::{AdamW, Checker, Lora, Optimizer, Recipe, Report, Status, Verdict};
use gradzoo_ops::reseeded;
use rstest::rstest;

use crate::parts::{Parts, WIDTH, error, gate};
use crate::toy::assert_findings;

const PLAIN: &str = "*/ckpt-off/lora-off/ddp-1";
const EXPERTS: usize = 8;

fn with_experts(is_stacked: bool, device: &Device) -> Parts {
    let stack = || Initializer::Normal { mean: 0.0, std: 0.3 }.init([EXPERTS, WIDTH, WIDTH], device);
    Parts {
        router: Some(LinearConfig::new(WIDTH, EXPERTS).init(device)),
        stack: is_stacked.then(stack),
        ..Parts::new(if is_stacked { 0 } else { EXPERTS }, device)
    }
}

fn odds(parts: &Parts, x: &Tensor<2>) -> Tensor<2> {
    softmax(parts.router.as_ref().unwrap().forward(x.clone()), 1)
}

/// What each row's likeliest expert makes of it. An expert that no row chooses is not called.
fn top_1(parts: &Parts, x: &Tensor<2>) -> Tensor<2> {
    let choice = odds(parts, x).argmax(1);
    if let Some(stack) = &parts.stack {
        return x
            .clone()
            .unsqueeze_dim::<3>(1)
            .matmul(stack.val().select(0, choice.squeeze_dim(1)))
            .squeeze_dim(1);
    }
    let mut output = x.zeros_like();
    for expert in 0..EXPERTS {
        let is_chosen = choice.clone().equal_elem(expert as i64);
        if is_chosen.clone().any().into_scalar::<bool>() {
            output = output.mask_where(is_chosen.expand(x.dims()), parts.layer(expert, x.clone()));
        }
    }
    output
}

#[rstest]
fn top_1_routing_among_8_experts_passes(
    #[values(16, 32)] tokens: usize,
    #[values(false, true)] is_stacked: bool,
) {
    for seed in 0..10 {
        let gate = gate(
            tokens,
            |device| with_experts(is_stacked, device),
            |parts, x| error(top_1(parts, x) * odds(parts, x).max_dim(1), x),
        );
        gate.checker(Checker::new().seed(seed)).cell("*/ckpt-off/*").run().unwrap().assert_passed();
    }
}

#[test]
fn a_router_that_learns_only_from_its_balance_term_shows() {
    let task = |parts: &Parts, x: &Tensor<2>| error(top_1(parts, x), x);
    let balance = |parts: &Parts, x: &Tensor<2>| odds(parts, x).mean_dim(0).square().sum();
    let gate = gate(32, |device| with_experts(true, device), |parts, x| task(parts, x) + balance(parts, x));
    let report = gate.term("task", task).term("balance", balance).cell(PLAIN).run().unwrap();
    report.assert_passed();
    let cell = &report.cells()[0];
    assert_eq!(cell.terms_reaching("router.weight").unwrap(), ["balance"]);
    assert_eq!(cell.terms_reaching("stack").unwrap(), ["task"]);
}

#[test]
fn layers_that_are_dropped_at_random_pass() {
    let loss = |parts: &Parts, x: &Tensor<2>| {
        let mut hidden = parts.layer(0, x.clone());
        for index in 1..5 {
            let coin =
                reseeded(&x.device(), |_| Tensor::<1>::random([1], Distribution::Default, &x.device()));
            if coin.into_scalar::<f32>() < 0.5 {
                hidden = hidden.clone() + parts.layer(index, hidden).tanh();
            }
        }
        error(hidden, x)
    };
    for seed in 0..10 {
        let gate = gate(5, |device| Parts::new(5, device), loss).checker(Checker::new().seed(seed));
        gate.cell("*/ckpt-off/*").run().unwrap().assert_passed();
    }
}

#[test]
fn a_critics_last_bias_is_inert() {
    let build = |device: &Device| Parts {
        router: Some(LinearConfig::new(WIDTH, 1).init(device)),
        ..Parts::new(1, device)
    };
    let score = |parts: &Parts, x| parts.router.as_ref().unwrap().forward(parts.layer(0, x).tanh()).mean();
    for seed in 0..10 {
        let gate = gate(4, build, |parts, x| score(parts, x.clone()) - score(parts, x.clone().cos()));
        let report = gate.checker(Checker::new().seed(seed)).run().unwrap();
        report.assert_passed();
        assert_eq!(report.cells()[0].params_with(Verdict::Inert), ["router.bias"]);
    }
}

#[test]
fn linear_layers_in_column_layout_are_reloaded() {
    let build = |device: &Device| {
        let layer =
            |inputs, outputs| LinearConfig::new(inputs, outputs).with_layout(LinearLayout::Col).init(device);
        Parts { layers: vec![layer(WIDTH, 5), layer(5, WIDTH), layer(WIDTH, WIDTH)], ..Parts::default() }
    };
    let loss = |parts: &Parts, x: &Tensor<2>| {
        error(parts.layer(2, parts.layer(1, parts.layer(0, x.clone()).tanh())), x)
    };
    let report = gate(5, build, loss).lora(Lora::new(2, 2.0).targets(["layers.?"])).run().unwrap();
    report.assert_passed();
    assert!(report.unchecked().iter().all(|what| !what.contains("resuming")), "{report}");
}

#[test]
fn one_row_of_a_table_trains_beside_adapter_cells() {
    let build = |device: &Device| Parts {
        table: Some(EmbeddingConfig::new(6, WIDTH).init(device)),
        ..Parts::new(1, device)
    };
    let loss = |parts: &Parts, x: &Tensor<2>| {
        let row = parts.table.as_ref().unwrap().weight.val().narrow(0, 2, 1);
        error(parts.layer(0, x.clone() + row), x)
    };
    let gate = gate(5, build, loss).recipe(Recipe::expecting(["*"]).only_rows("table", [2]));
    let gate = gate.lora(Lora::new(2, 2.0).targets(["layers.0"]));
    let report = gate.checker(Checker::new().optimizer(AdamW::new().weight_decay(0.0))).run().unwrap();
    report.assert_passed();
    assert_eq!(report.cells().iter().filter(|cell| cell.status() == Status::Pass).count(), 8);
}

#[test]
fn adapters_leave_a_batch_norms_statistics_alone() {
    let build = |device: &Device| Parts {
        norm: Some(BatchNormConfig::new(WIDTH).init(device)),
        ..Parts::new(1, device)
    };
    let loss = |parts: &Parts, x: &Tensor<2>| {
        error(parts.norm.as_ref().unwrap().forward(parts.layer(0, x.clone())), x)
    };
    gate(5, build, loss).lora(Lora::new(2, 2.0).targets(["layers.0"])).run().unwrap().assert_passed();
}

#[test]
fn dead_relus_pass() {
    let build = |device: &Device| {
        let mut parts = Parts::new(2, device);
        let bias = Tensor::<1>::from_floats([0.0, -20.0, 0.0, 0.0, -20.0, -20.0, 0.0, 0.0], device);
        parts.layers[0].bias = Some(burn::module::Param::from_tensor(bias));
        parts
    };
    gate(5, build, |parts, x| error(parts.layer(1, relu(parts.layer(0, x.clone()))), x))
        .run()
        .unwrap()
        .assert_passed();
}

#[rstest]
#[case::sgd_with_momentum(Optimizer::from_burn(SgdConfig::new().with_momentum(Some(burn::optim::momentum::MomentumConfig::new())).build()))]
#[case::lion(Optimizer::from_burn(LionConfig::new().build()))]
#[case::burns_adamw(Optimizer::from_burn(AdamWConfig::new().build()))]
fn other_optimizers_go_downhill(#[case] optimizer: Optimizer) {
    let gate = gate(
        5,
        |device| Parts::new(2, device),
        |parts, x| error(parts.layer(1, parts.layer(0, x.clone())), x),
    );
    gate.checker(Checker::new().optimizer(optimizer)).run().unwrap().assert_passed();
}

fn two_layers(between: fn(Tensor<2>) -> Tensor<2>, recipe: Recipe) -> Report {
    let loss = |parts: &Parts, x: &Tensor<2>| error(parts.layer(1, between(parts.layer(0, x.clone()))), x);
    gate(5, |device| Parts::new(2, device), loss).recipe(recipe).cell(PLAIN).run().unwrap()
}

#[rstest]
#[case::straight_through(|x: Tensor<2>| x.clone() + ((x.clone() * 4.0).round() / 4.0 - x).detach())]
#[case::stop_gradient(|x: Tensor<2>| x.clone() / x.detach().abs().mean_dim(1))]
#[case::gradient_reversal(|x: Tensor<2>| x.clone().detach() * 2.0 - x)]
fn a_surrogate_gradient_passes_once_it_is_declared_as_the_finding_says(
    #[case] between: fn(Tensor<2>) -> Tensor<2>,
) {
    let first: &[&str] = &["layers.0.weight", "layers.0.bias"];
    let report = two_layers(between, Recipe::expecting(["*"]));
    assert_findings(&report.cells()[0], &[(Verdict::WrongGradient, first)]);
    assert!(report.to_string().contains(r#".surrogate(["layers.0"], "why")"#), "{report}");

    let declared = || Recipe::expecting(["*"]).surrogate(["layers.0"], "it is meant");
    let report = two_layers(between, declared());
    report.assert_passed();
    assert_eq!(report.cells()[0].params_with(Verdict::Surrogate), first);
    assert_findings(&two_layers(Tensor::tanh, declared()).cells()[0], &[(Verdict::StaleExemption, first)]);
}

#[test]
fn a_masked_layer_passes_once_it_is_declared_as_the_finding_says() {
    let halved = |x: Tensor<2>| x.narrow(1, 0, WIDTH / 2).repeat_dim(1, 2);
    let first: &[&str] = &["layers.0.weight", "layers.0.bias"];
    let report = two_layers(halved, Recipe::expecting(["*"]));
    assert_findings(&report.cells()[0], &[(Verdict::PartlyTrained, first)]);
    assert!(report.to_string().contains(r#".masked(["layers.0"], "why")"#), "{report}");

    let declared = || Recipe::expecting(["*"]).masked(["layers.0"], "half is spare");
    two_layers(halved, declared()).assert_passed();
    assert_findings(&two_layers(Tensor::tanh, declared()).cells()[0], &[(Verdict::StaleExemption, first)]);
}

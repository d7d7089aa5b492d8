//! The gate on Burn's own layers, and with the user's optimizer, schedule and float type.

use burn::nn::conv::Conv2dConfig;
use burn::nn::loss::CrossEntropyLossConfig;
use burn::nn::transformer::{TransformerEncoder, TransformerEncoderConfig, TransformerEncoderInput};
use burn::nn::{BatchNormConfig, LayerNormConfig, LinearConfig, Lstm, LstmConfig};
use burn::optim::SgdConfig;
use burn::prelude::*;
use burn::tensor::FloatDType;
use burn::tensor::activation::relu;
use gradzoo_conformance::{AdamW, Block, Checker, Gate, Lora, Optimizer, Recipe, Report, Status, Verdict};
use rstest::rstest;

type Pair = (Tensor<3>, Tensor<3>);

fn encoder() -> Gate<'static, Block<TransformerEncoder>, Pair> {
    let output = |model: &Block<TransformerEncoder>, (x, _): &Pair| {
        model.call(x.clone(), |encoder, x| encoder.forward(TransformerEncoderInput::new(x)))
    };
    Gate::new(
        "encoder",
        |device| Block::new(TransformerEncoderConfig::new(8, 16, 2, 2).init(device)),
        |data| (data.normal([3, 4, 8]), data.normal([3, 4, 8])),
        move |model, batch| (output(model, batch) - batch.1.clone()).square().mean(),
    )
    .output(output)
    .recipe(Recipe::expecting(["*"]))
    .lora(Lora::new(2, 4.0).targets(["query", "value"]))
}

fn lstm(checker: Checker, cell: &str) -> Report {
    let output =
        |model: &Block<Lstm>, (x, _): &Pair| model.call(x.clone(), |lstm, x| lstm.forward(x, None).0);
    let gate = Gate::new(
        "lstm",
        |device| Block::new(LstmConfig::new(3, 5, true).init(device)),
        |data| (data.normal([3, 4, 3]), data.normal([3, 4, 5])),
        move |model, batch| (output(model, batch) - batch.1.clone()).square().mean(),
    );
    let gate = gate
        .output(output)
        .recipe(Recipe::expecting(["*"]))
        .lora(Lora::new(2, 2.0).targets(["input_transform"]));
    gate.checker(checker).cell(cell).run().unwrap()
}

fn convolution(checker: Checker, cell: &str) -> Report {
    type Net = (Block<(nn::conv::Conv2d, nn::BatchNorm)>, nn::Linear);
    let output = |(features, head): &Net, (x, _): &(Tensor<4>, Tensor<1, Int>)| {
        head.forward(
            features
                .call(x.clone(), |(conv, norm), x| relu(norm.forward(conv.forward(x))))
                .flatten::<2>(1, 3),
        )
    };
    let gate = Gate::new(
        "convolution",
        |device| {
            let features =
                (Conv2dConfig::new([2, 4], [3, 3]).init(device), BatchNormConfig::new(4).init(device));
            (Block::new(features), LinearConfig::new(36, 5).init(device))
        },
        |data| (data.normal([3, 2, 5, 5]), data.indices([3], 5)),
        move |net, batch| {
            CrossEntropyLossConfig::new().init(&batch.0.device()).forward(output(net, batch), batch.1.clone())
        },
    );
    let gate = gate.output(output).recipe(Recipe::expecting(["*"])).lora(Lora::new(2, 2.0).targets(["0.0"]));
    gate.checker(checker).cell(cell).run().unwrap()
}

#[rstest]
#[case::transformer(|checker, cell: &str| encoder().checker(checker).cell(cell).run().unwrap(), true)]
// It makes its first state in f32.
#[case::lstm(lstm, false)]
#[case::batch_norm(convolution, true)]
fn burns_layers_raise_no_alarm_in_50_seeds(
    #[case] run: fn(Checker, &str) -> Report,
    #[case] runs_in_f64: bool,
) {
    for seed in 0..50 {
        // Twelve seeds in a row cover the matrix.
        let (ckpt, lora) = (["off", "ops", "block"][seed % 3], ["off", "on"][seed / 3 % 2]);
        let checker = Checker::new().seed(seed as u64);
        let report = run(checker, &format!("*/ckpt-{ckpt}/lora-{lora}/ddp-{}", 1 + seed / 6 % 2));
        report.assert_passed();
        let unchecked = report.unchecked();
        assert_eq!(unchecked[0], "11 of the 12 cells, which were not selected");
        if runs_in_f64 {
            assert_eq!(unchecked.len(), 1, "seed {seed}: {unchecked:?}")
        } else {
            assert!(unchecked[1..].iter().all(|what| what.starts_with("finite differences")), "{unchecked:?}")
        }
    }
}

#[test]
fn the_coverage_is_a_snapshot() {
    insta::assert_snapshot!(encoder().cell("*/ckpt-block/*/ddp-2").run().unwrap().coverage());
}

#[rstest]
#[case::warm_up_from_zero(Checker::new().schedule((0..).map(|step| 1e-4 * f64::from(step.min(1000)) / 1000.0)))]
#[case::warm_up_below_the_spacing(Checker::new().schedule([1e-12, 1e-8, 1e-4, 1e-12]))]
#[case::sgd(Checker::new().optimizer(Optimizer::from_burn(SgdConfig::new().build())).learning_rate(0.1).resume())]
#[case::f64(Checker::new().dtype(FloatDType::F64).resume())]
#[case::bf16(Checker::new().dtype(FloatDType::BF16).learning_rate(1e-2).resume())]
#[case::f16(Checker::new().dtype(FloatDType::F16).optimizer(AdamW::new().epsilon(1e-4)).learning_rate(1e-2))]
fn sound_settings_pass_the_whole_matrix(#[case] checker: Checker) {
    let report = encoder().checker(checker).run().unwrap();
    report.assert_passed();
    assert!(report.cells().iter().all(|cell| cell.status() == Status::Pass));
    assert_eq!(
        report.cells()[0].params_with(Verdict::Inert),
        ["layers.0.mha.key.bias", "layers.1.mha.key.bias"]
    );
}

#[test]
fn a_schedule_that_stays_at_zero_fails() {
    let report = encoder()
        .checker(Checker::new().schedule(std::iter::repeat(0.0)))
        .cell("*off/*off/*1")
        .run()
        .unwrap();
    assert_eq!(
        (report.cells()[0].updated(), report.cells()[0].findings()[0].kind()),
        (0, Verdict::NotApplied)
    );
}

#[test]
fn in_bf16_the_gains_near_one_round_away() {
    let report =
        encoder().checker(Checker::new().dtype(FloatDType::BF16)).cell("*off/*off/*1").run().unwrap();
    let stuck = report.cells()[0].params_with(Verdict::RoundedAway);
    assert_eq!(stuck.iter().filter(|name| name.ends_with(".gamma")).count(), 4, "{report}");
}

#[test]
fn in_half_precision_a_gradient_may_be_off_only_by_what_rounding_explains() {
    let gate = Gate::new(
        "norm",
        |device| {
            Block::deterministic((LinearConfig::new(8, 8).init(device), LayerNormConfig::new(8).init(device)))
        },
        |data| data.normal([6, 8]),
        |model, x| {
            let scale = if gradzoo_checkpointing::checkpointed_paths(model).is_empty() { 1.0 } else { 1.25 };
            let output = model.call((x.clone(), scale), |(linear, norm), (x, scale)| {
                let bias = linear.bias.as_ref().unwrap().val();
                let bias = bias.clone().detach() + (bias.clone() - bias.detach()) * scale;
                norm.forward(x.matmul(linear.weight.val()) + bias.unsqueeze())
            });
            (output - x.clone()).square().mean()
        },
    );
    let checker = Checker::new().dtype(FloatDType::BF16).learning_rate(1e-2);
    let report = gate.recipe(Recipe::expecting(["*"])).checker(checker).run().unwrap();
    let wrong = report.cells().iter().map(|cell| cell.params_with(Verdict::WrongGradient).len());
    assert_eq!(Vec::from_iter(wrong), [0, 0, 0, 0, 1, 1]);
}

#[test]
fn a_panic_fails_its_cell_and_the_others_go_on() {
    let gate = Gate::new(
        "fragile",
        |device| LinearConfig::new(2, 2).init(device),
        |data| data.normal([3, 2]),
        |model, x| {
            assert!(gradzoo_lora::adapter_names(model).is_empty(), "no adapters, please");
            model.forward(x.clone()).square().mean()
        },
    );
    let report = gate.recipe(Recipe::expecting(["*"])).lora(Lora::new(1, 1.0).targets(["*"])).run().unwrap();
    let statuses = Vec::from_iter(report.cells().iter().map(|cell| cell.status()));
    assert_eq!(statuses[..8], [Status::Pass, Status::Pass, Status::Fail, Status::Fail].repeat(2));
    assert_eq!(statuses[8..], [Status::Skipped; 4]);
    let finding = &report.cells()[2].findings()[0];
    assert_eq!((finding.kind(), finding.detail()), (Verdict::Panic, "no adapters, please"));
    assert_eq!(finding.only_with(), ["lora-on"]);
}

#[test]
#[should_panic(expected = "empty-selection")]
fn without_a_declaration_the_gate_is_shut() {
    encoder().recipe(Recipe::expecting([] as [&str; 0])).run().unwrap().assert_passed();
}

#[test]
#[should_panic(expected = "0 passed, 0 failed, 0 skipped")]
fn a_report_in_which_nothing_ran_does_not_pass() {
    Report::new(Vec::new()).assert_passed();
}

#[test]
fn bad_settings_are_errors() {
    let message = |gate: Gate<'_, _, _>| gate.run().unwrap_err().to_string();
    assert!(message(encoder().cell("ckpt-off")).contains("`ckpt-off`"));
    assert!(message(encoder().checker(Checker::new().schedule([]))).contains("learning rate"));
    assert!(message(encoder().checker(Checker::new().independent_samples(2))).contains("first dimension"));
}

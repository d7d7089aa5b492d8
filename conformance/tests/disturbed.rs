//! The gate beside a thread that draws from Burn's generator, and on a model that hangs.
//!
//! This is a binary of its own, since the generator is process-wide and a hang ends the process.

use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use burn::nn::transformer::{TransformerEncoder, TransformerEncoderConfig, TransformerEncoderInput};
use burn::nn::{Initializer, Linear, LinearConfig};
use burn::prelude::*;
use burn::tensor::Distribution;
use gradzoo_conformance::{Block, Checker, Gate, Lora, Recipe, Status, Transport, Verdict};

type Model = Block<TransformerEncoder>;
type Pair = (Tensor<3>, Tensor<3>);

fn encode(encoder: &TransformerEncoder, input: Tensor<3>) -> Tensor<3> {
    encoder.forward(TransformerEncoderInput::new(input))
}

fn loss(model: &Model, (input, target): &Pair) -> Tensor<1> {
    (model.call(input.clone(), encode) - target.clone()).square().mean()
}

/// The README's example, whose encoder has dropout.
fn gate(
    mark: fn(TransformerEncoder) -> Model,
    loss: fn(&Model, &Pair) -> Tensor<1>,
) -> Gate<'static, Model, Pair> {
    let gate = Gate::new(
        "encoder",
        move |device| mark(TransformerEncoderConfig::new(16, 32, 2, 2).init(device)),
        |data| (data.normal([4, 5, 16]), data.normal([4, 5, 16])),
        loss,
    );
    gate.recipe(Recipe::expecting(["*"])).lora(Lora::new(4, 8.0).targets(["query", "value"]))
}

fn beside_a_drawing_thread(work: impl FnOnce() + Send) {
    let is_done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(Ordering::Relaxed) {
                Tensor::<1>::random([64], Distribution::Default, &Device::flex()).into_data();
                std::thread::sleep(Duration::from_micros(200));
            }
        });
        let outcome = scope.spawn(work).join();
        is_done.store(true, Ordering::Relaxed);
        outcome.unwrap();
    });
}

#[test]
fn the_readmes_example_passes_20_times() {
    beside_a_drawing_thread(|| {
        for seed in 0..20 {
            let report = gate(Block::new, loss).checker(Checker::new().seed(seed)).run().unwrap();
            assert!(
                report.cells().iter().all(|cell| cell.status() == Status::Pass),
                "seed {seed}:\n{report}"
            );
        }
    });
}

#[test]
fn dropout_behind_a_layer_of_zeros_passes() {
    type Net = (Model, Linear);
    let build = |device: &Device| {
        let head = LinearConfig::new(16, 16).with_initializer(Initializer::Zeros);
        (Block::new(TransformerEncoderConfig::new(16, 32, 2, 1).init(device)), head.init(device))
    };
    let loss = |(body, head): &Net, (input, target): &Pair| {
        (head.forward(body.call(input.clone(), encode)) - target.clone()).square().mean()
    };
    beside_a_drawing_thread(|| {
        for seed in 0..5 {
            let gate =
                Gate::new("head", build, |data| (data.normal([4, 5, 16]), data.normal([4, 5, 16])), loss);
            let gate = gate.recipe(Recipe::expecting(["*"])).checker(Checker::new().seed(seed));
            gate.run().unwrap().assert_passed();
        }
    });
}

#[test]
fn a_replay_with_another_mask_is_still_caught() {
    beside_a_drawing_thread(|| {
        for seed in 0..5 {
            let gate = gate(Block::deterministic, loss).checker(Checker::new().seed(seed));
            let report = gate.cell("*/ckpt-block/*").run().unwrap();
            for cell in report.cells() {
                let kinds = Vec::from_iter(cell.findings().iter().map(|finding| finding.kind()));
                assert_eq!(kinds, [Verdict::WrongGradient], "seed {seed}:\n{report}");
            }
        }
    });
}

#[test]
fn a_detached_path_is_still_caught() {
    let cut = |model: &Model, (input, target): &Pair| {
        let output = model.call(input.clone(), encode);
        ((output.clone() + output.detach()) - target.clone()).square().mean()
    };
    beside_a_drawing_thread(|| {
        let report = gate(Block::new, cut).cell("*/ddp-1").run().unwrap();
        assert!(
            report.cells().iter().all(|cell| !cell.params_with(Verdict::WrongGradient).is_empty()),
            "{report}"
        );
    });
}

#[test]
#[ignore = "the next test runs it in a process of its own"]
fn hang() {
    let stuck = |_: &Model, _: &Pair| loop {
        std::thread::park();
    };
    let checker = Checker::new().transport(Transport::threads(Duration::from_secs(1)));
    let report = gate(Block::new, stuck).checker(checker).run();
    panic!("a model that hangs gave {report:?}");
}

#[test]
fn a_cell_that_hangs_is_reported_and_ends_the_process() {
    let output = Command::new(std::env::current_exe().unwrap())
        .args(["--ignored", "--exact", "hang"])
        .output()
        .unwrap();
    let text = String::from_utf8(output.stderr).unwrap();
    assert_eq!(output.status.code(), Some(1), "{text}");
    assert!(
        text.contains("encoder/ckpt-off/lora-off/ddp-1") && text.contains("within the timeout of 1s"),
        "{text}"
    );
}

#[test]
#[ignore = "the next test runs it in a process of its own"]
fn narrow() {
    let with_an_f32_matrix = |model: &Model, (input, target): &Pair| {
        let identity = Tensor::<2>::eye(16, &input.device()).unsqueeze();
        loss(model, &(input.clone().matmul(identity), target.clone()))
    };
    let report = gate(Block::new, with_an_f32_matrix).cell("*/ckpt-off/lora-on/ddp-1").run().unwrap();
    println!("{report}");
}

#[test]
fn a_model_that_cannot_run_in_f64_prints_no_panic() {
    let mut command = Command::new(std::env::current_exe().unwrap());
    let output = command.args(["--ignored", "--exact", "--nocapture", "narrow"]).output().unwrap();
    let [text, errors] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert!(text.contains("f32 finds only large errors") && text.contains("1 passed"), "{text}");
    assert_eq!(errors, "");
}

//! The gate beside a thread that draws from Burn's generator, and on a model that hangs.
//!
//! This is a binary of its own, since the generator is process-wide and a hang ends the process.

mod random_layers;

use std::process::{Command, Output};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use burn::nn::transformer::{TransformerEncoder, TransformerEncoderConfig, TransformerEncoderInput};
use burn::nn::{DropoutConfig, Initializer, Linear, LinearConfig};
use burn::prelude::*;
use burn::tensor::Distribution;
use burn::tensor::GradientCheckpointingStrategy::Balanced;
use gradzoo_conformance::{Block, Checker, Gate, Lora, Recipe, Report, Status, Transport, Verdict};
use rstest::rstest;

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

fn draw() {
    Tensor::<1>::random([64], Distribution::Default, &Device::flex()).into_data();
}

fn run_alone(test: &str) -> Output {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--ignored", "--exact", "--nocapture", test]).output().unwrap()
}

fn assert_passes_alone(test: &str) {
    let output = run_alone(test);
    let [text, errors] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert!(text.contains("ok. 1 passed"), "{errors}");
}

fn beside_a_drawing_thread(work: impl FnOnce() + Send) {
    let is_done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(Ordering::Relaxed) {
                draw();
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

/// A cell whose step, and never its reference, meets so many more `draws` in each attempt, counted from 0.
fn with_draws_in_the_step(draws: fn(usize) -> usize) -> Report {
    let (first, passes) = (OnceLock::new(), AtomicUsize::new(0));
    let loss = |model: &TransformerEncoder, (input, target): &Pair| {
        let is_step = input.device().gradient_checkpointing_strategy() == Some(Balanced);
        let is_on_first_batch = is_step && *first.get_or_init(|| input.to_data()) == input.to_data();
        if is_on_first_batch {
            // Each attempt takes that batch from both of its starts.
            (0..draws(passes.fetch_add(1, Ordering::Relaxed) / 2)).for_each(|_| draw());
        }
        (encode(model, input.clone()) - target.clone()).square().mean()
    };
    let build = |device: &Device| TransformerEncoderConfig::new(16, 32, 2, 2).init(device);
    let gate = Gate::new("encoder", build, |data| (data.normal([4, 5, 16]), data.normal([4, 5, 16])), loss);
    gate.recipe(Recipe::expecting(["*"])).cell("*/ckpt-ops/lora-off/ddp-1").run().unwrap()
}

#[test]
#[ignore = "a later test runs it in a process of its own"]
fn for_three_attempts() {
    with_draws_in_the_step(|attempt| usize::from(attempt < 3)).assert_passed();
}

#[test]
#[ignore = "a later test runs it in a process of its own"]
fn in_every_other_attempt() {
    let report = with_draws_in_the_step(|attempt| if attempt < 2 || attempt % 2 == 0 { 1 } else { attempt });
    report.assert_passed();
    assert!(report.to_string().contains("dropout, which was switched off"), "{report}");
}

#[test]
#[ignore = "the next test runs it in a process of its own"]
fn in_all_but_a_few() {
    let report = with_draws_in_the_step(|attempt| if [0, 4, 7].contains(&attempt) { 2 + attempt } else { 1 });
    assert!(
        report.cells()[0].findings().iter().any(|finding| finding.kind() == Verdict::WrongLoss),
        "{report}"
    );
}

#[rstest]
#[case::is_no_fault("for_three_attempts")]
#[case::nor_if_it_does_so_half_of_the_time("in_every_other_attempt")]
#[case::is_one_if_it_mostly_does("in_all_but_a_few")]
fn a_draw_that_falls_in_the_same_place_again(#[case] test: &str) {
    assert_passes_alone(test);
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
#[ignore = "the next test runs it in a process of its own"]
fn own_dropout() {
    // No two attempts are alike until the encoder's dropout is off. The block's own cannot be switched off.
    let loss = |model: &Model, (input, target): &Pair| {
        static DRAWS: AtomicUsize = AtomicUsize::new(0);
        let [once, again] = [(); 2].map(|()| encode(model.inner(), input.clone()).into_data());
        if once != again {
            (0..DRAWS.fetch_add(1, Ordering::Relaxed)).for_each(|_| draw());
        }
        let forward = |encoder: &_, x| DropoutConfig::new(0.5).init().forward(encode(encoder, x));
        (model.call(input.clone(), forward) - target.clone()).square().mean()
    };
    let report = gate(Block::deterministic, loss).cell("*/ckpt-block/lora-off/ddp-1").run().unwrap();
    let kinds = Vec::from_iter(report.cells()[0].findings().iter().map(|finding| finding.kind()));
    assert_eq!(kinds, [Verdict::WrongGradient], "{report}");
    assert!(report.to_string().contains("dropout, which was switched off"), "{report}");
}

#[test]
fn a_wrong_replay_is_reported_once_after_disturbed_attempts() {
    assert_passes_alone("own_dropout");
}

#[test]
#[ignore = "the next test runs it in a process of its own"]
fn beside_a_disturbed_block() {
    let loss = |model: &Model, batch: &Pair| {
        static DRAWS: AtomicUsize = AtomicUsize::new(0);
        let shifted = |_: &Linear, x: Tensor<3>| {
            (0..DRAWS.fetch_add(1, Ordering::Relaxed) % 2).for_each(|_| draw());
            DropoutConfig::new(0.5).init().forward(x)
        };
        let other = LinearConfig::new(1, 1).with_initializer(Initializer::Ones).init(&batch.0.device());
        gradzoo_checkpointing::enable(Block::new(other), &["*"]).unwrap().call(batch.0.clone(), shifted);
        loss(model, batch)
    };
    gate(Block::new, loss).cell("*/ckpt-block/lora-off/ddp-1").run().unwrap().assert_passed();
}

#[test]
fn a_block_that_keeps_its_activations_for_fear_of_another_thread_passes() {
    assert_passes_alone("beside_a_disturbed_block");
}

#[rstest]
#[case::once(1, Status::Pass)]
#[case::always(usize::MAX, Status::Fail)]
fn a_cell_begins_anew_if_a_replay_gives_up(#[case] times: usize, #[case] status: Status) {
    let steps = AtomicUsize::new(0);
    let loss = |model: &Linear, x: &Tensor<2>| {
        // The replay's own panic takes 30 seconds.
        if std::thread::current().name() == Some("rank 0") && steps.fetch_add(1, Ordering::Relaxed) < times {
            panic!("a checkpointed block did not repeat its forward pass in 3 replays");
        }
        model.forward(x.clone()).square().mean()
    };
    let build = |device: &Device| LinearConfig::new(2, 2).with_initializer(Initializer::Ones).init(device);
    let gate = Gate::new("lost", build, |data| data.normal([3, 2]), loss).recipe(Recipe::expecting(["*"]));
    let report = gate.cell("*/ckpt-off/lora-off/ddp-1").run().unwrap();
    assert_eq!(report.cells()[0].status(), status, "{report}");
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
    let output = run_alone("narrow");
    let [text, errors] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert!(text.contains("f32 finds only large errors") && text.contains("1 passed"), "{text}");
    assert_eq!(errors, "");
}

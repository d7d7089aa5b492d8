//! Faults that are only there while dropout is switched on, in cells whose passes get different masks.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use burn::nn::{Dropout, DropoutConfig, Linear, LinearConfig};
use burn::prelude::*;
use burn::tensor::Distribution;
use burn::tensor::GradientCheckpointingStrategy::Balanced;
use burn::tensor::activation::softmax;
use gradzoo_conformance::{Block, CellReport, Checker, Gate, Lora, Recipe, Status, Verdict};
use gradzoo_ops::Precision;
use rstest::rstest;

use crate::{assert_passes_alone, draw};

#[derive(Module, Debug)]
struct Net {
    branch: Linear,
    dropout: Dropout,
    head: Linear,
}

type Pair = (Tensor<2>, Tensor<2>);
/// What becomes of the branch's output while dropout is on.
type InTraining = fn(&Dropout, Tensor<2>) -> Tensor<2>;

const ONE_CELL: &str = "*/ckpt-off/lora-off/ddp-1";

fn half_detached(dropout: &Dropout, x: Tensor<2>) -> Tensor<2> {
    dropout.forward(x.clone() + x.detach())
}

/// Moves the generator by another amount each time, as a busy thread does.
fn disturb() {
    static COUNT: AtomicUsize = AtomicUsize::new(0);
    let elements = 1 + COUNT.fetch_add(1, Ordering::Relaxed) % 9973;
    Tensor::<1>::random([elements], Distribution::Default, &Device::flex()).into_data();
}

fn build(device: &Device) -> Net {
    Net {
        branch: LinearConfig::new(8, 8).init(device),
        dropout: DropoutConfig::new(0.25).init(),
        head: LinearConfig::new(8, 8).init(device),
    }
}

/// The first cell, always disturbed, of a model with this `branch`. That is also told whether the batch is `padded`.
fn disturbed(precision: Precision, branch: fn(&Net, Tensor<2>, bool) -> Tensor<2>) -> CellReport {
    let loss = |net: &Net, (input, is_padded): &(Tensor<2>, bool)| {
        disturb();
        let hidden = net.dropout.forward(input.clone()) + branch(net, input.clone(), *is_padded);
        net.head.forward(hidden).square().mean()
    };
    let gate = Gate::new("net", build, |data| (data.normal([6, 8]), data.condition().is_some()), loss);
    let gate = gate.recipe(Recipe::expecting(["*"]).also_when("padded")).precision(precision);
    gate.cell(format!("{ONE_CELL}*")).run().unwrap().cells()[0].clone()
}

/// `before` is shown each pass's input.
fn gate<'a>(in_training: InTraining, before: impl Fn(&Tensor<2>) + Sync + 'a) -> Gate<'a, Net, Pair> {
    let loss = move |net: &Net, (input, target): &Pair| {
        before(input);
        let mut branch = net.branch.forward(input.clone());
        if net.dropout.training.is_enabled() {
            branch = in_training(&net.dropout, branch);
        }
        (net.head.forward(net.dropout.forward(input.clone()) + branch) - target.clone()).square().mean()
    };
    Gate::new("net", build, |data| (data.normal([6, 8]), data.normal([6, 8])), loss)
        .recipe(Recipe::expecting(["*"]))
}

fn kinds(cell: &CellReport) -> Vec<Verdict> {
    cell.findings().iter().map(|finding| finding.kind()).collect()
}

#[rstest]
#[case::detached(|dropout: &Dropout, x| dropout.forward(x).detach(), Verdict::NoGradient)]
#[case::always_dropped(|_: &Dropout, x| x * 0.0, Verdict::ZeroGradient)]
#[case::root_of_what_was_dropped(|dropout: &Dropout, x: Tensor<2>| dropout.forward(x.square()).sqrt(), Verdict::NonFinite)]
#[case::cancelled(|_: &Dropout, x: Tensor<2>| softmax(x, 1).sum_dim(1).repeat_dim(1, 8), Verdict::ZeroGradient)]
fn what_any_mask_shows_is_found(#[case] in_training: InTraining, #[case] verdict: Verdict) {
    let report = gate(in_training, |_| disturb()).cell(ONE_CELL).run().unwrap();
    assert_eq!(report.cells()[0].params_with(verdict), ["branch.weight", "branch.bias"], "{report}");
}

#[test]
fn so_is_the_loss_of_a_branch_that_half_of_the_batches_take() {
    let cell = disturbed(Precision::F32, |net, x, _| match net.branch.forward(x.clone()) {
        _ if x.clone().sum().into_scalar::<f64>() < 0.0 => x,
        branch if net.dropout.training.is_enabled() => branch.detach(),
        branch => branch,
    });
    assert_eq!(cell.params_with(Verdict::NoGradient), ["branch.weight", "branch.bias"], "{cell}");
}

#[test]
fn and_a_nan_on_a_declared_kind_of_batch_or_in_half_precision() {
    let when_padded = disturbed(Precision::F32, |net, x, is_padded| {
        let squares = net.branch.forward(x).square() + 1.0;
        if is_padded { net.dropout.forward(squares).sqrt() } else { squares }
    });
    let in_f16 = disturbed(Precision::F16, |net, x, _| {
        (net.dropout.forward(net.branch.forward(x).square() + 1.0) + 1e-12).sqrt()
    });
    for cell in [when_padded, in_f16] {
        assert_eq!(kinds(&cell), [Verdict::NonFinite], "{cell}");
    }
}

#[test]
fn what_trains_only_with_dropout_is_neither_passed_nor_failed() {
    let cell = disturbed(Precision::F32, |net, x, _| {
        net.branch.forward(x.clone())
            * net.dropout.forward(x.ones_like()).equal_elem(0.0).float().cast(x.dtype())
    });
    assert_eq!(cell.status(), Status::Inconclusive, "{cell}");
    assert!(cell.skip_reason().unwrap().starts_with("`branch.weight` trains only with dropout"), "{cell}");
}

#[test]
#[ignore = "a later test runs it in a process of its own"]
fn once_beside_a_layer_that_is_hardly_ever_dropped() {
    let is_first = AtomicBool::new(true);
    let loss = |net: &Net, input: &Tensor<2>| {
        let draw = Tensor::<1>::random([1], Distribution::Default, &input.device()).into_scalar::<f64>();
        // Another thread's draw has the first step drop it.
        let is_step = input.device().gradient_checkpointing_strategy() == Some(Balanced);
        let is_dropped = draw < 1e-6 || (is_step && is_first.swap(false, Ordering::Relaxed));
        net.head
            .forward(if is_dropped { input.clone() } else { net.branch.forward(input.clone()) })
            .square()
            .mean()
    };
    let gate = Gate::new("net", build, |data| data.normal([6, 8]), loss).recipe(Recipe::expecting(["*"]));
    gate.cell("*/ckpt-ops/lora-off/ddp-1").run().unwrap().assert_passed();
}

#[test]
#[ignore = "a later test runs it in a process of its own"]
fn with_a_generator_of_its_own() {
    let unseeded: InTraining = |_, x| {
        static COUNT: AtomicUsize = AtomicUsize::new(0);
        x * (COUNT.fetch_add(1, Ordering::Relaxed) as f64).sin()
    };
    let report = gate(unseeded, |_| {}).cell(ONE_CELL).run().unwrap();
    assert!(kinds(&report.cells()[0]).contains(&Verdict::WrongLoss), "{report}");
}

#[test]
#[ignore = "a later test runs it in a process of its own"]
fn with_a_block_that_no_rehearsal_repeats() {
    let forward = |net: &Net, x: Tensor<2>| {
        let hidden = net.branch.forward(net.dropout.forward(x));
        net.head.forward(if hidden.is_tracked() { hidden * 0.3 * 0.7 } else { hidden * 0.21 })
    };
    let loss = |block: &Block<Net>, x: &Tensor<2>| block.call(x.clone(), forward).square().mean();
    let gate = Gate::new("net", |device| Block::new(build(device)), |data| data.normal([6, 8]), loss);
    let report = gate.recipe(Recipe::expecting(["*"])).cell("*/ckpt-block/lora-off/ddp-1").run().unwrap();
    assert_eq!(kinds(&report.cells()[0]), [Verdict::NoRecomputation], "{report}");
}

#[test]
#[ignore = "a later test runs it in a process of its own"]
fn with_adapters_only_on_a_layer_that_is_dropped() {
    let dropped: InTraining = |_, x| {
        let draw = Tensor::<1>::random([1], Distribution::Default, &x.device());
        if draw.into_scalar::<f64>() < 0.3 { x.zeros_like().detach() } else { x }
    };
    for seed in 0..20 {
        let gate = gate(dropped, |_| {}).lora(Lora::new(2, 2.0).targets(["branch"]));
        gate.checker(Checker::new().seed(seed)).cell("*/lora-on/*").run().unwrap().assert_passed();
    }
}

#[rstest]
#[case::unseeded_randomness_fails("with_a_generator_of_its_own")]
#[case::so_do_kept_activations("with_a_block_that_no_rehearsal_repeats")]
#[case::a_step_that_reaches_nothing_passes("with_adapters_only_on_a_layer_that_is_dropped")]
fn what_a_model_does_by_itself_is_not_put_down_to_another_thread(#[case] test: &str) {
    assert_passes_alone(&format!("random_layers::{test}"));
}

#[test]
fn a_branch_that_is_mostly_dropped_passes() {
    let mostly_dropped: InTraining = |_, x| {
        let draw = Tensor::<1>::random([1], Distribution::Default, &x.device());
        if draw.into_scalar::<f64>() < 0.8 { x.zeros_like() } else { x }
    };
    let report = gate(mostly_dropped, |_| disturb()).cell(ONE_CELL).run().unwrap();
    report.assert_passed();
    assert!(report.to_string().contains("dropout, which was switched off"), "{report}");
}

#[test]
#[ignore = "a later test runs it in a process of its own"]
fn until_the_other_thread_stops() {
    let start = Instant::now();
    let is_drawing = || start.elapsed() < Duration::from_secs(8);
    let report = std::thread::scope(|scope| {
        scope.spawn(|| {
            while is_drawing() {
                draw();
                std::thread::sleep(Duration::from_micros(200));
            }
        });
        gate(half_detached, |_| is_drawing().then(disturb).unwrap_or_default()).cell(ONE_CELL).run().unwrap()
    });
    assert_eq!(kinds(&report.cells()[0]), [Verdict::WrongGradient], "{report}");
}

#[test]
#[ignore = "a later test runs it in a process of its own"]
fn only_in_the_first_cell() {
    let is_second = AtomicBool::new(false);
    let before = |input: &Tensor<2>| {
        let is_checkpointed = input.device().gradient_checkpointing_strategy() == Some(Balanced);
        if !(is_second.fetch_or(is_checkpointed, Ordering::Relaxed) || is_checkpointed) {
            disturb();
        }
    };
    let report = gate(half_detached, before).cell(ONE_CELL).cell("*/ckpt-ops/lora-off/ddp-1").run().unwrap();
    assert_eq!(report.cells()[0].status(), Status::Pass, "{report}");
    assert_eq!(kinds(&report.cells()[1]), [Verdict::WrongGradient], "{report}");
}

#[test]
#[ignore = "the next test runs it in a process of its own"]
fn only_in_the_first_output() {
    let is_first = AtomicBool::new(true);
    let without_the_adapters = |net: &Net, (input, _): &Pair| {
        if is_first.swap(false, Ordering::Relaxed) {
            disturb();
        }
        net.dropout.forward(input.clone())
    };
    let gate = gate(Dropout::forward, |_| {}).output(without_the_adapters);
    let report =
        gate.lora(Lora::new(2, 2.0).targets(["branch"])).cell("*/ckpt-off/lora-on/ddp-1").run().unwrap();
    assert_eq!(kinds(&report.cells()[0]), [Verdict::NotApplied], "{report}");
}

#[rstest]
#[case::the_gate_waits("until_the_other_thread_stops")]
#[case::a_later_cell_takes_no_results_from_one_without_dropout("only_in_the_first_cell")]
#[case::another_mask_is_not_the_adapters_work("only_in_the_first_output")]
#[case::a_rare_draw_counts_as_random("once_beside_a_layer_that_is_hardly_ever_dropped")]
fn a_disturbance_that_ends_changes_no_verdict(#[case] test: &str) {
    assert_passes_alone(&format!("random_layers::{test}"));
}

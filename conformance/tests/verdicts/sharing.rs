//! A cell that is compared with the reference of an earlier cell gets the verdict that its own would give.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use burn::prelude::*;
use burn::tensor::GradientCheckpointingStrategy;
use gradzoo_conformance::{Checker, Checkpointing, Verdict};
use gradzoo_ops::devices;
use rstest::rstest;

use crate::toy::{BELOW_HEAD, Net, Toy, assert_findings};

#[test]
fn a_later_cell_leaves_out_the_passes_of_the_reference() {
    static PASSES: AtomicUsize = AtomicUsize::new(0);
    let toy = Toy::computing(|net, x| {
        PASSES.fetch_add(1, Relaxed);
        net.forward(x)
    });
    let checker = Checker::new().sharing();
    let passes = |ranks| {
        assert_findings(&toy.check_with(checker.clone(), Checkpointing::Ops, ranks), &[]);
        PASSES.swap(0, Relaxed)
    };
    passes(1);
    // The primed step has two micro-batches, and the step as initialised one.
    let (of_ranks, of_reference) = (2 * 3, 2 * 3);
    assert_eq!(passes(2), of_ranks + of_reference);
    let is_shared = devices::is_cpu(&checker.first_device().unwrap());
    assert_eq!(passes(2), if is_shared { of_ranks } else { of_ranks + of_reference });
}

/// The loss keeps its bits, so the step gets the kept pass.
#[rstest]
fn a_gradient_that_goes_wrong_in_a_later_cell_is_caught(#[values(1, 2)] ranks: usize) {
    let toy = Toy::computing(|net, x| {
        let mut features = net.features(x);
        if features.gradient_checkpointing_strategy() == Some(GradientCheckpointingStrategy::Balanced) {
            features = features.clone() * 2.0 - features.detach();
        }
        net.head.forward(features)
    });
    let checker = Checker::new().sharing();
    assert_findings(&toy.check_with(checker.clone(), Checkpointing::Off, ranks), &[]);
    assert_findings(
        &toy.check_with(checker, Checkpointing::Ops, ranks),
        &[(Verdict::WrongGradient, BELOW_HEAD)],
    );
}

#[test]
fn a_model_that_differs_in_something_other_than_its_parameters_gets_its_own_reference() {
    static IS_LATER: AtomicBool = AtomicBool::new(false);
    fn forward(net: &Net, x: Tensor<2>) -> Tensor<2> {
        net.forward(x) * if IS_LATER.load(Relaxed) { 1.5 } else { 1.0 }
    }
    let (toy, checker) = (Toy::computing(forward), Checker::new().sharing());
    assert_findings(&toy.check_with(checker.clone(), Checkpointing::Off, 1), &[]);
    IS_LATER.store(true, Relaxed);
    assert_findings(&toy.check_with(checker, Checkpointing::Ops, 1), &[]);
}

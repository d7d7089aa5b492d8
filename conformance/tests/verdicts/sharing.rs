//! A cell that is compared with the reference of an earlier cell gets the verdict that its own would give.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use burn::tensor::GradientCheckpointingStrategy;
use gradzoo_conformance::{Checker, Checkpointing, Status, Verdict};
use gradzoo_ops::devices;
use rstest::rstest;

use crate::toy::{BELOW_HEAD, Toy, assert_findings};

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
    // On a GPU, a sum in another order may change a bit of the loss, and then nothing is shared.
    let (again, is_on_cpu) = (passes(2), devices::is_cpu(&checker.first_device().unwrap()));
    assert!((of_ranks..=of_ranks + if is_on_cpu { 0 } else { of_reference }).contains(&again), "{again}");
}

#[test]
fn the_passes_are_dropped_after_the_last_cell_that_has_them() {
    static PASSES: AtomicUsize = AtomicUsize::new(0);
    let toy = Toy::computing(|net, x| {
        PASSES.fetch_add(1, Relaxed);
        net.forward(x)
    });
    let checker = Checker::new().sharing();
    let passes = |checkpointing, ranks| {
        assert_findings(&toy.check_with(checker.clone(), checkpointing, ranks), &[]);
        PASSES.swap(0, Relaxed)
    };
    passes(Checkpointing::Off, 1);
    let with_reference = passes(Checkpointing::Off, 2);
    passes(Checkpointing::Block, 1);
    let is_on_cpu = devices::is_cpu(&checker.first_device().unwrap());
    assert!(passes(Checkpointing::Off, 2) < with_reference || !is_on_cpu);
    passes(Checkpointing::Block, 2);
    assert_eq!(passes(Checkpointing::Off, 2), with_reference);
}

/// The loss keeps its bits.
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

#[rstest]
#[case::the_loss(false)]
#[case::only_the_gradients(true)]
fn a_model_with_the_same_weights_gets_its_own_reference_if_it_differs_in(#[case] keeps_the_loss: bool) {
    static IS_LATER: [AtomicBool; 2] = [const { AtomicBool::new(false) }; 2];
    let toy = if keeps_the_loss {
        Toy::computing(|net, x| {
            let output = net.forward(x);
            if IS_LATER[0].load(Relaxed) { output.clone() * 2.0 - output.detach() } else { output }
        })
    } else {
        Toy::computing(|net, x| net.forward(x) * if IS_LATER[1].load(Relaxed) { 1.5 } else { 1.0 })
    };
    let checker = Checker::new().without_finite_differences().sharing();
    assert_findings(&toy.check_with(checker.clone(), Checkpointing::Off, 1), &[]);
    IS_LATER[usize::from(!keeps_the_loss)].store(true, Relaxed);
    assert_findings(&toy.check_with(checker, Checkpointing::Ops, 1), &[]);
}

#[test]
fn a_cell_that_fails_leaves_no_pass_behind() {
    static PASSES: AtomicUsize = AtomicUsize::new(0);
    let toy = Toy::computing(|net, x| {
        PASSES.fetch_add(1, Relaxed);
        net.head.forward(net.features(x).detach())
    });
    let passes = |checker: &Checker, ranks| {
        assert_eq!(toy.check_with(checker.clone(), Checkpointing::Off, ranks).status(), Status::Fail);
        PASSES.swap(0, Relaxed)
    };
    let checker = Checker::new().sharing();
    passes(&checker, 1);
    assert_eq!(passes(&checker, 2), passes(&checker, 2));
}

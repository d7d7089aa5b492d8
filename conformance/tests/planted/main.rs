//! Random networks of Burn's layers, each with one fault of a random kind at a random place.
//!
//! The gate must catch and locate the fault, and pass the same network without it.

mod faults;
mod layers;
mod network;

use std::collections::BTreeMap;
use std::ops::Range;

use faults::Plant;
use gradzoo_conformance::{Checker, Gate, Recipe, Report, Status};
use gradzoo_ops::Rng;
use network::{Blueprint, POSITIONS, VOCABULARY};

#[global_allocator]
static ALLOCATOR: gradzoo_ops::allocator::Allocator = gradzoo_ops::allocator::Allocator;

/// Runs the gate as a user would: with no setting but the causal axis, and no exemption.
fn check(blueprint: &Blueprint, cell: &str, seed: u64) -> Report {
    let gate = Gate::new(
        "random",
        |device| blueprint.build(device),
        |data| data.indices([4, POSITIONS + 1], VOCABULARY),
        |network, ids| network.loss(ids),
    );
    let mut checker = Checker::new().seed(seed).optimizer(blueprint.optimizer());
    if blueprint.is_causal() {
        checker = checker.causal(1);
    }
    gate.output(|network, ids| network.logits(ids))
        .recipe(Recipe::expecting(blueprint.expected()))
        .checker(checker)
        .cell(cell)
        .run()
        .unwrap()
}

/// Returns how many faults of each kind there were.
fn plant_and_check(seeds: Range<u64>) -> BTreeMap<String, usize> {
    let (mut kinds, mut misses) = (BTreeMap::new(), Vec::new());
    for seed in seeds {
        let mut rng = Rng::new(seed);
        let plant = Plant::random(&mut rng);
        let checkpointing =
            if plant.needs_blocks() { "block" } else { ["off", "ops", "block"][rng.below(3)] };
        let cell = format!("*/ckpt-{checkpointing}/lora-off/ddp-{}", 1 + rng.below(2));

        let report = check(&plant.faulty, &cell, seed);
        if let Err(miss) = plant.verify(&report.cells()[0]) {
            misses.push(format!("seed {seed}: {miss}\n{:?}\n{report:#}", plant.faulty));
        }
        let twin = check(&plant.sound, &cell, seed);
        if twin.status() != Status::Pass {
            misses.push(format!("seed {seed}: a false alarm\n{:?}\n{twin:#}", plant.sound));
        }
        *kinds.entry(format!("{:?}", plant.kind)).or_default() += 1;
    }
    assert!(misses.is_empty(), "{}\n{} misses", misses.join("\n"), misses.len());
    kinds
}

#[test]
fn the_first_40_faults_are_caught_and_located() {
    let kinds = plant_and_check(0..40);
    assert!(kinds.len() >= 15, "the faults are too alike: {kinds:?}");
}

/// `GRADZOO_FIRST_SEED` chooses another 500.
#[test]
#[ignore = "takes minutes"]
fn all_500_faults_are_caught_and_located() {
    let first = std::env::var("GRADZOO_FIRST_SEED").map_or(0, |seed| seed.parse().unwrap());
    let kinds = plant_and_check(first..first + 500);
    assert_eq!(kinds.len(), faults::KINDS.len(), "{kinds:?}");
    println!("{kinds:#?}");
}

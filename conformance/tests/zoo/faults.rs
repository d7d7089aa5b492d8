//! The injected faults, and the gated tensors, against what PyTorch does in the same set-ups.

use std::collections::BTreeSet;

use gradzoo_conformance::zoo::{Suite, faults};
use gradzoo_conformance::{Status, Verdict};
use rstest::rstest;
use serde_json::Value;

use crate::{fixture, fixture_json, run_one};

fn names(list: &Value) -> BTreeSet<&str> {
    list.as_array().unwrap().iter().map(|name| name.as_str().unwrap()).collect()
}

#[rstest]
#[case("lora-checkpointing", 66)]
#[case("lora-text-encoder-only", 16)]
fn a_fault_loses_the_tensors_that_pytorch_loses(#[case] fault: &str, #[case] count: usize) {
    let torch = fixture_json(&format!("faults/{fault}.json"));
    let suite = Suite::new().model(fixture(torch["case"].as_str().unwrap()));
    let cell = run_one(suite.clone().inject(fault));
    let lost = BTreeSet::from_iter(cell.params_with(Verdict::NoGradient));
    assert_eq!(lost, names(&torch["runs"]["fault"]["no_grad"]));
    assert_eq!((lost.len(), cell.status()), (count, Status::Fail));
    assert_eq!(torch["runs"]["fault"]["trainable_tensors"], cell.trainable());
    insta::assert_snapshot!(fault, cell);

    let repaired = run_one(suite.cell(cell.id()));
    assert_eq!(repaired.status(), Status::Pass);
}

#[test]
fn every_fault_is_caught_on_the_presets() {
    for fault in faults() {
        let cell = run_one(Suite::new().inject(fault.name()));
        assert!(!cell.params_with(Verdict::NoGradient).is_empty(), "{}", fault.name());
    }
}

#[test]
fn new_adapters_are_gated_as_in_pytorch() {
    let torch = fixture_json("faults/zero-init-lora.json");
    let cell = run_one(Suite::new().model(fixture("sd15")).cell("*/ckpt-off/lora-both/ddp-1"));
    // PyTorch's run also adapts two convolutions.
    let expected: BTreeSet<_> =
        names(&torch["zero_grad_at_step_1"]).into_iter().filter(|name| !name.contains(".conv")).collect();
    assert_eq!(BTreeSet::from_iter(cell.params_with(Verdict::Gated)), expected);
    assert!(expected.iter().all(|name| cell.gated_until(name) == Some(2)));
}

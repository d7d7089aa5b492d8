//! The cells of the techniques that `train` has beyond the matrix.

use gradzoo_conformance::Status;
use gradzoo_zoo::{Suite, cells, techniques};
use rstest::rstest;

#[rstest]
fn every_parameter_trains_with(#[values(0, 1, 2, 3, 4, 5, 6, 7, 8, 9)] technique: usize) {
    assert_eq!(techniques().len(), 10);
    let suite = Suite::new().with(techniques()[technique]).cell("sd15+*/ckpt-block/*/ddp-2");
    let report = suite.cell("sdxl+*/ckpt-ops/lora-both/ddp-1").plan().unwrap().run(|_| {}).unwrap();
    assert!(report.cells().iter().all(|cell| cell.status() == Status::Pass), "\n{report}");
}

#[test]
fn dora_trains_a_layer_that_starts_at_zero() {
    let suite = Suite::new().cell("tune-a-video+dora/ckpt-off/lora-unet/ddp-1");
    suite.plan().unwrap().run(|_| {}).unwrap().assert_passed();
}

#[test]
fn they_are_outside_the_matrix_and_a_glob_brings_them() {
    assert!(cells().iter().all(|cell| !cell.family().contains('+')));
    let plan = Suite::new().cell("sd15+dora/ckpt-off/*/ddp-1").plan().unwrap();
    assert_eq!(plan.cells().len(), 3);
    let error = |suite: Suite| suite.plan().unwrap_err().to_string();
    assert!(error(Suite::new().with("dropout")).contains("lora-dropout"));
    assert!(error(Suite::new().with("ema").family("hallo")).contains("a family that `train` takes"));
}

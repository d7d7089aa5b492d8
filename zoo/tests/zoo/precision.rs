//! The zoo in mixed precision.

use gradzoo_conformance::{Precision, Report, Status, Verdict};
use gradzoo_zoo::{Suite, faults};
use rstest::rstest;

use crate::run_one;

#[rstest]
fn the_lora_cell_and_the_full_cell_pass_at_a_tiny_rate(
    #[values("sd15", "sd21", "sdxl", "sdxl-refiner", "tune-a-video", "hallo")] family: &str,
    #[values("bf16", "f16")] precision: &str,
    #[values(true, false)] has_adapters: bool,
) {
    let (lora, ddp) = match (has_adapters, family) {
        (true, "hallo") => ("unet", 2),
        (true, _) => ("both", 2),
        (false, _) => ("off", 1),
    };
    let id = format!("{family}/ckpt-block/lora-{lora}/ddp-{ddp}/{precision}");
    let cell = run_one(Suite::new().cell(&id).learning_rate(1e-6));
    if cell.skip_reason().is_none_or(|reason| !reason.ends_with("has no bf16 arithmetic")) {
        assert_eq!((cell.id(), cell.status()), (&*id, Status::Pass), "\n{}", Report::new(vec![cell.clone()]));
    }
}

#[rstest]
fn plain_bf16_rounds_that_rate_away(
    #[values("sd15", "sd21", "sdxl", "sdxl-refiner", "tune-a-video", "hallo")] family: &str,
) {
    let suite =
        Suite::new().device("cpu").cell(format!("{family}/ckpt-block/lora-off/ddp-1")).learning_rate(1e-6);
    let cell = run_one(suite.dtype(Precision::Bf16));
    assert_eq!(Vec::from_iter(cell.findings().iter().map(|finding| finding.kind())), [Verdict::RoundedAway]);
}

/// Hallo's faults are left out for their time, and the other models' are there to stand for them.
#[rstest]
fn faults_are_caught_in_mixed_precision_too(#[values(Precision::Bf16, Precision::F16)] precision: Precision) {
    for name in faults()
        .iter()
        .map(|fault| fault.name())
        .filter(|name| !name.starts_with("hallo") && *name != "batch-mixing")
    {
        let suite = Suite::new().device("cpu").inject(name);
        let outcome = |suite| {
            let cell = run_one(suite);
            (cell.status(), Vec::from_iter(cell.findings().iter().map(|finding| finding.kind())))
        };
        assert_eq!(outcome(suite.clone().precision(precision)), outcome(suite.clone()), "{name}");
        if suite.plan().unwrap().cells()[0].to_string().starts_with("toy/") {
            assert_eq!(outcome(suite.precision(precision).repaired(true)), (Status::Pass, vec![]), "{name}");
        }
    }
}

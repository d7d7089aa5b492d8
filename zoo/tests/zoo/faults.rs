//! The injected faults, and the gated tensors, against what PyTorch does in the same set-ups.

use std::collections::BTreeSet;

use gradzoo_conformance::{Report, Status, Verdict};
use gradzoo_zoo::Suite;
use rstest::rstest;
use serde_json::Value;

use crate::{fixture, fixture_json, run_one};

fn names(list: &Value) -> BTreeSet<&str> {
    list.as_array().unwrap().iter().map(|name| name.as_str().unwrap()).collect()
}

#[rstest]
#[case("tune-a-video-checkpointing", 21)]
#[case("hallo-uncond-audio", 290)]
#[case("lora-checkpointing", 66)]
#[case("lora-text-encoder-only", 16)]
#[case("sdxl-unused-tail", 18)]
fn a_fault_loses_the_tensors_that_pytorch_loses(#[case] fault: &str, #[case] count: usize) {
    let torch = fixture_json(&format!("faults/{fault}.json"));
    let suite = Suite::new().model(fixture(torch["case"].as_str().unwrap()));
    let cell = run_one(suite.clone().inject(fault));
    let lost = BTreeSet::from_iter(cell.params_with(Verdict::NoGradient));
    assert_eq!(lost, names(&torch["runs"]["fault"]["no_grad"]));
    assert_eq!((lost.len(), cell.status()), (count, Status::Fail));
    // PyTorch's exact zeros are findings too, or else key biases.
    let zeros =
        [Verdict::ZeroGradient, Verdict::DecayOnly, Verdict::Inert].map(|verdict| cell.params_with(verdict));
    assert_eq!(BTreeSet::from_iter(zeros.concat()), names(&torch["runs"]["fault"]["zero_grad"]));
    assert_eq!(torch["runs"]["fault"]["trainable_tensors"], cell.trainable());
    insta::assert_snapshot!(fault, cell);
    let text = Report::new(vec![cell]).to_string();
    let diagnosis = text.lines().take_while(|line| !line.starts_with("  rerun"));
    let diagnosis: String =
        diagnosis.filter(|line| !line.starts_with("    seen")).flat_map(|line| [line, "\n"]).collect();
    assert!(
        include_str!("../../../docs/faults.md").contains(&diagnosis),
        "docs/faults.md lacks\n{diagnosis}"
    );
}

#[rstest]
#[case("tune-a-video-checkpointing", "tune-a-video")]
#[case("hallo-dropped-audio", "hallo")]
#[case("hallo-checkpointing", "hallo")]
#[case("hallo-unused-motion", "hallo")]
#[case("lora-checkpointing", "sd15-lora")]
#[case("lora-checkpointing", "sdxl")]
#[case("lora-text-encoder-only", "sd15-lora")]
#[case("sdxl-unused-tail", "sdxl")]
fn the_twin_passes(#[case] fault: &str, #[case] case: &str) {
    let twin = run_one(Suite::new().model(fixture(case)).inject(fault).repaired(true));
    assert_eq!(twin.status(), Status::Pass, "{:#?}", twin.findings());
}

#[test]
fn each_of_hallos_causes_loses_its_own_part_of_what_pytorch_loses() {
    let torch = fixture_json("faults/hallo-uncond-audio.json");
    let no_grad = |run: &str| names(&torch["runs"][run]["no_grad"]);
    let by_checkpoint = &no_grad("fault") - &no_grad("uncond_audio_non_reentrant");
    for (fault, expected, count) in [
        ("hallo-dropped-audio", no_grad("uncond_audio_no_checkpointing"), 8),
        ("hallo-checkpointing", by_checkpoint, 204),
        ("hallo-unused-motion", no_grad("cond_non_reentrant"), 78),
    ] {
        let cell = run_one(Suite::new().model(fixture("hallo")).inject(fault));
        let lost = BTreeSet::from_iter(cell.params_with(Verdict::NoGradient));
        assert_eq!((lost.len(), cell.status()), (count, Status::Fail), "{fault}");
        assert_eq!(lost, expected, "{fault}");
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

#[rstest]
#[case::tune_a_video("tune-a-video", "", &["attn_temp", "norm_temp"], 30)]
#[case::hallo_stage_2("hallo", "/runs/stage2_start", &["audioproj", "audio_modules"], 178)]
#[case::hallo_fresh_motion("hallo", "/runs/fresh_motion_modules", &["audioproj", "audio_modules", "motion_modules"], 418)]
fn fresh_modules_are_gated_as_in_pytorch(
    #[case] case: &str,
    #[case] run: &str,
    #[case] fresh: &[&str],
    #[case] count: usize,
) {
    let torch = fixture_json(&format!("faults/zero-init-{case}.json"));
    let torch = torch.pointer(run).unwrap();
    let suite = Suite::new().model(fixture(case)).cell("*/ckpt-block/lora-off/ddp-1");
    let cell = run_one(fresh.iter().copied().fold(suite, Suite::fresh));
    let gated = BTreeSet::from_iter(cell.params_with(Verdict::Gated));
    assert_eq!((cell.status(), gated.len()), (Status::Pass, count));
    assert_eq!(gated, names(&torch["zero_grad_at_step_1"]));
    assert!(gated.iter().all(|name| cell.gated_until(name) == Some(2)));
    assert_eq!(torch["first_move_counts"]["1"], cell.params_with(Verdict::Updated).len());

    let uncalled = names(&torch["no_grad_at_step_1"]);
    assert!(uncalled.is_subset(&BTreeSet::from_iter(cell.params_with(Verdict::Frozen))));
    assert_eq!(torch["trainable_tensors"], cell.trainable() + uncalled.len());
}

#[test]
fn what_dropped_audio_silences_is_conditional_as_in_pytorch() {
    let torch = fixture_json("hallo/case.json");
    let cell = run_one(Suite::new().model(fixture("hallo")).cell("*/ckpt-ops/lora-off/ddp-2"));
    let cut_off = &names(&torch["uncond_audio"]["no_grad"]) - &names(&torch["no_grad"]);
    let expected = &cut_off | &names(&torch["uncond_audio"]["zero_grad"]);
    assert_eq!(
        (cell.status(), BTreeSet::from_iter(cell.params_with(Verdict::Conditional))),
        (Status::Pass, expected)
    );
}

#[test]
fn adapters_behind_a_frozen_zero_convolution_never_train() {
    let cell =
        run_one(Suite::new().model(fixture("hallo")).fresh("zero_conv_*").cell("*/ckpt-off/lora-unet/ddp-1"));
    let stuck = [Verdict::ZeroGradient, Verdict::DecayOnly].map(|verdict| cell.params_with(verdict)).concat();
    assert_eq!(stuck.len(), 8 + 10 * 3 * 8);
    assert!(stuck.iter().all(|name| name.starts_with("audioproj.") || name.contains(".attn2_")));
    for cause in cell.findings().iter().flat_map(|finding| finding.causes()) {
        let text = cause.cause();
        assert!(
            text.contains("blocked by frozen all-zero weights") && text.contains(".zero_conv_"),
            "{text}"
        );
    }
}

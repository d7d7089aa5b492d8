//! Every fault is caught with the right verdict on the right parameters, and its repaired twin passes.

use gradzoo_conformance::{Report, Status, Verdict};
use gradzoo_zoo::{Suite, faults};
use rstest::rstest;

use crate::run_one;

const ALL: &str = "stem.weight stem.bias body.weight body.bias head.weight head.bias gain";
const STEM: &str = "stem.weight stem.bias";
const HEAD: &str = "head.weight head.bias";
const UP_TO_THE_ROUTER: &str =
    "tokens.weight attention.qkv.weight attention.qkv.bias norm.gamma norm.beta router.weight router.bias";

/// Each fault's findings, with their parameters. One without any is inconclusive.
const EXPECTED: &[(&str, &[(Verdict, &str)])] = &[
    ("batch-mixing", &[(Verdict::BatchMixing, "")]),
    ("detached-op", &[(Verdict::NoGradient, STEM)]),
    ("wrong-backward", &[(Verdict::WrongGradient, STEM)]),
    ("moved-with-to-device", &[(Verdict::Untracked, HEAD)]),
    ("frozen-lazy-clone", &[(Verdict::Untracked, HEAD)]),
    ("shared-id", &[(Verdict::SharedId, "stem.weight stem.bias head.weight head.bias")]),
    ("stale-gradients", &[(Verdict::NotApplied, ALL)]),
    ("decay-only", &[(Verdict::DecayOnly, STEM)]),
    ("rounded-away", &[(Verdict::RoundedAway, "gain")]),
    ("f16-adam-nan", &[(Verdict::NonFinite, "stem.weight")]),
    ("adapter-never-called", &[(Verdict::NoGradient, "stem.lora_A.weight stem.lora_B.weight")]),
    ("adapter-misses-target", &[(Verdict::EmptySelection, "")]),
    ("checkpoint-new-dropout", &[(Verdict::WrongGradient, "stem.weight stem.bias body.weight body.bias")]),
    ("checkpoint-changes-forward", &[(Verdict::WrongLoss, ""), (Verdict::WrongGradient, ALL)]),
    ("checkpoint-no-op", &[(Verdict::NoRecomputation, "")]),
    ("ddp-no-sync", &[(Verdict::ReplicaDrift, "head.lora_A.weight head.lora_B.weight")]),
    ("ddp-uneven-use", &[(Verdict::ReplicaDrift, STEM)]),
    ("ddp-sum", &[(Verdict::WrongGradient, ALL)]),
    ("ddp-same-data", &[(Verdict::SameData, "")]),
    ("ddp-lost-rank", &[(Verdict::LostRank, "")]),
    ("accumulation-unscaled", &[(Verdict::WrongLoss, ""), (Verdict::WrongGradient, ALL)]),
    ("frozen-rows-decay", &[(Verdict::FrozenMoved, "stem.weight")]),
    ("saved-adapter-incomplete", &[(Verdict::ReloadDiffers, "")]),
    ("resume-loses-moments", &[(Verdict::ReloadDiffers, "")]),
    ("optimizer-climbs", &[(Verdict::Uphill, ALL)]),
    ("optimizer-transposes", &[(Verdict::Uphill, "stem.weight body.weight head.weight")]),
    ("only-inert-trains", &[]),
    ("zero-layers-in-a-row", &[(Verdict::ZeroGradient, "body.weight head.weight")]),
    ("detached-residual", &[(Verdict::WrongGradient, "tokens.weight")]),
    ("detached-tied-head", &[(Verdict::WrongGradient, "tokens.weight")]),
    (
        "detached-fused-part",
        &[(Verdict::WrongGradient, "tokens.weight attention.qkv.weight attention.qkv.bias")],
    ),
    ("loss-term-as-number", &[(Verdict::WrongGradient, UP_TO_THE_ROUTER)]),
    ("fused-third-unused", &[(Verdict::PartlyTrained, "attention.qkv.weight attention.qkv.bias")]),
    ("expert-never-routed", &[(Verdict::PartlyTrained, "experts")]),
    ("frozen-norm-drifts", &[(Verdict::FrozenMoved, "norm.running_mean norm.running_var")]),
    ("unlisted-layer", &[(Verdict::Unlisted, "skipped.weight skipped.bias")]),
    ("block-bypassed", &[(Verdict::NoRecomputation, "")]),
    ("nan-in-a-weight", &[(Verdict::NonFinite, "experts")]),
    ("causal-mask-off-by-one", &[(Verdict::FutureLeak, "")]),
];

#[test]
fn each_fault_has_exactly_its_findings_and_its_twin_none() {
    let mut surprises = Vec::new();
    for &(name, expected) in EXPECTED {
        let status = if expected.is_empty() { Status::Inconclusive } else { Status::Fail };
        let expected = Vec::from_iter(expected.iter().map(|&(kind, params)| (kind, params.to_owned())));
        // Hallo is much slower than the small networks.
        for seed in 0..if name == "batch-mixing" { 1 } else { 10 } {
            let suite = Suite::new().inject(name).seed(seed);
            let cell = run_one(suite.clone());
            let found = cell.findings().iter().map(|finding| (finding.kind(), finding.params().join(" ")));
            let twin = run_one(suite.repaired(true));
            assert_eq!(twin.id(), cell.id());
            if (Vec::from_iter(found), cell.status(), twin.status())
                != (expected.clone(), status, Status::Pass)
            {
                surprises.push(format!("{name}, seed {seed}:\n{:#}", Report::new(vec![cell, twin])));
                break;
            }
        }
    }
    assert!(surprises.is_empty(), "{}", surprises.join("\n"));
}

#[rstest]
#[case("fused-third-unused", "attention.qkv.weight", "16..24 of 24 on axis 1")]
#[case("fused-third-unused", "attention.qkv.bias", "16..24 of 24 on axis 0")]
#[case("expert-never-routed", "experts", "3..4 of 4 on axis 0")]
fn dead_slices_have_their_axis_and_range(#[case] fault: &str, #[case] param: &str, #[case] slices: &str) {
    let cell = run_one(Suite::new().inject(fault));
    assert_eq!(Vec::from_iter(cell.dead_slices(param).iter().map(ToString::to_string)), [slices]);
}

#[rstest]
#[case("detached-residual", "after `tokens`; the next with a right gradient is `attention.qkv`")]
#[case("detached-fused-part", "after `attention.qkv`; the next with a right gradient is `norm`")]
#[case("loss-term-as-number", "after `router`")]
#[case("fused-third-unused", "what those slices compute is never used")]
#[case("zero-layers-in-a-row", "all-zero weights hold each other still, in `body`, `head`")]
fn the_cause_names_the_place(#[case] fault: &str, #[case] cause: &str) {
    let text = Report::new(vec![run_one(Suite::new().inject(fault))]).to_string();
    assert!(text.contains(cause), "{text}");
}

/// Their exact findings are tested on PyTorch's cases.
#[test]
fn the_rest_are_the_founding_faults_and_are_caught_on_the_presets() {
    let founding: Vec<_> =
        faults().iter().filter(|fault| EXPECTED.iter().all(|(name, _)| *name != fault.name())).collect();
    assert_eq!(founding.len(), 5 + 3);
    for fault in founding {
        let cell = run_one(Suite::new().inject(fault.name()));
        assert!(!cell.params_with(Verdict::NoGradient).is_empty(), "{}", fault.name());
    }
}

#[test]
fn the_rank_that_is_left_names_the_lost_one() {
    let cell = run_one(Suite::new().inject("ddp-lost-rank"));
    let detail = cell.findings()[0].detail();
    assert!(detail.contains("rank 1 stopped"), "{detail}");
}

#[test]
fn only_the_fault_with_three_causes_has_no_twin() {
    let without = faults().iter().filter(|fault| !fault.has_twin()).map(|fault| fault.name());
    assert_eq!(Vec::from_iter(without), ["hallo-uncond-audio"]);
    let error = Suite::new().inject("hallo-uncond-audio").repaired(true).plan().unwrap_err().to_string();
    assert!(error.contains("hallo-dropped-audio, hallo-checkpointing, hallo-unused-motion"), "{error}");
}

#[test]
fn the_docs_have_every_fault() {
    let page = include_str!("../../../docs/faults.md");
    faults()
        .iter()
        .for_each(|fault| assert!(page.contains(&format!("| `{}` |", fault.name())), "{}", fault.name()));
}

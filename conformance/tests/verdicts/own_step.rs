//! The gate on a step of the user's own.

use burn::module::Param;
use burn::optim::{AdamWConfig, GradientsAccumulator, GradientsParams, ModuleOptimizer, SgdConfig};
use burn::prelude::*;
use gradzoo_conformance::{Report, Verdict};
use rstest::rstest;

use crate::parts::{Parts, error, gate};
use crate::toy::assert_findings;

const FIRST: &[&str] = &["layers.0.weight", "layers.0.bias"];
const BOTH: &[&str] = &["layers.0.weight", "layers.0.bias", "layers.1.weight", "layers.1.bias"];

#[derive(Clone, Copy, PartialEq)]
enum Step {
    Sums,
    Averages,
    NeverClears,
    LeavesAPartOut,
    MakesANewOptimizer,
    DropsAMicroBatch,
    KeepsOnlyTheLast,
    IgnoresTheRate,
    DoublesTheRate,
    FreezesAPart,
    MakesNewParameters,
}

fn loss(parts: &Parts, x: &Tensor<2>) -> Tensor<1> {
    error(parts.layer(1, parts.layer(0, x.clone()).tanh()), x)
}

fn adam() -> ModuleOptimizer {
    AdamWConfig::new().init()
}

fn check(step: Step, new_optimizer: fn() -> ModuleOptimizer) -> Report {
    let start = move |mut optimizer: ModuleOptimizer| {
        let mut seen = Vec::new();
        move |parts: Parts, batches: &[Tensor<2>], rate: f64| {
            let taken = match step {
                Step::DropsAMicroBatch => &batches[1..],
                Step::KeepsOnlyTheLast => &batches[batches.len() - 1..],
                _ => batches,
            };
            if step != Step::NeverClears {
                seen.clear();
            }
            let share = if step == Step::Averages { 1.0 / batches.len() as f64 } else { 1.0 };
            seen.extend(taken.iter().map(|x| (parts.clone(), x.clone())));
            let mut sum = GradientsAccumulator::new();
            for (then, x) in &seen {
                let gradients = (loss(then, x) * share).backward();
                let own = if step == Step::LeavesAPartOut {
                    GradientsParams::from_grads(gradients, &then.layers[1])
                } else {
                    GradientsParams::from_grads(gradients, then)
                };
                sum.accumulate(&parts, own);
            }
            if step == Step::MakesANewOptimizer {
                optimizer = new_optimizer();
            }
            let rate = match step {
                Step::IgnoresTheRate => 1e-3,
                Step::DoublesTheRate => 2.0 * rate,
                _ => rate,
            };
            let mut parts = optimizer.step(rate, parts, sum.grads());
            let first = parts.layers[0].clone();
            match step {
                Step::FreezesAPart => parts.layers[0] = first.no_grad(),
                Step::MakesNewParameters => {
                    parts.layers[0].weight = Param::from_tensor(first.weight.val().detach())
                }
                _ => {}
            }
            parts
        }
    };
    gate(5, |device| Parts::new(2, device), loss)
        .step(new_optimizer, start)
        .cell("*/ckpt-off/*/ddp-1")
        .run()
        .unwrap()
}

#[rstest]
fn a_sound_step_passes(
    #[values(Step::Sums, Step::Averages)] step: Step,
    #[values(adam, || SgdConfig::new().init())] optimizer: fn() -> ModuleOptimizer,
) {
    check(step, optimizer).assert_passed();
}

#[rstest]
#[case(Step::NeverClears, Verdict::WrongStep, BOTH, "never cleared")]
#[case(Step::LeavesAPartOut, Verdict::NotApplied, FIRST, "does not give its gradient to the optimizer")]
#[case(Step::MakesANewOptimizer, Verdict::WrongStep, BOTH, "made anew")]
#[case(Step::DropsAMicroBatch, Verdict::WrongStep, BOTH, "micro-batch 1 of 4 is dropped")]
#[case(Step::KeepsOnlyTheLast, Verdict::WrongStep, BOTH, "dropped but number 4")]
#[case(Step::IgnoresTheRate, Verdict::WrongStep, BOTH, "keeps its first learning rate")]
#[case(Step::FreezesAPart, Verdict::WrongStep, FIRST, "by 100%")]
#[case(Step::MakesNewParameters, Verdict::WrongStep, &["layers.0.weight"], "differs from the optimizer's")]
#[case(Step::DoublesTheRate, Verdict::WrongStep, BOTH, "differs from the optimizer's by 100%")]
fn a_mistake_is_named(
    #[case] step: Step,
    #[case] verdict: Verdict,
    #[case] params: &[&str],
    #[case] words: &str,
) {
    let report = check(step, adam);
    assert_findings(&report.cells()[0], &[(verdict, params)]);
    assert!(report.to_string().contains(words), "{report}");
}

#[rstest]
fn plain_sgd_shows_the_mistakes_in_its_gradients(
    #[values(Step::NeverClears, Step::DropsAMicroBatch)] step: Step,
) {
    assert_findings(&check(step, || SgdConfig::new().init()).cells()[0], &[(Verdict::WrongStep, BOTH)]);
}

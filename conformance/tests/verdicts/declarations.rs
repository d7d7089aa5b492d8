//! The declaration, and exemptions that hold or have gone stale.

use burn::prelude::*;
use gradzoo_conformance::{Checker, Checkpointing, Recipe, Verdict};
use gradzoo_lora::Lora;
use gradzoo_ops::params;
use gradzoo_training::Techniques;
use rstest::rstest;

use crate::toy::{ALL, HEAD, Net, STEM, Toy, assert_findings};

fn everything() -> Recipe {
    Recipe::expecting(["*"])
}

#[rstest]
#[case::nothing(Recipe::expecting([] as [&str; 0]))]
#[case::misspelt(Recipe::expecting(["*", "haed"]))]
#[case::misspelt_exemption(everything().inert(["haed.bias"], "why"))]
#[case::all_exempt(everything().unreachable(["*"], "why"))]
#[case::misspelt_block(everything().blocks(["bdoy"]))]
#[case::misspelt_target(everything().techniques(Techniques::new().adapters(Lora::new(1, 1.0).targets(["haed"]))))]
fn an_empty_selection_fails(#[case] recipe: Recipe) {
    let report = Toy::default().recipe(recipe).check_with(Checker::new(), Checkpointing::Block, 1);
    assert_findings(&report, &[(Verdict::EmptySelection, &[])]);
}

#[rstest]
#[case::frozen(|net: Net| Net { stem: net.stem.no_grad(), ..net }, STEM)]
#[case::wholly_frozen(|net: Net| net.no_grad(), ALL)]
#[case::moved_with_to_device(moved, HEAD)]
fn what_is_declared_but_not_a_leaf_is_untracked(#[case] build: fn(Net) -> Net, #[case] params: &[&str]) {
    let report = Toy::built(build).check();
    assert_findings(&report, &[(Verdict::Untracked, params)]);
    assert_eq!(report.updated(), ALL.len() - params.len());
}

fn moved(net: Net) -> Net {
    let device = params::values(&net)[0].1.device();
    Net { head: net.head.to_device(&device), ..net }
}

#[test]
fn clones_of_a_parameter_are_named() {
    let report = Toy::built(|net| Net { head: net.stem.clone(), ..net }).check();
    assert_findings(&report, &[(Verdict::SharedId, &[STEM, HEAD].concat())]);
    assert_eq!(report.updated(), 2);
}

#[test]
fn what_trains_without_being_declared_is_frozen_moved() {
    let report = Toy::default().recipe(Recipe::expecting(["stem", "body"])).check();
    assert_findings(&report, &[(Verdict::FrozenMoved, HEAD)]);
}

#[test]
fn an_unreachable_layer_passes_only_while_it_is_declared_and_unreachable() {
    let recipe = || everything().unreachable(["head"], "the loss reads the features");
    assert_findings(&Toy::computing(Net::features).check(), &[(Verdict::NoGradient, HEAD)]);
    let report = Toy::computing(Net::features).recipe(recipe()).check();
    assert_findings(&report, &[]);
    assert_eq!(report.params_with(Verdict::Frozen), HEAD);
    assert!(report.to_string().contains("exempt as frozen (2): the loss reads the features"));
    assert_findings(&Toy::default().recipe(recipe()).check(), &[(Verdict::StaleExemption, HEAD)]);
}

#[test]
fn a_parameter_that_trains_is_not_inert() {
    let report = Toy::default().recipe(everything().inert(["head.bias"], "why")).check();
    assert_findings(&report, &[(Verdict::StaleExemption, &["head.bias"])]);
}

#[rstest]
fn a_conditional_layer_passes_only_if_the_declaration_is_exact(#[values(1, 2)] ranks: usize) {
    let check = |conditional| {
        let toy = Toy { conditional, ..Toy::default() }
            .recipe(everything().conditional(["stem"], "the stem is dropped"));
        toy.check_with(Checker::new(), Checkpointing::Block, ranks)
    };
    let report = check(|net, x| net.head.forward(net.middle(x)));
    assert_findings(&report, &[]);
    assert_eq!((report.params_with(Verdict::Conditional), report.updated()), (STEM.to_vec(), 6));
    assert_findings(&check(Net::forward), &[(Verdict::StaleExemption, STEM)]);
    // With two ranks, the other rank's gradient would hide this after the reduction.
    assert_findings(
        &check(|net, x| net.head.forward(x)),
        &[(Verdict::NoGradient, &["body.weight", "body.bias"])],
    );
}

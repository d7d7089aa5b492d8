//! Gradients that are missing, zero, not finite or wrong, and checkpoints that are.

use burn::prelude::*;
use burn::tensor::GradientCheckpointingStrategy;
use gradzoo_checkpointing::{Block, Call, Checkpoint, Output};
use gradzoo_conformance::{Checker, Checkpointing, Recipe, Status, Verdict};
use gradzoo_lora::Lora;
use gradzoo_training::{AdamW, Techniques};

use crate::toy::{ALL, BELOW_HEAD, HEAD, Net, STEM, Toy, assert_findings, zeroed};

#[test]
fn what_lies_behind_a_cut_has_no_gradient() {
    let cut = Toy::computing(|net, x| net.head.forward(net.middle(net.stem.forward(x).detach())));
    assert_findings(&cut.check(), &[(Verdict::NoGradient, STEM)]);
}

#[test]
fn a_loss_without_a_graph_is_a_finding() {
    let report = Toy::computing(|net, x| net.forward(x).detach()).check();
    assert_findings(&report, &[(Verdict::NoGradient, ALL)]);
    assert!(report.findings()[0].detail().contains("no graph"));
}

#[test]
fn weight_decay_is_not_training() {
    let toy = Toy::computing(|net, x| net.head.forward(net.middle(net.stem.forward(x.clone()) * 0.0 + x)));
    assert_findings(&toy.check(), &[(Verdict::DecayOnly, STEM)]);
    let without_decay = Checker::new().optimizer(AdamW::new().weight_decay(0.0));
    assert_findings(&toy.check_with(without_decay, Checkpointing::Off, 1), &[(Verdict::ZeroGradient, STEM)]);
}

#[test]
fn noise_is_inert_in_a_bias_and_a_failure_in_a_matrix() {
    let toy = Toy::computing(|net, x| {
        let shift = net.head.forward(x.clone()).sum_dim(1);
        burn::tensor::activation::softmax(net.features(x) + shift, 1)
    });
    let report = toy.check();
    assert_findings(&report, &[(Verdict::ZeroGradient, &["head.weight"])]);
    assert_eq!((report.params_with(Verdict::Inert), report.updated()), (vec!["head.bias"], 4));
    assert_findings(
        &toy.recipe(Recipe::expecting(["*"]).inert(["head"], "a softmax ignores it")).check(),
        &[],
    );
}

#[test]
fn two_zero_factors_pass_primed_and_fail_as_initialised() {
    let mut toy = Toy::built(|mut net| {
        net.stem.weight = zeroed(net.stem.weight);
        net.head.weight = zeroed(net.head.weight);
        net
    });
    toy.forward =
        |net, x| net.middle(x.clone()) + x.matmul(net.stem.weight.val()).matmul(net.head.weight.val());
    let report = toy.recipe(Recipe::expecting(["*"]).unreachable(["{stem,head}.bias"], "unused")).check();
    assert_findings(&report, &[(Verdict::ZeroGradient, &["stem.weight", "head.weight"])]);
    assert!(report.findings()[0].detail().contains("as initialised"));
}

#[test]
fn a_frozen_zero_layer_blocks_for_good_unless_the_weights_are_random() {
    let toy = || {
        Toy::built(|mut net| {
            net.head.weight = zeroed(net.head.weight);
            Net { head: net.head.no_grad(), ..net }
        })
    };
    let recipe = Recipe::expecting(["stem", "body"]);
    assert_findings(&toy().recipe(recipe.clone()).check(), &[(Verdict::DecayOnly, BELOW_HEAD)]);
    assert_findings(&toy().recipe(recipe.random_weights(true)).check(), &[]);
}

#[test]
fn a_gradient_that_is_not_finite_is_named() {
    // The root of zero is finite and its slope is not.
    let toy =
        Toy::computing(|net, x| net.head.forward(net.middle((net.stem.forward(x.clone()) * 0.0).sqrt() + x)));
    let report = toy.check();
    assert_eq!(report.params_with(Verdict::NonFinite), STEM);
    assert_eq!((report.status(), report.updated()), (Status::Fail, 0));
    let infinite_loss = Toy::computing(|net, x| net.forward(x) + 1e20);
    assert_eq!(infinite_loss.check().findings()[0].detail(), "the loss is inf");
}

#[test]
fn an_adapter_that_the_forward_pass_ignores_fails() {
    let recipe = || {
        Recipe::expecting(["lora_?"])
            .techniques(Techniques::new().adapters(Lora::new(2, 2.0).targets(["head"])))
    };
    let adapter: &[&str] = &["head.lora_A.weight", "head.lora_B.weight"];
    let never_called = Toy::computing(|net, x| net.features(x).matmul(net.head.weight.base()));
    assert_findings(&never_called.recipe(recipe()).check(), &[(Verdict::NoGradient, adapter)]);
    let only_in_backward = Toy::computing(|net, x| {
        let adapted = net.head.weight.val();
        net.features(x).matmul(net.head.weight.base() + (adapted.clone() - adapted.detach()))
    });
    assert_findings(&only_in_backward.recipe(recipe()).check(), &[(Verdict::NotApplied, adapter)]);
}

#[test]
fn a_replay_that_draws_another_mask_gives_wrong_gradients() {
    // The block claims to draw nothing, so its replay is not seeded.
    let mut toy = Toy::built(|net| Net { body: Block::deterministic(net.body.inner().clone()), ..net });
    toy.forward = |net, x| {
        let drop = |body: &nn::Linear, x| {
            let x: Tensor<2> = body.forward(x);
            gradzoo_ops::reseeded(&x.device(), |_| nn::DropoutConfig::new(0.5).init().forward(x))
        };
        net.head.forward(net.body.call(net.stem.forward(x), drop))
    };
    assert_findings(&toy.check(), &[]);
    assert_findings(
        &toy.check_with(Checker::new(), Checkpointing::Block, 1),
        &[(Verdict::WrongGradient, BELOW_HEAD)],
    );
}

#[test]
fn a_forward_pass_that_depends_on_checkpointing_has_a_wrong_loss() {
    let toy = Toy::computing(|net, x| {
        let recomputes = !gradzoo_checkpointing::checkpointed_paths(net).is_empty();
        net.forward(x) * if recomputes { 1.6 } else { 1.0 }
    });
    let report = toy.check_with(Checker::new(), Checkpointing::Block, 1);
    assert_findings(&report, &[(Verdict::WrongLoss, &[]), (Verdict::WrongGradient, ALL)]);
}

#[test]
fn checkpointing_that_recomputes_nothing_fails() {
    struct NoOp;
    impl Checkpoint for NoOp {
        fn run(&self, call: Call<'_>) -> Output {
            call.run()
        }
    }
    let report = Toy::default().check_with(Checker::new().checkpoint(NoOp), Checkpointing::Block, 1);
    assert_findings(&report, &[(Verdict::NoRecomputation, &[])]);

    let mut drops_strategy =
        Toy::computing(|net, x| {
            net.forward(x.with_gradient_checkpointing_strategy(
                net.head.weight.gradient_checkpointing_strategy().unwrap(),
            ))
            .with_gradient_checkpointing_strategy(GradientCheckpointingStrategy::Disabled)
        });
    drops_strategy.data = |request| {
        request.normal([5, 4]).with_gradient_checkpointing_strategy(GradientCheckpointingStrategy::Disabled)
    };
    assert_findings(
        &drops_strategy.check_with(Checker::new(), Checkpointing::Ops, 1),
        &[(Verdict::NoRecomputation, &[])],
    );
}

#[test]
fn a_cell_with_nothing_to_recompute_is_skipped_and_not_passed() {
    let toy =
        Toy::default().recipe(Recipe::expecting(HEAD.to_vec()).techniques(Techniques::new().train(["head"])));
    assert_findings(&toy.check(), &[]);
    assert_eq!(toy.check_with(Checker::new(), Checkpointing::Block, 1).status(), Status::Skipped);
}

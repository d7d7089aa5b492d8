//! Runs that go wrong, at their start or on their way. The twin of each is the same loop without that one part.

use std::collections::HashMap;

use burn::nn::LayerNormConfig;
use burn::optim::decay::WeightDecayConfig;
use burn::optim::{AdamConfig, AdamWConfig, GradientsAccumulator, GradientsParams, ModuleOptimizer};
use burn::prelude::*;
use burn::tensor::DType;
use burn::tensor::activation::softmax;
use gradzoo_conformance::{Monitor, Recipe, Status, Verdict};
use gradzoo_ops::params;
use rstest::rstest;

use crate::training::{ALL, FIRST, Loop, Net, Said, WIDTH, changing, everything, linear, without_the_first};

fn sound() -> Loop {
    Loop::default()
}

#[test]
fn the_twin_passes_and_is_told_so_once() {
    let said = sound().watch(everything());
    assert_eq!((said.assert_passes().updated(), said.0.len(), said.0[0].0), (6, 1, 2));
}

fn with_the_first_weights(net: Net) -> Net {
    let mut first: HashMap<_, _> = params::values(&sound().start().0).into_iter().collect();
    params::map(net, |name, _| first.remove(name))
}

fn freezing_the_first(mut net: Net) -> Net {
    net.layers[0] = net.layers[0].clone().no_grad();
    net
}

#[rstest]
#[case::updates_stop(Loop { keep: |step, old, new| if step > 3 { old } else { new }, ..sound() }, Verdict::NotApplied, ALL, 30)]
#[case::the_optimizer_gets_nothing(
    Loop { collect: |step, _, all| Some(if step > 3 { GradientsParams::new() } else { all }), ..sound() }, Verdict::Stalled, ALL, 30,
)]
#[case::the_optimizer_drops_a_layer(
    Loop { collect: |step, net, all| Some(if step > 150 { without_the_first(net, all) } else { all }), ..sound() }, Verdict::Stalled, FIRST, 200,
)]
#[case::a_layer_is_frozen_on_the_way(
    Loop { keep: |step, _, new| if step == 100 { freezing_the_first(new) } else { new }, ..sound() }, Verdict::Stalled, FIRST, 150,
)]
#[case::a_layer_is_cut_off_on_the_way(
    Loop { loss: |net, data| { let cuts = data.step > 100; data.error(16, |x| net.head(if cuts { net.features(x).detach() } else { net.features(x) })) }, ..sound() },
    Verdict::Stalled, FIRST, 150,
)]
#[case::the_schedule_runs_out(Loop { rate: |step| 1e-3 * (1.0 - step as f64 / 100.0).max(0.0), ..sound() }, Verdict::Stalled, ALL, 112)]
#[case::the_schedule_has_one_step(Loop { rate: |step| if step == 1 { 1e-3 } else { 0.0 }, ..sound() }, Verdict::Stalled, ALL, 9)]
#[case::an_epochs_decay_in_each_step(Loop { rate: |step| 1e-3 * 0.9f64.powi(step as i32), ..sound() }, Verdict::Stalled, ALL, 150)]
#[case::a_layer_is_frozen_after_an_empty_batch(
    Loop {
        loss: |net, data| data.error(16, |x| net.forward(x)) * f64::from(data.step != 5),
        keep: |step, _, new| if step == 30 { freezing_the_first(new) } else { new },
        ..sound()
    },
    Verdict::Stalled, FIRST, 170,
)]
#[case::a_layer_is_left_out_during_a_long_warm_up(
    Loop { rate: |step| 2e-6 * step as f64, collect: |_, net, all| Some(without_the_first(net, all)), ..sound() },
    Verdict::NotApplied, FIRST, 100,
)]
#[case::the_weights_are_reset(Loop { keep: |step, _, new| if step % 50 == 0 { with_the_first_weights(new) } else { new }, ..sound() }, Verdict::NotApplied, ALL, 301)]
#[case::the_steps_stop(Loop { collect: |step, _, all| (step < 100).then_some(all), ..sound() }, Verdict::Stalled, ALL, 301)]
#[case::the_rate_is_negative(Loop { rate: |_| -1e-3, ..sound() }, Verdict::Uphill, ALL, 8)]
#[case::the_schedule_runs_past_zero(Loop { rate: |step| 1e-3 * (1.0 - step as f64 / 200.5), ..sound() }, Verdict::Uphill, ALL, 220)]
#[case::the_model_is_thrown_away(Loop { keep: |_, old, _| old, ..sound() }, Verdict::NotApplied, ALL, 8)]
fn a_fault_is_reported_soon(
    #[case] training: Loop,
    #[case] verdict: Verdict,
    #[case] params: &[&str],
    #[case] by_step: usize,
) {
    let step = training.watch(everything()).assert_fails(verdict, params);
    assert!(step <= by_step, "{step}");
}

#[test]
fn a_short_run_is_judged_at_its_end() {
    let stops = |step, _: &Net, all| Some(if step > 2 { GradientsParams::new() } else { all });
    assert_eq!(
        Loop { steps: 8, collect: stops, ..sound() }.watch(everything()).assert_fails(Verdict::Stalled, ALL),
        9
    );
    Loop { steps: 1, keep: |_, old, _| old, ..sound() }
        .watch(everything())
        .assert_fails(Verdict::NotApplied, ALL);
    Loop { steps: 1, ..sound() }.watch(everything()).assert_passes();
}

#[test]
fn each_new_fault_is_reported_once() {
    let training = Loop {
        collect: |_, net, all| Some(without_the_first(net, all)),
        keep: |step, _, new| if step == 100 { changing(new, "other.weight", |own| own * 2.0) } else { new },
        build: |device| Net { other: Some(linear(2, 2, device).no_grad()), ..Net::new(device) },
        steps: 600,
        ..sound()
    };
    let said = training.watch(Recipe::expecting(["layers", "norm"]));
    let findings: Vec<_> = said.0.iter().map(|(_, report)| report.cells()[0].findings().len()).collect();
    assert_eq!(findings, [1, 2, 2]);
    assert!(said.0[1].0 < 500);
}

/// Its norm has a gain and a bias of two elements, neither of them zero.
fn with_a_short_norm(device: &Device) -> Net {
    let net = Net {
        layers: vec![linear(WIDTH, 2, device), linear(2, WIDTH, device)],
        norm: Some(LayerNormConfig::new(2).init(device)),
        ..Net::default()
    };
    changing(net, "norm.beta", |own| own + Tensor::<1>::from_floats([0.3, -0.6], &Device::flex()))
}

fn zeroing(mut gradients: GradientsParams, id: burn::module::ParamId) -> Option<GradientsParams> {
    let gradient = gradients.remove::<1>(id)?;
    gradients.register(id, gradient.zeros_like());
    Some(gradients)
}

#[rstest]
fn a_zero_in_the_place_of_a_gradient_is_not_applied(
    #[values(
        || AdamWConfig::new().init(),
        || AdamWConfig::new().with_weight_decay(0.1).init()
    )]
    optimizer: fn() -> ModuleOptimizer,
    #[values(0, 1, 2)] seed: u64,
) {
    let twin = Loop { optimizer, seed, steps: 40, build: with_a_short_norm, ..sound() };
    twin.watch(everything()).assert_passes();
    let gain = Loop { collect: |_, net, all| zeroing(all, net.norm.as_ref()?.gamma.id), ..twin };
    gain.watch(everything()).assert_fails(Verdict::NotApplied, &["norm.gamma"]);
    let bias = Loop { collect: |_, net, all| zeroing(all, net.norm.as_ref()?.beta.as_ref()?.id), ..twin };
    bias.watch(everything()).assert_fails(Verdict::NotApplied, &["norm.beta"]);
}

/// Adam makes whole steps toward zero of this kind of decay.
#[rstest]
fn nor_is_it_applied_where_the_decay_is_added_to_the_gradient(#[values(0, 1, 2)] seed: u64) {
    let optimizer = || AdamConfig::new().with_weight_decay(Some(WeightDecayConfig::new(0.01))).init();
    let twin = Loop { optimizer, seed, steps: 40, ..sound() };
    twin.watch(everything()).assert_passes();
    let bias = Loop { collect: |_, net, all| zeroing(all, net.layers[0].bias.as_ref()?.id), ..twin };
    bias.watch(everything()).assert_fails(Verdict::NotApplied, &["layers.0.bias"]);
}

fn negated(net: &Net, mut gradients: GradientsParams) -> Option<GradientsParams> {
    let gradient = gradients.remove::<2>(net.layers[0].weight.id)?;
    gradients.register(net.layers[0].weight.id, -gradient);
    Some(gradients)
}

#[rstest]
#[case::from_the_start(|_, net: &Net, all| negated(net, all), 8)]
#[case::on_the_way(|step, net: &Net, all| if step > 100 { negated(net, all) } else { Some(all) }, 200)]
fn a_gradient_of_the_wrong_sign_is_uphill(
    #[case] collect: fn(usize, &Net, GradientsParams) -> Option<GradientsParams>,
    #[case] by_step: usize,
    #[values(0, 1, 2)] seed: u64,
) {
    let step = Loop { collect, seed, ..sound() }
        .watch(everything())
        .assert_fails(Verdict::Uphill, &["layers.0.weight"]);
    assert!(step <= by_step, "{step}");
}

#[rstest]
#[case::no_step(Loop { collect: |_, _, _| None, ..sound() }, "*", Status::Inconclusive)]
#[case::nothing_was_shown(Loop { steps: 0, ..sound() }, "*", Status::Inconclusive)]
#[case::a_pattern_matches_nothing(Loop { steps: 0, ..sound() }, "haed", Status::Fail)]
#[case::a_warm_up_without_end(Loop { rate: |step| 1e-30 * step as f64, build: with_a_short_norm, ..sound() }, "*", Status::Inconclusive)]
fn a_run_that_could_not_be_judged_is_no_pass(
    #[case] training: Loop,
    #[case] pattern: &str,
    #[case] status: Status,
) {
    let said = training.watch(Recipe::expecting([pattern]));
    assert_eq!(
        Vec::from_iter(said.0.iter().map(|(step, report)| (*step, report.status()))),
        [(training.steps + 1, status)]
    );
}

#[test]
fn an_inert_declaration_is_checked_as_in_the_gate() {
    let declared = || everything().inert(["layers.0"], "a softmax ignores it");
    let cancelling = Loop {
        loss: |net, data| {
            data.error(16, |x| softmax(net.head(x.clone()) + net.layers[0].forward(x).sum_dim(1), 1))
        },
        ..sound()
    };
    cancelling.watch(declared()).assert_passes();
    cancelling.watch(everything()).assert_fails(Verdict::ZeroGradient, &["layers.0.weight"]);
    Loop { loss: |net, data| data.error(16, |x| net.head(x)), ..sound() }
        .watch(declared())
        .assert_fails(Verdict::NoGradient, FIRST);
    sound().watch(declared()).assert_fails(Verdict::StaleExemption, FIRST);
}

#[rstest]
#[case(1)]
#[case(299)]
fn the_last_value_of_a_frozen_tensor_may_not_change(#[case] at: usize) {
    let twin = Loop {
        build: |device| Net { other: Some(linear(WIDTH, 200, device).no_grad()), ..Net::new(device) },
        ..sound()
    };
    fn touching(net: Net) -> Net {
        changing(net, "other.weight", |own| own.slice_fill(s![-1], 7.0))
    }
    let keep: fn(usize, Net, Net) -> Net = match at {
        1 => |step, _, new| if step == 1 { touching(new) } else { new },
        _ => |step, _, new| if step == 299 { touching(new) } else { new },
    };
    let recipe = || Recipe::expecting(["layers", "norm"]);
    twin.watch(recipe()).assert_passes();
    Loop { keep, ..twin }.watch(recipe()).assert_fails(Verdict::FrozenMoved, &["other.weight"]);
}

#[rstest]
#[case::on_the_way(Loop { keep: |step, _, new| if step == 100 { changing(new, "norm.beta", |own| own / 0.0) } else { new }, ..sound() }, 130)]
#[case::in_the_last_step(Loop { keep: |step, _, new| if step == 300 { changing(new, "norm.beta", |own| own / 0.0) } else { new }, ..sound() }, 301)]
fn a_weight_that_breaks_late_is_found(#[case] training: Loop, #[case] by_step: usize) {
    let said = training.watch(everything());
    let (step, report) = &said.0[1];
    assert!(
        *step <= by_step && report.cells()[0].params_with(Verdict::NonFinite).contains(&"norm.beta"),
        "{step}\n{report}"
    );
}

#[test]
fn gradual_unfreezing_must_be_declared_and_must_happen() {
    let never = Loop { build: |device| freezing_the_first(Net::new(device)), ..sound() };
    let gradual = Loop {
        keep: |step, _, new| if step == 150 { params::set_trainable(new, |_| true) } else { new },
        ..never
    };
    let said = gradual.watch(everything());
    said.assert_fails(Verdict::Untracked, FIRST);
    assert_eq!(said.0[0].1.cells()[0].findings()[0].exemption(), Some(r#".staged(["layers.0"], "why")"#));

    let declared = || everything().staged(["layers.0"], "unfrozen half way");
    let said = gradual.watch(declared());
    assert_eq!(said.assert_passes().params_with(Verdict::Staged), FIRST);
    assert_eq!(
        said.0[0].1.left_out(),
        ["left out, since they are declared staged (unfrozen half way):", "  all 2 under `layers.0`"]
    );
    assert_eq!(never.watch(declared()).assert_fails(Verdict::Untracked, FIRST), 301);
    let left_out = Loop { collect: |_, net, all| Some(without_the_first(net, all)), ..sound() };
    left_out.watch(declared()).assert_fails(Verdict::NotApplied, FIRST);
    Loop {
        keep: |step, _, new| if step == 299 { params::set_trainable(new, |_| true) } else { new },
        ..never
    }
    .watch(declared())
    .assert_passes();
}

#[test]
fn a_resumed_run_is_excused_only_for_a_rate_that_has_decayed() {
    let tail = Loop { steps: 5, rate: |_| 1e-12, build: with_a_short_norm, ..sound() };
    let said = tail.under(Monitor::new(everything()).resuming(1000, 1e-3));
    assert_eq!(said.0[0].1.status(), Status::Inconclusive);
    tail.under(Monitor::new(everything()).resuming(1000, 1e-12)).assert_fails(Verdict::RoundedAway, ALL);
    let cut = Loop { steps: 3, loss: |net, data| data.error(16, |x| net.head(x)), ..sound() };
    cut.under(Monitor::new(everything()).resuming(7, 1e-3)).assert_fails(Verdict::NoGradient, FIRST);
}

/// These tensors are large enough to be reduced on their device.
#[test]
fn large_tensors_are_judged_like_small_ones() {
    let twin = Loop {
        steps: 30,
        build: |device| Net {
            layers: vec![linear(WIDTH, 2101, device), linear(2101, WIDTH, device)],
            ..Net::default()
        },
        loss: |net, data| data.error(16, |x| net.layers[1].forward(net.features(x))),
        ..sound()
    };
    twin.watch(everything()).assert_passes();
    Loop { rate: |_| -1e-3, ..twin }.watch(everything()).assert_fails(Verdict::Uphill, &ALL[..4]);
    let halved = Loop {
        loss: |net, data| {
            data.error(16, |x| net.layers[1].forward(net.features(x).slice_fill(s![.., 1000..], 1.0)))
        },
        ..twin
    };
    let said = halved.watch(everything());
    said.assert_fails(Verdict::PartlyTrained, FIRST);
    assert!(said.0[0].1.to_string().contains("1000..2101 of 2101"), "{}", said.0[0].1);
}

#[test]
fn a_lower_rate_does_not_excuse_a_layer_that_never_moves() {
    let left_out = Loop { collect: |_, net, all| Some(without_the_first(net, all)), ..sound() };
    left_out.under(Monitor::new(everything()).resuming(1000, 0.1)).assert_fails(Verdict::NotApplied, FIRST);
    let decayed = Loop { rate: |step| if step > 1 { 1e-5 } else { 1e-3 }, ..left_out };
    decayed.watch(everything()).assert_fails(Verdict::NotApplied, FIRST);
}

#[test]
fn a_resumed_run_may_have_trained_its_staged_layers_before() {
    let frozen = Loop { build: |device| freezing_the_first(Net::new(device)), steps: 20, ..sound() };
    let recipe = everything().staged(["layers.0"], "frozen half way");
    frozen.under(Monitor::new(recipe).resuming(500, 1e-3)).assert_passes();
}

#[test]
fn a_stall_shows_in_half_precision() {
    let twin = Loop {
        build: |device| {
            params::map(Net::new(device), |_, own| Some(own.constant().cast(DType::BF16).in_place_of(own)))
        },
        loss: |net, data| data.error(16, |x| net.forward(x.cast(DType::BF16)).cast(DType::F32)),
        rate: |_| 2e-2,
        steps: 100,
        ..sound()
    };
    twin.watch(everything()).assert_passes();
    let dropped = Loop {
        collect: |step, net, all| Some(if step > 5 { without_the_first(net, all) } else { all }),
        ..twin
    };
    dropped.watch(everything()).assert_fails(Verdict::Stalled, FIRST);
}

/// Steps of eight micro-batches, of which the fourth overflows in the `skipped` steps. Each is told to the monitor.
fn with_loss_scaling(steps: usize, skipped: std::ops::Range<usize>) -> Said {
    let ((mut net, mut data), mut optimizer) = (sound().start(), AdamWConfig::new().init());
    let (mut monitor, mut said) = (Monitor::new(everything()), Vec::new());
    for step in 1..=steps {
        let mut sum = GradientsAccumulator::new();
        for index in 0..8 {
            let scale = if index == 3 && skipped.contains(&step) { f64::INFINITY } else { 1.0 };
            let gradients = (data.error(4, |x| net.forward(x)) * scale).backward();
            monitor.after_backward(&net, &gradients);
            sum.accumulate(&net, GradientsParams::from_grads(gradients, &net));
        }
        if !skipped.contains(&step) {
            net = optimizer.step(1e-3, net, sum.grads());
        }
        said.extend(monitor.after_update(&net, 1e-3).map(|report| (step, report)));
    }
    said.extend(monitor.finish(&net).map(|report| (steps + 1, report)));
    Said(said)
}

#[test]
fn skipped_steps_count_only_if_they_never_end() {
    with_loss_scaling(60, 1..20).assert_passes();
    with_loss_scaling(60, 5..30).assert_passes();
    assert_eq!(with_loss_scaling(30, 6..99).assert_fails(Verdict::Stalled, ALL), 31);
    assert_eq!(with_loss_scaling(60, 6..99).assert_fails(Verdict::NonFinite, ALL), 45);
}

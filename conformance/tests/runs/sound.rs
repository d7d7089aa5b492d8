//! Sound runs of 1,000 steps, in which the monitor must never raise an alarm.

use std::f64::consts::PI;

use burn::module::Lora;
use burn::nn::attention::{MhaInput, MultiHeadAttentionConfig};
use burn::nn::{BatchNormConfig, EmbeddingConfig, Initializer};
use burn::optim::momentum::MomentumConfig;
use burn::optim::{
    AdamConfig, AdamWConfig, GradientsParams, LionConfig, ModuleOptimizer, RmsPropConfig, SgdConfig,
};
use burn::prelude::*;
use burn::tensor::activation::{relu, softmax, softplus};
use gradzoo_conformance::{Monitor, Recipe};
use gradzoo_ops::{Rng, params};
use rstest::rstest;

use crate::training::{Data, Loop, Net, Said, WIDTH, changing, everything, linear};

const STEPS: usize = 1000;
const EXPERTS: usize = 8;

fn long() -> Loop {
    Loop { steps: STEPS, ..Loop::default() }
}

/// `GRADZOO_SEEDS` asks for more than two.
fn seeds() -> std::ops::Range<u64> {
    0..std::env::var("GRADZOO_SEEDS").map_or(2, |count| count.parse().unwrap())
}

#[track_caller]
fn assert_sound(training: Loop, recipe: &Recipe) {
    for seed in seeds() {
        println!("seed {seed}");
        Loop { seed, ..training }.watch(recipe.clone()).assert_passes();
    }
}

fn gone(step: usize) -> f64 {
    (step - 1) as f64 / (STEPS - 1) as f64
}

#[rstest]
fn optimizers_and_schedules(
    #[values(
        || AdamWConfig::new().init(),
        || AdamConfig::new().with_epsilon(1e-8).init(),
        || SgdConfig::new().init(),
        || SgdConfig::new().with_momentum(Some(MomentumConfig::new().with_momentum(0.99))).init(),
        || LionConfig::new().init(),
        || RmsPropConfig::new().init()
    )]
    optimizer: fn() -> ModuleOptimizer,
    #[values(
        |_| 1e-2,
        |step| 1e-3 * gone(step).min(0.5),
        |step| 1e-5 * (0.5 + 0.5 * (PI * gone(step)).cos()),
        |step| 1e-3 * (1.0 - gone(step)).powi(3),
        |step| 1e-3 * (0.5 + 0.5 * (PI * (step % 100) as f64 / 99.0).cos()),
        |step| 1e-2 * 0.1f64.powi(step as i32 / 250)
    )]
    rate: fn(usize) -> f64,
) {
    assert_sound(Loop { optimizer, rate, ..long() }, &everything());
}

/// One batch of two rows, which the model comes to know by heart.
fn by_heart(net: &Net, data: &mut Data) -> Tensor<1> {
    data.rng = Rng::new(0);
    data.error(2, |x| net.forward(x))
}

fn with_listed(device: &Device) -> Net {
    let listed = (0..EXPERTS).map(|_| linear(WIDTH, WIDTH, device)).collect();
    Net { listed, other: Some(linear(WIDTH, EXPERTS, device)), ..Net::new(device) }
}

fn with_stack(device: &Device) -> Net {
    let stack = Initializer::Normal { mean: 0.0, std: 0.3 }.init([EXPERTS, WIDTH, WIDTH], device);
    Net { stack: Some(stack), other: Some(linear(WIDTH, EXPERTS, device)), ..Net::new(device) }
}

/// Top-1 routing without a balance term, so that experts may starve.
fn route(net: &Net, x: Tensor<2>) -> Tensor<2> {
    let odds = softmax(net.other.as_ref().unwrap().forward(x.clone()), 1);
    let (choice, mut routed) = (odds.clone().argmax(1), x.zeros_like());
    if let Some(stack) = &net.stack {
        let chosen = stack.val().select(0, choice.clone().squeeze_dim(1));
        routed = x.clone().unsqueeze_dim::<3>(1).matmul(chosen).squeeze_dim(1);
    }
    for (index, expert) in net.listed.iter().enumerate() {
        let is_chosen = choice.clone().equal_elem(index as i64);
        if is_chosen.clone().any().into_scalar::<bool>() {
            routed = routed.mask_where(is_chosen.expand(x.dims()), expert.forward(x.clone()));
        }
    }
    net.forward(routed * odds.gather(1, choice))
}

fn dropping_layers(net: &Net, data: &mut Data) -> Tensor<1> {
    let kept: Vec<_> = net.listed.iter().filter(|_| data.rng.below(2) == 0).collect();
    data.error(16, |x| net.forward(kept.iter().fold(x, |x, layer| x.clone() + layer.forward(x).tanh())))
}

/// Token 0 is padding, and the last 20 rows are in no batch.
fn attending(net: &Net, data: &mut Data) -> Tensor<1> {
    let ids: Vec<_> = (0..16).map(|_| data.rng.below(30) as i64).collect();
    let ids = Tensor::<2, Int>::from_data(TensorData::new(ids, [4, 4]), &data.device);
    let is_padding = ids.clone().equal_elem(0).unsqueeze_dim::<3>(2).expand([4, 4, WIDTH]);
    let words = net.table.as_ref().unwrap().forward(ids).mask_fill(is_padding, 0.0);
    let attended = net.attention.as_ref().unwrap().forward(MhaInput::self_attn(words)).context;
    data.error(16, |x| net.forward(x + attended.reshape([16, WIDTH])))
}

fn with_attention(device: &Device) -> Net {
    Net {
        table: Some(EmbeddingConfig::new(50, WIDTH).init(device)),
        attention: Some(MultiHeadAttentionConfig::new(WIDTH, 2).with_dropout(0.0).init(device)),
        ..Net::new(device)
    }
}

#[rstest]
#[case::converged(Loop { loss: by_heart, rate: |_| 1e-2, ..long() })]
#[case::converged_by_sgd(Loop { loss: by_heart, rate: |_| 0.1, optimizer: || SgdConfig::new().init(), ..long() })]
#[case::listed_experts_with_16_tokens(Loop { build: with_listed, loss: |net, data| data.error(16, |x| route(net, x)), rate: |_| 1e-2, ..long() })]
#[case::listed_experts_with_32_tokens(Loop { build: with_listed, loss: |net, data| data.error(32, |x| route(net, x)), rate: |_| 1e-2, ..long() })]
#[case::stacked_experts(Loop { build: with_stack, loss: |net, data| data.error(16, |x| route(net, x)), rate: |_| 1e-2, ..long() })]
#[case::layers_dropped_at_random(Loop { build: |device| Net { other: None, ..with_listed(device) }, loss: dropping_layers, ..long() })]
#[case::unseen_rows_padding_and_a_key_bias(Loop { build: with_attention, loss: attending, ..long() })]
#[case::a_critics_last_bias(Loop { loss: |net, data| net.head(net.features(data.rows(8)) + 0.5).mean() - net.forward(data.rows(8) + 1.0).mean(), ..long() })]
#[case::a_bias_before_a_batch_norm(Loop {
    build: |device| Net { batch_norm: Some(BatchNormConfig::new(WIDTH).init(device)), ..Net::new(device) },
    loss: |net, data| data.error(16, |x| net.head(net.batch_norm.as_ref().unwrap().forward(net.layers[0].forward(x)).tanh())),
    ..long()
})]
#[case::dead_relus(Loop {
    build: |device| changing(Net::new(device), "layers.0.bias", |own| own.slice_fill(s![2..4], -9.0)),
    loss: |net, data| data.error(16, |x| net.head(relu(net.layers[0].forward(x)))),
    rate: |_| 3e-2,
    ..long()
})]
#[case::a_weight_used_twice(Loop { loss: |net, data| data.error(16, |x| net.forward(net.features(x))), ..long() })]
#[case::a_straight_through_estimator(Loop {
    loss: |net, data| data.error(16, |x| { let soft = net.features(x); net.head(soft.clone() + (soft.clone().sign() - soft).detach()) }),
    ..long()
})]
#[case::a_rate_of_1(Loop { rate: |_| 1.0, loss: |net, data| data.error(16, |x| net.head(net.layers[0].forward(x))), ..long() })]
#[case::steps_that_overflow_and_are_skipped(Loop {
    loss: |net, data| data.error(16, |x| net.forward(x)) * if data.step % 7 < 3 { f64::INFINITY } else { 1024.0 },
    collect: |step, _, all| (step % 7 >= 3).then_some(all),
    ..long()
})]
#[case::steps_that_are_rolled_back(Loop { keep: |step, old, new| if step % 5 == 0 { old } else { new }, ..long() })]
fn a_design(#[case] training: Loop) {
    assert_sound(training, &everything());
}

#[test]
fn adapters_that_start_at_zero_before_a_frozen_model() {
    let build = |device: &Device| {
        let mut net = Net::new(device).freeze();
        net.layers[0] = net.layers[0].clone().apply_lora(Lora::new(2, 2.0));
        net
    };
    assert_sound(
        Loop { build, rate: |step| 1e-3 * gone(step).min(0.1), ..long() },
        &Recipe::expecting(["lora"]),
    );
}

#[test]
fn an_averaged_teacher() {
    let build =
        |device: &Device| Net { other: Some(linear(WIDTH, WIDTH, device).no_grad()), ..Net::new(device) };
    let keep = |_, _, new: Net| {
        let student = new.layers[0].weight.val().inner().flatten::<1>(0, 1);
        changing(new, "other.weight", |own| own * 0.99 + student.clone() * 0.01)
    };
    assert_sound(
        Loop { build, keep, ..long() },
        &Recipe::expecting(["layers", "norm"]).averaged(["other"], "an EMA"),
    );
}

#[test]
fn what_is_left_out_is_named_with_the_reason() {
    let training = Loop { steps: 20, build: with_attention, loss: attending, ..long() };
    let lines = |recipe| training.watch(recipe).0[0].1.left_out().join("\n");
    assert_eq!(
        lines(everything()),
        "left out, since their gradient is only rounding noise, as that of a bias that cancels is:\n  `attention.key.bias`"
    );
    assert_eq!(
        lines(everything().inert(["key.bias"], "a softmax ignores it")),
        "left out, since they are declared inert (a softmax ignores it):\n  `attention.key.bias`"
    );
}

/// `layers.0` generates and `listed` criticises, five times for each of the generator's steps.
#[rstest]
fn two_optimizers_that_take_turns(
    #[values(false, true)] tells_each: bool,
    #[values(false, true)] clips: bool,
) {
    let build = |device: &Device| Net {
        layers: vec![linear(WIDTH, WIDTH, device)],
        listed: vec![linear(WIDTH, WIDTH, device), linear(WIDTH, 1, device)],
        ..Net::default()
    };
    let critic = |net: &Net, x| net.listed[1].forward(net.listed[0].forward(x).tanh());
    for seed in seeds() {
        let (mut net, mut data) = Loop { build, seed, ..long() }.start();
        let (mut monitor, mut said) = (Monitor::new(everything()), Vec::new());
        let mut optimizers = [(); 2].map(|()| AdamConfig::new().with_beta_1(0.5).init());
        for step in 0..STEPS {
            let (is_generator, fake) = (step % 6 == 5, critic(&net, net.layers[0].forward(data.rows(16))));
            let real = critic(&net, data.rows(16) + 1.0);
            let loss =
                if is_generator { softplus(-fake, 1.0) } else { softplus(fake, 1.0) + softplus(-real, 1.0) };
            let gradients = loss.mean().backward();
            monitor.after_backward(&net, &gradients);
            let (part, rate) = if is_generator { (&net.layers, 1e-3) } else { (&net.listed, 4e-3) };
            let gradients = GradientsParams::from_grads(gradients, part);
            net = optimizers[usize::from(is_generator)].step(rate, net, gradients);
            for param in params::layout(&net)
                .iter()
                .filter(|param| clips && step > 50 && param.name.starts_with("listed"))
            {
                net = changing(net, &param.name, |own| own.clamp(-0.05, 0.05));
            }
            if tells_each || is_generator {
                said.extend(monitor.after_update(&net, rate).map(|report| (step, report)));
            }
        }
        said.extend(monitor.finish(&net).map(|report| (STEPS, report)));
        assert_eq!(Said(said).assert_passes().updated(), 6);
    }
}

#[test]
fn two_optimizers_after_one_backward_pass() {
    let (mut net, mut data) = long().start();
    let (mut monitor, mut said) = (Monitor::new(everything()), Vec::new());
    let mut optimizers = [AdamWConfig::new().init(), SgdConfig::new().init()];
    for step in 0..STEPS {
        let mut gradients = data.error(16, |x| net.forward(x)).backward();
        monitor.after_backward(&net, &gradients);
        let parts = [
            GradientsParams::from_module(&mut gradients, &net.layers),
            GradientsParams::from_module(&mut gradients, &net.norm),
        ];
        for ((optimizer, part), rate) in optimizers.iter_mut().zip(parts).zip([1e-3, 1e-2]) {
            net = optimizer.step(rate, net, part);
            said.extend(monitor.after_update(&net, rate).map(|report| (step, report)));
        }
    }
    said.extend(monitor.finish(&net).map(|report| (STEPS, report)));
    assert_eq!(Said(said).assert_passes().updated(), 6);
}

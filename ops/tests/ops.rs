//! The custom backward step, randomness, patterns, measurements and parameter access.

use burn::nn::{BatchNorm, BatchNormConfig, Linear, LinearConfig};
use burn::prelude::*;
use burn::tensor::Distribution;
use gradzoo_ops::{AnyTensor, Pattern, Rng, custom_vjp, params, reseeded, seeded, stats};
use rstest::rstest;

fn tensor<const N: usize>(values: [f32; N]) -> AnyTensor {
    Tensor::<1>::from_floats(values, &plain_device()).into()
}

fn numbers(tensor: &AnyTensor) -> Vec<f32> {
    tensor.to_data().iter().collect()
}

#[rstest]
fn a_custom_backward_step_routes_gradients(#[values(false, true)] burns_strategy: bool) {
    let device = plain_device().autodiff();
    let device = if burns_strategy { device.gradient_checkpointing() } else { device };
    let leaf = |value| tensor([value]).constant_on(&device).into_leaf(true);
    let (used, unused, frozen) = (leaf(1.0), leaf(2.0), tensor([3.0]).constant_on(&device));
    let outputs = vec![tensor([10.0]), tensor([20.0]), tensor([30.0])];

    let outputs = custom_vjp(outputs, &[frozen, used.clone(), unused.clone()], |mut gradients| {
        assert!(gradients[1].is_none(), "the loss does not use the second output");
        let sum = gradients[0].take().unwrap() + gradients[2].take().unwrap() * 100.0;
        vec![None, Some(sum), None]
    });

    assert_eq!(numbers(&outputs[1]), [20.0]);
    let loss = (outputs[0].clone() * 2.0 + outputs[2].clone() * 3.0).flatten();
    assert_eq!(loss.gradient_checkpointing_strategy(), device.gradient_checkpointing_strategy());
    let mut gradients = loss.backward();
    assert_eq!(numbers(&used.take_gradient(&mut gradients).unwrap()), [302.0]);
    assert!(unused.take_gradient(&mut gradients).is_none());
}

#[test]
fn a_fork_depends_on_its_label_and_not_on_earlier_draws() {
    let mut rng = Rng::new(7);
    let before = rng.fork("a").next_u64();
    rng.next_u64();
    assert_eq!(rng.fork("a").next_u64(), before);
    assert_ne!(rng.fork("b").next_u64(), before);
    assert_ne!(Rng::new(8).fork("a").next_u64(), before);
}

#[test]
fn draws_have_the_stated_spread() {
    let spread = |draw: AnyTensor| stats::norm(&draw) / 200.0;
    let normal = spread(Rng::new(0).normal(&[200, 200], 0.5, &plain_device()));
    let uniform = spread(Rng::new(0).uniform(&[200, 200], 3f32.sqrt(), &plain_device()));
    assert!((normal - 0.5).abs() < 0.01 && (uniform - 1.0).abs() < 0.01, "{normal} {uniform}");
}

#[test]
fn seeded_regions_repeat_although_threads_compete() {
    let device = plain_device();
    let draw = || numbers(&Tensor::<1>::random([4], Distribution::Default, &device).into());
    let region = |seed| seeded(seed, &device, || [draw(), reseeded(&device, |_| draw()), draw()]);
    std::thread::scope(|scope| {
        for seed in 0..4 {
            scope.spawn(move || {
                let first = region(seed);
                assert!(first[0] != first[1] && first[1] != first[2] && first[0] != first[2]);
                (0..200).for_each(|_| assert_eq!(region(seed), first));
            });
        }
    });
    assert_ne!(region(0), region(1));
}

#[rstest]
#[case("to_q", "unet.attn1.to_q.weight", true)]
#[case("to_out.0", "attn1.to_out.0.bias", true)]
#[case("unet", "unet.conv_in.weight", true)]
#[case("unet", "reference_unet.conv_in.weight", false)]
#[case("text_encoder", "text_encoder_2.norm.weight", false)]
#[case("layers.1", "layers.11.weight", false)]
#[case("down_blocks.*.conv1", "unet.down_blocks.0.resnets.1.conv1.weight", true)]
#[case("*", "weight", true)]
fn patterns_match_whole_segments(#[case] pattern: &str, #[case] name: &str, #[case] matches: bool) {
    assert_eq!(Pattern::new(pattern).unwrap().matches(name), matches);
}

#[test]
fn a_broken_pattern_is_named() {
    assert!(Pattern::new("to_[q").unwrap_err().to_string().contains("`to_[q`"));
}

#[test]
fn measurements_neither_underflow_nor_hide_a_nan() {
    assert!((stats::norm(&tensor([3e-30, 4e-30])) / 5e-30 - 1.0).abs() < 1e-6);
    assert_eq!(stats::relative_error(&tensor([3.0, 5.0]), &tensor([3.0, 4.0])), 0.2);
    assert_eq!(stats::relative_error(&tensor([0.0]), &tensor([0.0])), 0.0);
    for (found, expected) in [
        (tensor([f32::NAN]), tensor([1.0])),
        (tensor([1.0]), tensor([f32::NAN])),
        (tensor([1.0]), tensor([0.0])),
        (tensor([1.0, 1.0]), tensor([1.0])),
    ] {
        assert_eq!(stats::relative_error(&found, &expected), f64::INFINITY);
    }
    assert_ne!(stats::fingerprint(&tensor([1.0])), stats::fingerprint(&tensor([1.0 + f32::EPSILON])));
}

#[derive(Module, Debug)]
struct Net {
    linear: Linear,
    norm: BatchNorm,
}

/// Lazy, and drawing nothing from Burn's generator, which another test is watching.
fn net() -> Net {
    let device = plain_device().autodiff();
    let linear = LinearConfig::new(2, 3).with_initializer(burn::nn::Initializer::Ones).init(&device);
    Net { linear, norm: BatchNormConfig::new(3).init(&device) }
}

#[test]
fn the_layout_names_parameters_without_allocating_them() {
    let net = net();
    let first = params::layout(&net).remove(0);
    assert_eq!(
        (first.name.as_str(), first.shape, first.owner.as_str()),
        ("linear.weight", vec![2, 3], "Linear")
    );
    assert!(!net.linear.weight.is_initialized());
    assert_eq!(Vec::from_iter(params::buffer_names(&net)), ["norm.running_mean", "norm.running_var"]);
}

#[test]
fn freezing_a_lazy_clone_leaves_the_original_trainable() {
    let net = net();
    let frozen = params::set_trainable(net.clone(), |name| name == "linear.bias");
    assert!(!frozen.linear.weight.is_require_grad() && frozen.linear.bias.unwrap().is_require_grad());
    assert!(net.linear.weight.is_require_grad());
}

#[test]
fn a_replica_has_its_own_leaves_and_statistics() {
    let (net, device) = (net(), plain_device().autodiff().gradient_checkpointing());
    let replica = params::replica(&net, &device);
    let loss = replica.norm.forward(replica.linear.forward(Tensor::<2>::ones([2, 2], &device))).sum();
    assert_eq!(loss.gradient_checkpointing_strategy(), device.gradient_checkpointing_strategy());
    let gradients = loss.backward();
    assert!(replica.linear.weight.grad(&gradients).is_some() && net.linear.weight.grad(&gradients).is_none());
    let mean = |net: &Net| numbers(&net.valid().norm.running_mean.value().into());
    assert_eq!((mean(&replica), mean(&net)), (vec![0.3; 3], vec![0.0; 3]));
}

fn plain_device() -> Device {
    gradzoo_ops::devices::from_env().unwrap().remove(0)
}

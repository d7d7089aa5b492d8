//! A recomputed model must give the gradients of the plain one, in every awkward arrangement.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use burn::nn::{BatchNorm, BatchNormConfig, Dropout, DropoutConfig, Initializer, Linear, LinearConfig};
use burn::prelude::*;
use gradzoo_checkpointing::{
    Block, CheckpointError, block_paths, checkpointed_paths, disable, enable, observe,
};
use gradzoo_ops::{AnyTensor, Rng, params, seeded, stats};
use rstest::rstest;

#[derive(Module, Debug)]
struct Layer {
    linear: Linear,
    norm: BatchNorm,
    dropout: Dropout,
    unused: Linear,
}

impl Layer {
    fn plain(&self, x: Tensor<2>) -> Tensor<2> {
        self.linear.forward(x).tanh()
    }

    fn noisy(&self, x: Tensor<2>) -> Tensor<2> {
        self.dropout.forward(self.norm.forward(self.plain(x)))
    }
}

#[derive(Module, Debug)]
struct Net {
    stem: Linear,
    first: Block<Layer>,
    outer: Block<Vec<Block<Layer>>>,
}

fn device(burns_strategy: bool) -> Device {
    let device = gradzoo_ops::devices::from_env().unwrap().remove(0);
    if burns_strategy { device.autodiff().gradient_checkpointing() } else { device.autodiff() }
}

fn net(device: &Device) -> Net {
    let linear = || LinearConfig::new(4, 4).init(device);
    let (norm, dropout) = (BatchNormConfig::new(4), DropoutConfig::new(0.5));
    let layer = || {
        Block::new(Layer {
            linear: linear(),
            norm: norm.init(device),
            dropout: dropout.init(),
            unused: linear(),
        })
    };
    let net = Net { stem: linear(), first: layer(), outer: Block::new(vec![layer(), layer()]) };
    seeded(0, device, || params::replica(&net, device))
}

type Forward = fn(&Net, Tensor<2>) -> Tensor<2>;

/// The loss, the gradients by name, and the running statistics afterwards.
fn pass(net: &Net, device: &Device, forward: Forward, seed: u64) -> BTreeMap<String, AnyTensor> {
    let net = params::replica(net, device);
    let mut rng = Rng::new(seed);
    let [x, target] = [(); 2].map(|()| rng.normal(&[6, 4], 1.0, device).into_ranked::<2>());
    let loss = (seeded(seed, device, || forward(&net, x)) - target).square().mean();
    assert_eq!(loss.gradient_checkpointing_strategy(), device.gradient_checkpointing_strategy());
    let mut gradients = loss.backward();
    let gradient = |(name, leaf): (String, AnyTensor)| Some((name, leaf.take_gradient(&mut gradients)?));
    let mut found: BTreeMap<_, _> = params::values(&net).into_iter().filter_map(gradient).collect();
    found.extend(params::values(&net.valid()).into_iter().filter(|(name, _)| name.contains("running")));
    found.insert("loss".to_owned(), loss.into());
    found
}

fn assert_same(found: &BTreeMap<String, AnyTensor>, expected: &BTreeMap<String, AnyTensor>) {
    assert_eq!(Vec::from_iter(found.keys()), Vec::from_iter(expected.keys()));
    for (name, value) in found {
        let error = stats::relative_error(value, &expected[name]);
        assert!(error < 1e-5, "{name} is off by {error}");
    }
}

/// Recomputes every block, and records for each run of `first` whether it had a graph.
fn recomputed(net: Net) -> (Net, Arc<Mutex<Vec<bool>>>) {
    let runs = Arc::new(Mutex::new(Vec::new()));
    let sink = runs.clone();
    let net = observe(enable(net, &["*"]).unwrap(), move |path, outputs| {
        if path == "first" {
            sink.lock().unwrap().push(outputs[0].is_tracked());
        }
    });
    (net, runs)
}

fn nested(net: &Net, x: Tensor<2>) -> Tensor<2> {
    let x = net.first.inner().dropout.forward(net.first.call(x, Layer::noisy));
    let x = net.outer.call(x, |layers, x| {
        layers
            .iter()
            .fold(x, |x, layer| layer.inner().dropout.forward(layer.call(x.clone(), Layer::noisy)) + x)
    });
    net.first.inner().dropout.forward(x)
}

#[rstest]
#[case::no_input_needs_a_gradient(|net: &Net, x| net.first.call(x, Layer::plain), 1)]
#[case::the_input_needs_one(|net: &Net, x| net.first.call(net.stem.forward(x), Layer::plain), 1)]
#[case::the_input_has_no_autodiff(|net: &Net, x: Tensor<2>| net.first.call(x.without_autodiff(), Layer::noisy), 1)]
#[case::called_twice(|net: &Net, x| net.first.call(net.first.call(x, Layer::noisy), Layer::noisy), 2)]
#[case::used_inside_and_outside(|net: &Net, x| net.first.inner().plain(net.first.call(x, Layer::plain)), 1)]
#[case::dropout_and_batch_norm(|net: &Net, x| net.first.call(x, Layer::noisy), 1)]
#[case::nested(nested, 1)]
#[case::several_inputs_and_outputs(|net: &Net, x: Tensor<2>| {
    let stem = net.stem.forward(x.clone());
    let input = (x, vec![stem.clone(), stem], None::<Tensor<3>>, 0.5f64);
    let (a, [_ignored, b], passed) = net.first.call(input, |layer, (x, stems, _, scale)| {
        let b = layer.plain(stems[0].clone()).unsqueeze::<3>() * scale;
        (layer.plain(x.clone()), [layer.unused.forward(x).unsqueeze(), b], stems[1].clone())
    });
    a * b.squeeze_dim(0) + passed
}, 1)]
fn recomputation_changes_nothing(
    #[case] forward: Forward,
    #[case] calls: usize,
    #[values(false, true)] burns_strategy: bool,
) {
    let device = device(burns_strategy);
    let plain = net(&device);
    let (checkpointed, runs) = recomputed(plain.clone());
    let found = pass(&checkpointed, &device, forward, 1);
    assert_same(&found, &pass(&plain, &device, forward, 1));
    assert!(found.contains_key("first.linear.weight") && !found.contains_key("first.unused.weight"));
    assert_eq!(*runs.lock().unwrap(), [vec![false; calls], vec![true; calls]].concat());
}

#[test]
fn dropout_is_active_and_differs_between_calls() {
    let device = device(false);
    let (net, _) = recomputed(net(&device));
    let drop = || {
        net.first.call(Tensor::<2>::ones([16, 4], &device), |layer, x| layer.dropout.forward(layer.plain(x)))
    };
    let masks: Vec<Vec<bool>> = (0..3)
        .map(|_| {
            let output = drop();
            output.clone().sum().backward();
            output.into_data().iter::<f32>().map(|value| value == 0.0).collect()
        })
        .collect();
    assert!(masks[0].contains(&true) && masks[0] != masks[1] && masks[1] != masks[2]);
}

#[test]
fn threads_replay_their_own_masks() {
    let device = device(false);
    let plain = net(&device);
    std::thread::scope(|scope| {
        for thread in 0..3 {
            let (plain, device) = (plain.clone(), &device);
            scope.spawn(move || {
                let (checkpointed, _) = recomputed(plain.clone());
                for seed in (0..40).map(|round| 100 * thread + round) {
                    assert_same(
                        &pass(&checkpointed, device, nested, seed),
                        &pass(&plain, device, nested, seed),
                    );
                }
            });
        }
    });
}

#[test]
fn a_frozen_block_passes_gradients_on() {
    let device = device(false);
    let plain = params::set_trainable(net(&device), |name| name.starts_with("stem"));
    let forward: Forward = |net, x| net.first.call(net.stem.forward(x), Layer::plain);
    let (checkpointed, runs) = recomputed(plain.clone());
    assert_same(&pass(&checkpointed, &device, forward, 1), &pass(&plain, &device, forward, 1));
    assert_eq!(*runs.lock().unwrap(), [false, true]);
}

/// Two inputs with a history: `stem` feeds the second, and nothing else.
fn two_inputs(net: &Net, x: Tensor<2>) -> (Tensor<2>, Tensor<2>) {
    (net.first.inner().unused.forward(x.clone()), net.stem.forward(x))
}

fn add_if(layer: &Layer, ((x, other), adds): ((Tensor<2>, Tensor<2>), bool)) -> Tensor<2> {
    layer.noisy(if adds { x + other } else { x })
}

#[rstest]
#[case::the_only_one_with_a_history(|net: &Net, x: Tensor<2>| {
    net.first.call((x.clone(), net.stem.forward(x)), |layer, (x, _)| layer.plain(x))
}, false)]
#[case::one_of_two(|net: &Net, x| net.first.call(two_inputs(net, x), |layer, (x, _)| layer.noisy(x)), false)]
#[case::detached(|net: &Net, x| {
    net.first.call(two_inputs(net, x), |layer, (x, other)| layer.plain(x + other.detach()))
}, false)]
#[case::computed_with_and_thrown_away(|net: &Net, x| {
    net.first.call(two_inputs(net, x), |layer, (x, other)| {
        drop(layer.plain(x.clone() * other));
        layer.plain(x)
    })
}, false)]
#[case::only_compared(|net: &Net, x| {
    net.first.call(two_inputs(net, x), |layer, (x, other)| layer.plain(x.mask_fill(other.lower_elem(0.0), 0.0)))
}, false)]
#[case::by_an_inner_block(|net: &Net, x| {
    net.outer.call(two_inputs(net, x), |layers, pair| layers[0].call((pair, false), add_if))
}, false)]
#[case::by_the_call(|net: &Net, x: Tensor<2>| {
    let x = net.first.call(((x.clone().tanh(), net.first.inner().plain(x)), true), add_if);
    net.first.call((two_inputs(net, x), false), add_if)
}, false)]
#[case::but_used_by_another_call(|net: &Net, x| {
    let pair = two_inputs(net, x);
    net.first.call((pair.clone(), false), add_if) + net.first.call((pair, true), add_if)
}, true)]
fn an_ignored_input_gets_no_gradient(
    #[case] forward: Forward,
    #[case] stem_has_a_gradient: bool,
    #[values(false, true)] burns_strategy: bool,
) {
    let device = device(burns_strategy);
    let plain = net(&device);
    let found = pass(&recomputed(plain.clone()).0, &device, forward, 1);
    assert_eq!(found.contains_key("stem.weight"), stem_has_a_gradient);
    assert_same(&found, &pass(&plain, &device, forward, 1));
}

#[test]
fn a_long_chain_of_steps_does_not_overflow_the_stack() {
    let device = device(false);
    // Drawing its weights would disturb the masks of the tests beside it.
    let layer = LinearConfig::new(1, 1).with_initializer(Initializer::Ones).init(&device);
    let block = enable(Block::deterministic(layer), &["*"]).unwrap();
    let leaf = Tensor::<1>::ones([1], &device).require_grad();
    let output = block.call(leaf.clone() * 2.0, |_, x| (0..50_000).fold(x, |x, _| x + 1.0));
    assert_eq!(leaf.grad(&output.backward()).unwrap().into_scalar::<f32>(), 2.0);
}

#[derive(Module, Debug)]
struct Hiding {
    layer: Layer,
    hidden: Tensor<2>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Hidden {
    NewLeaf,
    /// It has been through a backward pass, after which Burn counts it to no graph.
    OldLeaf,
    WithAHistory,
}

#[rstest]
fn a_tracked_tensor_hidden_in_a_field_keeps_its_gradient(
    #[values(Hidden::NewLeaf, Hidden::OldLeaf, Hidden::WithAHistory)] kind: Hidden,
    #[values(false, true)] input_has_a_history: bool,
    #[values(false, true)] burns_strategy: bool,
) {
    let device = device(burns_strategy);
    let run = |recompute: bool| {
        let leaf = Tensor::<2>::ones([6, 4], &device).require_grad();
        if kind == Hidden::OldLeaf {
            leaf.clone().sum().backward();
        }
        let hidden = if kind == Hidden::WithAHistory { leaf.clone() * 2.0 } else { leaf.clone() };
        let net = net(&device);
        let inner = Block::new(Hiding { layer: net.first.inner().clone(), hidden });
        let block = if recompute { enable(Block::new(inner), &["*"]).unwrap() } else { Block::new(inner) };
        let mut x = Rng::new(0).normal(&[6, 4], 1.0, &device).into_ranked();
        if input_has_a_history {
            x = net.stem.forward(x);
        }
        let forward = |inner: &Block<Hiding>, x| {
            inner.call(x, |hiding, x| hiding.layer.noisy(x) * hiding.hidden.clone())
        };
        let output = seeded(0, &device, || block.call(x, forward));
        let gradient = leaf.grad(&output.square().sum().backward()).unwrap();
        let mean = block.valid().inner().inner().layer.norm.running_mean.value();
        [gradient.into(), mean.into()].map(|value| stats::norm(&value))
    };
    assert_eq!(run(true), run(false));
}

#[test]
fn without_autodiff_a_block_just_runs() {
    let (net, runs) = recomputed(net(&device(false)));
    let (net, x) = (net.valid(), Tensor::<2>::ones([2, 4], &device(false).without_autodiff()));
    let output = net.first.call(x.clone(), Layer::noisy);
    assert_eq!(output.into_data(), net.first.inner().noisy(x).into_data());
    assert_eq!(*runs.lock().unwrap(), [false]);
}

#[test]
fn blocks_are_switched_by_path_and_leave_names_alone() {
    let net = net(&device(false));
    assert_eq!(block_paths(&net), ["first", "outer", "outer.0", "outer.1"]);
    assert_eq!(params::layout(&net)[2].name, "first.linear.weight");
    let record = net.clone().into_record();
    net.clone().try_load_record(record).unwrap();

    let switched = enable(net.clone(), &["outer.1", "first"]).unwrap().valid().train();
    assert_eq!(checkpointed_paths(&switched), ["first", "outer.1"]);
    assert!(checkpointed_paths(&net).is_empty() && checkpointed_paths(&disable(switched)).is_empty());
    assert!(matches!(enable(net.clone(), &["frist"]), Err(CheckpointError::NoMatch { blocks: 4, .. })));
    assert!(matches!(enable(net, &[] as &[&str]), Err(CheckpointError::NoPatterns)));
}

//! Where the graph is cut, and which axis is to blame.

use std::collections::BTreeSet;

use burn::nn::{Linear, LinearConfig};
use burn::prelude::*;
use gradzoo_checkpointing::{Call, Checkpoint, Output};
use gradzoo_conformance::{Block, Checker, Checkpointing, Gate, Lora, Recipe, Verdict};
use gradzoo_ops::Rng;

use crate::toy::{HEAD, Net, STEM, Toy};

/// Layers that each take the sum of some earlier ones, or else the input. The loss takes those that no layer does.
struct Graph {
    sources: Vec<Vec<usize>>,
    cut: usize,
}

impl Graph {
    fn random(rng: &mut Rng) -> Self {
        let layers = 2 + rng.below(9);
        let sources = (0..layers).map(|layer| (0..layer).filter(|_| rng.below(3) == 0).collect()).collect();
        Self { sources, cut: rng.below(layers) }
    }

    fn users(&self, layer: usize) -> Vec<usize> {
        (0..self.sources.len()).filter(|&user| self.sources[user].contains(&layer)).collect()
    }

    fn reaches_the_loss(&self, layer: usize) -> bool {
        let users = self.users(layer);
        layer != self.cut && (users.is_empty() || users.into_iter().any(|user| self.reaches_the_loss(user)))
    }

    fn loss(&self, layers: &[Block<Linear>], x: &Tensor<2>) -> Tensor<1> {
        let mut outputs: Vec<Tensor<2>> = Vec::new();
        for (index, layer) in layers.iter().enumerate() {
            let input = self.sources[index].iter().map(|&source| outputs[source].clone()).reduce(Tensor::add);
            let output = layer.call(input.unwrap_or_else(|| x.clone()), |layer, x| layer.forward(x).tanh());
            outputs.push(if index == self.cut { output.detach() } else { output });
        }
        let ends = outputs.into_iter().enumerate().filter(|(index, _)| self.users(*index).is_empty());
        ends.map(|(_, output)| (output - x.clone()).square().mean()).reduce(Tensor::add).unwrap()
    }
}

#[test]
fn the_report_names_exactly_what_lies_behind_a_random_cut() {
    let mut sizes = BTreeSet::new();
    for seed in 0..240 {
        let mut rng = Rng::new(seed);
        let (graph, width) = (Graph::random(&mut rng), 2 + rng.below(5));
        let (ckpt, has_adapters) = (["off", "ops", "block"][rng.below(3)], rng.below(2) == 0);
        let gate = Gate::new(
            "graph",
            |device| {
                Vec::from_iter(
                    graph.sources.iter().map(|_| Block::new(LinearConfig::new(width, width).init(device))),
                )
            },
            |data| data.normal([3, width]),
            |layers, x| graph.loss(layers, x),
        );
        let cell = format!(
            "*/ckpt-{ckpt}/lora-{}/ddp-{}",
            if has_adapters { "on" } else { "off" },
            1 + rng.below(2)
        );
        let gate = gate.recipe(Recipe::expecting(["*"])).lora(Lora::new(2, 2.0).targets(["*"]));
        let report = gate.checker(Checker::new().seed(seed)).cell(cell).run().unwrap();

        let tensors = if has_adapters { ["lora_A.weight", "lora_B.weight"] } else { ["weight", "bias"] };
        let behind = (0..graph.sources.len()).filter(|&layer| !graph.reaches_the_loss(layer));
        let behind: Vec<_> =
            behind.flat_map(|layer| tensors.map(|tensor| format!("{layer}.{tensor}"))).collect();
        let cell = &report.cells()[0];
        let [finding] = cell.findings() else { panic!("seed {seed}:\n{report}") };
        assert_eq!((finding.kind(), finding.params()), (Verdict::NoGradient, &behind[..]), "seed {seed}");
        assert_eq!(cell.updated() + behind.len(), cell.trainable(), "seed {seed}");
        let [cause] = finding.causes() else { panic!("seed {seed}:\n{report}") };
        assert!(cause.cause().contains(&format!("cut after `{}`", graph.cut)), "seed {seed}:\n{report}");
        sizes.insert(behind.len() / 2);
    }
    assert!(sizes.len() >= 5, "the networks are too alike: {sizes:?}");
}

#[test]
fn unused_thrown_away_and_cut_off_are_told_apart() {
    let toy = Toy::computing(|net, x| {
        let hidden = net.stem.forward(x).detach();
        drop(net.middle(hidden.clone()));
        hidden
    });
    let report = toy.check();
    let causes = report.findings()[0].causes();
    let found = causes.iter().map(|cause| (cause.cause(), cause.params().join(" ")));
    let expected = [
        ("the forward pass never reads them", HEAD.join(" ")),
        (
            "the forward pass reads them, but the loss does not depend on the result",
            "body.weight body.bias".to_owned(),
        ),
        (
            "the loss depends on them, but the graph is cut after `stem`; the next to get a gradient is the loss",
            STEM.join(" "),
        ),
    ];
    assert_eq!(Vec::from_iter(found), expected);
}

#[test]
fn a_cause_that_needs_a_kind_of_batch_says_so() {
    let toy = Toy { conditional: Net::features, ..Toy::default() }
        .recipe(Recipe::expecting(["*"]).also_when("it rains"));
    let report = toy.check_with(Checker::new(), Checkpointing::Off, 2);
    assert_eq!(report.findings()[0].causes()[0].cause(), "when it rains, the forward pass never reads them");
}

#[test]
fn the_axes_that_bring_a_failure_on_are_named_once() {
    struct Reentrant;
    impl Checkpoint for Reentrant {
        fn run(&self, call: Call<'_>) -> Output {
            if call.has_tracked_input() { call.recompute() } else { call.run_detached() }
        }
    }
    let gate = Gate::new(
        "stack",
        |device| {
            let linear = || LinearConfig::new(3, 3).init(device);
            (linear(), [(); 3].map(|()| Block::new(linear())), linear())
        },
        |data| data.normal([4, 3]),
        |(stem, blocks, head), x| {
            let hidden =
                blocks.iter().fold(stem.forward(x.clone()), |x, block| block.call(x, Linear::forward));
            head.forward(hidden).square().mean()
        },
    );
    // With adapters the stem is frozen, so nothing that enters the blocks needs a gradient.
    let gate = gate.recipe(Recipe::expecting(["*"])).lora(Lora::new(2, 2.0).targets(["1.?", "2"]));
    insta::assert_snapshot!(gate.checker(Checker::new().checkpoint(Reentrant)).run().unwrap());
}

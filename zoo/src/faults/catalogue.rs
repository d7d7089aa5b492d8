//! The faults that a small network is enough for. Each is a sound set-up and the one change that breaks it.

use burn::module::Module;
use burn::nn::{DropoutConfig, Linear};
use burn::optim::GradientsParams;
use burn::tensor::{Device, FloatDType, Tensor, s};
use gradzoo_checkpointing::{Block, checkpointed_paths};
use gradzoo_conformance::{Adapters, BatchRequest, Checkpointing, Recipe};
use gradzoo_lora::Lora;
use gradzoo_ops::{Rng, params, reseeded};
use gradzoo_training::{AdamW, Techniques};

use super::fault::{Fault, Setup};
use super::net::{Net, WIDTH};
use super::optimizers::{Step, descent};
use super::parts::{NoOp, Reducer, Summed, among_users, last_leaves, square, undivided};
use super::toy::Toy;

const fn toy(name: &'static str, summary: &'static str, sound: fn() -> Toy, spoil: fn(Toy) -> Toy) -> Fault {
    Fault { name, summary, setup: Setup::Toy { sound, spoil } }
}

pub(super) const FAULTS: [Fault; 27] = [
    toy("detached-op", "a round trip through the host has no backward pass", plain, |toy| Toy {
        forward: |net, x| net.after_stem(through_host(net.stem.forward(x))),
        ..toy
    }),
    toy(
        "wrong-backward",
        "a hand-written backward pass lacks a factor of 2",
        || Toy { forward: |net, x| net.after_stem(square(net.stem.forward(x), 2.0)), ..plain() },
        |toy| Toy { forward: |net, x| net.after_stem(square(net.stem.forward(x), 1.0)), ..toy },
    ),
    toy(
        "moved-with-to-device",
        "a loaded layer is moved with `to_device` in the place of `fork`",
        || Toy { build: |device| with_head(device, |head| initialised(head).fork(device)), ..plain() },
        |toy| Toy { build: |device| with_head(device, |head| initialised(head).to_device(device)), ..toy },
    ),
    toy(
        "frozen-lazy-clone",
        "freezing a clone of a layer that is not yet initialised freezes the original",
        || Toy {
            build: |device| with_head(device, |head| keeping_a_frozen_clone(initialised(head))),
            ..plain()
        },
        |toy| Toy { build: |device| with_head(device, keeping_a_frozen_clone), ..toy },
    ),
    toy("shared-id", "two layers are clones of one, so only the first would be updated", plain, |toy| Toy {
        build: cloned_head,
        ..toy
    }),
    toy(
        "stale-gradients",
        "the gradients are collected against another copy of the model",
        || Toy { collect: Some(GradientsParams::from_grads), ..plain() },
        |toy| Toy {
            collect: Some(|gradients, net| {
                GradientsParams::from_grads(gradients, &Net::new(&net.devices()[0]))
            }),
            ..toy
        },
    ),
    toy(
        "decay-only",
        "a branch is scaled by zero, and only weight decay moves it",
        || Toy { forward: |net, x| net.after_stem(net.stem.forward(x.clone()) * 0.1 + x), ..plain() },
        |toy| Toy { forward: |net, x| net.after_stem(net.stem.forward(x.clone()) * 0.0 + x), ..toy },
    ),
    toy(
        "rounded-away",
        "a bf16 weight near 1 gets updates below its spacing",
        || Toy { recipe: only("gain"), checker: |checker| checker.learning_rate(1e-4), ..plain() },
        |toy| Toy { checker: |checker| checker.learning_rate(1e-4).dtype(FloatDType::BF16), ..toy },
    ),
    toy(
        "f16-adam-nan",
        "Adam's epsilon of 1e-8 is zero in f16, so an element without a gradient becomes NaN",
        || Toy {
            recipe: only("stem.weight"),
            data: with_a_blank_feature,
            checker: |checker| checker.dtype(FloatDType::F16).optimizer(AdamW::new().epsilon(1e-4)),
            ..plain()
        },
        |toy| Toy { checker: |checker| checker.dtype(FloatDType::F16), ..toy },
    ),
    toy(
        "adapter-never-called",
        "an adapter is attached, but the forward pass reads the base weight",
        || adapted(&["stem", "head"], 1),
        |toy| Toy { forward: |net, x| net.after_stem(x.matmul(net.stem.weight.base())), ..toy },
    ),
    toy(
        "adapter-misses-target",
        "one of the targets of the adapters is misspelt",
        || adapted(&["stem", "head"], 1),
        |_| adapted(&["stem", "haed"], 1),
    ),
    toy(
        "checkpoint-new-dropout",
        "a block's replay draws another dropout mask",
        || Toy { build: with_seeded_body, forward: with_dropout, ..checkpointed() },
        |toy| Toy { build: Net::new, ..toy },
    ),
    toy(
        "checkpoint-changes-forward",
        "the checkpointed branch computes something else",
        checkpointed,
        |toy| Toy { forward: by_two_paths, ..toy },
    ),
    toy("checkpoint-no-op", "checkpointing is on, and nothing is recomputed", checkpointed, |toy| Toy {
        checker: |checker| checker.checkpoint(NoOp),
        ..toy
    }),
    toy(
        "ddp-no-sync",
        "the reducer was set up before the adapters were attached, and leaves them out",
        || adapted(&["head"], 2),
        |toy| Toy {
            checker: |checker| checker.collective(|rank| Box::new(Reducer(rank, |_, own| Ok(own)))),
            ..toy
        },
    ),
    toy(
        "ddp-uneven-use",
        "a parameter is reduced only among the ranks that used it",
        || Toy {
            recipe: Recipe::expecting(["*"]).conditional(["stem"], "the batch skips the stem"),
            ..two_ranks()
        },
        |toy| Toy {
            checker: |checker| checker.collective(|rank| Box::new(Reducer(rank, among_users))),
            ..toy
        },
    ),
    toy("ddp-sum", "the gradients are summed and not averaged, which Adam hides", two_ranks, |toy| Toy {
        checker: |checker| checker.collective(|rank| Box::new(Reducer(rank, undivided))),
        ..toy
    }),
    toy("ddp-same-data", "every rank draws its data from the same seed", two_ranks, |toy| Toy {
        data: |request| {
            Rng::new(0).normal(&[5, WIDTH], 1.0, request.device()).cast(request.dtype()).into_ranked()
        },
        ..toy
    }),
    toy("ddp-lost-rank", "one rank drops its connection in the middle of a step", two_ranks, |toy| Toy {
        checker: |checker| checker.collective(|rank| Box::new(Reducer(rank, last_leaves))),
        ..toy
    }),
    toy("accumulation-unscaled", "the micro-batches are summed and not averaged", plain, |toy| Toy {
        step: |toy, trainer, batches, observer| {
            trainer.step_observed(&Summed(toy, batches.len()), batches, observer)
        },
        ..toy
    }),
    toy(
        "frozen-rows-decay",
        "one row of a table trains, and weight decay shrinks all the others",
        || Toy {
            recipe: only("stem.weight").only_rows("stem.weight", [0]),
            forward: with_one_live_row,
            checker: |checker| checker.optimizer(AdamW::new().weight_decay(0.0)),
            ..plain()
        },
        |toy| Toy { checker: |checker| checker, ..toy },
    ),
    toy("saved-adapter-incomplete", "the adapter file lacks alpha", resuming, |toy| Toy {
        saved: |key| !key.ends_with(".alpha"),
        ..toy
    }),
    toy(
        "resume-loses-moments",
        "the optimizer's state is kept by ids, which the weights file lacks",
        resuming,
        |toy| Toy { state_key: |param| param.id.to_string(), ..toy },
    ),
    toy(
        "optimizer-climbs",
        "the optimizer adds the gradient",
        || Toy { checker: |checker| checker.optimizer(descent(Step::Down)), ..plain() },
        |toy| Toy { checker: |checker| checker.optimizer(descent(Step::Up)), ..toy },
    ),
    toy(
        "optimizer-transposes",
        "the optimizer applies a square matrix's gradient transposed",
        || Toy { checker: |checker| checker.optimizer(descent(Step::Down)), ..plain() },
        |toy| Toy { checker: |checker| checker.optimizer(descent(Step::Transposed)), ..toy },
    ),
    toy(
        "only-inert-trains",
        "the only trainable tensor is a bias that the next step takes off again",
        || Toy { recipe: only("body.bias"), forward: centred, ..plain() },
        |toy| Toy { recipe: only("head.bias"), ..toy },
    ),
    toy(
        "zero-layers-in-a-row",
        "two layers in a row start at zero, and hold each other still",
        || Toy { build: |device| with_head(device, zeroed), recipe: only("{body,head}.weight"), ..plain() },
        |toy| Toy { build: with_two_zero_layers, ..toy },
    ),
];

fn resuming() -> Toy {
    adapted(&["stem", "head"], 1)
}

/// The batch's mean is taken off the output, as a batch norm would.
fn centred(net: &Net, x: Tensor<2>) -> Tensor<2> {
    let output = net.forward(x);
    output.clone() - output.mean_dim(0)
}

fn zeroed(layer: Linear) -> Linear {
    params::map(layer, |_, value| Some(value.zeros_like().in_place_of(value)))
}

fn with_two_zero_layers(device: &Device) -> Net {
    let net = with_head(device, zeroed);
    Net { body: Block::deterministic(zeroed(net.body.inner().clone())), ..net }
}

/// Only the first row of the stem's weight gets a gradient.
fn with_one_live_row(net: &Net, x: Tensor<2>) -> Tensor<2> {
    let weight = net.stem.weight.val();
    let rows = vec![weight.clone().narrow(0, 0, 1), weight.detach().narrow(0, 1, WIDTH - 1)];
    net.after_stem(x.matmul(Tensor::cat(rows, 0)))
}

fn plain() -> Toy {
    Toy::new(Checkpointing::Off, Adapters::Off, 1)
}

fn checkpointed() -> Toy {
    Toy::new(Checkpointing::Block, Adapters::Off, 1)
}

fn two_ranks() -> Toy {
    Toy::new(Checkpointing::Off, Adapters::Off, 2)
}

fn adapted(targets: &[&str], ranks: usize) -> Toy {
    let techniques = Techniques::new().adapters(Lora::new(2, 4.0).targets(targets.iter().copied()));
    Toy {
        recipe: Recipe::expecting(["lora_[AB]"]).techniques(techniques),
        ..Toy::new(Checkpointing::Off, Adapters::On, ranks)
    }
}

fn only(pattern: &str) -> Recipe {
    Recipe::expecting([pattern]).techniques(Techniques::new().train([pattern]))
}

fn with_head(device: &Device, change: impl FnOnce(Linear) -> Linear) -> Net {
    let net = Net::new(device);
    Net { head: change(net.head), ..net }
}

fn initialised(layer: Linear) -> Linear {
    params::values(&layer);
    layer
}

/// As when a teacher, or an average of the weights, is made from the model.
fn keeping_a_frozen_clone(layer: Linear) -> Linear {
    drop(layer.clone().no_grad());
    layer
}

fn cloned_head(device: &Device) -> Net {
    let net = Net::new(device);
    Net { head: net.stem.clone(), ..net }
}

fn through_host(x: Tensor<2>) -> Tensor<2> {
    Tensor::from_data(x.to_data(), (&x.device(), x.dtype()))
}

fn with_a_blank_feature(request: &mut BatchRequest) -> Tensor<2> {
    request.normal([5, WIDTH]).slice_fill(s![.., 0..1], 0.0)
}

fn with_seeded_body(device: &Device) -> Net {
    let net = Net::new(device);
    Net { body: Block::new(net.body.inner().clone()), ..net }
}

/// The dropout takes a region of its own, so that an unseeded replay does not disturb other threads.
fn with_dropout(net: &Net, x: Tensor<2>) -> Tensor<2> {
    let body = |body: &Linear, x: Tensor<2>| {
        reseeded(&x.device(), |_| DropoutConfig::new(0.5).init().forward(body.forward(x)))
    };
    net.after_body(net.body.call(net.stem.forward(x), body))
}

/// The branch for checkpointing has lost the activation.
fn by_two_paths(net: &Net, x: Tensor<2>) -> Tensor<2> {
    if checkpointed_paths(net).is_empty() {
        net.forward(x)
    } else {
        net.after_body(net.body.call(net.stem.forward(x), Linear::forward))
    }
}

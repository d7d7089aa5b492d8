//! The faults that need the parts of a language model. Each is a sound set-up and the one change that breaks it.

use burn::module::Module;
use burn::tensor::{Tensor, s};
use gradzoo_conformance::{Checkpointing, Recipe};

use super::fault::{Fault, Setup};
use super::language::Language;
use super::language::model::{EXPERTS, Lm, Wiring};

const fn fault(
    name: &'static str,
    summary: &'static str,
    sound: fn() -> Language,
    spoil: fn(Language) -> Language,
) -> Fault {
    Fault { name, summary, setup: Setup::Language { sound, spoil } }
}

pub(super) const FAULTS: [Fault; 11] = [
    fault("detached-residual", "the residual path around attention is detached", plain, |setup| {
        setup.wired(Wiring { residual: Tensor::detach, ..Wiring::SOUND })
    }),
    fault(
        "detached-tied-head",
        "the head reads a detached copy of the table that it is tied to",
        plain,
        |setup| setup.wired(Wiring { tied_head: Tensor::detach, ..Wiring::SOUND }),
    ),
    fault("detached-fused-part", "the value third of a fused projection is detached", plain, |setup| {
        setup.wired(Wiring { split: |[query, key, value]| [query, key, value.detach()], ..Wiring::SOUND })
    }),
    fault("loss-term-as-number", "the router's balance term is added as a plain number", plain, |setup| {
        setup.wired(Wiring { balance_term: as_number, ..Wiring::SOUND })
    }),
    fault("fused-third-unused", "the key is taken twice, so the value third is never used", plain, |setup| {
        setup.wired(Wiring { split: |[query, key, _]| [query, key.clone(), key], ..Wiring::SOUND })
    }),
    fault("expert-never-routed", "the router chooses among all experts but the last", plain, |setup| {
        setup.wired(Wiring { choices: EXPERTS - 1, ..Wiring::SOUND })
    }),
    fault(
        "frozen-norm-drifts",
        "a batch norm is frozen with `no_grad`, and goes on updating its running statistics",
        || Language {
            change: |lm| Lm { norm: lm.norm.freeze(), ..lm },
            recipe: Recipe::expecting(["tokens", "attention", "router", "experts", "last"]),
            ..plain()
        },
        |setup| Language { change: |lm| Lm { norm: lm.norm.no_grad(), ..lm }, ..setup },
    ),
    fault(
        "unlisted-layer",
        "a layer is marked `#[module(skip)]`, so it never trains and two ranks share its leaf",
        || Language::new(Checkpointing::Off, 2),
        |setup| Language { change: |lm| Lm { skipped: lm.last, last: None, ..lm }, ..setup },
    ),
    fault(
        "block-bypassed",
        "the forward pass goes around the only block, so nothing is recomputed",
        || Language::new(Checkpointing::Block, 1),
        |setup| setup.wired(Wiring { attend: |block, x| block.inner().forward(x), ..Wiring::SOUND }),
    ),
    fault(
        "nan-in-a-weight",
        "an expert holds a NaN, which shows only once a token chooses it",
        plain,
        |setup| Language { change: with_a_nan, ..setup },
    ),
    fault(
        "causal-mask-off-by-one",
        "each position also sees the next, which is its target",
        plain,
        |setup| setup.wired(Wiring { lookahead: 1, ..Wiring::SOUND }),
    ),
];

fn plain() -> Language {
    Language::new(Checkpointing::Off, 1)
}

fn as_number(term: Tensor<1>) -> Tensor<1> {
    term.zeros_like() + term.into_scalar::<f64>()
}

fn with_a_nan(lm: Lm) -> Lm {
    let poison =
        |experts: Tensor<3>| experts.slice_fill(s![EXPERTS - 1, 0, 0], f32::NAN).detach().require_grad();
    Lm { experts: lm.experts.map(poison), ..lm }
}

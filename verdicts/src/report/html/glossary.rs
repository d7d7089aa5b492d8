//! What the words on the page mean, for a reader who has not seen the manual.

use std::collections::BTreeSet;

use maud::{Markup, html};

use super::prose::prose;
use super::tree::VERDICTS_IN_KEY;
use crate::{Report, Verdict};

const TERMS: &[(&str, &str)] = &[
    (
        "cell",
        "One short training run of one model with one setting of each axis below. Its id names the model and the \
         settings. In the grid, `30/32` means that 30 of its 32 trainable tensors were updated.",
    ),
    (
        "ckpt",
        "The axis of gradient checkpointing: `off`, `ops` for Burn's recomputation of cheap operations, or `block` for \
         the recomputation of whole marked blocks.",
    ),
    (
        "lora",
        "The axis of LoRA adapters: `off`, or the name of the setting that says where they are attached.",
    ),
    (
        "ddp",
        "The axis of data-parallel training: the number of ranks, each a copy of the model with its own batches.",
    ),
    (
        "bf16, f16",
        "The axis of precision: the cell computes in this 16-bit type. Without either it computes in f32.",
    ),
    (
        "primed start",
        "The model with noise in its all-zero tensors, so that nothing waits behind a zero and whatever has a \
         gradient must move at once. The other start is the model as initialised.",
    ),
    ("reference", "The same step on the same batches, without checkpointing and without ranks."),
    (
        "exemption",
        "A line of the recipe that declares, with a reason, that something which looks like a fault is meant.",
    ),
    (
        "dead slices",
        "The indices along one axis of a tensor that no gradient reached, marked in red. `16..32` includes 16 and not 32.",
    ),
    ("loss term", "A named part of the loss. It reaches a tensor if it gives that tensor a gradient."),
    ("gradient norm", "The L2 norm of a tensor's gradient, before clipping."),
    ("update over weight", "The L2 norm of what one step changed in a tensor, over that of the tensor."),
];

const STATUSES: &[(&str, &str)] = &[
    ("pass", "Something was shown to train, and nothing failed."),
    ("fail", "At least one tensor, or the run as a whole, broke a rule."),
    ("inconclusive", "Nothing failed, but nothing was shown to train either. This is not a pass."),
    ("skip", "The cell does not apply to this model or these devices. It never counts as a pass."),
];

pub(super) fn render(report: &Report) -> Markup {
    html! {
        h2 #glossary { "What the words mean" }
        dl { @for (term, meaning) in TERMS { dt { (term) } dd { (prose(meaning)) } } }
        h2 { "The status of a cell" }
        dl { @for (status, meaning) in STATUSES { dt { span.tag.(status) { (status) } } dd { (meaning) } } }
        h2 { "The verdicts on this page" }
        dl {
            @for verdict in verdicts_on_page(report) {
                dt.bad[verdict.is_failure()] #{ "verdict-" (verdict) } { (verdict) }
                dd { (meaning(verdict)) }
            }
        }
    }
}

fn verdicts_on_page(report: &Report) -> BTreeSet<Verdict> {
    let mut verdicts = BTreeSet::from(VERDICTS_IN_KEY);
    for cell in &report.cells {
        verdicts.extend(cell.params.iter().map(|param| param.verdict));
        verdicts.extend(cell.findings.iter().map(|finding| finding.kind));
        verdicts.extend(cell.exemptions.iter().map(|exemption| exemption.verdict));
    }
    verdicts
}

pub(super) fn meaning(verdict: Verdict) -> &'static str {
    match verdict {
        Verdict::Updated => "The tensor's own gradient moved it.",
        Verdict::Gated => {
            "The tensor trains, but from the model as initialised it waits for a zero tensor to move first."
        }
        Verdict::Conditional => "The tensor trains, except on a declared kind of batch.",
        Verdict::Inert => {
            "The tensor cannot change the loss, like a key bias in attention. This is harmless."
        }
        Verdict::Frozen => "The tensor is not meant to train, and did not change.",
        Verdict::Masked => "The tensor trains, except for slices that are declared never to.",
        Verdict::Surrogate => {
            "The tensor trains by a gradient that is declared not to be the slope of the loss."
        }
        Verdict::Averaged => "The tensor is declared to change without a gradient, as an EMA teacher does.",
        Verdict::Staged => "The tensor trains in a part of the run, as is declared.",
        Verdict::WrongStep => "Your own step gives the tensor another update than its optimizer would.",
        Verdict::SharedId => {
            "Two trainable tensors are clones of one, and the optimizer updates only the first."
        }
        Verdict::BrokenTie => "Two parameters were one tensor, and now train apart.",
        Verdict::Untracked => "The tensor should train, but autodiff does not track it.",
        Verdict::NoGradient => "The tensor should train, but the loss does not reach it.",
        Verdict::NonFinite => "A weight, a gradient or the loss holds an infinity or a NaN.",
        Verdict::ZeroGradient => "The tensor's gradient is zero, or only rounding noise.",
        Verdict::DecayOnly => {
            "The tensor's gradient is zero, so what moves it is weight decay and not the loss."
        }
        Verdict::WrongGradient => {
            "The gradient differs from the reference's, or from the measured slope of the loss."
        }
        Verdict::PartlyTrained => {
            "The loss reaches the tensor, but never some of its rows, columns or experts."
        }
        Verdict::NotApplied => "The tensor has a sound gradient, which has no effect on it.",
        Verdict::RoundedAway => "The tensor's update is too small to change a value of its float type.",
        Verdict::Uphill => "The tensor's update climbs the gradient, or goes to the wrong elements.",
        Verdict::Stalled => "The tensor moves at first, and then its updates stop.",
        Verdict::ReplicaDrift => "The ranks no longer hold the same model after a step.",
        Verdict::FrozenMoved => "A tensor or a running statistic that is not meant to train has changed.",
        Verdict::StaleExemption => "The tensor has an exemption whose reason is no longer true.",
        Verdict::EmptySelection => "Nothing is declared trainable, or a pattern matches no tensor.",
        Verdict::WrongLoss => "The loss differs from the reference's.",
        Verdict::NoRecomputation => "Checkpointing is on, but the activations were kept all the same.",
        Verdict::SameData => "Two ranks computed the same gradients, so they see the same batches.",
        Verdict::LostRank => "A rank stopped, or kept the others waiting.",
        Verdict::BatchMixing => "One sample's output depends on another sample's input.",
        Verdict::ReloadDiffers => {
            "A run that was saved, reloaded and resumed differs from one that went straight on."
        }
        Verdict::Unlisted => {
            "The loss uses a trainable tensor that the module does not list, so it is never trained or saved."
        }
        Verdict::FutureLeak => "On an axis that is declared causal, an output depends on a later position.",
        Verdict::SaveFailed => "Saving or loading ended with an error.",
        Verdict::Panic => "The model, the batch or the loss panicked.",
    }
}

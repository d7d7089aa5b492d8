//! Each finding's cause and fix, in PyTorch's words.

use gradzoo_verdicts::Verdict;
use gradzoo_verdicts::facts::{Facts, Withheld};

/// What is known of why a tensor might fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hint {
    Withheld(Withheld),
    Uncleared,
    Masked,
    FrozenOnTheWay,
    Statistic,
    Unexpected,
    InACutCheckpoint,
    UnderNoGrad,
    Called,
    NeverCalled,
}

impl Hint {
    pub fn of(facts: &Facts, is_masked: bool) -> Option<Self> {
        match facts.withheld {
            Some(withheld) => Some(Self::Withheld(withheld)),
            None if facts.has_moved_while_frozen => Some(Self::FrozenOnTheWay),
            None if is_masked && facts.has_changed == Some(true) => Some(Self::Masked),
            None => (facts.uncleared_steps > 0).then_some(Self::Uncleared),
        }
    }

    /// From the words of `gradzoo._calls`.
    pub fn of_call(call: &str) -> Option<Self> {
        match call {
            "cut checkpoint" => Some(Self::InACutCheckpoint),
            "no_grad" => Some(Self::UnderNoGrad),
            "called" => Some(Self::Called),
            "never called" => Some(Self::NeverCalled),
            _ => None,
        }
    }
}

/// The cause and the fix. None if the `hint` says nothing about this verdict.
pub fn advice(verdict: Verdict, hint: Option<Hint>) -> Option<[&'static str; 2]> {
    let Some(hint) = hint else { return usual(verdict) };
    Some(match (verdict, hint) {
        (Verdict::NoGradient, Hint::InACutCheckpoint) => [
            "they run inside a reentrant checkpoint of which no input requires a gradient, so it builds no graph",
            "pass `use_reentrant=False` to `checkpoint`, or in `gradient_checkpointing_kwargs`",
        ],
        (Verdict::NoGradient, Hint::UnderNoGrad) => [
            "they run under `torch.no_grad()` or `torch.inference_mode()`",
            "run them with gradients on, or freeze them with `requires_grad_(False)`",
        ],
        (Verdict::NoGradient, Hint::Called) => [
            "they run, but the loss does not use their result, or gets it through `detach()`, `.data` or a new tensor",
            "keep their result in the graph; if it is not needed, freeze them with `requires_grad_(False)`",
        ],
        (Verdict::NoGradient, Hint::NeverCalled) => [
            "their layer is not called, and nothing else reads them",
            "call it, or freeze it with `requires_grad_(False)`; if only rare batches do, `--exempt conditional=PATTERN`",
        ],
        (Verdict::NotApplied, Hint::Withheld(Withheld::Cleared)) => [
            "their gradients are cleared between `backward()` and `step()`",
            "call `zero_grad()` before `backward()` or after `step()`",
        ],
        (Verdict::NotApplied, Hint::Withheld(Withheld::NoRate)) => [
            "their `lr` is 0, as it stays after a warm-up scheduler is made and never stepped",
            "call `scheduler.step()` after each `optimizer.step()`, and look at their group's `lr`",
        ],
        (Verdict::NotApplied, Hint::Withheld(Withheld::NoOptimizer)) => [
            "no optimizer has them: they were left out of its list, or were made, replaced or unfrozen after it",
            "make the optimizer last, from all that should train; freeze the rest with `requires_grad_(False)`",
        ],
        (Verdict::NotApplied, Hint::Withheld(Withheld::NoStep)) => [
            "`step()` is never called on their optimizer",
            "call `optimizer.step()`, or `scaler.step(optimizer)`, for each optimizer",
        ],
        (Verdict::NotApplied | Verdict::NonFinite, Hint::Withheld(Withheld::Skipped)) => [
            "`GradScaler` skips every step, since some gradients are not finite at any scale",
            "find the operation with `torch.autograd.detect_anomaly()`; often it is `sqrt`, `log` or a norm at 0",
        ],
        (Verdict::WrongStep, Hint::Uncleared) => [
            "their gradients are never cleared, so each step gets the sum of all before it",
            "call `zero_grad()` on their optimizer after each `step()`",
        ],
        (Verdict::FrozenMoved, Hint::Masked) => [
            "the script clears a part of their gradient, but weight decay or momentum still moves that part",
            "put those values back after each `step()`, or give the tensor a group with `weight_decay=0`",
        ],
        (Verdict::FrozenMoved, Hint::FrozenOnTheWay) => [
            "they have `requires_grad=False` and still a `.grad`, so the optimizer applies decay and momentum",
            "set their `.grad` to None when they are frozen",
        ],
        (Verdict::FrozenMoved, Hint::Statistic) => [
            "their layer is frozen but in training mode, so its running statistics follow the data",
            "call `eval()` on it after each `train()`; if it is meant, `--exempt averaged=PATTERN`",
        ],
        _ => return None,
    })
}

fn usual(verdict: Verdict) -> Option<[&'static str; 2]> {
    Some(match verdict {
        Verdict::NoGradient => [
            "most often, a `detach()`, `torch.no_grad()` or a reentrant checkpoint cuts the graph, or the layer is unused",
            "pass `use_reentrant=False` to checkpoints; freeze what the loss cannot reach with `requires_grad_(False)`",
        ],
        Verdict::ZeroGradient | Verdict::DecayOnly => [
            "most often, a factor on the way to the loss is always zero, as when both LoRA matrices start at zero",
            "give that factor another start, or freeze them with `requires_grad_(False)`; or `--exempt inert=PATTERN`",
        ],
        Verdict::PartlyTrained => [
            "most often, a part of a fused layer's output is never used, or an expert is never chosen",
            "use every part, or make the layer smaller; if it is meant, `--exempt masked=PATTERN`",
        ],
        Verdict::NotApplied => [
            "most often, their `lr` is far too low, or the script puts the old values back after `step()`",
            "look at their group's `lr`, and at what writes to them: `load_state_dict`, `copy_` or `.data`",
        ],
        Verdict::RoundedAway => [
            "they are kept in 16 bits, and the update is below the spacing of their values",
            "keep what trains in `torch.float32`, and compute under `torch.autocast`",
        ],
        Verdict::Uphill => [
            "the update has the wrong sign, or goes to other elements than its gradient's",
            "subtract the gradient; to climb, pass `maximize=True` or negate the loss",
        ],
        Verdict::Stalled => [
            "most often, the schedule has run out, `step()` is no longer called, or the layer was cut off from the loss on the way",
            "give the scheduler the run's number of `optimizer.step()` calls; if it is meant, `--exempt staged=PATTERN`",
        ],
        Verdict::NonFinite => [
            "an overflow, a division by zero, or weights that were not finite to begin with",
            "find the operation with `torch.autograd.detect_anomaly()`; in float16, keep the weights in `torch.float32`",
        ],
        Verdict::WrongStep => [
            "`clip_grad_norm_` or `clip_grad_value_` gets an iterator that is used up, or comes before `backward()`",
            "give it a list of the parameters, between `backward()` and `step()`",
        ],
        Verdict::ReplicaDrift => [
            "their gradients are not averaged: the loop calls `.module`, or they are outside `DistributedDataParallel`",
            "wrap all that trains once it is complete, and call the wrapper; if it is meant, `--exempt ignored=PATTERN`",
        ],
        Verdict::BrokenTie => [
            "`to_empty`, `load_state_dict(assign=True)` or a new layer gave each place a tensor of its own",
            "tie them again, as `tie_weights()` does, before the optimizer is made; or `--exempt ignored=PATTERN`",
        ],
        Verdict::FrozenMoved => [
            "they are not among the patterns of `--expect`, and something changes them",
            "freeze them with `requires_grad_(False)`, expect them, or `--exempt averaged=PATTERN`",
        ],
        Verdict::Untracked => [
            "they have `requires_grad=False`",
            "call `requires_grad_(True)` on them before the optimizer is made",
        ],
        _ => return None,
    })
}

//! The usual cause of each failure, and what to do about it.

use crate::Verdict;

pub(super) fn advice(verdict: Verdict) -> Option<(&'static str, &'static str)> {
    Some(match verdict {
        Verdict::Updated | Verdict::Gated | Verdict::Conditional | Verdict::Inert | Verdict::Frozen => {
            return None;
        }
        Verdict::SharedId => (
            "a parameter or a layer was cloned, and Burn's optimizers update only the first of an id",
            "keep one parameter and use it twice in the forward pass, or initialise each on its own",
        ),
        Verdict::Untracked => (
            "the weight was frozen, imported as a constant, moved with `to_device`, or cast after it was built",
            "move the model with `fork`, and make the weight trainable last, as `Techniques::train` does",
        ),
        Verdict::NoGradient => (
            "the graph is cut by a `detach` or by a checkpoint whose inputs need no gradient, or the layer is never called",
            "use a checkpoint that joins the graph through its parameters; declare what the loss cannot reach",
        ),
        Verdict::NonFinite => (
            "an overflow, a division by zero, or weights that were not finite to begin with",
            "check the loaded weights; in f16, keep the optimizer in f32 or raise its epsilon to 1e-4",
        ),
        Verdict::ZeroGradient | Verdict::DecayOnly => (
            "a factor on the way to the loss is always zero or cancels: a frozen zero layer, both LoRA factors \
             at zero, a softmax over one key, or a norm group of one channel",
            "give that factor a start other than zero, or freeze what lies behind it",
        ),
        Verdict::WrongGradient => (
            "the replay computes something else than the first pass, or ranks or micro-batches are not averaged",
            "seed what a block draws with `Block::new`, and divide by the number of micro-batches of all ranks",
        ),
        Verdict::NotApplied => (
            "the optimizer skips the parameter, its learning rate is zero, or the model does not read the result",
            "collect the gradients against the model that computed the loss, step that one, and read weights with `val()`",
        ),
        Verdict::RoundedAway => (
            "the learning rate is too small for weights of this size and float type",
            "keep trainable weights in f32, or raise the learning rate",
        ),
        Verdict::ReplicaDrift => (
            "the gradient is not reduced, or only among the ranks that used the parameter",
            "attach adapters before making the replicas, and reduce with a has-gradient mask",
        ),
        Verdict::FrozenMoved => (
            "the parameter needs a gradient although the recipe does not expect it to train",
            "freeze it, or add it to the recipe",
        ),
        Verdict::StaleExemption => {
            ("the model has changed since the exemption was written", "remove or narrow the exemption")
        }
        Verdict::EmptySelection => {
            ("a misspelt pattern, or one for another model", "use the names that the JSON report lists")
        }
        Verdict::WrongLoss => (
            "the forward pass depends on checkpointing or on unseeded randomness, or the losses are not averaged",
            "keep one forward path, and draw from the generator that is passed in",
        ),
        Verdict::NoRecomputation => (
            "the strategy was dropped, as by `valid().train()`, or a tracked tensor gets into a block past its inputs",
            "copy the model with `replica`, and pass every tensor to a block as an input",
        ),
        Verdict::SameData => (
            "every rank has the same seed or the same shard",
            "draw each batch from the generator in its request",
        ),
        Verdict::LostRank => {
            ("a rank failed, stalled or took fewer steps", "give every rank the same number of steps")
        }
        Verdict::BatchMixing => (
            "frames or heads are folded into the batch, and a `repeat` or a `reshape` deals the rows out in another order",
            "repeat each sample's row next to itself, and reduce over no axis that holds the batch",
        ),
        Verdict::ReloadDiffers => (
            "something that shapes the output or the update is neither a parameter nor saved with them",
            "make it a `Param`, derive it from the config, or save it yourself",
        ),
        Verdict::Panic => ("a bug in the model, the batch or the loss", "rerun with RUST_BACKTRACE=1"),
    })
}

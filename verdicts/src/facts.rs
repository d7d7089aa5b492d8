//! What an observer found out apart from the steps. What it did not look at is absent.

use serde::{Deserialize, Serialize};

use crate::observation::Signal;
pub use crate::rules::slope::Fit;

/// About one tensor.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Facts {
    /// Whether it is a leaf that autodiff tracks.
    pub is_tracked: Option<bool>,
    /// Whether another trainable parameter has its id.
    pub shares_id: bool,
    /// Its L2 norm before any step. A NaN in the tensor makes it NaN, and an infinity infinite.
    pub first_norm: Option<f64>,
    /// The ordinary batches that it was watched on, one at a time.
    pub batches: usize,
    /// Those of them that gave it a gradient other than zero.
    pub hits: usize,
    /// Which parts of it any gradient has reached.
    pub reach: Option<Reach>,
    /// The same with weights that were drawn anew, which wakes dead ReLUs.
    pub reach_when_redrawn: Option<Reach>,
    /// How many such draws gave it a gradient.
    pub redraws: usize,
    /// For a vector whose gradient is exactly zero: whether it is added on the way to the loss and taken off again.
    pub cancels: Option<bool>,
    /// If the steps ran without dropout and the like: what those make of its gradient, where they spoil it.
    pub with_random_layers: Option<Signal>,
    /// Its gradient beside the slope of the loss.
    pub slope: Option<Slope>,
    /// For a made-up gradient of its shape that stays the same for some steps: the score of each step's
    /// [agreement](crate::observation::Agreement), or none if that step had no effect.
    pub rehearsal: Vec<Option<f64>>,
    /// The share of the elements that such a gradient moves.
    pub rehearsed_share: Option<f64>,
    /// For an adapter: whether the adapters change what the model returns.
    pub changes_output: Option<bool>,
    /// For what is declared unreachable: whether the loss reached it.
    pub was_reached: bool,
    /// For what should not train, or the rows that should not: whether a bit has changed.
    pub has_changed: Option<bool>,
    /// For the same: a rank on which it ended up other than on rank 0.
    pub differs_on_rank: Option<usize>,
    /// The named terms of the loss that reach it.
    pub terms: Option<Vec<String>>,
    /// How far the user's own step takes it from where the optimizer would.
    pub departure: Option<Departure>,
    /// In a live run: whether a step that moved it was followed by one that started from other values than it had.
    pub is_kept: Option<bool>,
    /// In a live run: whether a batch that missed it has reached an expert or a dropped layer of its kind.
    pub is_passed_over: bool,
    /// At the end of a live run: whether it has changed since a look in which it stood still.
    pub has_moved_unseen: bool,
    /// At the end of a live run: whether it has the bits that it had at the start.
    pub ends_as_it_began: bool,
    /// At the end of a live run: whether it holds an infinity or a NaN.
    pub ends_broken: bool,
    /// What has kept every one of its gradients from taking effect.
    pub withheld: Option<Withheld>,
    /// The steps that got the gradient of the step before on top of their own.
    pub uncleared_steps: usize,
    /// In half precision: the largest share of its elements that any step has changed, and of how many such steps.
    pub moved_share: Option<(f64, usize)>,
    /// Whether a step has changed it while it was frozen for a time.
    pub has_moved_while_frozen: bool,
    /// The other place that had the same tensor, and has its own now.
    pub lost_tie: Option<String>,
}

/// Why a gradient that has arrived does nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Withheld {
    /// It is cleared before the step.
    Cleared,
    /// The learning rate is zero.
    NoRate,
    /// No optimizer has the parameter.
    NoOptimizer,
    /// Its optimizer takes no step.
    NoStep,
    /// A loss scaler skips the steps, for the gradients of others.
    Skipped,
}

impl Facts {
    /// Adds what one more gradient has reached.
    pub fn add_reach(&mut self, reach: Reach) {
        self.reach = Some(reach.joined(self.reach.take()));
    }

    /// Adds what a gradient has reached with weights that were drawn anew.
    pub fn add_redraw(&mut self, reach: Reach) {
        self.reach_when_redrawn = Some(reach.joined(self.reach_when_redrawn.take()));
        self.redraws += 1;
    }
}

/// The slices of a tensor in which a gradient is not zero.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reach {
    /// Every index of every axis.
    Whole,
    /// For each axis, whether each index is reached.
    Part(Vec<Vec<bool>>),
}

impl Reach {
    fn joined(self, earlier: Option<Self>) -> Self {
        let axes = match (self, earlier) {
            (Self::Whole, _) | (_, Some(Self::Whole)) => return Self::Whole,
            (Self::Part(axes), None) => axes,
            (Self::Part(mut axes), Some(Self::Part(earlier))) => {
                for (own, earlier) in axes.iter_mut().flatten().zip(earlier.iter().flatten()) {
                    *own |= earlier;
                }
                axes
            }
        };
        if axes.iter().flatten().all(|&is_reached| is_reached) { Self::Whole } else { Self::Part(axes) }
    }
}

/// How fast the loss changes along one direction, in units of what one tensor's gradient adds to that.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Slope {
    /// As the gradient has it.
    pub by_gradient: f64,
    /// As finite differences have it.
    pub by_differences: f64,
    /// What the second may be off by.
    pub uncertainty: f64,
}

/// An update of the user's own step beside the reference's, in the step in which they differ most.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Departure {
    /// Counted from 1.
    pub step: usize,
    /// Relative, with each element counting by its gradient.
    pub error: f64,
    /// What rounding explains.
    pub allowed: f64,
    /// Whether no step changed the weight.
    pub stands_still: bool,
}

/// A live run in which nothing has been able to move for long.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Standstill {
    /// The last step before it.
    pub after: usize,
    /// Whether the optimizer was not called at all. Otherwise its rate was too low.
    pub lacks_steps: bool,
}

/// About a whole run.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct RunFacts {
    /// If the loss has a leaf that the module does not list: those of its names that could be found.
    pub unlisted: Option<Vec<String>>,
    /// The vectors with elements so low that they switch something off.
    pub low_biases: Vec<LowBias>,
    /// How each checkpointed block ran, for each rank and start.
    pub blocks: Vec<BlockRuns>,
    /// Changes of an input, each with the largest change that it made where it should make none.
    pub leaks: Vec<Leak>,
    /// How saving, reloading and resuming went.
    pub resumption: Option<Resumption>,
    /// Whether it is a live run that has steps to come.
    pub is_under_way: bool,
    /// Whether it is a live run that took steps before it was watched.
    pub is_resumed: bool,
    /// Whether the last learning rate of a live run was negative.
    pub has_negative_rate: bool,
    /// Whether a batch of a live run has missed what is known to be an expert.
    pub has_missed_an_expert: bool,
    /// If a live run has come to a halt.
    pub standstill: Option<Standstill>,
    /// The first step of a live run whose loss was not finite, and that loss.
    pub broken_loss: Option<(usize, f64)>,
    /// Why the ranks of a live run could not be compared.
    pub lost_rank: Option<String>,
    /// The most steps in a row of a live run in which clipping was called and got no gradient.
    pub idle_clips: usize,
}

/// A bias that holds some units down: dead ReLUs, or the experts that a router shuts out.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LowBias {
    /// For each element, whether it is that low.
    pub is_low: Vec<bool>,
    /// Whether its units are channels, each of which a flattened picture has a run of.
    pub is_of_channels: bool,
    /// Whether its layer is named as a router.
    pub is_of_a_router: bool,
}

/// How often one checkpointed block ran.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct BlockRuns {
    /// Its path.
    pub path: String,
    /// The runs that kept their activations.
    pub with_graph: usize,
    /// The runs that did not.
    pub without_graph: usize,
    /// Whether the forward pass does its work without calling it.
    pub is_bypassed: bool,
    /// Whether a replay returned something that no first pass had.
    pub replay_differs: bool,
}

/// How much one part of the output changed when another part of the input did.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Leak {
    /// The causal axis, or none for that of the samples.
    pub causal_axis: Option<usize>,
    /// The sample, or the first of the positions, that got other data.
    pub from: usize,
    /// The sample or the position whose output changed.
    pub to: usize,
    /// By how much, relatively.
    pub change: f64,
    /// What rounding may do.
    pub rounding: f64,
}

/// A run that was saved, reloaded and resumed, beside one that went straight on.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Resumption {
    /// They are the same.
    Same,
    /// Saving or loading the model ended with this error.
    ModelNotSaved(String),
    /// Saving or loading the trainer's state ended with this error.
    StateNotSaved(String),
    /// This tensor differs right after reloading.
    TensorDiffers(String),
    /// The tensors are the same after reloading, and the output is not.
    OutputDiffers,
    /// This tensor differs some steps later, where runs repeat bit for bit.
    Departs(String),
    /// Where they do not: how far apart the two are some steps later, as a share of their way since the save.
    Distance(f64),
}

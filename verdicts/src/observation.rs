//! What an observer saw in one optimizer step. What it could not measure is absent.

use serde::{Deserialize, Serialize};

/// Which kind of step it was.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stage {
    /// At the first rate of a schedule, at which nothing has to move.
    WarmUp,
    /// With noise in the all-zero tensors. Whatever has a gradient must move.
    Primed,
    /// The same, and the last rank's batches meet this condition.
    Condition(String),
    /// From the model as initialised, where a parameter may wait behind a zero tensor.
    AsInitialised,
    /// In the user's own loop, where nothing can be run twice.
    Live,
}

/// One step of the optimizer.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StepObservation {
    /// Which kind of step it was.
    pub stage: Stage,
    /// The parameters that should train, by name.
    pub params: Vec<(String, Observation)>,
    /// What holds for a whole rank, in the order of the ranks.
    pub ranks: Vec<RankObservation>,
    /// The loss that the step should have had.
    pub reference: Option<ReferenceLoss>,
}

impl StepObservation {
    /// A step in which nothing was measured yet.
    pub fn new(stage: Stage) -> Self {
        Self { stage, params: Vec::new(), ranks: Vec::new(), reference: None }
    }
}

/// One rank in one step.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct RankObservation {
    /// Averaged over all ranks, as this one has it.
    pub loss: f64,
    /// What the loss was multiplied by for the backward pass.
    pub loss_scale: f64,
    /// In the whole run so far.
    pub skipped_steps: u64,
    /// Whether a loss lacked the checkpointing strategy that was switched on.
    pub lost_strategy: bool,
    /// An earlier rank that had the same gradients before reduction, and not only zeros.
    pub twin: Option<usize>,
}

/// The loss of a run without checkpointing, threads or a reducer.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct ReferenceLoss {
    /// Its value.
    pub loss: f64,
    /// How far rounding may take another run from it.
    pub rounding: f64,
}

/// What a gradient amounts to. The order is that of how much it shows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Signal {
    /// There is none.
    #[default]
    Absent,
    /// Every element is zero.
    Zero,
    /// It is zero by algebra, and what is left is rounding.
    Noise,
    /// It says something about the loss.
    Real,
    /// It holds an infinity or a NaN.
    NonFinite,
}

/// One parameter in one step.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Observation {
    /// The gradient that the optimizer got.
    pub signal: Signal,
    /// Its L2 norm.
    pub gradient_norm: Option<f64>,
    /// The gradient before reduction, in the order of the ranks.
    pub ranks: Vec<LocalGradient>,
    /// A rank whose averaged gradient or new weight differs from rank 0's.
    pub differs_on_rank: Option<usize>,
    /// The gradient beside that of a reference run.
    pub reference: Option<Comparison>,
    /// What became of the weight.
    pub update: Option<Update>,
}

/// A gradient on one rank, before reduction.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct LocalGradient {
    /// Its L2 norm, if there is one.
    pub norm: Option<f64>,
    /// Whether the reference has one for this rank's batches.
    pub is_due: bool,
    /// Whether some loss of this rank had no graph at all.
    pub loss_without_graph: bool,
}

/// A gradient beside that of a run without checkpointing, threads or a reducer. Errors are relative, in L2.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Comparison {
    /// What the reference's gradient amounts to.
    pub signal: Signal,
    /// How far the two are apart.
    pub error: f64,
    /// The ratio of their norms.
    pub factor: f64,
    /// How far they are apart once that factor is divided out.
    pub error_after_factor: f64,
    /// What the device's arithmetic may cost any gradient.
    pub tolerance: f64,
    /// How much the reference's own gradient changes when only its rounding does.
    pub rounding: f64,
}

/// A weight after a step.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Update {
    /// Whether it is free of infinities and NaNs.
    pub is_finite: bool,
    /// Whether any of its bits changed.
    pub has_changed: bool,
    /// Whether all of the change, or nearly all, goes toward zero.
    pub only_shrinks: bool,
    /// Whether the rate and the gradient were large enough that a warm-up does not explain a lack of effect.
    pub is_overdue: bool,
    /// Whether its gradient had a part in that.
    pub effect: Effect,
    /// The L2 norm of the change over that of the weight.
    pub size: Option<f64>,
    /// How well the update follows the gradient downhill. Absent where old momentum may rightly pull another way.
    pub agreement: Option<Agreement>,
    /// The same for what is new in the update since the last step, which takes the momentum out.
    pub agreement_of_change: Option<Agreement>,
    /// The same for its whole difference from the last update. Whatever the momentum, an update that it carries
    /// uphill is turning downhill.
    pub agreement_of_turn: Option<Agreement>,
}

/// What a gradient did to its weight.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Effect {
    /// It moved it.
    Moved,
    /// Nothing: the weight is what it would be with a zero gradient.
    None,
    /// Nothing, since the update is below the spacing of the weight's values.
    BelowSpacing,
    /// Nothing to speak of, since the rate or the gradient is far below what it was, or the weight is held at a bound.
    Faded,
    /// Nothing, since the step was refused for other gradients.
    Refused,
    /// It moved the weight, but not the trainer's moving average of it.
    NotAveraged,
    /// Every element shrank as by a weight decay between these two rates. A few elements can train like that too.
    LikeDecay(f64, f64),
}

/// How well an update goes against a gradient, element by element.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Agreement {
    /// 1 if every element goes downhill, -1 if every one goes uphill. Each counts by its effect on the loss.
    pub score: f64,
    /// How many elements of equal weight it is worth.
    pub elements: f64,
}

impl Agreement {
    /// Of pairs of a gradient's and an update's element. None if no element has both.
    pub fn of(pairs: impl IntoIterator<Item = (f64, f64)>) -> Option<Self> {
        let (mut descent, mut total, mut squares) = (0.0, 0.0, 0.0);
        for (gradient, update) in pairs {
            let drop = -gradient * update;
            descent += drop;
            total += drop.abs();
            squares += drop * drop;
        }
        let is_measured = squares > 0.0 && squares.is_finite();
        is_measured.then(|| Self { score: descent / total, elements: total * total / squares })
    }
}

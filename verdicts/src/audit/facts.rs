//! What can be measured in finished files, as plain numbers. What was not measured is absent.

use serde::Serialize;

/// All that was seen of one set of weights, or of those before and after training.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Weights {
    /// Sorted by name.
    pub tensors: Vec<Tensor>,
    /// One for each adapted layer.
    pub adapters: Vec<Adapter>,
    /// Whether there were earlier weights to compare with.
    pub is_comparison: bool,
    /// Files and tensors that were not read, each with the reason.
    pub left_out: Vec<String>,
}

/// One tensor, or its two versions.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Tensor {
    /// Its name in the later weights, if they have it.
    pub name: String,
    /// What it is for.
    pub role: Role,
    /// The part of a diffusion model that it is in, such as "the VAE".
    pub component: Option<&'static str>,
    /// Whether a pattern says that it should have trained. Absent without patterns.
    pub is_expected: Option<bool>,
    /// The layers that it is one of, if the architecture's usual loss does not read them.
    pub unread: Option<String>,
    /// Its place among the [adapters](Weights::adapters).
    pub adapter: Option<usize>,
    /// Of the later version.
    pub values: Option<Values>,
    /// How it relates to the earlier weights.
    pub pairing: Pairing,
}

/// What a tensor is for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub enum Role {
    /// Any other parameter.
    #[default]
    Weight,
    /// An embedding table, of which a run reaches only some rows.
    Table,
    /// The embedding of a new token, as textual inversion learns it.
    Token,
    /// A task's output layer, which fine-tuning often replaces.
    Head,
    /// No optimizer trains it.
    Buffer,
    /// A part of an adapter that starts at zero.
    StartsAtZero,
    /// A part of an adapter that starts at one.
    StartsAtOne,
    /// Another part of an adapter, which multiplies the rest.
    Factor,
}

/// Which side has a tensor.
#[derive(Clone, Debug, Default, Serialize)]
pub enum Pairing {
    /// There is only one side.
    #[default]
    Alone,
    /// The later weights lack it.
    OnlyBefore(Unpaired),
    /// The earlier weights lack it.
    OnlyAfter(Unpaired),
    /// The two have different shapes, or one is quantised with a scale.
    Unlike,
    /// Both have it.
    Paired(Difference),
}

/// A tensor that one side lacks.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Unpaired {
    /// Whether the other side has an unpaired matrix of the same shape, which may be this one under another name.
    pub has_lookalike: bool,
}

/// The elements of one tensor.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Values {
    /// How many there are.
    pub count: usize,
    /// Whether it has two dimensions or more.
    pub is_matrix: bool,
    /// The size of one as stored.
    pub bits: usize,
    /// The distance from 1 to the next number of their type.
    pub epsilon: f64,
    /// Whether one is an infinity or a NaN.
    pub is_broken: bool,
    /// Whether all are 0.
    pub is_zero: bool,
    /// Whether all are 1.
    pub is_one: bool,
    /// The L2 norm.
    pub norm: f64,
}

impl Values {
    /// The root mean square of the elements.
    pub fn typical(&self) -> f64 {
        self.norm / (self.count.max(1) as f64).sqrt()
    }
}

/// How a tensor differs from its earlier version.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Difference {
    /// Whether it is the same but for a cast: a direct one, or one by way of narrower types.
    pub is_cast: bool,
    /// Absent unless the earlier type is narrow and not the later one, and one share nearly explains every element.
    pub residue: Option<Residue>,
    /// Whether two elements of a vector were equal and no longer are, though its type is the same.
    pub has_split: bool,
    /// The L2 norm of the earlier version.
    pub norm_before: f64,
    /// The L2 norm of the difference.
    pub norm: f64,
    /// The elements that differ from the earlier ones, when those are cast to the narrowest type that holds the later ones.
    pub changed: usize,
    /// The most that an element changed, as a share of itself. Absent if that is more than an eighth.
    pub largest_share: Option<f64>,
    /// Absent if an element grew or changed its sign.
    pub shrinking: Option<Shrinking>,
    /// Absent unless all later values fit a type of 16 bits or fewer.
    pub coarse: Option<Coarse>,
}

/// How a tensor differs from an original of which the earlier version may be only a narrow copy.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Residue {
    /// The share of itself that each element of the original lost.
    pub share: Bounds,
    /// The mean square of the differences between the two versions, in steps of the coarser type and at most half of one.
    pub mean_square: f64,
}

/// What the elements lost, in a tensor in which none grew. It may count from a 16-bit cast of the earlier version.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Shrinking {
    /// The L2 norm of the loss.
    pub norm: f64,
    /// The elements that shrank.
    pub changed: usize,
    /// The changed elements that were negative.
    pub negative: usize,
    /// The share of itself that each lost.
    pub share: Bounds,
    /// The amount that each lost.
    pub amount: Bounds,
}

/// Where one number would have to lie to explain every element, given their rounding. The two may cross.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Bounds {
    /// The greatest of the lower bounds.
    pub least: f64,
    /// The least of the upper bounds.
    pub most: f64,
}

/// Which elements changed, in a tensor of a narrow type.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Coarse {
    /// The distance from 1 to the next number of that type.
    pub epsilon: f64,
    /// The sum of the earlier magnitudes of all elements.
    pub magnitudes: f64,
    /// The same for those that changed.
    pub changed_magnitudes: f64,
}

/// The adapter of one layer.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Adapter {
    /// The layer, as the file names it.
    pub layer: String,
    /// Such as "LoRA".
    pub method: &'static str,
    /// What it needs and the file does not have, such as "up matrix".
    pub lacks: Option<&'static str>,
    /// The inner size of its product.
    pub rank: Option<usize>,
    /// Whether training prunes its rank, as in AdaLoRA. That may leave a rank of 0.
    pub is_pruned_in_training: bool,
    /// From the file or its config.
    pub alpha: Option<f64>,
    /// The L2 norm of what it adds to the weight, with its scale.
    pub norm: Option<f64>,
    /// The elements of that.
    pub count: usize,
    /// The L2 norm of the weight that it adapts.
    pub base_norm: Option<f64>,
    /// The distance from 1 to the next number of that weight's type.
    pub base_epsilon: Option<f64>,
    /// Whether the base has this layer in a size that the adapter does not fit.
    pub misfits_base: bool,
}

impl Adapter {
    /// The root mean square of what it adds to the weight.
    pub fn typical(&self) -> Option<f64> {
        Some(self.norm? / (self.count.max(1) as f64).sqrt())
    }

    /// The root mean square of the weight that it adapts, if it fits that.
    pub fn typical_of_base(&self) -> Option<f64> {
        let norm = self.base_norm.filter(|_| self.count > 0 && !self.misfits_base)?;
        Some(norm / (self.count as f64).sqrt())
    }
}

impl Tensor {
    /// How it changed, if both sides have it.
    pub fn difference(&self) -> Option<&Difference> {
        match &self.pairing {
            Pairing::Paired(difference) => Some(difference),
            _ => None,
        }
    }
}

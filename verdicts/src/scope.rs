//! A declaration, resolved against the tensors of one model.

use std::collections::{BTreeSet, HashMap};

use serde::{Deserialize, Serialize};

use crate::Verdict;
use crate::names::paths;

/// One tensor of a model.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Param {
    /// The dotted name.
    pub name: String,
    /// The size of each axis.
    pub shape: Vec<usize>,
    /// What it is for.
    pub role: Role,
    /// Which part of a low-rank adapter it is, if it is one.
    pub factor: Option<Factor>,
}

impl Param {
    /// One that is no part of an adapter.
    pub fn new(name: &str, shape: &[usize], role: Role) -> Self {
        Self { name: name.to_owned(), shape: shape.to_vec(), role, factor: None }
    }
}

/// One of the two matrices of a low-rank adapter.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Factor {
    /// It meets the input, and has no gradient as long as the other is zero.
    Down,
    /// It gives the output, and usually starts at zero.
    Up,
}

/// What a tensor is for, which decides what it means when the gradient misses a part of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Role {
    /// The weight of a linear or convolution layer.
    Layer {
        /// The axis along which it meets the features of its input.
        input_axis: usize,
    },
    /// Rows that are looked up, such as tokens or positions. The last axis holds a row.
    Table,
    /// Several layers in one tensor, such as experts.
    Stack {
        /// The axis that counts them.
        axis: usize,
    },
    /// A running statistic.
    Buffer,
    /// A bias, a gain, or a tensor of unknown use.
    Other,
}

/// An exemption, with the tensors that it selects.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Exempted {
    pub(crate) verdict: Verdict,
    pub(crate) reason: String,
    pub(crate) params: BTreeSet<String>,
}

/// What is declared about one tensor.
#[derive(Clone, Debug)]
pub struct Declared {
    /// The dotted name.
    pub name: String,
    /// The size of each axis.
    pub shape: Vec<usize>,
    /// What it is for.
    pub role: Role,
    /// Which part of a low-rank adapter it is, if it is one.
    pub factor: Option<Factor>,
    /// Whether it should train.
    pub is_expected: bool,
    /// The only rows that may move, if not all may.
    pub rows: Option<BTreeSet<usize>>,
    pub(crate) exemptions: Vec<Excuse>,
}

/// One tensor's share in an exemption.
#[derive(Clone, Debug)]
pub(crate) struct Excuse {
    pub(crate) verdict: Verdict,
    pub(crate) reason: String,
}

impl Declared {
    /// Whether it has an exemption of this kind.
    pub fn is_exempt(&self, verdict: Verdict) -> bool {
        self.exemptions.iter().any(|own| own.verdict == verdict)
    }

    /// Whether it is exempt on batches that meet `condition`.
    pub fn is_excused(&self, condition: &str) -> bool {
        self.exemptions.iter().any(|own| own.verdict == Verdict::Conditional && own.reason == condition)
    }

    /// Whether it is a bias, a gain or the like.
    pub fn is_vector(&self) -> bool {
        self.shape.len() < 2
    }
}

/// What is declared about each tensor of a model.
#[derive(Clone, Debug)]
pub struct Scope {
    params: Vec<Declared>,
    places: HashMap<String, usize>,
    /// For each module that has parameters, whether any of them is expected to train.
    trains: HashMap<String, bool>,
    pub(crate) exemptions: Vec<Exempted>,
    pub(crate) is_adapted: bool,
}

impl Scope {
    pub(crate) fn new(params: Vec<Declared>, exemptions: Vec<Exempted>, is_adapted: bool) -> Self {
        let places = params.iter().enumerate().map(|(place, param)| (param.name.clone(), place)).collect();
        let mut trains = HashMap::new();
        if params.iter().any(|param| param.role == Role::Buffer) {
            for param in params.iter().filter(|param| param.role != Role::Buffer) {
                for module in paths(&param.name) {
                    *trains.entry(module.to_owned()).or_default() |= param.is_expected;
                }
            }
        }
        Self { params, places, trains, exemptions, is_adapted }
    }

    /// Every tensor in field order, running statistics included.
    pub fn params(&self) -> &[Declared] {
        &self.params
    }

    /// The tensor of this name.
    pub fn get(&self, name: &str) -> Option<&Declared> {
        self.place(name).map(|place| &self.params[place])
    }

    /// The parameters that should train.
    pub fn expected(&self) -> impl Iterator<Item = &Declared> {
        self.params.iter().filter(|param| param.is_expected)
    }

    /// Whether the tensor of this name should train.
    pub fn expects(&self, name: &str) -> bool {
        self.get(name).is_some_and(|param| param.is_expected)
    }

    /// Whether the tensor of this name must keep its bits, unless an exemption says otherwise.
    ///
    /// A running statistic must if nothing trains in the nearest module around it that has parameters.
    pub fn is_frozen(&self, name: &str) -> bool {
        match self.get(name) {
            Some(param) if param.role == Role::Buffer => {
                let nearest = paths(name).filter_map(|module| self.trains.get(module)).last();
                nearest == Some(&false)
            }
            Some(param) => !param.is_expected,
            None => false,
        }
    }

    /// The kinds of batch that the declaration names.
    pub fn conditions(&self) -> BTreeSet<&str> {
        let conditional =
            self.exemptions.iter().filter(|exemption| exemption.verdict == Verdict::Conditional);
        conditional.map(|exemption| exemption.reason.as_str()).collect()
    }

    pub(crate) fn place(&self, name: &str) -> Option<usize> {
        self.places.get(name).copied()
    }
}

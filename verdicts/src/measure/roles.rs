//! What a parameter is for, as far as its layer, its name and its shape tell.

use std::collections::HashMap;

use crate::Role;
use crate::names::{grouped, layer_of};

/// A bare parameter with one of these words in its name holds rows that are looked up.
const TABLES: [&str; 16] = [
    "codebook",
    "emb",
    "embed",
    "embedding",
    "embeddings",
    "embeds",
    "pe",
    "pos",
    "position",
    "positional",
    "positions",
    "table",
    "token",
    "tokens",
    "wpe",
    "wte",
];
/// Unless it also has one of these.
const LAYERS: [&str; 5] = ["expert", "experts", "mixer", "proj", "projection"];

/// One parameter of a module.
#[derive(Clone, Copy, Debug)]
pub struct Field<'a> {
    /// The dotted name.
    pub name: &'a str,
    /// The size of each axis.
    pub shape: &'a [usize],
    /// What has it.
    pub owner: Owner,
}

/// A kind of layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Owner {
    /// Its `weight` has rows that are looked up.
    Embedding,
    /// Its matrix meets the input along this axis.
    Linear {
        /// 0 or 1.
        input_axis: usize,
    },
    /// Its filters meet the input's channels along this axis.
    Convolution {
        /// 1, or 0 if it is transposed.
        input_axis: usize,
    },
    /// Any other.
    Unknown,
}

/// The role of each of the `fields`, by its name.
pub fn of<'a>(fields: &[Field<'a>]) -> HashMap<&'a str, Role> {
    let mut roles = HashMap::new();
    for (_, layer) in grouped(fields, |param| owner_path(param.name)) {
        for param in &layer {
            roles.insert(param.name, role_in(&layer, param));
        }
    }
    roles
}

/// Whether it belongs to one of the experts of a mixture, which a batch may pass over.
pub(super) fn is_expert(name: &str) -> bool {
    name.contains("expert")
}

/// The parameters of one *kind* differ only in the numbers in their names, as the weights of all experts do.
pub(super) fn kind_of(name: &str) -> String {
    name.replace(|letter: char| letter.is_ascii_digit(), "")
}

fn owner_path(name: &str) -> &str {
    if name.contains('.') { layer_of(name) } else { "" }
}

fn field<'a>(param: &Field<'a>) -> &'a str {
    param.name.rsplit('.').find(|segment| segment.parse::<usize>().is_err()).unwrap_or_default()
}

/// `layer` has the parameters of the same struct.
fn role_in(layer: &[&Field<'_>], param: &Field<'_>) -> Role {
    let role = role_alone(param);
    if role != Role::Other || param.shape.len() != 2 {
        return role;
    }
    let is_stack = |other: &&Field<'_>| matches!(role_alone(other), Role::Stack { axis } if other.shape[axis] == param.shape[0]);
    if layer.iter().any(is_stack) {
        // The biases of stacked experts.
        return Role::Stack { axis: 0 };
    }
    let bias = layer.iter().find(|other| field(other) == "bias" && field(param) == "weight");
    match bias.map(|bias| [0, 1].map(|axis| bias.shape == [param.shape[axis]])) {
        Some([true, false]) => Role::Layer { input_axis: 1 },
        Some([false, true]) => Role::Layer { input_axis: 0 },
        _ => Role::Other,
    }
}

fn role_alone(param: &Field<'_>) -> Role {
    let (owner, field, shape) = (param.owner, field(param), param.shape);
    let is_table = if field == "weight" {
        owner == Owner::Embedding
    } else {
        let has_one_of = |words: &[&str]| field.split('_').any(|word| words.contains(&word));
        has_one_of(&TABLES) && !has_one_of(&LAYERS)
    };
    let is_kernel_side = |side: &usize| [1, 3, 5].contains(side) && *side < shape[0].min(shape[1]);
    match (owner, shape.len()) {
        _ if is_table => Role::Table,
        (_, 0 | 1) => Role::Other,
        (Owner::Linear { input_axis }, 2) => Role::Layer { input_axis },
        (_, 2) => Role::Other,
        (Owner::Convolution { input_axis }, _) => Role::Layer { input_axis },
        _ if shape[2..].iter().all(is_kernel_side) => Role::Layer { input_axis: 1 },
        _ if shape[0] > 1 => Role::Stack { axis: 0 },
        _ => Role::Other,
    }
}

//! What each tensor of a Burn module is for, as far as its struct, its name and its shape tell.

use std::collections::HashMap;

use burn::module::Module;
use gradzoo_ops::params::{self, ParamInfo};
use gradzoo_verdicts::names::{grouped, layer_of};
use gradzoo_verdicts::{Factor, Param, Role};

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
/// How the name of an adapter's factor ends: ours, which is `[rank, in]`, and Burn's.
const DOWN: [&str; 2] = ["lora_A.weight", "lora.a"];
const UP: [&str; 2] = ["lora_B.weight", "lora.b"];

/// Every float tensor of `model`, in field order.
pub(crate) fn inventory<M: Module>(model: &M) -> Vec<Param> {
    let (buffers, layout) = (params::buffer_names(model), params::layout(model));
    let mut roles = HashMap::new();
    for (_, layer) in grouped(&layout, |param| owner_path(&param.name)) {
        for param in &layer {
            roles.insert(param.name.as_str(), role_in(&layer, param));
        }
    }
    let with_role = |param: &ParamInfo| {
        let base = param.reparameterizes.as_ref().and_then(|weight| roles.get(weight.as_str()));
        let factor = factor_of(&param.name);
        let role = match base {
            _ if buffers.contains(&param.name) => Role::Buffer,
            Some(Role::Table) => Role::Table,
            Some(_) if param.name.ends_with(DOWN[0]) => Role::Layer { input_axis: 1 },
            Some(_) => Role::Other,
            None => roles[param.name.as_str()],
        };
        Param { name: param.name.clone(), shape: param.shape.clone(), role, factor }
    };
    layout.iter().map(with_role).collect()
}

fn factor_of(name: &str) -> Option<Factor> {
    let ends_in = |endings: [&str; 2]| endings.iter().any(|ending| name.ends_with(ending));
    if ends_in(DOWN) {
        Some(Factor::Down)
    } else if ends_in(UP) {
        Some(Factor::Up)
    } else {
        None
    }
}

/// Whether it belongs to one of the experts of a mixture, which a batch may pass over.
pub(crate) fn is_expert(name: &str) -> bool {
    name.contains("expert")
}

/// The parameters of one *kind* differ only in the numbers in their names, as the weights of all experts do.
pub(crate) fn kind_of(name: &str) -> String {
    name.replace(|letter: char| letter.is_ascii_digit(), "")
}

fn owner_path(name: &str) -> &str {
    if name.contains('.') { layer_of(name) } else { "" }
}

fn field(param: &ParamInfo) -> &str {
    param.name.rsplit('.').find(|segment| segment.parse::<usize>().is_err()).unwrap_or_default()
}

/// `layer` has the parameters of the same struct.
fn role_in(layer: &[&ParamInfo], param: &ParamInfo) -> Role {
    let role = role_alone(param);
    if role != Role::Other || param.shape.len() != 2 {
        return role;
    }
    let is_stack = |other: &&ParamInfo| matches!(role_alone(other), Role::Stack { axis } if other.shape[axis] == param.shape[0]);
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

fn role_alone(param: &ParamInfo) -> Role {
    let (owner, field, shape) = (param.owner.as_str(), field(param), &param.shape);
    let is_table = if field == "weight" {
        owner.ends_with("Embedding")
    } else {
        let has_one_of = |words: &[&str]| field.split('_').any(|word| words.contains(&word));
        has_one_of(&TABLES) && !has_one_of(&LAYERS)
    };
    let is_kernel_side = |side: &usize| [1, 3, 5].contains(side) && *side < shape[0].min(shape[1]);
    match shape.len() {
        _ if is_table => Role::Table,
        0 | 1 => Role::Other,
        2 if owner == "Linear" => Role::Layer { input_axis: 0 },
        2 if owner == "Dense" => Role::Layer { input_axis: 1 },
        2 => Role::Other,
        _ if owner.starts_with("ConvTranspose") => Role::Layer { input_axis: 0 },
        _ if owner.contains("Conv") || shape[2..].iter().all(is_kernel_side) => Role::Layer { input_axis: 1 },
        _ if shape[0] > 1 => Role::Stack { axis: 0 },
        _ => Role::Other,
    }
}

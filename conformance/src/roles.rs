//! What each tensor of a Burn module is for, as far as its struct, its name and its shape tell.

use burn::module::Module;
use gradzoo_ops::params::{self, ParamInfo};
use gradzoo_verdicts::measure::roles::{self, Field, Owner};
use gradzoo_verdicts::{Factor, Param, Role};

/// How the name of an adapter's factor ends: ours, which is `[rank, in]`, and Burn's.
const DOWN: [&str; 2] = ["lora_A.weight", "lora.a"];
const UP: [&str; 2] = ["lora_B.weight", "lora.b"];

/// Every float tensor of `model`, in field order.
pub(crate) fn inventory<M: Module>(model: &M) -> Vec<Param> {
    let (buffers, layout) = (params::buffer_names(model), params::layout(model));
    let fields = layout.iter().map(|param| Field {
        name: &param.name,
        shape: &param.shape,
        owner: owner_of(&param.owner),
    });
    let roles = roles::of(&Vec::from_iter(fields));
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

/// From the name of the struct.
fn owner_of(name: &str) -> Owner {
    match name {
        "Linear" => Owner::Linear { input_axis: 0 },
        "Dense" => Owner::Linear { input_axis: 1 },
        _ if name.ends_with("Embedding") => Owner::Embedding,
        _ if name.starts_with("ConvTranspose") => Owner::Convolution { input_axis: 0 },
        _ if name.contains("Conv") => Owner::Convolution { input_axis: 1 },
        _ => Owner::Unknown,
    }
}

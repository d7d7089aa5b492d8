//! The float tensors of any module, by name.
//!
//! A name is the dotted path of fields, such as `down_blocks.0.resnets.0.conv1.weight`. The lists include
//! running statistics, which Burn visits like parameters; [`buffer_names`] tells them apart.

mod copy;
mod flags;
mod path;
mod reads;

use std::convert::identity;

use burn::module::{Module, ModuleMapper, ModuleVisitor, Param, ParamId};
use burn::tensor::{DType, Tensor};

pub use copy::{buffer_names, independent_copy, replica, training_copy};
pub use flags::{FlagInfo, freeze_statistics, set_flags, statistics_flags, without_random_layers};
pub use path::{BESIDE_WEIGHT, ModulePath};
pub use reads::reads;

use crate::AnyTensor;

/// What is known of a parameter without initialising it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ParamInfo {
    /// The dotted name.
    pub name: String,
    /// Burn's id, which clones of a parameter share.
    pub id: ParamId,
    /// The size of each dimension. A lazy `Linear` with `LinearLayout::Col` gives that of its file, `[out, in]`.
    pub shape: Vec<usize>,
    /// The name of the struct that has it as a field, such as `Linear`.
    pub owner: String,
    /// The name of the weight whose reparameterization it belongs to, if any.
    pub reparameterizes: Option<String>,
}

/// Lists the parameters in field order. Lazy ones stay unallocated.
pub fn layout<M: Module>(module: &M) -> Vec<ParamInfo> {
    let mut lister = Lister { path: ModulePath::default(), found: Vec::new() };
    module.visit(&mut lister);
    lister.found
}

/// The stored values in field order, without the effect of any adapter.
pub fn values<M: Module>(module: &M) -> Vec<(String, AnyTensor)> {
    let mut reader = Reader { path: ModulePath::default(), found: Vec::new() };
    module.visit(&mut reader);
    reader.found
}

/// Replaces each value for which `replace` returns one. Ids and adapters stay.
///
/// Clones of a module share their running statistics, so a replaced statistic changes in all of them.
pub fn map<M: Module>(module: M, mut replace: impl FnMut(&str, &AnyTensor) -> Option<AnyTensor>) -> M {
    edit(module, Edit::Replace(&mut replace))
}

/// Gives every value this float type. Lazy ones are drawn one at a time, so they never all exist in another.
pub fn cast<M: Module>(module: M, dtype: DType) -> M {
    map(module, |_, value| {
        (value.dtype() != dtype).then(|| value.without_autodiff().cast(dtype).in_place_of(value))
    })
}

/// Overwrites each parameter for which `value` returns one, without initialising what it replaces.
pub fn load<M: Module>(module: M, mut value: impl FnMut(&str) -> Option<AnyTensor>) -> M {
    edit(module, Edit::Load(&mut value))
}

/// Makes the parameters that `trainable` accepts trainable, and freezes the others.
///
/// Unlike Burn's `set_require_grad`, it never reaches a clone of a module that is still lazy.
pub fn set_trainable<M: Module>(module: M, mut trainable: impl FnMut(&str) -> bool) -> M {
    edit(module, Edit::Train(&mut trainable))
}

/// Initialises every parameter, and has it saved and loaded in the layout that it has in memory.
///
/// A `Linear` with `LinearLayout::Col` saves its weight transposed, and once it is initialised burn-store refuses
/// that shape. Ids, trainability, adapters and running statistics stay.
pub fn without_layout_mappers<M: Module>(module: M) -> M {
    edit(module, Edit::KeepLayout)
}

struct Lister {
    path: ModulePath,
    found: Vec<ParamInfo>,
}

impl ModuleVisitor for Lister {
    path::follow_path!();

    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        self.found.push(ParamInfo {
            name: self.path.name(),
            id: param.id,
            shape: param.lazy_shape().as_slice().to_vec(),
            owner: self.path.owner().to_owned(),
            reparameterizes: self.path.reparameterized_weight(),
        });
    }
}

struct Reader {
    path: ModulePath,
    found: Vec<(String, AnyTensor)>,
}

impl ModuleVisitor for Reader {
    path::follow_path!();

    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        self.found.push((self.path.name(), param.base().into()));
    }
}

/// One mapper serves every edit, since each mapper type compiles anew for every module type.
enum Edit<'a> {
    Replace(&'a mut dyn FnMut(&str, &AnyTensor) -> Option<AnyTensor>),
    Load(&'a mut dyn FnMut(&str) -> Option<AnyTensor>),
    Train(&'a mut dyn FnMut(&str) -> bool),
    KeepLayout,
}

struct Editor<'a> {
    path: ModulePath,
    edit: Edit<'a>,
}

fn edit<M: Module>(module: M, edit: Edit<'_>) -> M {
    module.map(&mut Editor { path: ModulePath::default(), edit })
}

impl ModuleMapper for Editor<'_> {
    path::follow_path!();

    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let name = self.path.name();
        match &mut self.edit {
            Edit::Replace(replace) => match replace(&name, &param.base().into()) {
                Some(value) => param.map(|_| value.into_ranked()),
                None => param,
            },
            Edit::Load(value) => match value(&name) {
                Some(value) => {
                    let (id, value) = (param.id, value.constant_on(&param.lazy_device()));
                    param.transform_for_load(value.into_ranked(), id)
                }
                None => param,
            },
            Edit::Train(trainable) => param
                .map(|value| AnyTensor::from(value).constant().into_ranked())
                .set_require_grad(trainable(&name)),
            // A new `Param` would forget whether a value without autodiff is meant to train.
            Edit::KeepLayout => param.map(identity).load_mapper(identity).save_mapper(identity),
        }
    }
}

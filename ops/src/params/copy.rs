//! Copies of a module that share its storage but none of its state.

use std::collections::{BTreeSet, HashMap};

use burn::module::{Flag, Module, ModuleMapper, ModuleVisitor, Param};
use burn::tensor::{Device, Tensor};

use super::{map, set_trainable, values};
use crate::{AnyTensor, devices};

/// A copy with its own running statistics, whose tensors are `convert` of the original's.
///
/// A plain clone shares the statistics, and `valid().train()` drops Burn's checkpointing strategy.
pub fn independent_copy<M: Module>(module: &M, convert: impl FnMut(&AnyTensor) -> AnyTensor) -> M {
    // `valid` also commits the statistics that the last forward pass left pending.
    refill(module.valid(), module, convert)
}

/// An independent copy whose parameters are constants, and whose `Tensor` fields keep their place in the graph.
///
/// A field without autodiff gets it, but not Burn's checkpointing strategy, so it is of no use under that strategy.
pub fn training_copy<M: Module>(module: &M) -> M {
    refill(set_trainable(module.clone(), |_| false).train(), module, AnyTensor::constant)
}

/// Gives `copy` the flags of `module`, and `convert` of its tensors.
fn refill<M: Module>(copy: M, module: &M, mut convert: impl FnMut(&AnyTensor) -> AnyTensor) -> M {
    let mut state = State::default();
    module.visit(&mut state);
    copy.map(&mut Restore {
        tensors: state.tensors.iter().map(&mut convert).collect::<Vec<_>>().into_iter(),
        flags: state.flags.into_iter(),
    })
}

/// An independent copy on `device`, with that device's autodiff settings, that another thread can train.
///
/// Its trainable parameters are new leaves, since threads that share a leaf share a graph and can deadlock.
/// On the module's own device no storage is copied.
pub fn replica<M: Module>(module: &M, device: &Device) -> M {
    let copy = independent_copy(module, |tensor| tensor.constant_on(device).into_leaf(tensor.is_trainable()));
    if copy.devices().iter().all(|found| found == device) {
        copy
    } else {
        // Integer parameters and constant tensors are still on the old device.
        devices::moving(|| copy.fork(device))
    }
}

/// The names of the running statistics, such as batch norm's.
pub fn buffer_names<M: Module>(module: &M) -> BTreeSet<String> {
    // They look like frozen parameters, except that they refuse to become trainable.
    let mut leaves = HashMap::new();
    let probe = map(module.valid(), |_, tensor| {
        let leaf = || tensor.constant_on(&tensor.device().autodiff()).into_leaf(true);
        Some(leaves.entry((tensor.shape(), tensor.dtype())).or_insert_with(leaf).clone())
    });
    values(&probe).into_iter().filter(|(_, tensor)| !tensor.is_trainable()).map(|(name, _)| name).collect()
}

#[derive(Default)]
struct State {
    tensors: Vec<AnyTensor>,
    flags: Vec<Param<Flag>>,
}

impl ModuleVisitor for State {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        self.tensors.push(param.base().into());
    }

    fn visit_flag(&mut self, flag: &Param<Flag>) {
        self.flags.push(flag.clone());
    }
}

struct Restore {
    tensors: std::vec::IntoIter<AnyTensor>,
    flags: std::vec::IntoIter<Param<Flag>>,
}

impl ModuleMapper for Restore {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        param.map(|own| self.tensors.next().map_or(own, AnyTensor::into_ranked))
    }

    fn map_flag(&mut self, flag: Param<Flag>) -> Param<Flag> {
        self.flags.next().unwrap_or(flag)
    }
}

//! The switches by which Burn's layers act differently in training.

use std::collections::HashMap;

use burn::module::{Flag, Module, ModuleMapper, ModuleVisitor, Param};
use burn::tensor::Tensor;

use super::buffer_names;
use super::path::{ModulePath, follow_path};

/// A `Param<Flag>`, such as that of `Dropout` or `BatchNorm`, and the tensors beside it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct FlagInfo {
    /// The dotted name of the flag.
    pub name: String,
    /// Whether it is on.
    pub enabled: bool,
    /// The names of the parameters in the same struct.
    pub weights: Vec<String>,
    /// The names of the running statistics in the same struct.
    pub statistics: Vec<String>,
}

/// The flags that decide whether running statistics are updated, as batch norm's does.
pub fn statistics_flags<M: Module>(module: &M) -> Vec<FlagInfo> {
    flags(module).into_iter().filter(|flag| !flag.statistics.is_empty()).collect()
}

/// Sets each flag for whose name `enabled` returns a value.
pub fn set_flags<M: Module>(module: M, mut enabled: impl FnMut(&str) -> Option<bool>) -> M {
    module.map(&mut Setter { path: ModulePath::default(), enabled: &mut enabled })
}

/// Stops every layer from updating its running statistics. Batch norm then normalises with them, as in inference.
pub fn freeze_statistics<M: Module>(module: M) -> M {
    let norms = statistics_flags(&module);
    switch_off(module, &norms)
}

/// Switches off `Dropout`, `GaussianNoise`, `RRelu` and any other flag without running statistics beside it.
pub fn without_random_layers<M: Module>(module: M) -> M {
    let random: Vec<_> = flags(&module).into_iter().filter(|flag| flag.statistics.is_empty()).collect();
    switch_off(module, &random)
}

fn switch_off<M: Module>(module: M, flags: &[FlagInfo]) -> M {
    let values: HashMap<&str, bool> = flags.iter().map(|flag| (flag.name.as_str(), false)).collect();
    set_flags(module, |name| values.get(name).copied())
}

fn flags<M: Module>(module: &M) -> Vec<FlagInfo> {
    let mut lister = Lister::default();
    module.visit(&mut lister);
    let has_tensors = lister.flags.iter().any(|(name, _)| lister.tensors.contains_key(owner(name)));
    let buffers = if has_tensors { buffer_names(module) } else { Default::default() };

    let describe = |(name, enabled): (String, bool)| {
        let tensors = lister.tensors.get(owner(&name)).cloned().unwrap_or_default();
        let (statistics, weights) = tensors.into_iter().partition(|tensor| buffers.contains(tensor));
        FlagInfo { name, enabled, weights, statistics }
    };
    lister.flags.into_iter().map(describe).collect()
}

fn owner(name: &str) -> &str {
    name.rsplit_once('.').map_or("", |(owner, _)| owner)
}

#[derive(Default)]
struct Lister {
    path: ModulePath,
    flags: Vec<(String, bool)>,
    /// The names of the float tensors, by that of their owner.
    tensors: HashMap<String, Vec<String>>,
}

impl ModuleVisitor for Lister {
    follow_path!();

    fn visit_float<const D: usize>(&mut self, _: &Param<Tensor<D>>) {
        let name = self.path.name();
        self.tensors.entry(owner(&name).to_owned()).or_default().push(name);
    }

    fn visit_flag(&mut self, flag: &Param<Flag>) {
        self.flags.push((self.path.name(), flag.is_enabled()));
    }
}

struct Setter<'a> {
    path: ModulePath,
    enabled: &'a mut dyn FnMut(&str) -> Option<bool>,
}

impl ModuleMapper for Setter<'_> {
    follow_path!();

    fn map_flag(&mut self, flag: Param<Flag>) -> Param<Flag> {
        match (self.enabled)(&self.path.name()) {
            Some(enabled) => flag.with_value(enabled),
            None => flag,
        }
    }
}

//! An adapter's scale, in a form that a walk through the model can read, and its dropout.

use std::sync::Arc;

use burn::module::{
    Content, Devices, Module, ModuleDisplay, ModuleDisplayDefault, ModuleMapper, ModuleVisitor,
};
use burn::tensor::Device;

use crate::dropout::Dropout;

const CONTAINER: &str = "LoraScale";

/// Burn shows a visitor an adapter's tensors and nothing else of it. So this shows itself as an empty module, whose
/// name is its value. As a tensor it would be a parameter in every list and file.
#[derive(Clone, Debug)]
pub(crate) struct Scale {
    pub(crate) value: f64,
    name: Arc<str>,
    pub(crate) dropout: Option<Dropout>,
}

impl Scale {
    pub(crate) fn new(value: f64) -> Self {
        Self { value, name: value.to_string().into(), dropout: None }
    }

    /// The value, if a visitor has just entered one.
    pub(crate) fn entered(name: &str, container: &str) -> Option<f64> {
        (container == CONTAINER).then(|| name.parse().ok()).flatten()
    }
}

impl Module for Scale {
    fn visit<V: ModuleVisitor>(&self, visitor: &mut V) {
        visitor.enter_module(&self.name, CONTAINER);
        visitor.exit_module(&self.name, CONTAINER);
    }

    fn map<M: ModuleMapper>(self, _: &mut M) -> Self {
        Self { dropout: Dropout::deal().or(self.dropout), ..self }
    }

    fn collect_devices(&self, devices: Devices) -> Devices {
        devices
    }

    fn fork(self, _: &Device) -> Self {
        self
    }

    fn to_device(self, _: &Device) -> Self {
        self
    }

    fn train(self) -> Self {
        self
    }

    fn valid(&self) -> Self {
        Self { dropout: None, ..self.clone() }
    }

    fn materialize(self) -> Self {
        self
    }
}

impl ModuleDisplayDefault for Scale {
    fn content(&self, content: Content) -> Option<Content> {
        content.add_formatted(&self.value).optional()
    }
}

impl ModuleDisplay for Scale {}

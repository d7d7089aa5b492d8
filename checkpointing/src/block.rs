//! The wrapper by which a model marks its blocks.

use std::fmt;

use burn::module::{
    Content, Devices, Module, ModuleDisplay, ModuleDisplayDefault, ModuleMapper, ModuleVisitor,
};
use burn::tensor::Device;
use gradzoo_ops::{AnyTensor, params, reseeded};

use crate::call::through;
use crate::invocation::Invocation;
use crate::switch::{self, Hooks, Kind};
use crate::tensors::{Tensors, floats};

/// Marks a part of a model, so that it can be recomputed or observed from outside.
///
/// It is invisible in parameter names, records and weight files. Until something is switched on, a call just
/// runs the block.
#[derive(Clone)]
pub struct Block<M> {
    inner: M,
    kind: Kind,
    hooks: Hooks,
}

impl<M: Module + 'static> Block<M> {
    /// Marks a block that may draw from Burn's generator, as `Dropout` does.
    ///
    /// In training every call runs in a [seeded region](gradzoo_ops::seeded), with checkpointing on or off.
    /// That is how the replay draws the same masks, and it means that threads take turns in such blocks.
    ///
    /// Another thread may still draw outside a region. So a checkpointed call that drew is rehearsed once, keeps its
    /// activations if it does not repeat, and has its replay checked against the first pass.
    pub fn new(inner: M) -> Self {
        Self { inner, kind: Kind::Random, hooks: Hooks::default() }
    }

    /// Marks a block that draws nothing from Burn's generator, so that threads can run it side by side.
    ///
    /// Its replay is not checked: if it does draw, the gradient is that of another mask.
    pub fn deterministic(inner: M) -> Self {
        Self { kind: Kind::Deterministic, ..Self::new(inner) }
    }

    /// Marks a place whose output can be [observed](crate::observe), but which is never recomputed itself.
    pub fn probe(inner: M) -> Self {
        Self { kind: Kind::Probe, ..Self::new(inner) }
    }

    /// The module inside. Calling it directly bypasses the block.
    pub fn inner(&self) -> &M {
        &self.inner
    }

    /// Runs `forward` on the module and `input`.
    ///
    /// `forward` is a plain function and not a closure with captures: a captured tensor would lose its
    /// gradient in the replay. Everything that it needs goes in `input`.
    ///
    /// ```compile_fail
    /// # use burn::{nn::LinearConfig, prelude::*};
    /// # let device = Device::flex().autodiff();
    /// let block = gradzoo_checkpointing::Block::new(LinearConfig::new(2, 2).init(&device));
    /// let x = Tensor::<2>::ones([1, 2], &device);
    /// let skip = x.clone();
    /// block.call(x, |linear, x| linear.forward(x) + skip.clone());
    /// ```
    pub fn call<I: Tensors, O: Tensors>(&self, input: I, forward: fn(&M, I) -> O) -> O {
        let device = (self.kind == Kind::Random).then(|| self.training_device(&input)).flatten();
        let call = |seed| {
            let observer = self.hooks.observer.clone();
            let invocation = Invocation { module: &self.inner, input, forward, observer, seed };
            match &self.hooks.checkpoint {
                Some(checkpoint) => through(checkpoint.as_ref(), invocation),
                None => invocation.run(),
            }
        };
        match device {
            Some(device) => reseeded(&device, |seed| call(Some(seed))),
            None => call(None),
        }
    }

    fn training_device<I: Tensors>(&self, input: &I) -> Option<Device> {
        let training = |tensor: AnyTensor| Some(tensor.device()).filter(Device::is_autodiff);
        let parameters = || params::values(&self.inner).into_iter().find_map(|(_, value)| training(value));
        floats(input).into_iter().find_map(training).or_else(parameters)
    }

    fn with(self, change: impl FnOnce(M) -> M) -> Self {
        Self { inner: change(self.inner), ..self }
    }
}

impl<M: Module + 'static> Module for Block<M> {
    fn visit<V: ModuleVisitor>(&self, visitor: &mut V) {
        self.inner.visit(visitor);
    }

    fn map<P: ModuleMapper>(mut self, mapper: &mut P) -> Self {
        switch::announce(mapper, self.kind, &mut self.hooks);
        self.with(|inner| inner.map(mapper))
    }

    fn collect_devices(&self, devices: Devices) -> Devices {
        self.inner.collect_devices(devices)
    }

    fn fork(self, device: &Device) -> Self {
        self.with(|inner| inner.fork(device))
    }

    fn to_device(self, device: &Device) -> Self {
        self.with(|inner| inner.to_device(device))
    }

    fn train(self) -> Self {
        self.with(M::train)
    }

    fn valid(&self) -> Self {
        Self { inner: self.inner.valid(), kind: self.kind, hooks: self.hooks.clone() }
    }

    fn materialize(self) -> Self {
        self.with(M::materialize)
    }
}

impl<M: fmt::Debug> fmt::Debug for Block<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.inner.fmt(f)
    }
}

impl<M: ModuleDisplay> ModuleDisplayDefault for Block<M> {
    fn content(&self, content: Content) -> Option<Content> {
        content.add_single(&self.inner).optional()
    }
}

impl<M: ModuleDisplay> ModuleDisplay for Block<M> {}

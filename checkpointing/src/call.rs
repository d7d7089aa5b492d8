//! One call of a block, and the place where a checkpoint takes it over.

use std::any::Any;

use burn::module::Module;
use gradzoo_ops::AnyTensor;

use crate::block::Observer;
use crate::recompute::recompute;
use crate::sightings;
use crate::snapshot::with_constants;
use crate::tensors::{Tensors, floats};

/// Decides how the calls of a block are run. [`Recompute`] is the sound one; tests plug in others.
pub trait Checkpoint: Send + Sync {
    /// Completes `call` by one of its methods.
    fn run(&self, call: Call<'_>) -> Output;
}

/// Recomputes every call in the backward pass.
#[derive(Clone, Copy, Debug, Default)]
pub struct Recompute;

impl Checkpoint for Recompute {
    fn run(&self, call: Call<'_>) -> Output {
        call.recompute()
    }
}

/// A call of a block that has not run yet.
pub struct Call<'a>(Box<dyn Pending + 'a>);

/// What a [`Call`] returned.
pub struct Output(Box<dyn Any>);

impl Call<'_> {
    /// Whether a gradient can flow back into one of the inputs.
    pub fn has_tracked_input(&self) -> bool {
        self.0.inputs().iter().any(AnyTensor::is_tracked)
    }

    /// Runs the block now without keeping its activations, and again in the backward pass.
    pub fn recompute(self) -> Output {
        self.0.recompute()
    }

    /// Runs the block as if it were not marked.
    pub fn run(self) -> Output {
        self.0.run()
    }

    /// Runs the block in training mode but outside the graph: nothing in it or before it gets a gradient.
    pub fn run_detached(self) -> Output {
        self.0.run_detached()
    }
}

/// An [`Invocation`] without its types.
trait Pending {
    fn inputs(&self) -> Vec<AnyTensor>;
    fn recompute(self: Box<Self>) -> Output;
    fn run(self: Box<Self>) -> Output;
    fn run_detached(self: Box<Self>) -> Output;
}

pub(crate) struct Invocation<'a, M, I, O> {
    pub(crate) module: &'a M,
    pub(crate) input: I,
    pub(crate) forward: fn(&M, I) -> O,
    pub(crate) observer: Option<Observer>,
    /// The seed of the region that the call runs in, if the block may draw from Burn's generator.
    pub(crate) seed: Option<u64>,
}

impl<M: Module + 'static, I: Tensors, O: Tensors> Invocation<'_, M, I, O> {
    pub(crate) fn through(self, checkpoint: &dyn Checkpoint) -> O {
        let Output(output) = checkpoint.run(Call(Box::new(self)));
        *output.downcast().expect("a checkpoint returns the output of the call that it was given")
    }

    pub(crate) fn run(self) -> O {
        let output = (self.forward)(self.module, self.input);
        if let Some(observer) = &self.observer {
            sightings::report(observer, floats(&output));
        }
        output
    }

    fn run_detached(&self) -> O {
        self.run_on_constants(self.input.clone().map_floats(&mut |tensor| tensor.constant()))
    }

    /// Runs on `input` with constants for parameters. The running statistics are the real ones and are updated.
    pub(crate) fn run_on_constants(&self, input: I) -> O {
        let module = with_constants(self.module);
        let observer = self.observer.clone();
        Invocation { module: &module, input, forward: self.forward, observer, seed: self.seed }.run()
    }
}

impl<M: Module + 'static, I: Tensors, O: Tensors> Pending for Invocation<'_, M, I, O> {
    fn inputs(&self) -> Vec<AnyTensor> {
        floats(&self.input)
    }

    fn recompute(self: Box<Self>) -> Output {
        Output(Box::new(recompute(*self)))
    }

    fn run(self: Box<Self>) -> Output {
        Output(Box::new(Invocation::run(*self)))
    }

    fn run_detached(self: Box<Self>) -> Output {
        Output(Box::new(Invocation::run_detached(&self)))
    }
}

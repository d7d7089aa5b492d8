//! One call of a block, and the place where a checkpoint takes it over.

use std::any::Any;

use burn::module::Module;
use gradzoo_ops::AnyTensor;

use crate::invocation::Invocation;
use crate::recompute::recompute;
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

pub(crate) fn through<M: Module + 'static, I: Tensors, O: Tensors>(
    checkpoint: &dyn Checkpoint,
    invocation: Invocation<'_, M, I, O>,
) -> O {
    let Output(output) = checkpoint.run(Call(Box::new(invocation)));
    *output.downcast().expect("a checkpoint returns the output of the call that it was given")
}

/// An [`Invocation`] without its types.
trait Pending {
    fn inputs(&self) -> Vec<AnyTensor>;
    fn recompute(self: Box<Self>) -> Output;
    fn run(self: Box<Self>) -> Output;
    fn run_detached(self: Box<Self>) -> Output;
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

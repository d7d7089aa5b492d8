//! The step of the user's own loop, as a subject hands it to the gate.

use std::marker::PhantomData;

use burn::optim::ModuleOptimizer;

type Started<'a, M, B> = Box<dyn FnMut(M, &[B], f64) -> M + 'a>;

/// The user's `start`, without the type of the step that it returns.
trait Start<M, B>: Sync {
    fn start(&self, optimizer: ModuleOptimizer) -> Started<'_, M, B>;
}

struct Starter<S, F>(S, PhantomData<fn() -> F>);

impl<M, B, S: Fn(ModuleOptimizer) -> F + Sync, F: FnMut(M, &[B], f64) -> M> Start<M, B> for Starter<S, F> {
    fn start(&self, optimizer: ModuleOptimizer) -> Started<'_, M, B> {
        Box::new(self.0(optimizer))
    }
}

/// A step that is made of Burn's own parts. [`Gate::step`](crate::Gate::step) says what it is checked for.
pub struct OwnStep<'a, M, B> {
    pub(crate) optimizer: Box<dyn Fn() -> ModuleOptimizer + Sync + 'a>,
    start: Box<dyn Start<M, B> + 'a>,
}

impl<'a, M, B> OwnStep<'a, M, B> {
    /// `start` gets a new `optimizer`, and returns the step: from the model, micro-batches and the rate to the model.
    pub fn new<F: FnMut(M, &[B], f64) -> M + 'a>(
        optimizer: impl Fn() -> ModuleOptimizer + Sync + 'a,
        start: impl Fn(ModuleOptimizer) -> F + Sync + 'a,
    ) -> Self {
        Self { optimizer: Box::new(optimizer), start: Box::new(Starter(start, PhantomData)) }
    }
}

impl<M, B> OwnStep<'_, M, B> {
    /// The step, with a new optimizer.
    pub(crate) fn start(&self) -> Started<'_, M, B> {
        self.start.start((self.optimizer)())
    }
}

impl<M, B> std::fmt::Debug for OwnStep<'_, M, B> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("OwnStep").finish_non_exhaustive()
    }
}

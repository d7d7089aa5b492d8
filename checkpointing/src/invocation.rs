//! A block's forward function, with all that it is to be called on.

use burn::module::Module;

use crate::sightings::{self, Observer};
use crate::snapshot::with_constants;
use crate::tensors::{Tensors, floats};

pub(crate) struct Invocation<'a, M, I, O> {
    pub(crate) module: &'a M,
    pub(crate) input: I,
    pub(crate) forward: fn(&M, I) -> O,
    pub(crate) observer: Option<Observer>,
    /// The seed of the region that the call runs in, if the block may draw from Burn's generator.
    pub(crate) seed: Option<u64>,
}

impl<M: Module + 'static, I: Tensors, O: Tensors> Invocation<'_, M, I, O> {
    pub(crate) fn run(self) -> O {
        let output = (self.forward)(self.module, self.input);
        if let Some(observer) = &self.observer {
            sightings::report(observer, floats(&output));
        }
        output
    }

    pub(crate) fn run_detached(&self) -> O {
        self.run_on_constants(self.input.clone().map_floats(&mut |tensor| tensor.constant()))
    }

    /// Runs on `input` with constants for parameters. The running statistics are the real ones and are updated.
    pub(crate) fn run_on_constants(&self, input: I) -> O {
        let module = with_constants(self.module);
        let observer = self.observer.clone();
        Invocation { module: &module, input, forward: self.forward, observer, seed: self.seed }.run()
    }
}

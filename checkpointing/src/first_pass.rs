//! The run of a block in the forward pass, which keeps no activations and learns what the replay must know.

use burn::module::Module;
use burn::tensor::Device;
use gradzoo_ops::ancestry::Trace;
use gradzoo_ops::{AnyTensor, Draws, watched};

use crate::invocation::Invocation;
use crate::provisional;
use crate::tensors::{Tensors, floats};

pub(crate) struct FirstPass<O> {
    /// The result, as constants.
    pub(crate) output: O,
    /// For each float input, whether the outputs are known not to descend from it.
    pub(crate) ignored: Vec<bool>,
    /// Whether a tracked tensor may have got in other than as an input or a parameter.
    pub(crate) has_doubt: bool,
    pub(crate) draws: Draws,
}

/// Whether steps of the graph lead to `input`. Burn cannot skip those, whereas a leaf can simply get no gradient.
pub(crate) fn has_history(input: &AnyTensor) -> bool {
    input.is_tracked() && !input.is_trainable()
}

impl<O: Tensors> FirstPass<O> {
    /// Follows each input that has a history through the block. A doubt may be unfounded.
    pub(crate) fn traced<M: Module + 'static, I: Tensors>(
        call: &Invocation<'_, M, I, O>,
        device: &Device,
    ) -> Self {
        let mut trace = Trace::new(device);
        let input = call.input.clone().map_floats(&mut |tensor| {
            if has_history(&tensor) { trace.stand_in(&tensor) } else { tensor.constant() }
        });
        let (mut pass, outputs) = Self::run(call, input, device);

        let ancestry = trace.finish(outputs);
        let mut reached = ancestry.reached.into_iter();
        for (ignored, input) in pass.ignored.iter_mut().zip(floats(&call.input)) {
            *ignored = has_history(&input) && reached.next() == Some(false);
        }
        pass.has_doubt |= ancestry.may_have_others;
        pass
    }

    /// Runs on nothing but constants, so a tracked output proves that a tracked tensor got in by another way.
    pub(crate) fn plain<M: Module + 'static, I: Tensors>(
        call: &Invocation<'_, M, I, O>,
        device: &Device,
    ) -> Self {
        let input = call.input.clone().map_floats(&mut |tensor| tensor.constant());
        let (mut pass, outputs) = Self::run(call, input, device);
        pass.has_doubt |= outputs.iter().any(AnyTensor::is_tracked);
        pass
    }

    /// It also returns the float outputs as the block left them.
    fn run<M: Module + 'static, I: Tensors>(
        call: &Invocation<'_, M, I, O>,
        input: I,
        device: &Device,
    ) -> (Self, Vec<AnyTensor>) {
        let ignored = vec![false; floats(&input).len()];
        let is_outermost = !provisional::is_running();
        let work = || provisional::run(|| call.run_on_constants(input));
        let ((output, has_doubt), draws) = match call.seed {
            Some(seed) if is_outermost => watched(seed, device, work),
            _ => (work(), Draws::default()),
        };
        let outputs = floats(&output);
        let output = output.map_floats(&mut |tensor| tensor.constant());
        (Self { output, ignored, has_doubt, draws }, outputs)
    }
}

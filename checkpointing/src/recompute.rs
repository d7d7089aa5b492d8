//! The checkpoint itself: a first pass without a graph, and a replay with one.
//!
//! The block's trainable parameters are parents of its output, beside its inputs. So the output is in the
//! graph even when no input needs a gradient, which is where a reentrant checkpoint loses whole blocks.

use burn::module::Module;
use gradzoo_ops::{AnyTensor, custom_vjp, params, seeded};

use crate::call::Invocation;
use crate::tensors::{Tensors, floats};

pub(crate) fn recompute<M: Module + 'static, I: Tensors, O: Tensors>(call: Invocation<'_, M, I, O>) -> O {
    let parents = sources(call.module, &call.input);
    let Some(device) = parents.iter().find(|parent| parent.is_tracked()).map(AnyTensor::device) else {
        return call.run();
    };

    // The replay gets running statistics of its own, as they are now, so that the real ones update once.
    let saved = params::independent_copy(call.module, AnyTensor::constant);
    let output = call.run_detached();
    let outputs = floats(&output);
    if outputs.iter().any(AnyTensor::is_tracked) {
        // A tracked tensor got in by another way, such as a field that is not a `Param`. A replay would
        // lose its gradient or deadlock on the graph's lock, so this call keeps its activations.
        restore_statistics(call.module, &saved);
        return match call.seed {
            Some(seed) => seeded(seed, &device, || call.run()),
            None => call.run(),
        };
    }

    let tracked: Vec<bool> = parents.iter().map(AnyTensor::is_tracked).collect();
    let Invocation { input, forward, observer, seed, .. } = call;
    let input = input.map_floats(&mut |tensor| tensor.constant());
    let replay = move |output_gradients| {
        // The outer graph is locked now, so the replay builds a graph of its own from new leaves.
        let mut tracked = tracked.into_iter();
        let mut leaf = |tensor: &AnyTensor| tensor.constant().into_leaf(tracked.next() == Some(true));
        let input = input.map_floats(&mut |tensor| leaf(&tensor));
        let module = params::map(saved, |_, value| Some(leaf(value)));
        let leaves = sources(&module, &input);
        let call = Invocation { module: &module, input, forward, observer, seed };
        let output = match seed {
            Some(seed) => seeded(seed, &device, || call.run()),
            None => call.run(),
        };
        let outputs = floats(&output);
        drop(output);
        pull_back(outputs, output_gradients, &leaves)
    };
    let mut attached = custom_vjp(outputs, &parents, replay).into_iter();
    output.map_floats(&mut |plain| attached.next().unwrap_or(plain))
}

/// Everything that the output may depend on: the inputs, then the parameters.
fn sources<M: Module, I: Tensors>(module: &M, input: &I) -> Vec<AnyTensor> {
    let parameters = params::values(module).into_iter().map(|(_, value)| value);
    floats(input).into_iter().chain(parameters).collect()
}

/// Carries the gradients of `outputs` back to `leaves`.
fn pull_back(
    outputs: Vec<AnyTensor>,
    gradients: Vec<Option<AnyTensor>>,
    leaves: &[AnyTensor],
) -> Vec<Option<AnyTensor>> {
    let terms = outputs.into_iter().zip(gradients).filter_map(|(output, gradient)| {
        let gradient = gradient.filter(|_| output.is_tracked())?;
        Some((output.flatten() * gradient.flatten()).sum())
    });
    // Outputs may differ in their float type.
    let Some(total) = terms.reduce(|total, term| total.clone() + term.cast(total.dtype())) else {
        return Vec::new();
    };
    let mut gradients = total.backward();
    leaves.iter().map(|leaf| leaf.take_gradient(&mut gradients)).collect()
}

/// Undoes what a pass did to the running statistics, which clones share.
fn restore_statistics<M: Module>(module: &M, saved: &M) {
    // `valid` commits the pending update, which would otherwise overwrite the restored value later.
    drop(module.valid());
    let mut saved = params::values(saved).into_iter();
    params::map(module.clone(), |_, _| saved.next().map(|(_, value)| value));
}

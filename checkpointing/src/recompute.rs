//! The checkpoint itself: a first pass that keeps nothing, and a replay in the backward pass.
//!
//! The block's trainable parameters are parents of its output, beside its inputs. So the output is in the
//! graph even when no input needs a gradient, which is where a reentrant checkpoint loses whole blocks.
//!
//! A call that cannot be replayed faithfully keeps its activations, which is always right.

use burn::module::Module;
use burn::tensor::Device;
use gradzoo_ops::{AnyTensor, custom_backward, params, seeded};

use crate::first_pass::{FirstPass, has_history};
use crate::invocation::Invocation;
use crate::replay::Replay;
use crate::snapshot::Snapshot;
use crate::tensors::{Tensors, floats};
use crate::witness::Witness;
use crate::{provisional, sightings};

pub(crate) fn recompute<M: Module + 'static, I: Tensors, O: Tensors>(call: Invocation<'_, M, I, O>) -> O {
    let inputs = floats(&call.input);
    let parameters: Vec<_> = params::values(call.module).into_iter().map(|(_, value)| value).collect();
    let Some(device) =
        inputs.iter().chain(&parameters).find(|parent| parent.is_tracked()).map(AnyTensor::device)
    else {
        return call.run();
    };

    let snapshot = Snapshot::of(call.module, &parameters, &device);
    // An observer hears of the first pass only if that is the one that counts.
    let (first, sightings) = sightings::withhold(|| first_pass(&call, &snapshot, &device));
    let Some(first) = first else {
        return keep_activations(call, &snapshot, &device);
    };

    // An ignored input is no parent, so the steps that lead to it do not run for this call's sake.
    let unless_ignored =
        |(input, &ignored): (AnyTensor, &bool)| if ignored { input.constant() } else { input };
    let parents: Vec<_> =
        inputs.into_iter().zip(&first.ignored).map(unless_ignored).chain(parameters).collect();
    let outputs = floats(&first.output);
    let replay = Replay {
        snapshot,
        input: call.input.clone().map_floats(&mut |tensor| tensor.constant()),
        forward: call.forward,
        observer: call.observer.clone(),
        seed: call.seed,
        device,
        tracked: parents.iter().map(AnyTensor::is_tracked).collect(),
    };

    // If nothing drew, the block does not draw, and no other thread can change its replay.
    let witness = first.draws.any().then(|| Witness::of(&outputs));
    if let (Some(seed), Some(witness)) = (call.seed, &witness)
        && !replay.repeats(seed, witness, first.draws)
    {
        return keep_activations(call, &replay.snapshot, &replay.device);
    }

    sightings.deliver();
    let backward = move |gradients| replay.backward(witness, gradients);
    let mut attached = custom_backward(outputs, &parents, backward).into_iter();
    first.output.map_floats(&mut |plain| attached.next().unwrap_or(plain))
}

/// None if a tracked tensor got in by another way, such as a field that is not a `Param`. A replay would lose its
/// gradient or deadlock on the graph's lock.
fn first_pass<M: Module + 'static, I: Tensors, O: Tensors>(
    call: &Invocation<'_, M, I, O>,
    snapshot: &Snapshot<M>,
    device: &Device,
) -> Option<FirstPass<O>> {
    let is_traced = floats(&call.input).iter().any(has_history);
    let first = if is_traced { FirstPass::traced(call, device) } else { FirstPass::plain(call, device) };
    if provisional::is_running() {
        if first.has_doubt {
            provisional::doubt();
        }
        return Some(first);
    }
    if !is_traced {
        return (!first.has_doubt).then_some(first);
    }
    // A trace misses a leaf from an earlier step. The replay gives it its gradient, provided that it sees the leaf.
    if !first.has_doubt && !snapshot.detaches_fields() {
        return Some(first);
    }
    snapshot.restore_statistics(call.module);
    let (plain, _) = sightings::withhold(|| FirstPass::plain(call, device));
    (!plain.has_doubt).then_some(FirstPass { ignored: first.ignored, ..plain })
}

fn keep_activations<M: Module + 'static, I: Tensors, O: Tensors>(
    call: Invocation<'_, M, I, O>,
    snapshot: &Snapshot<M>,
    device: &Device,
) -> O {
    snapshot.restore_statistics(call.module);
    match call.seed {
        Some(seed) => seeded(seed, device, || call.run()),
        None => call.run(),
    }
}

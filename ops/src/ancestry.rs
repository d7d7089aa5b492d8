//! Learning which inputs a computation's outputs descend from, without running its backward pass.
//!
//! Burn shows nobody its graph, but it does collect garbage, and a step can notice that it is dropped. After any
//! backward pass, however small, Burn frees:
//!
//! 1. in the graph of that pass, the steps that no live tensor descends from;
//! 2. every graph that has no live tensor at all.
//!
//! Graphs merge when an operation joins them. So the first rule tells which inputs reach the outputs, and the second
//! whether a tracked tensor from elsewhere has joined in.

use std::sync::{Arc, Weak};

use burn::backend::autodiff::NodeId;
use burn::tensor::{Device, Tensor};

use crate::{AnyTensor, custom_vjp};

/// Burn's collector recurses along the graph. One with more steps than this gets a stack of its own.
const STEPS_ON_ANY_STACK: u64 = 4096;
const STACK_BYTES_PER_STEP: usize = 512;

/// A graph that is built to be looked at and thrown away.
#[derive(Debug)]
pub struct Trace {
    device: Device,
    /// The leaf that holds the graph together.
    root: AnyTensor,
    inputs: Vec<Weak<()>>,
    first_step: u64,
}

/// What a [`Trace`] found.
#[derive(Debug)]
#[non_exhaustive]
pub struct Ancestry {
    /// For each stand-in, whether an output descends from it.
    pub reached: Vec<bool>,
    /// Whether a tracked tensor other than the stand-ins may have taken part.
    ///
    /// It errs to true while another thread collects garbage. It misses a leaf that has already been through a
    /// backward pass, since that belongs to no graph.
    pub may_have_others: bool,
}

impl Trace {
    /// Starts a graph on a device with autodiff.
    pub fn new(device: &Device) -> Self {
        Self {
            device: device.clone(),
            root: leaf(device),
            inputs: Vec::new(),
            first_step: NodeId::new().value,
        }
    }

    /// The values of `input` as a tracked tensor of this graph.
    pub fn stand_in(&mut self, input: &AnyTensor) -> AnyTensor {
        let (stand_in, alive) = self.marked(input.clone());
        self.inputs.push(alive);
        stand_in
    }

    /// Tells what `outputs` descend from, and frees the graph. No other tensor of it may be left.
    pub fn finish(self, outputs: Vec<AnyTensor>) -> Ancestry {
        let steps = NodeId::new().value - self.first_step;
        if steps <= STEPS_ON_ANY_STACK {
            return self.examine(outputs);
        }
        std::thread::scope(|scope| {
            let stack = (STEPS_ON_ANY_STACK + steps) as usize * STACK_BYTES_PER_STEP;
            let thread =
                std::thread::Builder::new().stack_size(stack).spawn_scoped(scope, || self.examine(outputs));
            let result = thread.expect("the system starts a thread").join();
            result.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    }

    fn examine(self, mut outputs: Vec<AnyTensor>) -> Ancestry {
        let (canary, canary_alive) = self.marked(token(&self.device));
        let Self { device, root, inputs, .. } = self;
        drop(root);
        let any_tracked = outputs.iter().any(AnyTensor::is_tracked);

        // Each trigger starts one collection in this graph. Having a step behind it, it is freed in that collection.
        let trigger = || step(token(&device), &[leaf(&device)], ());
        let first_trigger = (any_tracked && inputs.len() > 1).then(trigger);
        let last_trigger = trigger();
        outputs.extend([canary.clone(), last_trigger.clone()]);
        // This step holds the canary, which so outlasts the last collection by rule 1 and is left to rule 2.
        let descendant = step(token(&device), &outputs, canary.clone());
        drop(outputs);

        let reached = match first_trigger {
            Some(trigger) => {
                // It joins the graph by a step of its own, since Burn frees whatever descends from a trigger.
                drop(step(token(&device), &[trigger.clone(), canary], ()));
                collect(trigger);
                inputs.iter().map(is_alive).collect()
            }
            None => {
                drop(canary);
                vec![any_tracked; inputs.len()]
            }
        };
        drop(descendant);
        collect(last_trigger);

        let is_unexplained = any_tracked && !reached.contains(&true);
        Ancestry { reached, may_have_others: is_unexplained || is_alive(&canary_alive) }
    }

    /// A child of the root, and a handle that tells whether Burn still has its step.
    fn marked(&self, value: AnyTensor) -> (AnyTensor, Weak<()>) {
        let mark = Arc::new(());
        let alive = Arc::downgrade(&mark);
        (step(value, std::slice::from_ref(&self.root), mark), alive)
    }
}

fn is_alive(mark: &Weak<()>) -> bool {
    mark.strong_count() > 0
}

fn token(device: &Device) -> AnyTensor {
    Tensor::<1>::zeros([1], device).into()
}

fn leaf(device: &Device) -> AnyTensor {
    token(device).into_leaf(true)
}

/// `value` as a child of `parents`, by a step that owns `held` and passes no gradient on.
fn step(value: AnyTensor, parents: &[AnyTensor], held: impl Send + 'static) -> AnyTensor {
    let backward = move |_| {
        drop(held);
        Vec::new()
    };
    custom_vjp(vec![value], parents, backward).swap_remove(0)
}

fn collect(trigger: AnyTensor) {
    trigger.into_ranked::<1>().backward();
}

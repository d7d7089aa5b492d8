//! The run of a block in the backward pass, which must repeat the first pass.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use burn::module::Module;
use burn::tensor::Device;
use gradzoo_ops::ancestry::Trace;
use gradzoo_ops::{AnyTensor, Backflow, Draws, params, seeded, watched};

use crate::invocation::Invocation;
use crate::sightings::Observer;
use crate::snapshot::Snapshot;
use crate::tensors::{Tensors, floats};
use crate::witness::Witness;
use crate::{provisional, sightings};

/// How long a replay is tried again while another thread draws from Burn's generator.
const PATIENCE: Duration = Duration::from_secs(30);
const PAUSE: Duration = Duration::from_millis(2);
/// The attempts that even a block that takes longer than [`PATIENCE`] gets.
const FEWEST_ATTEMPTS: usize = 3;
/// How long after another thread was seen to draw it is taken to have stopped.
const QUIET: Duration = Duration::from_millis(100);

/// When a rehearsal last differed from its first pass.
struct Disturbances {
    /// In its outputs or its draws.
    suspected: Option<Instant>,
    /// In its draws. Outputs alone may differ through the block's own fault.
    seen: Option<Instant>,
}

fn last_disturbance() -> MutexGuard<'static, Disturbances> {
    static TIMES: Mutex<Disturbances> = Mutex::new(Disturbances { suspected: None, seen: None });
    TIMES.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Whether since `start` a block that draws may have kept its activations, because another thread drew too.
pub fn was_disturbed_since(start: Instant) -> bool {
    last_disturbance().seen.is_some_and(|time| time + QUIET >= start)
}

pub(crate) struct Replay<M, I, O> {
    pub(crate) snapshot: Snapshot<M>,
    /// The input, as constants.
    pub(crate) input: I,
    pub(crate) forward: fn(&M, I) -> O,
    pub(crate) observer: Option<Observer>,
    pub(crate) seed: Option<u64>,
    pub(crate) device: Device,
    /// For each float input and then each parameter, whether it needs a gradient.
    pub(crate) tracked: Vec<bool>,
}

/// The outer graph is locked during a replay, so it builds a graph of its own from new leaves.
struct Graph {
    leaves: Vec<AnyTensor>,
    outputs: Vec<AnyTensor>,
}

impl<M: Module + 'static, I: Tensors, O: Tensors> Replay<M, I, O> {
    /// Rehearses, and tells whether a first pass with these outputs and draws can be repeated.
    pub(crate) fn repeats(&self, seed: u64, witness: &Witness, draws: Draws) -> bool {
        let (agrees, draws_again) = self.rehearse(seed, witness);
        if draws_again != draws {
            last_disturbance().seen = Some(Instant::now());
        }
        if !agrees || draws_again != draws {
            last_disturbance().suspected = Some(Instant::now());
        }
        let is_quiet = last_disturbance().suspected.is_none_or(|time| time.elapsed() > QUIET);
        if !agrees || is_quiet {
            return agrees;
        }
        // Another thread is drawing, so two runs agree by a luck that the replay may lack, unless no seed matters.
        self.rehearse(!seed, witness).0
    }

    /// Replays, until the outputs are those of `witness` if there is one, and carries `gradients` to the leaves.
    pub(crate) fn backward(self, witness: Option<Witness>, gradients: Vec<Option<AnyTensor>>) -> Backflow {
        let Graph { leaves, outputs } = match witness {
            Some(witness) => self.run_until_it_agrees(&witness),
            None => self.run_seeded(),
        };
        let terms = outputs.into_iter().zip(gradients).filter_map(|(output, gradient)| {
            let gradient = gradient.filter(|_| output.is_tracked())?;
            Some((output.flatten() * gradient.flatten()).sum())
        });
        // Outputs may differ in their float type.
        match terms.reduce(|total, term| total.clone() + term.cast(total.dtype())) {
            Some(root) => Backflow::Graph { root: Box::new(root), leaves },
            None => Backflow::Gradients(Vec::new()),
        }
    }

    fn rehearse(&self, seed: u64, witness: &Witness) -> (bool, Draws) {
        let trace = Trace::new(&self.device);
        let unseen = || sightings::withhold(|| provisional::run(|| self.run()).0).0;
        let (graph, draws) = watched(seed, &self.device, unseen);
        let agrees = witness.agrees_with(&graph.outputs);
        graph.free(trace);
        (agrees, draws)
    }

    fn run_until_it_agrees(&self, witness: &Witness) -> Graph {
        let start = Instant::now();
        let mut attempts = 0;
        while attempts < FEWEST_ATTEMPTS || start.elapsed() < PATIENCE {
            let trace = Trace::new(&self.device);
            let (graph, sightings) = sightings::withhold(|| self.run_seeded());
            if witness.agrees_with(&graph.outputs) {
                sightings.deliver();
                return graph;
            }
            drop(sightings);
            graph.free(trace);
            attempts += 1;
            std::thread::sleep(PAUSE);
        }
        panic!(
            "a checkpointed block did not repeat its forward pass in {attempts} replays, so its gradient would be \
             that of another dropout mask. Another thread, such as a data loader, draws from Burn's process-wide \
             generator. Draw there from a `gradzoo_ops::Rng`, or inside `gradzoo_ops::seeded`"
        );
    }

    fn run_seeded(&self) -> Graph {
        match self.seed {
            Some(seed) => seeded(seed, &self.device, || self.run()),
            None => self.run(),
        }
    }

    fn run(&self) -> Graph {
        let mut leaves = Vec::new();
        let mut leaf = |tensor: &AnyTensor| {
            let leaf = tensor.constant().into_leaf(self.tracked[leaves.len()]);
            leaves.push(leaf.clone());
            leaf
        };
        let input = self.input.clone().map_floats(&mut |tensor| leaf(&tensor));
        let module = params::map(self.snapshot.module(), |_, value| Some(leaf(value)));
        let observer = self.observer.clone();
        let call = Invocation { module: &module, input, forward: self.forward, observer, seed: self.seed };
        Graph { outputs: floats(&call.run()), leaves }
    }
}

impl Graph {
    /// Frees the activations now. Burn would keep them until the next backward pass.
    fn free(self, trace: Trace) {
        drop(self.leaves);
        trace.finish(self.outputs);
    }
}

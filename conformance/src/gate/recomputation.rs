//! How often each checkpointed block runs, as the block itself reports and not as the checkpoint does.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::{Arc, Mutex, PoisonError};

use burn::module::Module;
use gradzoo_checkpointing::{checkpointed_paths, observe};
use gradzoo_ops::{AnyTensor, params, stats};
use gradzoo_training::{TrainError, evaluate};
use gradzoo_verdicts::Judge;
use gradzoo_verdicts::facts::BlockRuns;
use gradzoo_verdicts::names::paths;

use super::context::{Context, constant};
use crate::Subject;

pub(super) struct Counter(Arc<Mutex<BTreeMap<String, Tally>>>);

#[derive(Default)]
struct Tally {
    runs: BlockRuns,
    /// The fingerprints of what the first passes returned.
    outputs: HashSet<Vec<u128>>,
}

impl Counter {
    /// If it `compares`, it also notes replays that differ from their first pass. That needs exact arithmetic.
    pub(super) fn watch<M: Module>(model: M, compares: bool) -> (M, Self) {
        let blocks = checkpointed_paths(&model).into_iter().map(|path| (path, Tally::default())).collect();
        let tallies = Arc::new(Mutex::new(blocks));
        let counter = Self(tallies.clone());
        let model = observe(model, move |path, outputs| {
            let mut tallies = tallies.lock().unwrap_or_else(PoisonError::into_inner);
            let Some(Tally { runs, outputs: first }) = tallies.get_mut(path) else { return };
            let hashes = outputs.iter().filter(|_| compares).map(stats::fingerprint).collect();
            if outputs.iter().any(AnyTensor::is_tracked) {
                runs.with_graph += 1;
                runs.replay_differs |= runs.with_graph <= runs.without_graph && !first.contains(&hashes);
            } else {
                runs.without_graph += 1;
                first.insert(hashes);
            }
        });
        (model, counter)
    }

    pub(super) fn unwatch<M: Module>(model: M) -> M {
        observe(model, |_, _| {})
    }

    pub(super) fn counts(&self) -> Vec<BlockRuns> {
        let tallies = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        tallies.iter().map(|(path, tally)| BlockRuns { path: path.clone(), ..tally.runs.clone() }).collect()
    }
}

/// Shows `judge` how the `blocks` ran, and which the forward pass goes around. It returns whether any had a graph.
pub(super) fn show<S: Subject>(
    context: Context<'_, S>,
    primed: &S::Model,
    blocks: &[BlockRuns],
    judge: &mut Judge,
) -> Result<bool, TrainError> {
    let mut idle: BTreeSet<_> = blocks.iter().map(|block| block.path.as_str()).collect();
    let has_blocks = !idle.is_empty();
    for block in blocks.iter().filter(|block| block.with_graph + block.without_graph > 0) {
        idle.remove(block.path.as_str());
    }
    let mut bypassed = BTreeSet::new();
    if !idle.is_empty() {
        let (wide, model) = context.widened(primed);
        let (batch, rng) = wide.first_draw(None);
        let model = Counter::unwatch(constant(&model));
        let (loss, mut used) =
            params::reads(&model, |model| evaluate(wide.subject, model, &batch, rng, &wide.plain_device()));
        loss?;
        // Other batches may have trained what this one does not read.
        let has_hits = |name: &&String| judge.facts(name).is_some_and(|facts| facts.reach.is_some());
        used.extend(context.scope.expected().map(|param| &param.name).filter(has_hits).cloned());
        bypassed.extend(
            used.iter().flat_map(|name| paths(name).chain([""])).filter_map(|path| idle.get(path).copied()),
        );
        // A block without parameters shows nothing of the kind. But it was not marked never to be called.
        if has_blocks && blocks.iter().all(|block| idle.contains(block.path.as_str())) {
            let owners: HashSet<_> =
                context.scope.params().iter().flat_map(|param| paths(&param.name)).collect();
            bypassed.extend(idle.iter().filter(|path| !owners.contains(**path)));
        }
    }
    for block in blocks {
        let is_bypassed = bypassed.contains(block.path.as_str());
        // Where there is a reference, it names the very parameters that a wrong replay harms.
        judge.run_facts().blocks.push(BlockRuns { is_bypassed, replay_differs: false, ..block.clone() });
    }
    Ok(blocks.iter().any(|block| block.with_graph > 0))
}

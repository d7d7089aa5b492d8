//! Leaves of the loss that the module does not list. Ranks would share them and deadlock, so this runs before any starts.

use std::collections::HashSet;
use std::iter::repeat_n;
use std::sync::Arc;

use burn::module::Module;
use burn::tensor::Device;
use gradzoo_ops::{AnyTensor, params, stats};
use gradzoo_training::evaluate;
use gradzoo_verdicts::Role;

use super::Stop;
use super::context::Context;
use super::panics::quietly;
use super::shared::Evidence;
use crate::Subject;

/// A layer may be in a branch that only some batches take.
const BATCHES: usize = 16;
/// Over the number of tensors, this is the most batches that a model gets.
const MANY_TENSORS: usize = 4096;

/// Runs forward passes on constants. They also show which running statistics follow the data.
pub(super) fn check<S: Subject>(context: Context<'_, S>, model: &S::Model) -> Result<Evidence, Stop> {
    // A layer that the module does not list has not been narrowed with the others.
    let (context, model) = context.widened(model);
    // A plain clone, since a copy by way of `valid` would also make a constant of a bare tensor in a field.
    let listed_as_constants =
        params::map(model.clone(), |_, value| value.is_tracked().then(|| value.constant()));
    let statistics = params::values(&model.valid());
    let conditions = context.scope.conditions().into_iter().map(Some);
    let batches =
        (MANY_TENSORS / context.scope.params().len()).clamp(2, BATCHES).min(context.budget(BATCHES));
    let mut has_leaf = false;
    for (index, condition) in repeat_n(None, batches).chain(conditions).enumerate() {
        context.beat();
        let has_graph = |device: &Device| {
            let rng = context.checker.rng(&format!("unlisted {index}"));
            let mut request = context.request(&rng, device);
            request.condition = condition.map(Into::into);
            let batch = context.batch(&rng, &mut request);
            let loss = evaluate(context.subject, &listed_as_constants, &batch, rng, &context.plain_device());
            loss.map(|loss| loss.is_tracked())
        };
        // A batch without autodiff has no leaves of its own, which would be no fault.
        has_leaf = has_graph(&context.plain_device())?
            && !matches!(quietly(|| has_graph(context.checker.device())), Some(Ok(false)));
        if has_leaf {
            break;
        }
    }
    let drifting = restore_statistics(&context, &model, statistics);
    let unlisted = has_leaf.then(|| names_in_debug_text(&model));
    Ok(Arc::new(move |judge| {
        judge.run_facts().unlisted.clone_from(&unlisted);
        for name in &drifting {
            judge.learn(name, |facts| facts.has_changed = Some(true));
        }
    }))
}

/// Clones share them, so the passes have updated the model's own. It returns the names of those that had changed.
fn restore_statistics<S: Subject>(
    context: &Context<'_, S>,
    model: &S::Model,
    earlier: Vec<(String, AnyTensor)>,
) -> Vec<String> {
    // This commits the pending update, which would otherwise overwrite the restored value later.
    drop(model.valid());
    let (mut earlier, mut changed) = (earlier.into_iter(), Vec::new());
    params::map(model.clone(), |name, value| {
        let (_, earlier) = earlier.next()?;
        let is_buffer = context.scope.get(name)?.role == Role::Buffer;
        if !is_buffer || stats::fingerprint(&earlier) == stats::fingerprint(value) {
            return None;
        }
        changed.push(name.to_owned());
        Some(earlier.in_place_of(value))
    });
    changed
}

/// Burn's visitors pass over a skipped field, but `Debug` does not. It prints a parameter as `Param: ID - …`.
fn names_in_debug_text<M: Module>(model: &M) -> Vec<String> {
    let layout = params::layout(model);
    let listed: HashSet<_> = layout.iter().map(|param| param.id.to_string()).collect();
    let mut levels: Vec<Level> = Vec::new();
    let mut names = Vec::new();
    for line in format!("{model:#?}").lines() {
        let (text, depth) = (line.trim(), (line.len() - line.trim_start().len()) / 4);
        if text.starts_with([')', ']', '}']) {
            continue;
        }
        levels.truncate(depth);
        let field = text.split_once(": ").map(|(field, _)| field).filter(|field| *field != "Param");
        let segment = match (field, levels.last_mut()) {
            (_, Some(Level { items: Some(count), .. })) => {
                Some(std::mem::replace(count, *count + 1).to_string())
            }
            (field, _) => field.map(str::to_owned),
        };
        let is_list = text.ends_with('[') || text == "(" || text.ends_with(": (");
        levels.push(Level { segment, items: is_list.then_some(0) });
        let id = text.split_once("Param: ").and_then(|(_, rest)| rest.split(' ').next());
        // Dropout and batch norm keep a flag of that name in a parameter.
        if id.is_some_and(|id| !listed.contains(id)) && field != Some("training") {
            let segments: Vec<_> = levels.iter().filter_map(|level| level.segment.as_deref()).collect();
            names.push(segments.join("."));
        }
    }
    names
}

struct Level {
    segment: Option<String>,
    /// If it is a list or a tuple, how many items it has had so far.
    items: Option<usize>,
}

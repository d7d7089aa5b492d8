//! From files to the facts that the judge reads.

use std::collections::{HashMap, HashSet};

use gradzoo_common::Pattern;
use gradzoo_common::files::FileError;
use gradzoo_verdicts::audit::facts::{Adapter, Pairing, Role, Tensor, Unpaired, Values, Weights};

use crate::adapters::{self, Group};
use crate::base::Layers;
use crate::error::AuditError;
use crate::model::Model;
use crate::pairing::{self, Pair};
use crate::weight::Weight;
use crate::{measure, methods, parallel, roles, ties, unread};

/// A new module of at most this many tensors, outside the numbered blocks, is a head whatever it is called.
const LARGEST_HEAD: usize = 4;

/// One set of weights, perhaps with the `base` that its adapters are for.
pub(crate) fn alone(
    model: &Model,
    base: Option<&Model>,
    patterns: &[Pattern],
) -> Result<Weights, AuditError> {
    let pairs = match base {
        Some(base) => pair_with_base(base, model, patterns)?,
        None => model.weights.values().map(by_itself).collect(),
    };
    check_patterns(patterns, &pairs)?;
    let tensors = parallel::map(&pairs, |pair| {
        let is_a_new_head =
            base.is_some() && methods::part(&pair.name).is_none() && roles::role(&pair.name) == Role::Head;
        let pairing = match pair.before {
            Some(_) => Pairing::Unlike,
            None if is_a_new_head && !pair.name.contains(".base_layer.") => {
                Pairing::OnlyAfter(Unpaired::default())
            }
            None => Pairing::Alone,
        };
        observe(pair, patterns, pairing)
    })?;
    let mut weights = complete(model, tensors)?;
    if let Some(base) = base {
        measure_base(base, model, &mut weights)?;
    }
    Ok(weights)
}

fn by_itself(weight: &Weight) -> Pair {
    Pair { name: weight.name.clone(), before: None, after: Some(weight.clone()) }
}

/// The tensors of an adapter's file. The whole ones, such as PEFT's `modules_to_save`, are paired with the base's.
fn pair_with_base(base: &Model, adapted: &Model, patterns: &[Pattern]) -> Result<Vec<Pair>, FileError> {
    let mut pairs = pairing::pair(base, adapted, patterns)?;
    pairs.retain(|pair| pair.after.is_some());
    for pair in &mut pairs {
        let Some(own) = &pair.after else { continue };
        if own.name.ends_with(".base_layer.weight") {
            // A pattern for its layer means the adapter.
            pair.before = None;
        } else if pair.before.is_none() {
            pair.before = ties::table_of(own, base.weights.values()).cloned();
        }
    }
    Ok(pairs)
}

pub(crate) fn both(before: &Model, after: &Model, patterns: &[Pattern]) -> Result<Weights, AuditError> {
    let mut pairs = pairing::pair(before, after, patterns)?;
    ties::pair_dropped(&mut pairs)?;
    check_patterns(patterns, &pairs)?;
    // Sharded training empties a tensor, and AdaLoRA prunes one.
    let has_lost_elements = |pair: &Pair| {
        pair.before.is_some()
            && pair.after.as_ref().is_some_and(|own| own.count() == 0 || own.name.contains(".lora_E"))
    };
    if !pairs.iter().any(|pair| comparable(pair).is_some() || has_lost_elements(pair)) {
        return Err(unrelated(before, after).into());
    }
    let only_before: Vec<_> =
        pairs.iter().filter(|own| own.after.is_none()).flat_map(|own| &own.before).collect();
    let only_after: Vec<_> =
        pairs.iter().filter(|own| own.before.is_none()).flat_map(|own| &own.after).collect();
    let (shapes_before, shapes_after) = (shapes_of_matrices(&only_before), shapes_of_matrices(&only_after));
    let unpaired = |weight: &Weight, others: &HashSet<Vec<usize>>| Unpaired {
        has_lookalike: roles::role(&weight.name) != Role::Head && others.contains(&sorted_sizes(weight)),
    };
    let mut tensors = parallel::map(&pairs, |pair| {
        let pairing = match (&pair.before, &pair.after) {
            (Some(own), None) => Pairing::OnlyBefore(unpaired(own, &shapes_after)),
            (None, Some(own)) => Pairing::OnlyAfter(unpaired(own, &shapes_before)),
            _ => Pairing::Unlike,
        };
        observe(pair, patterns, pairing)
    })?;
    mark_unnamed_head(&mut tensors);

    // A tensor is reported under the earlier name where the later one is fused.
    let unread_before = unread::find(before);
    for (tensor, pair) in tensors.iter_mut().zip(&pairs) {
        tensor.unread = pair.before.as_ref().and_then(|own| unread_before.get(own.name.as_str())).cloned();
    }
    let mut weights = complete(after, tensors)?;
    weights.is_comparison = true;
    weights.left_out.extend(before.left_out.iter().map(|line| format!("before training, {line}")));
    Ok(weights)
}

fn comparable(pair: &Pair) -> Option<(&Weight, &Weight)> {
    let (before, after) = pair.before.as_ref().zip(pair.after.as_ref())?;
    (before.sizes() == after.sizes() && before.is_scaled == after.is_scaled).then_some((before, after))
}

/// A pattern may use the name of either side.
fn selects(pattern: &Pattern, pair: &Pair) -> bool {
    [&pair.before, &pair.after].into_iter().flatten().any(|weight| pattern.matches(&weight.name))
}

fn check_patterns(patterns: &[Pattern], pairs: &[Pair]) -> Result<(), AuditError> {
    match patterns.iter().find(|pattern| !pairs.iter().any(|pair| selects(pattern, pair))) {
        Some(idle) => Err(AuditError::NoMatch(idle.to_string())),
        None => Ok(()),
    }
}

fn unrelated(before: &Model, after: &Model) -> FileError {
    let first = |model: &Model| model.weights.keys().next().cloned().unwrap_or_default();
    let expected = format!("tensors of {}, such as `{}`", before.root.display(), first(before));
    FileError::malformed(
        &after.root,
        expected,
        format!("none of its names and shapes, but `{}`", first(after)),
    )
}

/// `otherwise` is its pairing unless the two sides can be compared.
fn observe(pair: &Pair, patterns: &[Pattern], otherwise: Pairing) -> Result<Tensor, FileError> {
    let (values, pairing) = match comparable(pair) {
        Some((before, after)) => {
            let (values, difference) = measure::difference(before, after)?;
            (Some(values), Pairing::Paired(difference))
        }
        None => (pair.after.as_ref().map(measure::values).transpose()?, otherwise),
    };
    Ok(Tensor {
        name: pair.name.clone(),
        role: methods::part(&pair.name).map_or_else(|| roles::role(&pair.name), |part| part.role),
        component: roles::component(&pair.name),
        is_expected: (!patterns.is_empty()).then(|| patterns.iter().any(|pattern| selects(pattern, pair))),
        values,
        pairing,
        ..Tensor::default()
    })
}

/// In order of size, since a library may store the transpose.
fn sorted_sizes(weight: &Weight) -> Vec<usize> {
    let mut sizes = weight.sizes();
    sizes.sort_unstable();
    sizes
}

fn shapes_of_matrices(weights: &[&Weight]) -> HashSet<Vec<usize>> {
    let others = weights.iter().filter(|weight| roles::role(&weight.name) != Role::Head);
    others.map(|weight| sorted_sizes(weight)).filter(|sizes| sizes.len() >= 2).collect()
}

fn mark_unnamed_head(tensors: &mut [Tensor]) {
    let is_new =
        |tensor: &Tensor| matches!(tensor.pairing, Pairing::OnlyAfter(_)) && tensor.role == Role::Weight;
    let could_be_head = |tensor: &Tensor| {
        let has_lookalike = matches!(tensor.pairing, Pairing::OnlyAfter(own) if own.has_lookalike);
        !has_lookalike && tensor.name.split('.').count() <= 3
    };
    let new: Vec<_> = tensors.iter_mut().filter(|tensor| is_new(tensor)).collect();
    let has_a_matrix = new.iter().any(|tensor| tensor.values.is_some_and(|values| values.is_matrix));
    if has_a_matrix && new.len() <= LARGEST_HEAD && new.iter().all(|tensor| could_be_head(tensor)) {
        for tensor in new {
            tensor.role = Role::Head;
        }
    }
}

/// Adds what only the later model says: its adapters, its unread layers, its broken buffers and its empty files.
fn complete(model: &Model, mut tensors: Vec<Tensor>) -> Result<Weights, FileError> {
    let groups = adapters::groups(model);
    let adapters = parallel::map(&groups, |group| group.measure(model))?;
    let adapter_of = adapter_of(&groups);
    for buffer in model.buffers.values().filter(|buffer| buffer.stored.element().is_float()) {
        let values = measure::values(buffer)?;
        if values.is_broken || adapter_of.contains_key(buffer.name.as_str()) {
            let (name, component) = (buffer.name.clone(), roles::component(&buffer.name));
            tensors.push(Tensor {
                name,
                component,
                role: Role::Buffer,
                values: Some(values),
                ..Tensor::default()
            });
        }
    }
    for name in &model.empty_files {
        tensors.push(Tensor { name: name.clone(), values: Some(Values::default()), ..Tensor::default() });
    }
    let unread = unread::find(model);
    for tensor in &mut tensors {
        tensor.adapter = adapter_of.get(tensor.name.as_str()).copied();
        if let Some(layers) = unread.get(tensor.name.as_str()) {
            tensor.unread = Some(layers.clone());
        }
    }
    tensors.sort_by(|left, right| left.name.cmp(&right.name));
    Ok(Weights { tensors, adapters, is_comparison: false, left_out: model.left_out.clone() })
}

fn adapter_of<'a>(groups: &[Group<'a>]) -> HashMap<&'a str, usize> {
    let mut places = HashMap::new();
    for (index, group) in groups.iter().enumerate() {
        places.extend(group.parts.values().map(|weight| (weight.name.as_str(), index)));
    }
    places
}

fn measure_base(base: &Model, adapted: &Model, weights: &mut Weights) -> Result<(), FileError> {
    let layers = Layers::of(base);
    let measure = |adapter: &Adapter| layers.get(&adapter.layer).map(measure::values).transpose();
    let found = parallel::map(&weights.adapters, measure)?;
    let absent = found.iter().filter(|values| values.is_none()).count();
    if absent == found.len() {
        return Err(unrelated(base, adapted));
    }
    if absent > 0 {
        weights
            .left_out
            .push(format!("the base of {absent} of {} adapters: it lacks their layers", found.len()));
    }
    for ((adapter, values), group) in weights.adapters.iter_mut().zip(found).zip(adapters::groups(adapted)) {
        let Some(values) = values.filter(|values| values.bits > 8) else { continue };
        adapter.base_norm = Some(values.norm);
        adapter.base_epsilon = Some(values.epsilon);
        let has_its_rows = layers.get(group.layer).is_some_and(|weight| group.has_the_rows_of(weight));
        adapter.misfits_base = adapter.norm.is_some() && (adapter.count != values.count || !has_its_rows);
    }
    Ok(())
}

//! How much changed, summed up by module.

use std::collections::HashSet;

use serde::Serialize;

use super::facts::{Adapter, Weights};
use crate::names::{grouped, paths};

/// A model is divided as finely as gives at most this many modules.
const MOST_MODULES: usize = 16;
const DEEPEST: usize = 8;

/// The paired tensors of one module.
#[derive(Serialize)]
pub(super) struct Change<'a> {
    pub(super) module: &'a str,
    pub(super) tensors: usize,
    /// The L2 norm of the difference over that of the earlier weights. Absent if those are zero.
    pub(super) relative_change: Option<f64>,
}

/// The adapters of one method in one module.
pub(super) struct Adapted<'a> {
    pub(super) module: &'a str,
    /// Such as `4 LoRA, rank 2, alpha 2, norm 1.3e-1`.
    pub(super) summary: String,
}

pub(super) fn changes(weights: &Weights) -> Vec<Change<'_>> {
    let paired =
        weights.tensors.iter().filter_map(|tensor| Some((tensor.name.as_str(), tensor.difference()?)));
    let mut changes = Vec::new();
    for (module, members) in by_module(paired.collect()) {
        let change = norm(members.iter().map(|own| if own.is_cast { 0.0 } else { own.norm }));
        let before = norm(members.iter().map(|own| own.norm_before));
        changes.push(Change { module, tensors: members.len(), relative_change: ratio(change, before) });
    }
    changes
}

pub(super) fn adapted(weights: &Weights) -> Vec<Adapted<'_>> {
    let mut adapted = Vec::new();
    for (module, members) in by_module(weights.adapters.iter().map(|own| (own.layer.as_str(), own)).collect())
    {
        for (_, members) in grouped(members, |adapter| adapter.method) {
            adapted.push(Adapted { module, summary: summary(&members) });
        }
    }
    adapted
}

fn summary(adapters: &[&Adapter]) -> String {
    let mut parts = vec![format!("{} {}", adapters.len(), adapters[0].method)];
    parts.extend(range("rank", adapters.iter().filter_map(|own| Some(own.rank? as f64))));
    parts.extend(range("alpha", adapters.iter().filter_map(|own| own.alpha)));
    if adapters.iter().any(|own| own.norm.is_some()) {
        parts.push(format!("norm {:.1e}", norm(adapters.iter().filter_map(|own| own.norm))));
    }
    let (products, bases): (Vec<_>, Vec<_>) =
        adapters.iter().filter_map(|own| own.norm.zip(own.base_norm)).unzip();
    if let Some(share) = ratio(norm(products.into_iter()), norm(bases.into_iter())) {
        parts.push(format!("{share:.1e} of the base"));
    }
    parts.join(", ")
}

pub(super) fn ratio(part: f64, whole: f64) -> Option<f64> {
    Some(part / whole).filter(|ratio| ratio.is_finite())
}

/// A relative change, for people.
pub(super) fn shown(change: Option<f64>) -> String {
    match change {
        None => "-".to_owned(),
        Some(0.0) => "0".to_owned(),
        Some(change) => format!("{change:.1e}"),
    }
}

fn norm(parts: impl Iterator<Item = f64>) -> f64 {
    parts.fold(0.0, f64::hypot)
}

fn range(what: &str, values: impl Iterator<Item = f64> + Clone) -> Option<String> {
    let (least, most) = (values.clone().reduce(f64::min)? as f32, values.reduce(f64::max)? as f32);
    Some(if least == most { format!("{what} {least}") } else { format!("{what} {least} to {most}") })
}

fn by_module<T>(named: Vec<(&str, T)>) -> Vec<(&str, Vec<T>)> {
    fn module(name: &str, depth: usize) -> &str {
        paths(name).take(depth).filter(|path| path.len() < name.len()).last().unwrap_or(name)
    }
    let count = |depth| named.iter().map(|(name, _)| module(name, depth)).collect::<HashSet<_>>().len();
    let depth = (1..=DEEPEST).take_while(|&depth| count(depth) <= MOST_MODULES).last().unwrap_or(1);
    let groups = grouped(named, |(name, _)| module(name, depth));
    groups
        .into_iter()
        .map(|(path, members)| (path, members.into_iter().map(|(_, own)| own).collect()))
        .collect()
}

//! Finding the same tensor on both sides, under whatever name. Each step sees only what the earlier ones left.

use std::collections::BTreeMap;

use crate::model::Model;
use crate::spelling::{self, Shared};
use crate::weight::Weight;

/// A fused layer, and the layers whose rows it has, in their order.
const FUSED: [(&str, &[&str]); 11] = [
    ("qkv_proj.", &["q_proj.", "k_proj.", "v_proj."]),
    ("in_proj_", &["q_proj.", "k_proj.", "v_proj."]),
    ("qkv.", &["q_proj.", "k_proj.", "v_proj."]),
    ("qkv.", &["q.", "k.", "v."]),
    ("qkv.", &["query.", "key.", "value."]),
    ("qkv.", &["to_q.", "to_k.", "to_v."]),
    ("to_qkv.", &["to_q.", "to_k.", "to_v."]),
    ("to_kv.", &["to_k.", "to_v."]),
    ("to_added_qkv.", &["add_q_proj.", "add_k_proj.", "add_v_proj."]),
    ("W_pack.", &["q_proj.", "k_proj.", "v_proj."]),
    ("gate_up_proj.", &["gate_proj.", "up_proj."]),
];
/// The segments that a prefix may have, and the prefixes that one side may have.
const LONGEST_PREFIX: usize = 3;
const MOST_PREFIXES: usize = 8;
const BEFORE: usize = 0;
const AFTER: usize = 1;

/// A tensor of either side, or of both.
pub(crate) struct Pair {
    /// What the report calls it.
    pub(crate) name: String,
    pub(crate) before: Option<Weight>,
    pub(crate) after: Option<Weight>,
}

struct Pairs {
    found: Vec<Pair>,
    /// The unpaired tensors of each side, under the names that are being tried.
    open: [BTreeMap<String, Weight>; 2],
}

/// Sorted by name.
pub(crate) fn pair(before: &Model, after: &Model) -> Vec<Pair> {
    let mut pairs = Pairs { found: Vec::new(), open: [before.weights.clone(), after.weights.clone()] };
    pairs.pair_equal_names();
    for side in [BEFORE, AFTER] {
        pairs.rename(side, |_, weight| spelling::plain(&weight.name));
    }
    pairs.pair_equal_names();
    let plain = pairs.open.clone();
    let count = pairs.found.len();
    for (side, model) in [(BEFORE, before), (AFTER, after)] {
        let shared = Shared::of(model);
        pairs.rename(side, |_, weight| shared.name(&weight.name));
        for weight in pairs.open[side].values_mut() {
            *weight = spelling::laid_out(weight.clone());
        }
    }
    pairs.pair_equal_names();
    // A prefix can keep one side from being translated.
    if pairs.found.len() == count && pairs.commonest_prefix().is_none() {
        pairs.open = plain;
    }
    for _ in 0..MOST_PREFIXES {
        let Some(prefix) = pairs.commonest_prefix() else { break };
        pairs.rename(prefix.side, |name, _| prefix.removed_from(name));
        pairs.pair_equal_names();
    }

    let Pairs { mut found, open: [only_before, only_after] } = pairs;
    found.extend(only_before.into_values().map(|own| Pair {
        name: own.name.clone(),
        before: Some(own),
        after: None,
    }));
    found.extend(only_after.into_values().map(|own| Pair {
        name: own.name.clone(),
        before: None,
        after: Some(own),
    }));
    found.sort_by(|left, right| left.name.cmp(&right.name));
    found
}

/// Segments that only one side has, at the start of its names or after a component's folder.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Prefix {
    side: usize,
    /// What the names begin with, and what they begin with on the other side.
    long: String,
    short: String,
}

impl Prefix {
    fn removed_from(&self, name: &str) -> String {
        name.strip_prefix(&self.long).map_or(name.to_owned(), |rest| format!("{}{rest}", self.short))
    }
}

impl Pairs {
    /// A tensor whose new name is taken gets one that pairs with nothing, so that it is still reported.
    fn rename(&mut self, side: usize, new_name: impl Fn(&str, &Weight) -> String) {
        for (old, weight) in std::mem::take(&mut self.open[side]) {
            let mut name = new_name(&old, &weight);
            while self.open[side].contains_key(&name) {
                name = format!("{name}\0{side}{}", weight.name);
            }
            self.open[side].insert(name, weight);
        }
    }

    fn pair_equal_names(&mut self) {
        for (name, after) in std::mem::take(&mut self.open[AFTER]) {
            match self.open[BEFORE].remove(&name) {
                Some(before) => self.found.push(Pair {
                    name: after.name.clone(),
                    before: Some(before),
                    after: Some(after),
                }),
                None => _ = self.open[AFTER].insert(name, after),
            }
        }
        for side in [BEFORE, AFTER] {
            for name in Vec::from_iter(self.open[side].keys().cloned()) {
                self.split_if_fused(side, &name);
            }
        }
    }

    fn split_if_fused(&mut self, side: usize, name: &str) {
        let Some(leaf) = ["weight", "bias"].into_iter().find(|leaf| name.ends_with(leaf)) else { return };
        for (fused, layers) in FUSED {
            let Some(owner) = name[..name.len() - leaf.len()].strip_suffix(fused) else { continue };
            let names: Vec<_> = layers.iter().map(|layer| format!("{owner}{layer}{leaf}")).collect();
            let rows = |name: &String| self.open[1 - side].get(name)?.shape.first().copied();
            let Some(rows) = names.iter().map(rows).collect::<Option<Vec<_>>>() else { continue };
            let total = rows.iter().try_fold(0_usize, |total, &own| total.checked_add(own));
            if total.is_none() || self.open[side][name].shape.first().copied() != total {
                continue;
            }
            let Some(whole) = self.open[side].remove(name) else { return };
            let mut start = 0;
            for (name, rows) in names.iter().zip(rows) {
                let Some(single) = self.open[1 - side].remove(name) else { continue };
                let (name, mut sides) =
                    (single.name.clone(), [Some(whole.rows(start..start + rows)), Some(single)]);
                sides.swap(BEFORE, side);
                let [before, after] = sides;
                self.found.push(Pair { name, before, after });
                start += rows;
            }
            return;
        }
    }

    /// The prefix without which the most tensors have the name and the shape of one on the other side.
    fn commonest_prefix(&self) -> Option<Prefix> {
        let mut votes: BTreeMap<Prefix, usize> = BTreeMap::new();
        for side in [BEFORE, AFTER] {
            for (name, weight) in &self.open[side] {
                let starts = name.match_indices('.').map(|(dot, _)| dot + 1).take(LONGEST_PREFIX + 1);
                let starts: Vec<_> = [0].into_iter().chain(starts).collect();
                for (index, &start) in starts.iter().enumerate().take(2) {
                    for &end in &starts[index + 1..] {
                        let (short, removed, rest) = (&name[..start], &name[start..end], &name[end..]);
                        let is_numbered = removed.split('.').any(|segment| segment.parse::<usize>().is_ok());
                        let other = self.open[1 - side].get(&format!("{short}{rest}"));
                        // A head that gained or lost a layer is another head.
                        let is_a_layer = start > 0 && !rest.contains('.');
                        if !is_numbered
                            && !is_a_layer
                            && other.is_some_and(|other| other.sizes() == weight.sizes())
                        {
                            let prefix =
                                Prefix { side, long: name[..end].to_owned(), short: short.to_owned() };
                            *votes.entry(prefix).or_default() += 1;
                        }
                    }
                }
            }
        }
        votes.into_iter().rev().max_by_key(|(_, votes)| *votes).map(|(prefix, _)| prefix)
    }
}

//! Finding the same tensor on both sides, under whatever name. Each step sees only what the earlier ones left.

use std::collections::{BTreeMap, HashSet};

use gradzoo_common::Pattern;
use gradzoo_common::files::FileError;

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
/// Tensors under another prefix are a second copy if they would pair with this share of the same ones. A ControlNet has
/// about half the names of its UNet.
const SECOND_COPY: f64 = 0.75;
/// Of the copies, an error names so many.
const MOST_NAMED: usize = 8;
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

/// Sorted by name. If one side has several copies of the other, the `patterns` must select one.
pub(crate) fn pair(before: &Model, after: &Model, patterns: &[Pattern]) -> Result<Vec<Pair>, FileError> {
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
    if pairs.found.len() == count && pairs.prefixes().is_empty() {
        pairs.open = plain;
    }
    if pairs.found.is_empty() && pairs.prefixes().is_empty() {
        pairs.remove_an_own_prefix();
    }
    for _ in 0..MOST_PREFIXES {
        let mut copies = pairs.commonest_prefixes();
        let Some(side) = copies.first().map(|(prefix, _)| prefix.side) else { break };
        let is_selected =
            |name: &String| patterns.iter().any(|own| own.matches(&pairs.open[side][name].name));
        let selected: Vec<_> =
            (0..copies.len()).filter(|&index| copies[index].1.iter().any(is_selected)).collect();
        let (prefix, _) = match selected[..] {
            [index] => copies.swap_remove(index),
            _ if copies.len() == 1 => copies.swap_remove(0),
            _ => return Err(pairs.refuse_copies([before, after][side], &copies)),
        };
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
    Ok(found)
}

/// A prefix, and the open names that it would pair.
type Claim = (Prefix, Vec<String>);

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

    /// For `net.` against `model.`. It changes nothing unless most tensors of both sides would then pair.
    fn remove_an_own_prefix(&mut self) {
        for side in [BEFORE, AFTER] {
            let first = self.open[side].keys().next().and_then(|name| name.split_once('.'));
            let Some((first, _)) = first.filter(|(first, _)| first.parse::<usize>().is_err()) else {
                continue;
            };
            let prefix = Prefix { side, long: format!("{first}."), short: String::new() };
            let is_a_model =
                |name: &String| name.strip_prefix(&prefix.long).is_some_and(|rest| rest.contains('.'));
            if !self.open[side].keys().all(is_a_model) {
                continue;
            }
            let old = self.open[side].clone();
            self.rename(side, |name, _| prefix.removed_from(name));
            let paired: usize = self.commonest_prefixes().iter().map(|(_, names)| names.len()).sum();
            if self.open.iter().all(|open| 2 * paired > open.len()) {
                return;
            }
            self.open[side] = old;
        }
    }

    /// The prefix that pairs the most tensors, and then those of other copies of these tensors.
    fn commonest_prefixes(&self) -> Vec<Claim> {
        let mut claims = Vec::from_iter(self.prefixes());
        claims.sort_by_key(|(_, names)| std::cmp::Reverse(names.len()));
        let Some((best, names)) = claims.first() else { return claims };
        let side = best.side;
        let partners: HashSet<_> = names.iter().map(|name| best.removed_from(name)).collect();
        let mut taken = HashSet::new();
        claims.retain(|(prefix, names)| {
            let is_rival =
                |name: &&String| !taken.contains(*name) && partners.contains(&prefix.removed_from(name));
            let is_copy = prefix.side == side
                && names.iter().filter(is_rival).count() as f64 >= SECOND_COPY * partners.len() as f64;
            if is_copy {
                taken.extend(names.iter().cloned());
            }
            is_copy
        });
        claims
    }

    fn refuse_copies(&self, model: &Model, copies: &[Claim]) -> FileError {
        let example = |(prefix, names): &Claim| format!("`{}`", self.open[prefix.side][&names[0]].name);
        let examples = Vec::from_iter(copies.iter().take(MOST_NAMED).map(example)).join(", ");
        let found = format!(
            "{}, as in {examples}; name one file, or select one copy by its prefix with --expect",
            copies.len()
        );
        FileError::malformed(&model.root, "one copy of the other side's tensors", found)
    }

    /// The prefixes without which tensors have the name and the shape of one on the other side, each with those tensors.
    fn prefixes(&self) -> BTreeMap<Prefix, Vec<String>> {
        let mut votes: BTreeMap<Prefix, Vec<String>> = BTreeMap::new();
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
                            votes.entry(prefix).or_default().push(name.clone());
                        }
                    }
                }
            }
        }
        votes
    }
}

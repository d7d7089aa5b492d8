//! The adapters in a model: which tensors belong together, what is absent, and how much each adds.

use std::collections::BTreeMap;

use gradzoo_common::files::FileError;
use gradzoo_verdicts::audit::facts::Adapter;

use crate::methods::{self, LOHA, LOKR, LORA, VERA};
use crate::model::Model;
use crate::product::{self, Size};
use crate::weight::Weight;

/// The tensors of one layer's adapter.
pub(crate) struct Group<'a> {
    pub(crate) layer: &'a str,
    method: &'static str,
    /// By the part that each is.
    pub(crate) parts: BTreeMap<&'static str, &'a Weight>,
}

pub(crate) fn groups(model: &Model) -> Vec<Group<'_>> {
    let mut groups = BTreeMap::new();
    for weight in model.weights.values() {
        let Some(own) = methods::part(&weight.name) else { continue };
        let new = || Group { layer: own.layer, method: own.method, parts: BTreeMap::new() };
        let group = groups.entry((own.layer, own.adapter)).or_insert_with(new);
        // A magnitude goes with any method.
        if own.part != "magnitude" {
            group.method = own.method;
        }
        group.parts.insert(own.part, weight);
    }
    // Of a kohya layer that has lost both factors, the alpha is left.
    for alpha in model.buffers.values().filter(|buffer| buffer.stored.name().starts_with("lora_")) {
        let Some(layer) = alpha.name.strip_suffix(".alpha") else { continue };
        let has_parts = model.weights.range(format!("{layer}.")..format!("{layer}/")).next().is_some();
        if !has_parts {
            groups.insert((layer, ""), Group { layer, method: LORA, parts: [("alpha", alpha)].into() });
        }
    }
    groups.into_values().collect()
}

impl Group<'_> {
    pub(crate) fn measure(&self, model: &Model) -> Result<Adapter, FileError> {
        let file = &model.files[self.parts.values().next().map_or(0, |weight| weight.file)];
        let settings = file.settings.of_layer(self.layer.strip_prefix(&file.prefix).unwrap_or(self.layer));
        let alpha = match model.buffers.get(&format!("{}.alpha", self.layer)) {
            Some(stored) => scalar(stored)?,
            None => settings.alpha,
        };
        let rank = ["down", "w1_b", "w2_b", "d"]
            .iter()
            .find_map(|part| self.parts.get(part)?.shape.first().copied());
        let is_pruned_in_training = self.has("singular values");
        // Sharded training leaves empty tensors too, but flat ones, and need not empty all parts.
        let is_empty_matrix = |part: &&Weight| part.count() == 0 && part.shape.len() == 2;
        let is_pruned_away = is_pruned_in_training && self.parts.values().all(is_empty_matrix);
        let rank = rank.filter(|&rank| rank > 0 || is_pruned_away);
        let scale = match (alpha, rank) {
            (Some(alpha), Some(rank)) if settings.is_rank_stabilised => alpha / (rank as f64).sqrt(),
            (Some(alpha), Some(rank)) => alpha / rank as f64,
            _ => 1.0,
        };
        let size = self.size()?;
        Ok(Adapter {
            layer: self.layer.to_owned(),
            method: if self.method == LORA && self.has("magnitude") { "DoRA" } else { self.method },
            lacks: self.lacks(settings.has_magnitudes),
            rank,
            is_pruned_in_training,
            // A LoKr of two whole matrices ignores its alpha.
            alpha: alpha.filter(|_| rank.is_some()),
            norm: size.map(|size| size.norm * scale.abs()),
            count: size.map_or(0, |size| size.count),
            ..Adapter::default()
        })
    }

    /// Whether its product has the rows of this weight, or of its transpose, which GPT-2 and embeddings store.
    pub(crate) fn has_the_rows_of(&self, weight: &Weight) -> bool {
        let left = if self.method == LOHA { "w1_a" } else { "up" };
        let rows = self.parts.get(left).and_then(|factor| factor.shape.first());
        rows.is_none_or(|rows| weight.shape.iter().take(2).any(|size| size == rows))
    }

    fn has(&self, part: &str) -> bool {
        self.parts.contains_key(part)
    }

    fn lacks(&self, needs_magnitudes: bool) -> Option<&'static str> {
        let has_half = |whole: &str| {
            self.has(whole) || (self.has(&format!("{whole}_a")) && self.has(&format!("{whole}_b")))
        };
        match self.method {
            LORA => {
                let Some(up) = self.parts.get("up") else { return Some("up matrix") };
                let Some(down) = self.parts.get("down") else { return Some("down matrix") };
                // The factors of fused or stacked layers have other shapes, but share the rank all the same.
                let is_flat = up.shape.len() < 2 || down.shape.len() < 2;
                let ranks = up.shape.get(1).zip(down.shape.first()).filter(|_| up.shape.len() == 2);
                if is_flat || ranks.is_some_and(|(up, down)| up != down) {
                    return Some("two factors of one rank");
                }
                let is_a_side = |count: usize| up.shape.iter().chain(&down.shape).any(|&side| side == count);
                if self.parts.get("magnitude").is_some_and(|own| !is_a_side(own.shape.iter().product())) {
                    return Some("magnitude for each output or for each input");
                }
                (needs_magnitudes && !self.has("magnitude"))
                    .then_some("magnitude, which their config asks for")
            }
            LOHA | LOKR if !has_half("w1") || !has_half("w2") => Some("full set of factors"),
            VERA if !self.has("b") || !self.has("d") => Some("pair of scaling vectors"),
            _ => None,
        }
    }

    /// Of what it adds to the weight, before the scale.
    fn size(&self) -> Result<Option<Size>, FileError> {
        if self.has("mid") || self.has("singular values") {
            return Ok(None);
        }
        let product = |up: &str, down: &str| match (self.parts.get(up), self.parts.get(down)) {
            (Some(up), Some(down)) => product::size(up, down),
            _ => Ok(None),
        };
        if self.method == LORA {
            return product("up", "down");
        }
        let half = |whole: &str| match self.parts.get(whole) {
            Some(weight) => Size::of(weight).map(Some),
            None => product(&format!("{whole}_a"), &format!("{whole}_b")),
        };
        let Some((first, second)) = half("w1")?.zip(half("w2")?) else { return Ok(None) };
        Ok(Some(match self.method {
            LOKR => Size { norm: first.norm * second.norm, count: first.count.saturating_mul(second.count) },
            // An estimate, which takes the two halves as independent.
            _ => Size { norm: first.norm * second.norm / (first.count as f64).sqrt(), count: first.count },
        }))
    }
}

/// kohya's scripts store an alpha as a float or as an integer.
fn scalar(weight: &Weight) -> Result<Option<f64>, FileError> {
    if weight.count() != 1 {
        return Ok(None);
    }
    if weight.stored.element().is_float() {
        return Ok(Some(weight.floats()?[0].into()));
    }
    let bytes = weight.stored.bytes(0..1)?;
    Ok(Some(bytes.iter().rev().fold(0.0, |value, &byte| value * 256.0 + f64::from(byte))))
}

//! The tensors in a checkpoint that are a trainer's state. They change in every run, so they are no evidence.

use std::collections::HashSet;

use gradzoo_common::files::{StoredFile, StoredTensor};

use crate::folder;

/// The keys beside the weights in a trainer's checkpoint.
const KEYS: [&str; 13] = [
    "optimizer",
    "optimizers",
    "optimizer_states",
    "optimizer_state_dict",
    "optim",
    "opt",
    "lr_scheduler",
    "lr_schedulers",
    "scheduler_state_dict",
    "callbacks",
    "loops",
    "scaler",
    "hyper_parameters",
];
/// What optimizers keep for each parameter.
const MOMENTS: [&str; 7] =
    ["exp_avg", "exp_avg_sq", "exp_avg_sq_row", "exp_avg_sq_col", "momentum_buffer", "square_avg", "exp_inf"];
/// The last words in the names of numbers that a trainer notes.
const COUNTERS: [&str; 5] = ["loss", "step", "steps", "epoch", "lr"];

/// What the layout of one file says about its tensors.
pub(crate) struct Layout<'a> {
    is_pytorch: bool,
    /// The starts of the names under which an optimizer keeps one parameter's state.
    with_moments: HashSet<&'a str>,
    /// The [holders](StoredTensor::holder) of matrices.
    with_matrices: HashSet<&'a str>,
    /// Those of any tensor of several elements.
    with_vectors: HashSet<&'a str>,
}

fn split_last(name: &str) -> (&str, &str) {
    name.rsplit_once('.').unwrap_or(("", name))
}

fn is_scalar(tensor: &StoredTensor) -> bool {
    tensor.shape().iter().all(|&size| size == 1)
}

impl<'a> Layout<'a> {
    pub(crate) fn of(file: &'a StoredFile) -> Self {
        let floats = || file.tensors.values().filter(|tensor| tensor.element().is_float());
        let moments =
            file.tensors.keys().map(|name| split_last(name)).filter(|(_, last)| MOMENTS.contains(last));
        Self {
            is_pytorch: folder::is_pytorch(&file.path),
            with_moments: moments.map(|(owner, _)| owner).collect(),
            with_matrices: floats().filter(|own| own.shape().len() >= 2).map(StoredTensor::holder).collect(),
            with_vectors: floats().filter(|own| !is_scalar(own)).map(StoredTensor::holder).collect(),
        }
    }

    /// Whether the name is in an optimizer's state, under whatever key, or under the key of another part of a trainer.
    pub(crate) fn is_state_by_name(&self, name: &str) -> bool {
        let segments: Vec<_> = name.split('.').collect();
        if self.is_pytorch && segments.len() > 1 && KEYS.contains(&segments[0]) {
            return true;
        }
        let (owner, last) = split_last(name);
        if last == "weight" || last == "bias" {
            return false;
        }
        // PyTorch's optimizers have `state.<number>.<moment>`.
        let is_numbered = segments.windows(3).any(|own| own[0] == "state" && own[1].parse::<u64>().is_ok());
        (self.is_pytorch && is_numbered)
            || segments.contains(&"param_groups")
            || self.with_moments.contains(owner)
    }

    pub(crate) fn is_state(&self, tensor: &StoredTensor) -> bool {
        let (name, holder) = (tensor.name(), tensor.holder());
        let last_word = name.rsplit('_').next().unwrap_or(name);
        let is_counter = is_scalar(tensor) && !name.contains('.') && COUNTERS.contains(&last_word);
        // A loss or a history beside the model's dict, or a dict of metrics.
        let is_beside_a_model = !self.with_matrices.is_empty() && !self.with_matrices.contains(holder);
        let is_a_note = is_beside_a_model && (holder.is_empty() || !self.with_vectors.contains(holder));
        is_counter || is_a_note || self.is_state_by_name(name)
    }
}

//! What the families' recipes share.

use burn::module::Module;
use gradzoo_lora::{Lora, adapter_names};
use gradzoo_ops::Rng;
use gradzoo_training::Techniques;

use crate::Recipe;

/// Where a denoiser gets new adapters.
pub(super) const UNET_TARGETS: &[&str] = &["to_q", "to_k", "to_v", "to_out.0"];

/// A component's name, and its adapters.
pub(super) type Adapted = (&'static str, Lora);

/// The recipe in which exactly the `adapters` and the modules that match `trained` train.
pub(super) fn training(adapters: &[Adapted], trained: &[&str]) -> Recipe {
    let techniques =
        adapters.iter().map(|(_, lora)| lora.clone()).fold(Techniques::new(), Techniques::adapters);
    let expected = adapters.iter().map(|(component, _)| format!("{component}.*.lora_[AB]"));
    Recipe::expecting(expected.chain(trained.iter().map(|&pattern| pattern.to_owned())))
        .techniques(techniques.train(trained.iter().copied()))
}

/// Exempts what would train in the modules at `paths`: their adapters, or without `adapters` all of them.
pub(super) fn without_unreachable<M: Module>(
    recipe: Recipe,
    model: &M,
    adapters: &[Adapted],
    mut paths: Vec<String>,
    reason: &str,
) -> Recipe {
    if !(adapters.is_empty() || paths.is_empty()) {
        // The checker attaches them too, and reports it if that fails.
        let names = recipe.techniques.apply(model.clone(), &Rng::new(0)).map(|model| adapter_names(&model));
        let names = names.unwrap_or_default();
        paths.retain(|path| names.iter().any(|name| name.starts_with(&format!("{path}."))));
    }
    if paths.is_empty() { recipe } else { recipe.unreachable(paths, reason) }
}

//! What the families' recipes share.

use gradzoo_conformance::Recipe;
use gradzoo_lora::Lora;
use gradzoo_training::Techniques;

/// Where a denoiser gets new adapters.
pub(crate) const UNET_TARGETS: &[&str] = &["to_q", "to_k", "to_v", "to_out.0"];

/// A component's name, and its adapters.
pub(crate) type Adapted = (&'static str, Lora);

/// The recipe in which exactly the `adapters` and the modules that match `trained` train.
pub(crate) fn training(adapters: &[Adapted], trained: &[&str]) -> Recipe {
    let techniques =
        adapters.iter().map(|(_, lora)| lora.clone()).fold(Techniques::new(), Techniques::adapters);
    let expected = adapters.iter().map(|(component, _)| format!("{component}.*.lora_[AB]"));
    let recipe = Recipe::expecting(expected.chain(trained.iter().map(|&pattern| pattern.to_owned())));
    recipe.techniques(techniques.train(trained.iter().copied())).adapted(!adapters.is_empty())
}

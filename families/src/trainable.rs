//! What trains, and the recipe that follows from it.

use burn::module::Module;
use gradzoo_conformance::{Adapters, Exemption, Lora, Recipe, Techniques, TrainError, Verdict};
use gradzoo_ops::{Pattern, params};

use crate::family::{Family, Targets};

/// What trains in a cell or in a fine-tune.
#[derive(Clone, Debug, Default)]
pub struct Trainable {
    /// The adapters that the model gets.
    pub adapters: Vec<Lora>,
    /// Patterns for the model's own weights that train.
    pub patterns: Vec<String>,
}

impl Trainable {
    /// The pattern for the embeddings of new tokens.
    pub const TOKEN: &str = "added_tokens";

    /// What trains in a `family`'s cells with this `setting`, or why the `model` has none. `lora` makes the adapters.
    pub fn of_cell<F: Family>(
        family: &F,
        model: &F::Model,
        setting: Adapters,
        lora: impl Fn(&Targets) -> Lora,
    ) -> Result<Self, String> {
        let targets = family.lora_targets(model);
        let (denoiser, encoders) = targets.split_at(1);
        let (targets, patterns): (&[Targets], &[&str]) = match setting {
            Adapters::Off => (&[], family.trainable()),
            Adapters::Unet => (denoiser, family.beside_adapters()),
            Adapters::Text | Adapters::Both | Adapters::Token if encoders.is_empty() => {
                return Err("the model has no text encoder".to_owned());
            }
            Adapters::Text => (encoders, &[]),
            Adapters::Both => (&targets, family.beside_adapters()),
            Adapters::Token => (&[], &[Self::TOKEN]),
            other => return Err(format!("the family has no recipe for `{other}`")),
        };
        let patterns = patterns.iter().map(|&pattern| pattern.to_owned()).collect();
        Ok(Self { adapters: targets.iter().map(lora).collect(), patterns })
    }

    /// The recipe in which exactly this trains, with those of the family's `exemptions` that are about some of it.
    ///
    /// The `model` has no adapters yet: [`Recipe::preparation`] gives it those.
    pub fn recipe<M: Module>(&self, model: &M, mut exemptions: Vec<Exemption>) -> Result<Recipe, TrainError> {
        let (mut techniques, mut expected) = (Techniques::new().train(&self.patterns), self.patterns.clone());
        for lora in &self.adapters {
            techniques = techniques.adapters(lora.clone());
        }
        let is_adapted = !self.adapters.is_empty();
        if is_adapted {
            expected.push("lora_[AB]".to_owned());
            if self.adapters.iter().any(Lora::is_dora) {
                expected.push("lora_magnitude_vector".to_owned());
                let reason = "DoRA takes the lengths of the adapted weight for constants";
                exemptions.push(Exemption::new(Verdict::Surrogate, ["lora_[AB]"], reason));
            }
        } else {
            self.narrow(model, &mut exemptions)?;
        }
        Ok(Recipe::expecting(expected).techniques(techniques).adapted(is_adapted).exempting(exemptions))
    }

    /// Whether the loss depends on any of it, as far as the `exemptions` tell.
    pub fn can_learn<M: Module>(&self, model: &M, exemptions: &[Exemption]) -> Result<bool, TrainError> {
        let mut names = self.names(model)?;
        // A pattern that selects nothing has an error of its own.
        if names.is_empty() || !self.adapters.is_empty() {
            return Ok(true);
        }
        for exemption in
            exemptions.iter().filter(|own| matches!(own.verdict, Verdict::Frozen | Verdict::Inert))
        {
            for text in &exemption.patterns {
                let pattern = Pattern::new(text)?;
                names.retain(|name| !pattern.matches(name));
            }
        }
        Ok(!names.is_empty())
    }

    /// Drops the patterns that select nothing that trains, which a recipe without adapters would refuse.
    fn narrow<M: Module>(&self, model: &M, exemptions: &mut [Exemption]) -> Result<(), TrainError> {
        let mut names = self.names(model)?;
        for exemption in exemptions {
            for text in std::mem::take(&mut exemption.patterns) {
                let pattern = Pattern::new(&text)?;
                if names.iter().any(|name| pattern.matches(name)) {
                    exemption.patterns.push(text);
                }
                if exemption.verdict == Verdict::Frozen {
                    names.retain(|name| !pattern.matches(name));
                }
            }
        }
        Ok(())
    }

    /// The parameters that its patterns select.
    fn names<M: Module>(&self, model: &M) -> Result<Vec<String>, TrainError> {
        let patterns: Vec<_> =
            self.patterns.iter().map(|text| Pattern::new(text)).collect::<Result<_, _>>()?;
        let names = params::layout(model).into_iter().map(|param| param.name);
        Ok(names.filter(|name| patterns.iter().any(|pattern| pattern.matches(name))).collect())
    }
}

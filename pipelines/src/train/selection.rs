//! What trains.

use std::path::PathBuf;

use burn::module::Module;
use gradzoo_conformance::{Exemption, Recipe};
use gradzoo_families::{Family, TUNE_A_VIDEO, Targets, Trainable};
use gradzoo_lora::Lora;
use gradzoo_ops::Rng;
use gradzoo_training::TrainError;

use crate::error::{refuse, within};
use crate::{Pipeline, PipelineError};

const USUAL_RANK: usize = 4;

/// What trains. If nothing is chosen, that is rank-4 adapters, or the set that Tune-A-Video or Hallo trains.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Selection {
    /// Whether the adapters or the full fine-tune take in the UNet. By default they do.
    pub unet: bool,
    /// Whether they take in the text encoders.
    pub text_encoders: bool,
    /// Whether all weights of those components train.
    pub full: bool,
    /// [Patterns](gradzoo_ops::Pattern) for weights that train, anywhere in the model.
    pub patterns: Vec<String>,
    /// The rank of new adapters.
    pub rank: Option<usize>,
    /// Their alpha. The default is the rank.
    pub alpha: Option<f64>,
    /// Whether the adapters are DoRA, with a magnitude for each output.
    pub dora: bool,
    /// The UNet's layers that get them. The default is the attention projections.
    pub unet_layers: Vec<String>,
    /// The same for the text encoders.
    pub text_layers: Vec<String>,
    /// A file of adapters that train on, in the place of new ones.
    pub adapters: Option<PathBuf>,
    /// A new token, and the words whose embedding it starts with.
    pub token: Option<(String, String)>,
    /// How many embeddings the token stands for.
    pub vectors: usize,
}

impl Default for Selection {
    fn default() -> Self {
        Self {
            unet: true,
            text_encoders: false,
            full: false,
            patterns: Vec::new(),
            rank: None,
            alpha: None,
            dora: false,
            unet_layers: Vec::new(),
            text_layers: Vec::new(),
            adapters: None,
            token: None,
            vectors: 1,
        }
    }
}

/// A pipeline whose model is ready to train.
pub(super) struct Prepared {
    pub(super) pipeline: Pipeline,
    pub(super) recipe: Recipe,
    /// Whether the result is a whole model, and not only adapters or a token.
    pub(super) is_whole: bool,
}

#[derive(Clone, Copy)]
pub(super) enum RunKind {
    Lora,
    Token,
    Video,
    Full,
}

impl RunKind {
    pub(super) fn default_learning_rate(self) -> f64 {
        match self {
            Self::Lora => 1e-4,
            Self::Token => 5e-4,
            Self::Video => 3e-5,
            Self::Full => 1e-5,
        }
    }
}

impl Prepared {
    pub(super) fn kind(&self, is_clip: bool) -> RunKind {
        if !gradzoo_lora::adapter_names(&self.pipeline.model).is_empty() {
            RunKind::Lora
        } else if !self.is_whole {
            RunKind::Token
        } else if is_clip {
            RunKind::Video
        } else {
            RunKind::Full
        }
    }
}

impl Selection {
    pub(super) fn apply(
        &self,
        mut pipeline: Pipeline,
        is_clip: bool,
        checkpoints: bool,
        rng: &Rng,
    ) -> Result<Prepared, PipelineError> {
        self.validate(is_clip)?;
        let is_video = pipeline.prompter.family.is_video();
        if is_video && !is_clip {
            return refuse("video", "a clip, since the model is Tune-A-Video", "pictures");
        }
        let inflates = is_clip && !is_video;
        if inflates {
            pipeline.model = pipeline.model.inflate(rng)?;
            pipeline.prompter.family = &TUNE_A_VIDEO;
        }
        let mut trainable = self.trainable(pipeline.prompter.family, &pipeline.model, is_clip)?;
        // The new temporal layers are in no file of the base model, so adapters alone would not do.
        let is_whole = !trainable.patterns.is_empty() || inflates;
        if let Some((token, words)) = &self.token {
            if is_whole {
                let expected = "a run that trains nothing else, or adapters";
                return refuse("placeholder_token", expected, "one that saves a whole model");
            }
            within("num_vectors", self.vectors, 1..=pipeline.prompter.room())?;
            pipeline = pipeline.with_new_token(token, words, self.vectors)?;
            trainable.patterns.push(Trainable::TOKEN.to_owned());
        }

        let exemptions = pipeline.prompter.family.exemptions(&pipeline.model);
        let (model, recipe) = prepare(pipeline.model, &trainable, exemptions, checkpoints, rng)?;
        Ok(Prepared { pipeline: Pipeline { model, ..pipeline }, recipe, is_whole })
    }

    /// Whether an option is about new adapters.
    fn asks_for_adapters(&self) -> bool {
        self.rank.is_some()
            || self.alpha.is_some()
            || (self.dora && self.adapters.is_none())
            || !self.unet_layers.is_empty()
            || !self.text_layers.is_empty()
    }

    /// Whether a new token is all that trains, as in textual inversion.
    pub fn is_token_alone(&self) -> bool {
        self.token.is_some() && Self { token: None, ..self.clone() }.is_default()
    }

    /// Whether nothing says how the components train.
    pub fn is_default(&self) -> bool {
        let asks_for_other =
            self.full || !self.patterns.is_empty() || self.token.is_some() || self.adapters.is_some();
        !(self.asks_for_adapters() || asks_for_other)
    }

    /// Whether all that trains is new, and owes nothing to the values of the weights.
    pub(super) fn is_plain_lora(&self, is_clip: bool) -> bool {
        let reads_weights = self.dora || self.adapters.is_some() || self.token.is_some();
        !(is_clip || reads_weights || self.full) && self.patterns.is_empty()
    }

    fn has_new_adapters(&self, is_clip: bool) -> bool {
        self.asks_for_adapters() || (self.is_default() && !is_clip)
    }

    pub(super) fn validate(&self, is_clip: bool) -> Result<(), PipelineError> {
        let is_by_component = self.has_new_adapters(is_clip) || self.full;
        if is_by_component && !self.unet && !self.text_encoders {
            return refuse("freeze_unet", "--train_text_encoder beside it", "nothing left to train");
        }
        if self.text_encoders && !is_by_component {
            return refuse(
                "train_text_encoder",
                "--rank or --full beside it, to say how they train",
                "neither",
            );
        }
        if self.asks_for_adapters() && (self.full || self.adapters.is_some()) {
            let option = if self.full { "full" } else { "lora" };
            return refuse(option, "no options for new adapters beside it", "some");
        }
        if self.token.as_ref().is_some_and(|(token, _)| token == "__metadata__") {
            return refuse(
                "placeholder_token",
                "a name that its file can hold",
                "`__metadata__`, which safetensors reserves",
            );
        }
        if !self.text_layers.is_empty() && !self.text_encoders {
            return refuse("text_lora_layers", "--train_text_encoder beside it", "none");
        }
        Ok(())
    }

    /// All that trains but a new token. If nothing is chosen for a run on video, that is the family's own set.
    pub(super) fn trainable<F: Family>(
        &self,
        family: &F,
        model: &F::Model,
        is_clip: bool,
    ) -> Result<Trainable, PipelineError> {
        let mut trainable = Trainable { adapters: Vec::new(), patterns: self.patterns.clone() };
        if let Some(path) = &self.adapters {
            trainable.adapters.push(Lora::from_path(path)?);
        }
        if is_clip && self.is_default() {
            trainable.patterns.extend(family.trainable().iter().map(|&pattern| pattern.to_owned()));
        }
        for (index, targets) in family.lora_targets(model).iter().enumerate() {
            let (is_chosen, layers) = if index == 0 {
                (self.unet, &self.unet_layers)
            } else {
                (self.text_encoders, &self.text_layers)
            };
            if is_chosen && self.full {
                trainable.patterns.push(targets.component.to_owned());
            } else if is_chosen && self.has_new_adapters(is_clip) {
                trainable.adapters.push(self.new_adapters(targets, layers));
            }
        }
        if self.full || !trainable.adapters.is_empty() {
            trainable.patterns.extend(family.beside_adapters().iter().map(|&pattern| pattern.to_owned()));
        }
        if self.dora {
            trainable.adapters = trainable.adapters.into_iter().map(Lora::dora).collect();
        }
        Ok(trainable)
    }

    /// On the user's own `layers`, or without any on the `usual` ones.
    fn new_adapters(&self, usual: &Targets, layers: &[String]) -> Lora {
        let rank = self.rank.unwrap_or(USUAL_RANK);
        let lora =
            Lora::new(rank, self.alpha.unwrap_or(rank as f64)).gaussian().in_f32().within(usual.component);
        if layers.is_empty() { lora.targets(usual.layers.iter().copied()) } else { lora.targets(layers) }
    }
}

/// Gives the `model` its adapters, its trainable set and any `checkpoints`, and returns it with its recipe.
pub(super) fn prepare<M: Module>(
    model: M,
    trainable: &Trainable,
    exemptions: Vec<Exemption>,
    checkpoints: bool,
    rng: &Rng,
) -> Result<(M, Recipe), PipelineError> {
    if !trainable.can_learn(&model, &exemptions)? {
        let expected = "a weight that the loss depends on";
        return Err(TrainError::setting("--train", expected, "only ones that cannot change it").into());
    }
    let recipe = trainable.recipe(&model, exemptions)?;
    let mut techniques = recipe.preparation();
    if checkpoints {
        techniques = techniques.checkpoint(["*"]);
    }
    Ok((techniques.apply(model, rng)?, recipe))
}

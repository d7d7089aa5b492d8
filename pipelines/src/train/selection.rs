//! What trains.

use std::path::PathBuf;

use gradzoo_conformance::Recipe;
use gradzoo_lora::Lora;
use gradzoo_models::StableDiffusion;
use gradzoo_ops::{Pattern, Rng, params};
use gradzoo_training::{Techniques, TrainError};

use crate::error::{refuse, within};
use crate::{Pipeline, PipelineError};

const COMPONENTS: [&str; 3] = ["unet", "text_encoder", "text_encoder_2"];
const USUAL_RANK: usize = 4;

/// What trains. If nothing is chosen, that is rank-4 adapters, or on a clip the set that Tune-A-Video trains.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Selection {
    /// Whether the adapters or the full fine-tune take in the UNet. By default they do.
    pub unet: bool,
    /// Whether they take in the text encoders.
    pub text_encoders: bool,
    /// Whether all weights of those components train.
    pub full: bool,
    /// [Patterns](Pattern) for weights that train, anywhere in the model.
    pub patterns: Vec<String>,
    /// The rank of new adapters.
    pub rank: Option<usize>,
    /// Their alpha. The default is the rank.
    pub alpha: Option<f64>,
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
        let chosen = [self.unet, self.text_encoders, self.text_encoders && pipeline.tokenizers.len() == 2];
        let components = Vec::from_iter(
            COMPONENTS.into_iter().zip(chosen).filter_map(|(name, is_chosen)| is_chosen.then_some(name)),
        );
        let asks_adapters = self.rank.is_some()
            || self.alpha.is_some()
            || !(self.unet_layers.is_empty() && self.text_layers.is_empty());
        let asks_other =
            self.full || !self.patterns.is_empty() || self.token.is_some() || self.adapters.is_some();
        let has_new_adapters = asks_adapters || !(asks_other || is_clip);
        if (has_new_adapters || self.full) && components.is_empty() {
            return refuse("freeze_unet", "--train_text_encoder beside it", "nothing left to train");
        }
        if self.text_encoders && !(has_new_adapters || self.full) {
            return refuse(
                "train_text_encoder",
                "--rank or --full beside it, to say how they train",
                "neither",
            );
        }
        if asks_adapters && (self.full || self.adapters.is_some()) {
            return refuse(
                if self.full { "full" } else { "lora" },
                "no options for new adapters beside it",
                "some",
            );
        }
        if !(self.text_layers.is_empty() || self.text_encoders) {
            return refuse("text_lora_layers", "--train_text_encoder beside it", "none");
        }

        let mut trained = self.patterns.clone();
        trained.extend(components.iter().filter(|_| self.full).map(|name| name.to_string()));
        if is_clip && !(asks_adapters || asks_other) {
            trained.extend(StableDiffusion::TUNE_A_VIDEO_TRAINABLE.map(String::from));
        }
        let is_video = pipeline.model.unet().config().is_inflated();
        if is_video && !is_clip {
            return refuse("video", "a clip, since the model is Tune-A-Video", "pictures");
        }
        // The new temporal layers are in no file of the base model, so adapters alone would not do.
        let is_whole = !trained.is_empty() || (is_clip && !is_video);
        if is_clip && !is_video {
            pipeline.model = pipeline.model.inflate(rng)?;
        }
        if let Some((token, words)) = &self.token {
            if is_whole {
                return refuse(
                    "placeholder_token",
                    "a run that trains nothing else, or adapters",
                    "one that saves a whole model",
                );
            }
            within("num_vectors", self.vectors, 1..=pipeline.positions().saturating_sub(2))?;
            pipeline = pipeline.with_new_token(token, words, self.vectors)?;
            trained.push("added_tokens".to_owned());
        }

        let mut adapters = Vec::from_iter(self.adapters.as_deref().map(Lora::from_path).transpose()?);
        adapters.extend(components.iter().filter(|_| has_new_adapters).map(|name| self.new_adapters(name)));
        let mut expected = trained.clone();
        if !adapters.is_empty() {
            expected.push("lora_[AB]".to_owned());
        }
        let unreachable = pipeline.model.unreachable();
        let techniques = adapters
            .into_iter()
            .fold(Techniques::new(), Techniques::adapters)
            .train(trained)
            .freeze(&unreachable);
        pipeline.model =
            if checkpoints { techniques.checkpoint(["*"]) } else { techniques }.apply(pipeline.model, rng)?;
        Ok(Prepared { recipe: recipe(&pipeline.model, &expected, &unreachable)?, pipeline, is_whole })
    }

    fn new_adapters(&self, component: &str) -> Lora {
        let (own, usual) = match component {
            "unet" => (&self.unet_layers, ["to_q", "to_k", "to_v", "to_out.0"]),
            _ => (&self.text_layers, ["q_proj", "k_proj", "v_proj", "out_proj"]),
        };
        let rank = self.rank.unwrap_or(USUAL_RANK);
        let lora = Lora::new(rank, self.alpha.unwrap_or(rank as f64)).within(component);
        if own.is_empty() { lora.targets(usual) } else { lora.targets(own) }
    }
}

/// The declaration for the monitor, with those of the zoo's exemptions that are about something `expected`.
fn recipe(
    model: &StableDiffusion,
    expected: &[String],
    unreachable: &[String],
) -> Result<Recipe, TrainError> {
    let patterns: Vec<_> = expected.iter().map(|text| Pattern::new(text)).collect::<Result<_, _>>()?;
    let mut names = Vec::from_iter(params::layout(model).into_iter().map(|param| param.name));
    names.retain(|name| patterns.iter().any(|pattern| pattern.matches(name)));
    let is_under = |name: &str, path: &str| name.strip_prefix(path).is_some_and(|rest| rest.starts_with('.'));
    let idle =
        Vec::from_iter(unreachable.iter().filter(|path| names.iter().any(|name| is_under(name, path))));
    names.retain(|name| !idle.iter().any(|path| is_under(name, path)));
    let (key_biases, others): (Vec<_>, Vec<_>) =
        names.into_iter().partition(|name| name.ends_with(".k_proj.bias"));
    if others.is_empty() {
        return Err(TrainError::setting(
            "--train",
            "a weight that the loss depends on",
            "only ones that cannot change it",
        ));
    }
    Ok(Recipe::expecting(expected)
        .unreachable(idle, "SDXL takes the first encoder's states from before its last layer and final norm")
        .inert(key_biases, "a key bias adds the same to every score of a softmax"))
}

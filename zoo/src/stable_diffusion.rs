//! Stable Diffusion, SDXL and Tune-A-Video as a subject.

use burn::module::Module;
use burn::tensor::{Device, Tensor};
use gradzoo_conformance::{Adapters, BatchRequest, Recipe, Subject};
use gradzoo_models::{ClipTextConfig, Context, Prompt, StableDiffusion, StableDiffusionConfig, Tokens};
use gradzoo_ops::{AnyTensor, Rng};
use gradzoo_training::{LossError, Objective};

use crate::ZooError;
use crate::family::Family;
use crate::faults::Flaw;
use crate::recipes::{Adapted, UNET_TARGETS, training};
use crate::source::{FRAMES, Size, Source};

const TEXT_TARGETS: &[&str] = &["q_proj", "k_proj", "v_proj", "out_proj"];
/// The length of a prompt for a UNet that comes without its text encoders.
const CONTEXT_TOKENS: usize = 7;

pub(crate) struct Sd {
    config: StableDiffusionConfig,
    model: StableDiffusion,
    pub(crate) size: Size,
    random_weights: bool,
    /// The UNet's, then each text encoder's.
    adapters: Vec<Adapted>,
    flaws: &'static [Flaw],
}

impl Sd {
    pub(crate) fn new(family: Family, source: &Source, flaws: &'static [Flaw]) -> Result<Self, ZooError> {
        let is_video = family == Family::TuneAVideo;
        let config = match (&source.folder, family) {
            (Some(folder), _) => StableDiffusionConfig::from_folder(folder)?,
            (None, Family::Sd21) => StableDiffusionConfig::sd21_tiny(),
            (None, Family::Sdxl) => StableDiffusionConfig::sdxl_tiny(),
            (None, _) => StableDiffusionConfig::sd15_tiny(),
        };
        let inflates = is_video && !config.unet().is_inflated();
        let config = if inflates { config.inflated()? } else { config };
        let rng = Rng::new(source.seed);
        let lazy = config.init(&rng, &source.device);
        let (frames, trained) =
            if is_video { (FRAMES, &StableDiffusion::TUNE_A_VIDEO_TRAINABLE[..]) } else { (1, &["*"][..]) };
        let size = source.size(config.unet(), frames, &lazy, trained)?;
        let model = source.fill(lazy, |folder| {
            let model = StableDiffusion::load(folder, &source.device)?;
            if inflates { model.inflate(&rng) } else { Ok(model) }
        })?;

        let encoders = &["text_encoder", "text_encoder_2"][..config.text_encoders().len()];
        let adapters = [source.adapters("unet", UNET_TARGETS)]
            .into_iter()
            .chain(encoders.iter().map(|name| source.adapters(name, TEXT_TARGETS)))
            .collect();
        Ok(Self { config, model, size, random_weights: source.random_weights, adapters, flaws })
    }

    fn prompt(&self, request: &mut BatchRequest) -> Prompt {
        let (batch, unet, encoders) = (self.size.latents[0], self.config.unet(), self.config.text_encoders());
        let time_ids =
            |rng: &mut Rng| Vec::from_iter((0..batch).map(|_| [(); 6].map(|()| rng.below(1024) as f32)));
        let Some(length) = encoders.iter().map(ClipTextConfig::positions).min() else {
            let context = Context::from(request.normal([batch, CONTEXT_TOKENS, unet.context_width()]));
            return match unet.pooled_width() {
                Some(width) => {
                    context.with_added(request.normal([batch, width]), &time_ids(request.rng())).into()
                }
                None => context.into(),
            };
        };
        let first = tokens(&encoders[0], batch, length, request);
        match encoders.get(1) {
            Some(second) => {
                Prompt::sdxl(first, tokens(second, batch, length, request), &time_ids(request.rng()))
            }
            None => first.into(),
        }
    }
}

/// Random prompts whose only end token is their last, so that the pooled vector depends on every token.
fn tokens(encoder: &ClipTextConfig, batch: usize, length: usize, request: &mut BatchRequest) -> Tokens {
    let (vocabulary, end) = (encoder.vocabulary(), encoder.end_token());
    let ids = request.draw(batch, |rng| {
        let id = |index: usize| {
            if (index + 1).is_multiple_of(length) {
                end
            } else {
                (end + 1 + rng.below(vocabulary - 1)) % vocabulary
            }
        };
        (0..batch * length).map(id).collect()
    });
    Tokens::new(ids.chunks(length)).expect("the rows are equally long")
}

impl Objective<StableDiffusion> for Sd {
    /// An image is a clip of one frame here.
    type Batch = (Tensor<5>, Prompt);

    fn loss(
        &self,
        model: &StableDiffusion,
        (latents, prompt): &Self::Batch,
        rng: &mut Rng,
    ) -> Result<Tensor<1>, LossError> {
        Ok(model.video_loss(latents.clone(), prompt, rng)?)
    }

    fn draws_from_burn(&self) -> bool {
        false
    }
}

impl Subject for Sd {
    type Model = StableDiffusion;

    fn model(&self, _: &Device) -> StableDiffusion {
        self.model.clone().train()
    }

    fn recipe(&self, adapters: Adapters) -> Result<Recipe, String> {
        let has_encoder = !self.config.text_encoders().is_empty();
        let adapters = match adapters {
            Adapters::Off => &[],
            Adapters::Unet => &self.adapters[..1],
            _ if !has_encoder => return Err("the model has no text encoder".to_owned()),
            Adapters::Text => &self.adapters[1..],
            Adapters::Both | Adapters::On => &self.adapters[..],
            _ => return Err(format!("the model has no recipe for the adapters `{adapters:?}`")),
        };
        let (is_plain, is_video) = (adapters.is_empty(), self.config.unet().is_inflated());
        let mut recipe = match (is_plain, is_video) {
            (true, true) => training(&[], &StableDiffusion::TUNE_A_VIDEO_TRAINABLE),
            (true, false) => Recipe::expecting(["*"]),
            (false, _) => training(adapters, &[]),
        };
        if !self.flaws.contains(&Flaw::UndeclaredUnreachable) {
            let reason = "SDXL takes the first encoder's states from before its last layers and final norm";
            recipe = recipe.unreachable(self.model.unreachable(), reason);
        }
        if is_plain && has_encoder && !is_video {
            recipe = recipe.inert(["k_proj.bias"], "a key bias adds the same to every score of a softmax");
        }
        Ok(recipe.random_weights(self.random_weights))
    }

    fn batch(&self, request: &mut BatchRequest) -> Self::Batch {
        (request.normal(self.size.latents), self.prompt(request))
    }

    fn output(
        &self,
        model: &StableDiffusion,
        (latents, prompt): &Self::Batch,
        _: &mut Rng,
    ) -> Result<AnyTensor, LossError> {
        let timesteps = vec![500.0; self.size.latents[0]];
        Ok(model.unet().forward_video(latents.clone(), &timesteps, model.encode(prompt)?)?.into())
    }
}

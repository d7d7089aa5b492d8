//! Stable Diffusion as a subject.

use burn::module::Module;
use burn::tensor::{Device, Tensor};
use gradzoo_lora::Lora;
use gradzoo_models::{Prompt, StableDiffusion, StableDiffusionConfig, Tokens};
use gradzoo_ops::{AnyTensor, Rng};
use gradzoo_training::{LossError, Objective, Techniques};

use super::ZooError;
use super::family::Family;
use super::source::{Size, Source};
use crate::{Adapters, BatchRequest, Recipe, Subject};

const UNET_TARGETS: &[&str] = &["to_q", "to_k", "to_v", "to_out.0"];
const TEXT_TARGETS: &[&str] = &["q_proj", "k_proj", "v_proj", "out_proj"];
/// The length of a prompt for a UNet that comes without its text encoder.
const CONTEXT_TOKENS: usize = 7;

pub(super) struct Sd {
    config: StableDiffusionConfig,
    model: StableDiffusion,
    pub(super) size: Size,
    random_weights: bool,
    unet_adapters: Lora,
    text_adapters: Lora,
}

impl Sd {
    pub(super) fn new(family: Family, source: &Source) -> Result<Self, ZooError> {
        let config = match (&source.folder, family) {
            (Some(folder), _) => StableDiffusionConfig::from_folder(folder)?,
            (None, Family::Sd15) => StableDiffusionConfig::sd15_tiny(),
            (None, Family::Sd21) => StableDiffusionConfig::sd21_tiny(),
        };
        let device = Device::flex().autodiff();
        let lazy = config.init(&Rng::new(source.seed), &device);
        let size = source.size(config.unet(), lazy.num_params())?;
        Ok(Self {
            model: source.weights().map_or(Ok(lazy), |folder| StableDiffusion::load(folder, &device))?,
            config,
            size,
            random_weights: source.random_weights,
            unet_adapters: source.adapters("unet", UNET_TARGETS),
            text_adapters: source.adapters("text_encoder", TEXT_TARGETS),
        })
    }
}

impl Objective<StableDiffusion> for Sd {
    type Batch = (Tensor<4>, Prompt);

    fn loss(
        &self,
        model: &StableDiffusion,
        (latents, prompt): &Self::Batch,
        rng: &mut Rng,
    ) -> Result<Tensor<1>, LossError> {
        Ok(model.loss(latents.clone(), prompt, rng)?)
    }

    fn draws_from_burn(&self) -> bool {
        false
    }
}

impl Subject for Sd {
    type Model = StableDiffusion;

    fn model(&self, _: &Device) -> StableDiffusion {
        self.model.clone()
    }

    fn recipe(&self, adapters: Adapters) -> Result<Recipe, String> {
        let has_encoder = self.config.text_encoder().is_some();
        let (unet, text) = (("unet", &self.unet_adapters), ("text_encoder", &self.text_adapters));
        let recipe = match adapters {
            Adapters::Off if has_encoder => Recipe::expecting(["*"]).inert(
                ["text_encoder.*.k_proj.bias"],
                "a key bias adds the same to every score of a softmax",
            ),
            Adapters::Off => Recipe::expecting(["*"]),
            Adapters::Unet => adapted(&[unet]),
            _ if !has_encoder => return Err("the model has no text encoder".to_owned()),
            Adapters::Text => adapted(&[text]),
            Adapters::Both => adapted(&[unet, text]),
        };
        Ok(recipe.random_weights(self.random_weights))
    }

    fn batch(&self, request: &mut BatchRequest) -> Self::Batch {
        let (Size { batch, side, .. }, unet) = (self.size, self.config.unet());
        let latents = request.normal([batch, unet.in_channels(), side, side]);
        let Some(encoder) = self.config.text_encoder() else {
            return (latents, request.normal([batch, CONTEXT_TOKENS, unet.context_width()]).into());
        };
        let row = |_| {
            (0..encoder.positions()).map(|_| request.rng().below(encoder.vocabulary())).collect::<Vec<_>>()
        };
        (latents, Tokens::new((0..batch).map(row)).expect("the rows are equally long").into())
    }

    fn output(
        &self,
        model: &StableDiffusion,
        (latents, prompt): &Self::Batch,
        _: &mut Rng,
    ) -> Result<AnyTensor, LossError> {
        Ok(model
            .unet()
            .forward(latents.clone(), &vec![500.0; self.size.batch], model.encode(prompt)?)?
            .into())
    }
}

/// The recipe in which exactly the adapters of these components train.
fn adapted(components: &[(&str, &Lora)]) -> Recipe {
    let techniques = components
        .iter()
        .fold(Techniques::new(), |techniques, (_, lora)| techniques.adapters((*lora).clone()));
    Recipe::expecting(components.iter().map(|(name, _)| format!("{name}.*.lora_[AB]"))).techniques(techniques)
}

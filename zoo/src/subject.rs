//! Any family as a subject of the gate.

use std::collections::BTreeMap;

use burn::module::Module;
use burn::tensor::{Device, Tensor};
use gradzoo_conformance::{Adapters, BatchRequest, Cell, CellReport, Checker, Recipe, Subject};
use gradzoo_families::{BatchShape, Family, Targets, Trainable};
use gradzoo_lora::Lora;
use gradzoo_ops::{AnyTensor, Rng};
use gradzoo_training::{LossError, Objective};

use crate::ZooError;
use crate::extra::Extra;
use crate::faults::Flaws;

/// The length of a prompt for a denoiser that comes without its text encoders.
const CONTEXT_TOKENS: usize = 7;
/// The rank and the alpha of new adapters differ, so that a lost scale would show.
const RANK: usize = 4;
const ALPHA: f64 = 8.0;

/// Gives a batch those of the flaws that are in the data, and what a technique does to it.
pub(crate) type Vary<F> = fn(Batch<F>, Flaws, Option<Extra>, &mut BatchRequest) -> Batch<F>;
type Batch<F> = <F as Objective<<F as Family>::Model>>::Batch;

/// What all cells of a family share.
pub(crate) struct Loaded<F: Family> {
    pub(crate) family: &'static F,
    pub(crate) model: F::Model,
    /// `[B, C, F, H, W]`.
    pub(crate) latents: [usize; 5],
    /// Those of a parity case, by component. They stand in for new ones.
    pub(crate) own_adapters: BTreeMap<String, Lora>,
    pub(crate) random_weights: bool,
    pub(crate) flaws: Flaws,
    pub(crate) extra: Option<Extra>,
    pub(crate) vary: Vary<F>,
}

/// The model and the recipe of one cell.
struct InCell<'a, F: Family> {
    loaded: &'a Loaded<F>,
    model: F::Model,
    recipe: Result<Recipe, String>,
}

impl<F: Family> Loaded<F> {
    pub(crate) fn check(&self, checker: &Checker, cell: &Cell) -> Result<CellReport, ZooError> {
        let mut model = self.model.clone();
        if cell.adapters() == Adapters::Token {
            model = self.family.with_new_token(model)?;
        }
        let recipe =
            match Trainable::of_cell(self.family, &model, cell.adapters(), |targets| self.lora(targets)) {
                Ok(trainable) => Ok(self.recipe(&model, &trainable)?),
                Err(reason_to_skip) => Err(reason_to_skip),
            };
        let mut checker = self.flaws.in_checker(checker.clone().uneven_shares());
        if let Some(extra) = self.extra {
            checker = extra.in_checker(checker);
        }
        if self.latents[0] > 1 {
            checker = checker.independent_samples(self.latents[0]);
        }
        Ok(checker.without_tf32().check(&InCell { loaded: self, model, recipe }, cell)?)
    }

    fn lora(&self, Targets { component, layers }: &Targets) -> Lora {
        let lora = match self.own_adapters.get(*component) {
            Some(own) => own.clone(),
            None => Lora::new(RANK, ALPHA).within(*component).targets(layers.iter().copied()),
        };
        match self.extra {
            Some(extra) => extra.in_lora(lora),
            None => lora,
        }
    }

    fn recipe(&self, model: &F::Model, trainable: &Trainable) -> Result<Recipe, ZooError> {
        let exemptions = self.flaws.in_exemptions(self.family.exemptions(model));
        let mut recipe = trainable.recipe(model, exemptions)?.random_weights(self.random_weights);
        if !self.flaws.blocks.is_empty() {
            recipe = recipe.blocks(self.flaws.blocks.iter().copied());
        }
        Ok(recipe)
    }
}

impl<F: Family> Objective<F::Model> for InCell<'_, F> {
    type Batch = F::Batch;

    fn loss(&self, model: &F::Model, batch: &F::Batch, rng: &mut Rng) -> Result<Tensor<1>, LossError> {
        self.loaded.family.loss(model, batch, rng)
    }

    fn draws_from_burn(&self) -> bool {
        self.loaded.family.draws_from_burn()
    }
}

impl<F: Family> Subject for InCell<'_, F> {
    type Model = F::Model;

    fn model(&self, _: &Device) -> F::Model {
        self.model.clone().train()
    }

    fn recipe(&self, _: Adapters) -> Result<Recipe, String> {
        self.recipe.clone()
    }

    fn batch(&self, request: &mut BatchRequest) -> F::Batch {
        let Loaded { family, latents, flaws, extra, vary, .. } = *self.loaded;
        let mut shape = BatchShape { latents, context_tokens: CONTEXT_TOKENS };
        if let Some(extra) = extra {
            shape = extra.in_shape(shape, request);
        }
        vary(family.random_batch(&self.model, shape, request), flaws, extra, request)
    }

    fn output(&self, model: &F::Model, batch: &F::Batch, _: &mut Rng) -> Result<AnyTensor, LossError> {
        Ok(self.loaded.family.predict(model, batch)?.into())
    }
}

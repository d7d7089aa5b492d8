//! The faults in the zoo's own models, each set up as the original code has it.

use burn::tensor::{Device, Tensor};
use gradzoo_checkpointing::{Call, Checkpoint, Output};
use gradzoo_conformance::{Adapters, BatchRequest, Cell, CellReport, Checker, Recipe, Subject};
use gradzoo_models::HalloConditions;
use gradzoo_ops::{AnyTensor, Rng};
use gradzoo_training::{LossError, Objective, TrainError};

use super::{Fault, Setup};
use crate::family::Family;

const IMAGES: &[Family] = &[Family::Sd15, Family::Sd21, Family::Sdxl];
/// None of the originals wraps the mid block.
const DOWN_AND_UP: &[&str] = &["down_blocks", "up_blocks"];
const TEXT_DOWN_AND_UP: &[&str] = &["encoder.layers", "down_blocks", "up_blocks"];

const fn reported(
    families: &'static [Family],
    adapters: Adapters,
    reentrant: &'static [&'static str],
) -> Setup {
    Setup::Zoo { families, adapters, reentrant: Some(reentrant), prepare: |conditions| conditions }
}

pub(super) const FAULTS: [Fault; 6] = [
    Fault {
        name: "tune-a-video-checkpointing",
        summary: "a reentrant checkpoint leaves the down blocks untrained, since nothing before them needs a gradient",
        setup: reported(&[Family::TuneAVideo], Adapters::Off, DOWN_AND_UP),
    },
    Fault {
        name: "hallo-uncond-audio",
        summary: "dropped audio cuts off the audio projection, and under a reentrant checkpoint the down blocks too",
        setup: Setup::Zoo {
            families: &[Family::Hallo],
            adapters: Adapters::Off,
            reentrant: Some(DOWN_AND_UP),
            prepare: HalloConditions::without_audio,
        },
    },
    Fault {
        name: "lora-checkpointing",
        summary: "a reentrant checkpoint leaves the adapters of the text encoder and the down blocks at their start",
        setup: reported(IMAGES, Adapters::Both, TEXT_DOWN_AND_UP),
    },
    Fault {
        name: "lora-text-encoder-only",
        summary: "with adapters only in the text encoder, a reentrant checkpoint leaves the loss without a graph",
        setup: reported(IMAGES, Adapters::Text, TEXT_DOWN_AND_UP),
    },
    Fault {
        name: "sdxl-unused-tail",
        summary: "the first encoder's last layer and final norm are declared trainable, but the loss never uses them",
        setup: reported(&[Family::Sdxl], Adapters::Off, &[]),
    },
    Fault {
        name: "batch-mixing",
        summary: "Hallo's tiling gives the frames of one clip another clip's reference image",
        setup: Setup::Zoo {
            families: &[Family::Hallo],
            adapters: Adapters::Off,
            reentrant: None,
            prepare: HalloConditions::with_original_tiling,
        },
    },
];

/// Runs `cell` without exemptions, and with a reentrant checkpoint on the `blocks`.
pub(crate) fn check_as_reported<S: Subject>(
    checker: &Checker,
    subject: &S,
    cell: &Cell,
    blocks: &[&str],
) -> Result<CellReport, TrainError> {
    checker.clone().checkpoint(Reentrant).check(&AsReported { subject, blocks }, cell)
}

/// PyTorch's reentrant checkpoint: it joins the graph through its inputs alone, never through its parameters.
struct Reentrant;

impl Checkpoint for Reentrant {
    fn run(&self, call: Call<'_>) -> Output {
        if call.has_tracked_input() { call.recompute() } else { call.run_detached() }
    }
}

/// A subject as it was set up in the fault's report: with the original's checkpoints, and no exemptions.
struct AsReported<'a, S> {
    subject: &'a S,
    blocks: &'a [&'a str],
}

impl<S: Subject> Objective<S::Model> for AsReported<'_, S> {
    type Batch = S::Batch;

    fn loss(&self, model: &S::Model, batch: &S::Batch, rng: &mut Rng) -> Result<Tensor<1>, LossError> {
        self.subject.loss(model, batch, rng)
    }

    fn draws_from_burn(&self) -> bool {
        self.subject.draws_from_burn()
    }
}

impl<S: Subject> Subject for AsReported<'_, S> {
    type Model = S::Model;

    fn model(&self, device: &Device) -> S::Model {
        self.subject.model(device)
    }

    fn recipe(&self, adapters: Adapters) -> Result<Recipe, String> {
        let recipe = self.subject.recipe(adapters)?.without_exemptions();
        Ok(recipe.blocks(self.blocks.iter().copied()))
    }

    fn batch(&self, request: &mut BatchRequest) -> S::Batch {
        self.subject.batch(request)
    }

    fn output(&self, model: &S::Model, batch: &S::Batch, rng: &mut Rng) -> Result<AnyTensor, LossError> {
        self.subject.output(model, batch, rng)
    }
}

//! The faults in the zoo's own models, each set up as the original code has it.

use burn::tensor::{Device, Tensor};
use gradzoo_checkpointing::{Call, Checkpoint, Output};
use gradzoo_conformance::{Adapters, BatchRequest, Cell, CellReport, Checker, Recipe, Subject};
use gradzoo_ops::{AnyTensor, Rng};
use gradzoo_training::{LossError, Objective, TrainError};

use super::{Fault, Setup};
use crate::family::Family;

const IMAGES: &[Family] = &[Family::Sd15, Family::Sd21, Family::Sdxl];
/// None of the originals wraps the mid block.
const DOWN_AND_UP: &[&str] = &["down_blocks", "up_blocks"];
const TEXT_DOWN_AND_UP: &[&str] = &["encoder.layers", "down_blocks", "up_blocks"];

/// One way in which a set-up differs from the sound one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Flaw {
    /// The checkpoint is PyTorch's reentrant one.
    Reentrant,
    /// The recipe does not declare the modules that the loss never uses.
    UndeclaredUnreachable,
    /// The recipe does not declare what Hallo's dropped audio silences.
    UndeclaredSilence,
    /// The recipe declares no exemption and no condition at all.
    NoExemptions,
    /// Hallo's audio is dropped in every batch.
    NoAudio,
    /// Hallo's reference images are tiled over the frames as in the original.
    OriginalTiling,
}

pub(super) const FAULTS: [Fault; 9] = [
    Fault {
        name: "tune-a-video-checkpointing",
        summary: "a reentrant checkpoint leaves the down blocks untrained, since nothing before them needs a gradient",
        setup: Setup::Zoo {
            families: &[Family::TuneAVideo],
            adapters: Adapters::Off,
            blocks: DOWN_AND_UP,
            flaws: &[Flaw::Reentrant],
        },
    },
    Fault {
        name: "hallo-uncond-audio",
        summary: "Hallo's step without audio as it was reported, which has the next three faults at once",
        setup: hallo(DOWN_AND_UP, &[Flaw::Reentrant, Flaw::NoExemptions, Flaw::NoAudio]),
    },
    Fault {
        name: "hallo-dropped-audio",
        summary: "dropped audio cuts off the audio projection, and the recipe does not say so",
        setup: hallo(&[], &[Flaw::UndeclaredSilence]),
    },
    Fault {
        name: "hallo-checkpointing",
        summary: "on a step without audio, a reentrant checkpoint leaves the down blocks untrained",
        setup: hallo(DOWN_AND_UP, &[Flaw::Reentrant]),
    },
    Fault {
        name: "hallo-unused-motion",
        summary: "the motion modules of two blocks are declared trainable, but never called",
        setup: hallo(&[], &[Flaw::UndeclaredUnreachable]),
    },
    Fault {
        name: "lora-checkpointing",
        summary: "a reentrant checkpoint leaves the adapters of the text encoder and the down blocks at their start",
        setup: Setup::Zoo {
            families: IMAGES,
            adapters: Adapters::Both,
            blocks: TEXT_DOWN_AND_UP,
            flaws: &[Flaw::Reentrant],
        },
    },
    Fault {
        name: "lora-text-encoder-only",
        summary: "with adapters only in the text encoder, a reentrant checkpoint leaves the loss without a graph",
        setup: Setup::Zoo {
            families: IMAGES,
            adapters: Adapters::Text,
            blocks: TEXT_DOWN_AND_UP,
            flaws: &[Flaw::Reentrant],
        },
    },
    Fault {
        name: "sdxl-unused-tail",
        summary: "the first encoder's last layer and final norm are declared trainable, but the loss never uses them",
        setup: Setup::Zoo {
            families: &[Family::Sdxl],
            adapters: Adapters::Off,
            blocks: &[],
            flaws: &[Flaw::UndeclaredUnreachable],
        },
    },
    Fault {
        name: "batch-mixing",
        summary: "Hallo's tiling gives the frames of one clip another clip's reference image",
        setup: hallo(&[], &[Flaw::OriginalTiling]),
    },
];

const fn hallo(blocks: &'static [&'static str], flaws: &'static [Flaw]) -> Setup {
    Setup::Zoo { families: &[Family::Hallo], adapters: Adapters::Off, blocks, flaws }
}

/// Runs `cell` with those of the `flaws` that are not the subject's own, and a checkpoint on the `blocks` if any.
pub(crate) fn check_with_flaws<S: Subject>(
    mut checker: Checker,
    subject: &S,
    cell: &Cell,
    blocks: &[&str],
    flaws: &[Flaw],
) -> Result<CellReport, TrainError> {
    if flaws.contains(&Flaw::Reentrant) {
        checker = checker.checkpoint(Reentrant);
    }
    let has_exemptions = !flaws.contains(&Flaw::NoExemptions);
    checker.check(&AsReported { subject, blocks, has_exemptions }, cell)
}

/// PyTorch's reentrant checkpoint: it joins the graph through its inputs alone, never through its parameters.
struct Reentrant;

impl Checkpoint for Reentrant {
    fn run(&self, call: Call<'_>) -> Output {
        if call.has_tracked_input() { call.recompute() } else { call.run_detached() }
    }
}

/// A subject as it was set up in the fault's report: with checkpoints where the original has them.
struct AsReported<'a, S> {
    subject: &'a S,
    blocks: &'a [&'a str],
    has_exemptions: bool,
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
        let mut recipe = self.subject.recipe(adapters)?;
        if !self.has_exemptions {
            recipe = recipe.without_exemptions();
        }
        if !self.blocks.is_empty() {
            recipe = recipe.blocks(self.blocks.iter().copied());
        }
        Ok(recipe)
    }

    fn batch(&self, request: &mut BatchRequest) -> S::Batch {
        self.subject.batch(request)
    }

    fn output(&self, model: &S::Model, batch: &S::Batch, rng: &mut Rng) -> Result<AnyTensor, LossError> {
        self.subject.output(model, batch, rng)
    }
}

//! Known ways to train wrongly without an error, as broken parts that go where the sound ones do.

use burn::tensor::{Device, Tensor};
use gradzoo_checkpointing::{Call, Checkpoint, Output};
use gradzoo_ops::{AnyTensor, Rng};
use gradzoo_training::{LossError, Objective};

use super::ZooError;
use super::family::Family;
use super::hallo::NO_AUDIO;
use crate::{Adapters, BatchRequest, Cell, CellReport, Checker, Checkpointing, Recipe, Subject};

/// A fault that can be injected.
#[derive(Debug)]
pub struct Fault {
    name: &'static str,
    summary: &'static str,
    /// The families that it can be put into. The first is the default.
    pub(super) families: &'static [Family],
    adapters: Adapters,
    /// The blocks that get a reentrant checkpoint, which are those that the original code wraps.
    reentrant: &'static [&'static str],
    /// What every batch meets.
    condition: Option<&'static str>,
}

const IMAGES: &[Family] = &[Family::Sd15, Family::Sd21, Family::Sdxl];
/// None of the originals wraps the mid block.
const DOWN_AND_UP: &[&str] = &["down_blocks", "up_blocks"];
const TEXT_DOWN_AND_UP: &[&str] = &["encoder.layers", "down_blocks", "up_blocks"];

static FAULTS: [Fault; 5] = [
    Fault {
        name: "tune-a-video-checkpointing",
        summary: "a reentrant checkpoint leaves the down blocks untrained, since nothing before them needs a gradient",
        families: &[Family::TuneAVideo],
        adapters: Adapters::Off,
        reentrant: DOWN_AND_UP,
        condition: None,
    },
    Fault {
        name: "hallo-uncond-audio",
        summary: "dropped audio cuts off the audio projection, and under a reentrant checkpoint the down blocks too",
        families: &[Family::Hallo],
        adapters: Adapters::Off,
        reentrant: DOWN_AND_UP,
        condition: Some(NO_AUDIO),
    },
    Fault {
        name: "lora-checkpointing",
        summary: "a reentrant checkpoint leaves the adapters of the text encoder and the down blocks at their start",
        families: IMAGES,
        adapters: Adapters::Both,
        reentrant: TEXT_DOWN_AND_UP,
        condition: None,
    },
    Fault {
        name: "lora-text-encoder-only",
        summary: "with adapters only in the text encoder, a reentrant checkpoint leaves the loss without a graph",
        families: IMAGES,
        adapters: Adapters::Text,
        reentrant: TEXT_DOWN_AND_UP,
        condition: None,
    },
    Fault {
        name: "sdxl-unused-tail",
        summary: "the first encoder's last layer and final norm are declared trainable, but the loss never uses them",
        families: &[Family::Sdxl],
        adapters: Adapters::Off,
        reentrant: &[],
        condition: None,
    },
];

/// Every fault that can be injected.
pub fn faults() -> &'static [Fault] {
    &FAULTS
}

impl Fault {
    /// The name that `--inject` takes.
    pub fn name(&self) -> &str {
        self.name
    }

    /// What goes wrong, in a line.
    pub fn summary(&self) -> &str {
        self.summary
    }

    pub(super) fn named(name: &str) -> Result<&'static Self, ZooError> {
        let known = || format!("one of {}", Vec::from_iter(FAULTS.iter().map(Self::name)).join(", "));
        FAULTS
            .iter()
            .find(|fault| fault.name == name)
            .ok_or_else(|| ZooError::option("inject", known(), format!("`{name}`")))
    }

    pub(super) fn cell(&self, family: Family) -> Cell {
        let checkpointing = if self.reentrant.is_empty() { Checkpointing::Off } else { Checkpointing::Block };
        Cell::new(family.name(), checkpointing, self.adapters, 1)
    }

    /// Runs `cell` of the sound `subject` with this fault in it.
    pub(super) fn check<S: Subject>(
        &self,
        checker: &Checker,
        subject: &S,
        cell: &Cell,
    ) -> Result<CellReport, ZooError> {
        Ok(checker.clone().checkpoint(Reentrant).check(&AsReported { subject, fault: self }, cell)?)
    }
}

/// PyTorch's reentrant checkpoint: it joins the graph through its inputs alone, never through its parameters.
struct Reentrant;

impl Checkpoint for Reentrant {
    fn run(&self, call: Call<'_>) -> Output {
        if call.has_tracked_input() { call.recompute() } else { call.run_detached() }
    }
}

/// A subject as it was set up in the fault's report: with the original's checkpoints and batches, and no exemptions.
struct AsReported<'a, S> {
    subject: &'a S,
    fault: &'a Fault,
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
        let recipe = Recipe { exemptions: Vec::new(), ..self.subject.recipe(adapters)? };
        Ok(recipe.blocks(self.fault.reentrant.iter().copied()))
    }

    fn batch(&self, request: &mut BatchRequest) -> S::Batch {
        request.condition = self.fault.condition.map(Into::into);
        self.subject.batch(request)
    }

    fn output(&self, model: &S::Model, batch: &S::Batch, rng: &mut Rng) -> Result<AnyTensor, LossError> {
        self.subject.output(model, batch, rng)
    }
}

//! The faults in the zoo's own models, each set up as the original code has it.

use gradzoo_conformance::Adapters;

use super::fault::{Fault, Setup};
use super::flaws::{Flaw, Flaws};

const IMAGES: &[&str] = &["sd15", "sd21", "sdxl"];
/// None of the originals wraps the mid block.
const DOWN_AND_UP: &[&str] = &["down_blocks", "up_blocks"];
const TEXT_DOWN_AND_UP: &[&str] = &["encoder.layers", "down_blocks", "up_blocks"];

pub(super) const FAULTS: [Fault; 9] = [
    Fault {
        name: "tune-a-video-checkpointing",
        summary: "a reentrant checkpoint leaves the down blocks untrained, since nothing before them needs a gradient",
        setup: Setup::Zoo {
            families: &["tune-a-video"],
            adapters: Adapters::Off,
            flaws: Flaws { blocks: DOWN_AND_UP, all: &[Flaw::Reentrant] },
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
            flaws: Flaws { blocks: TEXT_DOWN_AND_UP, all: &[Flaw::Reentrant] },
        },
    },
    Fault {
        name: "lora-text-encoder-only",
        summary: "with adapters only in the text encoder, a reentrant checkpoint leaves the loss without a graph",
        setup: Setup::Zoo {
            families: IMAGES,
            adapters: Adapters::Text,
            flaws: Flaws { blocks: TEXT_DOWN_AND_UP, all: &[Flaw::Reentrant] },
        },
    },
    Fault {
        name: "sdxl-unused-tail",
        summary: "the first encoder's last layer and final norm are declared trainable, but the loss never uses them",
        setup: Setup::Zoo {
            families: &["sdxl"],
            adapters: Adapters::Off,
            flaws: Flaws { blocks: &[], all: &[Flaw::UndeclaredUnreachable] },
        },
    },
    Fault {
        name: "batch-mixing",
        summary: "Hallo's tiling gives the frames of one clip another clip's reference image",
        setup: hallo(&[], &[Flaw::OriginalTiling]),
    },
];

const fn hallo(blocks: &'static [&'static str], flaws: &'static [Flaw]) -> Setup {
    Setup::Zoo { families: &["hallo"], adapters: Adapters::Off, flaws: Flaws { blocks, all: flaws } }
}

//! `demo`.

use std::path::{Path, PathBuf};

use clap::{Args, ValueEnum};
use gradzoo_conformance::devices::Device;
use gradzoo_pipelines::{EditDemo, Event, PortraitDemo};

use super::progress::Progress;
use crate::terminal::{Outcome, print};

#[derive(Args)]
pub(crate) struct Demo {
    /// A new folder for the data, the models and the samples
    #[arg(default_value = "gradzoo-demo")]
    folder: PathBuf,
    /// Run only this part [default: all three]
    #[arg(long)]
    part: Option<Part>,
    /// The steps of each part's fine-tune
    #[arg(long, value_name = "N")]
    steps: Option<u64>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Part {
    /// Stable Diffusion learns to draw four shapes
    Shapes,
    /// Tune-A-Video turns a moving red disc blue
    Edit,
    /// Hallo opens a drawn mouth with the loudness of a sound
    Portrait,
}

pub(crate) fn demo(options: &Demo, device: &Device) -> Outcome {
    let mut has_passed = true;
    for part in options.part.as_ref().map_or(Part::value_variants(), std::slice::from_ref) {
        has_passed &= part.run(&options.folder, options.steps, device)?;
    }
    Ok(has_passed)
}

impl Part {
    fn run(self, root: &Path, steps: Option<u64>, device: &Device) -> Outcome {
        let progress = Progress::new();
        let tell = &|event: Event<'_>| progress.show(event);
        let (has_passed, score, sheet, rows) = match self {
            Self::Shapes => {
                let mut demo = gradzoo_pipelines::Demo::default();
                demo.steps = steps.unwrap_or(demo.steps);
                let score = demo.run(root, device, tell)?;
                (
                    score.passed(),
                    score.to_string(),
                    "samples.png",
                    "the pictures, the samples before, and the samples after",
                )
            }
            Self::Edit => {
                let mut demo = EditDemo::default();
                demo.steps = steps.unwrap_or(demo.steps);
                let score = demo.run(&root.join("edit"), device, tell)?;
                (score.passed(), score.to_string(), "edit/edit.png", "the clip and its edit")
            }
            Self::Portrait => {
                let mut demo = PortraitDemo::default();
                demo.steps = steps.unwrap_or(demo.steps);
                let score = demo.run(&root.join("portrait"), device, tell)?;
                (score.passed(), score.to_string(), "portrait/talking.png", "the loudness and the frames")
            }
        };
        drop(progress);
        print(format_args!("{score}{} has {rows}\n", root.join(sheet).display()))?;
        Ok(has_passed)
    }
}

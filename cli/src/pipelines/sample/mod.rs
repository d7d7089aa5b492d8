//! `sample`.

mod portrait;
mod prompts;

use std::path::{Path, PathBuf};

use clap::{Args, ValueEnum};
use gradzoo_conformance::devices::Device;
use gradzoo_ops::files::FileError;
use gradzoo_pipelines::{Frames, Method, ModelSource, Size};
use portrait::PortraitOptions;

use super::model::Model;
use crate::outputs;
use crate::terminal::Outcome;

#[derive(Args)]
#[command(rename_all = "snake_case")]
pub(crate) struct Sample {
    /// What the picture shows; may be repeated
    #[arg(long, value_name = "TEXT", required_unless_present = "source_image")]
    prompt: Vec<String>,
    /// The pictures of each prompt, whose seeds count up from --seed
    #[arg(long, visible_alias = "num_images", value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u64).range(1..=10_000), conflicts_with = "latents")]
    num_images_per_prompt: u64,
    /// What the guidance leads away from
    #[arg(long, value_name = "TEXT")]
    negative_prompt: Option<String>,
    /// A .png, .gif or .mp4, a FOLDER/ of frames, or a .safetensors file for the unrounded pixels; several are numbered, as NAME-1.png [default: sample.png, sample.gif or for Hallo sample.mp4, with a number if that exists]
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Adapters in any dialect; may be repeated
    #[arg(long, value_name = "PATH")]
    lora: Vec<PathBuf>,
    /// Their strength: one for all, or a list or repeats with one for each
    #[arg(long, value_name = "X", default_value = "1", value_delimiter = ',', allow_hyphen_values = true)]
    lora_scale: Vec<f64>,
    /// A new token's learned_embeds file; may be repeated
    #[arg(long, value_name = "PATH")]
    embedding: Vec<PathBuf>,
    /// The sampler [default: the one that the model's scheduler names]
    #[arg(long, visible_alias = "scheduler", value_name = "NAME")]
    sampler: Option<Sampler>,
    /// Space the steps of euler or dpm++ as Karras et al. do [default: if the model's scheduler says so]
    #[arg(long)]
    use_karras_sigmas: bool,
    /// Its steps [default: 30, for an edit 50, for Hallo 40]
    #[arg(long, visible_alias = "steps", alias = "inference_steps", value_name = "N")]
    num_inference_steps: Option<usize>,
    /// How strongly the prompt guides; at 1 it is only followed [default: 7.5, for an edit 12.5, for Hallo 3.5]
    #[arg(long, alias = "cfg_scale", value_name = "X")]
    guidance_scale: Option<f64>,
    /// A side, or WIDTHxHEIGHT [default: the model's own]
    #[arg(long, value_name = "SIZE", conflicts_with_all = ["width", "height"])]
    resolution: Option<Size>,
    /// The width, as another way to give the size
    #[arg(long, value_name = "N", requires = "height")]
    width: Option<usize>,
    /// The height
    #[arg(long, value_name = "N", requires = "width")]
    height: Option<usize>,
    /// The frames of Tune-A-Video's clip, or of each of Hallo's [default: 8, for an edit all up to 24, for Hallo 16]
    #[arg(long, visible_alias = "n_sample_frames", value_name = "N")]
    num_frames: Option<usize>,
    /// The frames a second of Tune-A-Video's clip
    #[arg(long, value_name = "N", default_value_t = Frames::USUAL_RATE, value_parser = clap::value_parser!(u32).range(1..=50))]
    fps: u32,
    /// The seed of the noise
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// Take the noise from the tensor `latents` of this file
    #[arg(long, value_name = "FILE")]
    latents: Option<PathBuf>,
    /// Edit this mp4, GIF or folder of frames, starting from its DDIM inversion
    #[arg(long, value_name = "PATH", help_heading = "Editing with Tune-A-Video", conflicts_with_all = ["latents", "num_images_per_prompt", "use_karras_sigmas"])]
    video: Option<PathBuf>,
    /// Its first frame that is used, from 0
    #[arg(
        long,
        value_name = "N",
        default_value_t = 0,
        help_heading = "Editing with Tune-A-Video",
        requires = "video"
    )]
    sample_start_idx: usize,
    /// The distance between the frames that are used
    #[arg(
        long,
        value_name = "N",
        default_value_t = 1,
        help_heading = "Editing with Tune-A-Video",
        requires = "video"
    )]
    sample_frame_rate: usize,
    /// Cut the frames around their centre, and not stretch them
    #[arg(long, help_heading = "Editing with Tune-A-Video", requires = "video")]
    center_crop: bool,
    #[command(flatten)]
    portrait: PortraitOptions,
    #[command(flatten)]
    model: Model,
}

#[derive(Clone, Copy, ValueEnum)]
enum Sampler {
    Ddim,
    Ddpm,
    Pndm,
    Euler,
    #[value(name = "euler_a", aliases = ["euler-a", "euler_ancestral", "euler-ancestral"])]
    EulerAncestral,
    #[value(name = "dpm++", aliases = ["dpm", "dpmpp", "dpmpp_2m", "dpmpp-2m", "dpmsolver++"])]
    DpmSolver,
    Lcm,
}

pub(crate) fn sample(options: Sample, device: &Device) -> Outcome {
    let source = options.model.clone().source();
    match (&options.portrait.source_image, source.is_hallo()) {
        (Some(picture), true) => portrait::animate(picture, &options, &source, device),
        (None, false) => prompts::draw(&options, &source, device),
        (Some(_), false) => {
            Err(format!("--source_image: expected Hallo as the model, found {}", source.model.display())
                .into())
        }
        (None, true) => {
            Err("--prompt: expected a model that takes one, found Hallo, which takes --source_image".into())
        }
    }
}

impl Sample {
    fn size(&self) -> Option<Size> {
        self.resolution.or(self.width.zip(self.height).map(|(width, height)| Size::new(width, height)))
    }

    fn method(&self) -> Option<Method> {
        self.sampler.map(|sampler| match sampler {
            Sampler::Ddim => Method::Ddim,
            Sampler::Ddpm => Method::Ddpm,
            Sampler::Pndm => Method::Pndm,
            Sampler::Euler => Method::Euler,
            Sampler::EulerAncestral => Method::EulerAncestral,
            Sampler::DpmSolver => Method::DpmSolver,
            Sampler::Lcm => Method::Lcm,
        })
    }

    /// Refuses `outputs` that cannot be written, or that would replace one of the command's inputs.
    fn check_outputs(&self, outputs: &[PathBuf], source: &ModelSource) -> Result<(), FileError> {
        if outputs.is_empty() {
            return outputs::check_current_folder();
        }
        outputs.iter().try_for_each(|output| Frames::check_path(output))?;
        let frames = self.video.as_ref().and_then(|video| video.canonicalize().ok());
        let is_a_frame =
            |output: &&PathBuf| output.canonicalize().is_ok_and(|own| own.parent() == frames.as_deref());
        if let Some(output) = outputs.iter().find(is_a_frame) {
            return Err(FileError::malformed(
                output,
                "a file that may be written over",
                "a frame of --video",
            ));
        }
        let files = outputs.iter().filter(|output| !is_a_folder(output)).map(PathBuf::as_path);
        let others = self.lora.iter().chain(&self.embedding).chain(&self.latents).chain(&self.video);
        let inputs = source.paths().into_iter().chain(others.chain(self.portrait.files()).map(AsRef::as_ref));
        gradzoo_ops::files::check_outputs(&Vec::from_iter(files), &Vec::from_iter(inputs))
    }
}

fn is_a_folder(output: &Path) -> bool {
    output.to_string_lossy().ends_with(std::path::is_separator)
}

//! `sample`.

use std::path::{Path, PathBuf};

use clap::{Args, ValueEnum};
use gradzoo_conformance::devices::Device;
use gradzoo_pipelines::{Event, Frames, Method, Pipeline, Sampling, Size};

use super::model::Model;
use super::progress::Progress;
use crate::outputs;
use crate::terminal::{Outcome, print};

#[derive(Args)]
#[command(rename_all = "snake_case")]
pub(crate) struct Sample {
    /// What the picture shows; may be repeated
    #[arg(long, value_name = "TEXT", required = true)]
    prompt: Vec<String>,
    /// The pictures of each prompt, whose seeds count up from --seed
    #[arg(long, visible_alias = "num_images", value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u64).range(1..=10_000), conflicts_with = "latents")]
    num_images_per_prompt: u64,
    /// What the guidance leads away from
    #[arg(long, value_name = "TEXT")]
    negative_prompt: Option<String>,
    /// A .png, a .gif, or a .safetensors file for the unrounded pixels; several are numbered, as NAME-1.png [default: sample.png or sample.gif, with a number if that exists]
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
    /// Its steps
    #[arg(long, visible_alias = "steps", value_name = "N", default_value_t = 30)]
    num_inference_steps: usize,
    /// How strongly the prompt guides; at 1 it is only followed
    #[arg(long, value_name = "X", default_value_t = 7.5)]
    guidance_scale: f64,
    /// A side, or WIDTHxHEIGHT [default: the model's own]
    #[arg(long, value_name = "SIZE", conflicts_with_all = ["width", "height"])]
    resolution: Option<Size>,
    /// The width, as another way to give the size
    #[arg(long, value_name = "N", requires = "height")]
    width: Option<usize>,
    /// The height
    #[arg(long, value_name = "N", requires = "width")]
    height: Option<usize>,
    /// The frames of Tune-A-Video's clip [default: 8]
    #[arg(long, value_name = "N")]
    num_frames: Option<usize>,
    /// The seed of the noise
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// Take the noise from the tensor `latents` of this file
    #[arg(long, value_name = "FILE")]
    latents: Option<PathBuf>,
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
    let (scales, adapters) = (options.lora_scale.len(), options.lora.len());
    if scales != 1 && scales != adapters {
        return Err(format!(
            "--lora_scale: expected one, or one for each of the {adapters} --lora, found {scales}"
        )
        .into());
    }
    let (source, count) =
        (options.model.source(), options.prompt.len() as u64 * options.num_images_per_prompt);
    let paths = options.output.as_deref().map(|output| numbered(output, count)).unwrap_or_default();
    if let Some(output) = &options.output {
        let others = options.lora.iter().chain(&options.embedding).chain(&options.latents);
        Frames::check_path(output)?;
        gradzoo_ops::files::check_outputs(
            &Vec::from_iter(paths.iter().map(PathBuf::as_path)),
            &Vec::from_iter(source.paths().into_iter().chain(others.map(AsRef::as_ref))),
        )?;
    } else {
        outputs::check_current_folder()?;
    }
    let progress = Progress::new();
    let mut pipeline = Pipeline::load_telling(&source, device, &|event| progress.show(event))?;
    // First, so that these go before any of the same names that are bundled with adapters.
    for path in &options.embedding {
        pipeline = pipeline.with_embedding(path)?;
    }
    for (path, &scale) in options.lora.iter().zip(options.lora_scale.iter().cycle()) {
        pipeline = pipeline.with_adapters(path, scale)?;
    }

    let mut sampling = Sampling::new("");
    (sampling.negative_prompt, sampling.latents) = (options.negative_prompt, options.latents);
    (sampling.steps, sampling.guidance) = (options.num_inference_steps, options.guidance_scale);
    sampling.frames = options.num_frames;
    sampling.size = options
        .resolution
        .or(options.width.zip(options.height).map(|(width, height)| Size::new(width, height)));
    sampling.method = options.sampler.map(|sampler| match sampler {
        Sampler::Ddim => Method::Ddim,
        Sampler::Ddpm => Method::Ddpm,
        Sampler::Pndm => Method::Pndm,
        Sampler::Euler => Method::Euler,
        Sampler::EulerAncestral => Method::EulerAncestral,
        Sampler::DpmSolver => Method::DpmSolver,
        Sampler::Lcm => Method::Lcm,
    });
    sampling.karras_sigmas = options.use_karras_sigmas;
    pipeline.notes().iter().for_each(|note| progress.show(Event::Note(note)));
    let (steps, mut paths, mut steps_before) = (sampling.steps as u64, paths.into_iter(), 0);
    for prompt in options.prompt {
        sampling.prompt = prompt;
        pipeline.notes_on(&sampling)?.iter().for_each(|note| progress.show(Event::Note(note)));
        for index in 0..options.num_images_per_prompt {
            sampling.seed = options.seed.wrapping_add(index);
            let frames = pipeline
                .sample(&sampling, |done| progress.step(steps_before + done as u64, count * steps, ""))?;
            steps_before += steps;
            let path = match paths.next() {
                Some(path) => path,
                None => outputs::claim_sample(if frames.pixels().len() > 1 { "gif" } else { "png" })?,
            };
            frames.save(&path)?;
            progress.aside(|| print(format_args!("wrote {}\n", path.display())))?;
        }
    }
    Ok(true)
}

/// The `output` itself for one picture, and for several its name with their numbers.
fn numbered(output: &Path, count: u64) -> Vec<PathBuf> {
    if count == 1 {
        return vec![output.to_owned()];
    }
    let with_number = |number| {
        let mut name = output.file_stem().unwrap_or_default().to_owned();
        name.push(format!("-{number}"));
        output.with_file_name(name).with_added_extension(output.extension().unwrap_or_default())
    };
    (1..=count).map(with_number).collect()
}

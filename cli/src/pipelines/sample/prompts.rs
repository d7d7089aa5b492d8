//! `sample` with a model that takes a prompt.

use std::error::Error;
use std::path::{Path, PathBuf};

use gradzoo_conformance::devices::Device;
use gradzoo_pipelines::{Data, Event, Inverted, Method, ModelSource, Pipeline, PipelineError, Sampling};

use super::{Sample, is_a_folder};
use crate::outputs;
use crate::pipelines::progress::Progress;
use crate::terminal::{Outcome, print};

pub(super) fn draw(options: &Sample, source: &ModelSource, device: &Device) -> Outcome {
    check(options)?;
    let count = options.prompt.len() as u64 * options.num_images_per_prompt;
    let paths = options.output.as_deref().map(|output| numbered(output, count)).unwrap_or_default();
    options.check_outputs(&paths, source)?;
    let progress = Progress::new();
    let pipeline = load(options, source, device, &progress)?;
    pipeline.notes().iter().for_each(|note| progress.show(Event::Note(note)));

    let (mut sampling, mut steps_before) = (Sampling::new(""), 0);
    if let Some(video) = &options.video {
        let steps = options.num_inference_steps.unwrap_or(Inverted::USUAL_STEPS);
        let show = |done: usize| progress.step(done as u64, (1 + count) * steps as u64, "");
        let inverted = pipeline.invert(
            &clip(options, video),
            steps,
            options.seed,
            &|event| progress.show(event),
            show,
        )?;
        (sampling, steps_before) = (Sampling::edit("", &inverted), steps as u64);
    }
    (sampling.negative_prompt, sampling.latents) = (options.negative_prompt.clone(), options.latents.clone());
    sampling.steps = options.num_inference_steps.unwrap_or(sampling.steps);
    sampling.guidance = options.guidance_scale.unwrap_or(sampling.guidance);
    (sampling.frames, sampling.size) = (options.num_frames, options.size());
    (sampling.method, sampling.karras_sigmas) =
        (options.method().or(sampling.method), options.use_karras_sigmas);

    let (all_steps, mut paths) =
        (count.saturating_mul(sampling.steps as u64) + steps_before, paths.into_iter());
    for prompt in &options.prompt {
        sampling.prompt = prompt.clone();
        pipeline.notes_on(&sampling)?.iter().for_each(|note| progress.show(Event::Note(note)));
        for index in 0..options.num_images_per_prompt {
            sampling.seed = options.seed.wrapping_add(index);
            let frames = pipeline
                .sample(&sampling, |done| progress.step(steps_before + done as u64, all_steps, ""))?;
            steps_before += sampling.steps as u64;
            let path = match paths.next() {
                Some(path) => path,
                None => outputs::claim_sample(if frames.count() > 1 { "gif" } else { "png" })?,
            };
            frames.save_at(&path, options.fps)?;
            progress.aside(|| print(format_args!("wrote {}\n", path.display())))?;
        }
    }
    Ok(true)
}

fn check(options: &Sample) -> Result<(), Box<dyn Error>> {
    let (scales, adapters) = (options.lora_scale.len(), options.lora.len());
    if scales != 1 && scales != adapters {
        return Err(format!(
            "--lora_scale: expected one, or one for each of the {adapters} --lora, found {scales}"
        )
        .into());
    }
    if let Some(method) = options.method().filter(|&method| options.video.is_some() && method != Method::Ddim)
    {
        return Err(format!(
            "--sampler: expected ddim, which alone undoes the inversion of --video, found {method:?}"
        )
        .into());
    }
    Ok(())
}

fn load(
    options: &Sample,
    source: &ModelSource,
    device: &Device,
    progress: &Progress,
) -> Result<Pipeline, PipelineError> {
    let mut pipeline = Pipeline::load_telling(source, device, &|event| progress.show(event))?;
    // First, so that these go before any of the same names that are bundled with adapters.
    for path in &options.embedding {
        pipeline = pipeline.with_embedding(path)?;
    }
    for (path, &scale) in options.lora.iter().zip(options.lora_scale.iter().cycle()) {
        pipeline = pipeline.with_adapters(path, scale)?;
    }
    Ok(pipeline)
}

/// Tune-A-Video inverts it under the empty prompt.
fn clip(options: &Sample, video: &Path) -> Data {
    let mut clip = Data::clip(video, "");
    (clip.frames, clip.first_frame, clip.frame_step) =
        (options.num_frames, options.sample_start_idx, options.sample_frame_rate);
    (clip.size, clip.center_crop) = (options.size(), options.center_crop);
    clip
}

/// The `output` itself for one picture, and for several its name with their numbers.
fn numbered(output: &Path, count: u64) -> Vec<PathBuf> {
    if count == 1 || output.file_name().is_none() {
        return vec![output.to_owned()];
    }
    let with_number = |number| {
        let mut name = output.file_stem().unwrap_or_default().to_owned();
        name.push(format!("-{number}"));
        let path = output.with_file_name(name).with_added_extension(output.extension().unwrap_or_default());
        if is_a_folder(output) { path.join("") } else { path }
    };
    (1..=count).map(with_number).collect()
}

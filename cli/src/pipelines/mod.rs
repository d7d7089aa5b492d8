//! `train`, `sample` and `demo`.

mod model;
mod progress;
mod train;

use std::path::PathBuf;
use std::sync::atomic::Ordering;

use clap::{Args, ValueEnum};
use gradzoo_conformance::Transport;
use gradzoo_conformance::devices::Device;
use gradzoo_pipelines::{Ending, Event, Frames, Method, Pipeline, Sampling, Size};

use crate::outputs;
use crate::terminal::{Outcome, print, say};
use model::Model;
use progress::Progress;
pub(crate) use train::Train;

/// What a shell gives for Ctrl-C.
pub(crate) const INTERRUPTED: u8 = 130;

/// A run that has saved and stopped.
#[derive(Debug)]
pub(crate) struct Interrupted(u64);

impl std::fmt::Display for Interrupted {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "interrupted after step {}; the same command with --resume goes on", self.0)
    }
}

impl std::error::Error for Interrupted {}

pub(crate) fn train(options: Train, devices: Vec<Device>, transport: &mut Option<Transport>) -> Outcome {
    let transport = transport.insert(options.link.transport()?).clone();
    let (mut tune, progress) = (options.fine_tune(), Progress::new());
    (tune.devices, tune.transport) = (devices, transport);
    let (interrupt, has_begun) = (tune.interrupt.clone(), std::sync::Once::new());
    let handler = move || {
        if interrupt.swap(true, Ordering::Relaxed) {
            std::process::exit(INTERRUPTED.into());
        }
        say("saving after this step; press Ctrl-C again to stop at once");
    };
    let listen = || has_begun.call_once(|| drop(ctrlc::set_handler(handler.clone())));
    // Only the first process is told of the steps, and a signal to any must let it save.
    if tune.transport.process() > 0 {
        listen();
    }
    // Until the first step there is nothing to save, so Ctrl-C ends the process at once.
    let ending = tune.run(&|event| {
        if matches!(event, Event::Step { .. }) {
            listen();
        }
        progress.show(event);
    });
    drop(progress);
    match ending {
        Ok(Ending::Interrupted(step)) => Err(Interrupted(step).into()),
        Ok(Ending::NotTraining(report)) => {
            report.iter().try_for_each(|report| {
                print(format_args!("{report}the run was stopped, since it is not training\n"))
            })?;
            Ok(false)
        }
        Ok(_) if tune.transport.process() > 0 => Ok(true),
        Ok(_) => Ok(print(format_args!("the result is in {}\n", tune.output.display())).map(|()| true)?),
        Err(error) if error.is_finding() && tune.transport.process() > 0 => Ok(false),
        Err(error) if error.is_finding() => {
            Ok(print(format_args!("the run was stopped, and has saved no result: {error}\n"))
                .map(|()| false)?)
        }
        Err(error) => Err(error.into()),
    }
}

#[derive(Args)]
#[command(rename_all = "snake_case")]
pub(crate) struct Sample {
    /// What the picture shows
    #[arg(long, value_name = "TEXT")]
    prompt: String,
    /// What the guidance leads away from
    #[arg(long, value_name = "TEXT")]
    negative_prompt: Option<String>,
    /// A .png, a .gif, or a .safetensors file for the unrounded pixels [default: sample.png or sample.gif, with a number if that exists]
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Adapters in any dialect; may be repeated
    #[arg(long, value_name = "PATH")]
    lora: Vec<PathBuf>,
    /// Their strength
    #[arg(long, value_name = "X", default_value_t = 1.0, allow_negative_numbers = true)]
    lora_scale: f64,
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
    let source = options.model.source();
    if let Some(output) = &options.output {
        let others = options.lora.iter().chain(&options.embedding).chain(&options.latents);
        Frames::check_path(output)?;
        gradzoo_ops::files::check_outputs(
            &[output],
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
    for path in &options.lora {
        pipeline = pipeline.with_adapters(path, options.lora_scale)?;
    }

    let mut sampling = Sampling::new(options.prompt);
    (sampling.negative_prompt, sampling.latents) = (options.negative_prompt, options.latents);
    (sampling.steps, sampling.guidance) = (options.num_inference_steps, options.guidance_scale);
    (sampling.frames, sampling.seed) = (options.num_frames, options.seed);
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
    for note in pipeline.notes().iter().chain(&pipeline.notes_on(&sampling)?) {
        progress.show(Event::Note(note));
    }
    let frames = pipeline.sample(&sampling, |done| progress.step(done as u64, sampling.steps as u64, ""))?;
    drop(progress);
    let path = match options.output {
        Some(path) => path,
        None => outputs::claim_sample(if frames.pixels().len() > 1 { "gif" } else { "png" })?,
    };
    frames.save(&path)?;
    print(format_args!("wrote {}\n", path.display()))?;
    Ok(true)
}

#[derive(Args)]
pub(crate) struct Demo {
    /// A new folder for the pictures, the models and the samples
    #[arg(default_value = "gradzoo-demo")]
    folder: PathBuf,
    /// The steps of the fine-tune
    #[arg(long, value_name = "N")]
    steps: Option<u64>,
}

pub(crate) fn demo(options: &Demo, device: &Device) -> Outcome {
    let (mut demo, progress) = (gradzoo_pipelines::Demo::default(), Progress::new());
    demo.steps = options.steps.unwrap_or(demo.steps);
    let likeness = demo.run(&options.folder, device, &|event| progress.show(event))?;
    drop(progress);
    let sheet = options.folder.join("samples.png");
    print(format_args!(
        "{likeness}{} has the pictures, the samples before, and the samples after\n",
        sheet.display()
    ))?;
    Ok(likeness.passed())
}

//! How the cases of Hallo and of its audio projection compose their forward passes.

use std::collections::BTreeSet;

use burn::module::Module;
use burn::tensor::Device;
use burn::tensor::Tensor;
use gradzoo_families::{Family, HalloFamily};
use gradzoo_models::{AudioProjection, Hallo, HalloConditions};
use gradzoo_ops::files::FileError;
use gradzoo_ops::{AnyTensor, Rng, params};
use gradzoo_training::Techniques;
use serde::Deserialize;

use super::compare::{Comparison, Expected};
use super::inputs::Inputs;
use super::run;
use super::step::Outputs;
use crate::ZooError;
use crate::case::Case;

#[derive(Deserialize)]
struct Dropped {
    no_grad: BTreeSet<String>,
}

#[derive(Deserialize)]
struct Variants {
    motion_scale: [f64; 3],
}

pub(super) fn compare(
    family: &HalloFamily,
    case: &Case,
    device: &Device,
) -> Result<Vec<Comparison>, ZooError> {
    let inputs = Inputs::open(case, device)?;
    let model = family.load(&case.folder, &Rng::new(0), &inputs.device)?;
    let model = Techniques::new().train(family.trainable().iter().copied()).apply(model, &Rng::new(0))?;
    let untiled = conditions(&inputs, model.config().denoiser().levels())?;
    let tiled = untiled.clone().with_original_tiling();
    let (latents, timesteps) = (inputs.floats("noisy_latents")?, inputs.timesteps("timesteps")?);
    let forward =
        |model: &Hallo, conditions: &HalloConditions| model.forward(latents.clone(), &timesteps, conditions);
    let mut comparisons =
        run::compare(case, &inputs, model.clone(), &|model| Ok(Outputs::new(forward(model, &tiled)?)))?;

    // A case has each of these parts in both `case.json` and a file, or in neither.
    let part = |name: &str| {
        let path = case.root.join(format!("expected.{name}.safetensors"));
        (path.exists() || case.json.keys().contains_key(name)).then(|| Expected::open(&path)).transpose()
    };
    if let Some(expected) = part("uncond_audio")? {
        let Dropped { no_grad } = case.json.require("uncond_audio", "`no_grad`, a list of tensor names")?;
        let silent = tiled.clone().without_audio();
        let forward = |model: &Hallo| Ok(Outputs::new(forward(model, &silent)?));
        let step = run::compare_step(&inputs, &model, &forward, &expected, &no_grad)?;
        comparisons.extend(step.into_iter().map(|comparison| comparison.within("uncond_audio")));
    }
    if let Some(expected) = part("variants")? {
        let Variants { motion_scale } = case.json.require("variants", "`motion_scale`, three numbers")?;
        let (model, mut outputs) = (params::independent_copy(&model, AnyTensor::constant), Vec::new());
        for (name, conditions) in [
            ("output.per_sample", untiled),
            ("output.uncond_img", tiled.clone().without_image()),
            ("output.motion_scale", tiled.clone().with_motion_scale(motion_scale)),
        ] {
            outputs.push((name.to_owned(), forward(&model, &conditions)?.into()));
        }
        let reason = "the original's path without checkpointing, which is not the model that it trains";
        comparisons.extend(expected.outputs(&outputs, ("output.plain_path", reason))?);
    }
    Ok(comparisons)
}

fn conditions(inputs: &Inputs, levels: usize) -> Result<HalloConditions, FileError> {
    let masks = |level: usize| -> Result<[Tensor<2>; 3], FileError> {
        let mask = |part: &str| inputs.floats(&format!("{part}_mask.{level}"));
        Ok([mask("full")?, mask("face")?, mask("lip")?])
    };
    Ok(HalloConditions::new(
        inputs.floats("ref_image_latents")?,
        inputs.floats("face_emb")?,
        inputs.floats("face_region")?,
        inputs.floats("audio_emb")?,
        (0..levels).map(masks).collect::<Result<_, _>>()?,
    ))
}

/// Gives the projection the name that it has in Hallo.
#[derive(Module, Debug)]
struct Alone {
    audioproj: AudioProjection,
}

pub(super) fn compare_audio(case: &Case, device: &Device) -> Result<Vec<Comparison>, ZooError> {
    let inputs = Inputs::open(case, device)?;
    let folder =
        case.folder.component("audioproj").ok_or_else(|| case.json.refuse("components", "`audioproj`"))?;
    let model = Alone { audioproj: AudioProjection::load(&folder, &inputs.device)? };
    run::compare(case, &inputs, model, &|model| {
        Ok(Outputs::new(model.audioproj.forward(inputs.floats("audio_emb")?)?))
    })
}

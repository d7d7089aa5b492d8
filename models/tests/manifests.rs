//! The real presets against the tensor lists of the originals. This binary counts allocations.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use burn::prelude::*;
use gradzoo_models::{ClipTextConfig, StableDiffusionConfig, UnetConfig};
use gradzoo_ops::{Rng, params};
use peak_alloc::PeakAlloc;

#[global_allocator]
static ALLOCATOR: PeakAlloc = PeakAlloc;

fn manifest(file: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../fixtures/manifests").join(file)
}

fn assert_fits<M: Module>(model: &M, name: &str, parameters: usize) {
    let text = std::fs::read_to_string(manifest(&format!("{name}.tsv"))).unwrap();
    let rows = text.lines().filter_map(|line| line.strip_suffix("\tparameter")?.split_once('\t'));
    let expected: BTreeMap<String, Vec<usize>> = rows
        .map(|(name, shape)| (name.to_owned(), shape.split(',').map(|size| size.parse().unwrap()).collect()))
        .collect();
    let found: BTreeMap<_, _> =
        params::layout(model).into_iter().map(|param| (param.name, param.shape)).collect();
    assert_eq!(found, expected, "{name}");
    assert_eq!(model.num_params(), parameters, "{name}");
    assert!(ALLOCATOR.peak_usage() < 30 << 20, "{name} allocated its weights");
}

#[test]
fn the_unets_have_the_published_tensors() {
    for (preset, name, parameters) in [
        (StableDiffusionConfig::sd15().unet().clone(), "sd15-unet", 859_520_964),
        (StableDiffusionConfig::sd21().unet().clone(), "sd21-unet", 865_910_724),
    ] {
        for config in [preset, UnetConfig::from_file(&manifest(&format!("{name}.config.json"))).unwrap()] {
            assert_fits(&config.init(&Rng::new(0), &Device::flex()), name, parameters);
        }
    }
}

#[test]
fn the_text_encoders_have_the_published_tensors() {
    let preset = StableDiffusionConfig::sd15().text_encoder().unwrap().clone();
    for config in [preset, ClipTextConfig::from_file(&manifest("clip-l-text.config.json")).unwrap()] {
        assert_fits(&config.init(&Rng::new(0), &Device::flex()), "clip-l-text", 123_060_480);
    }
}

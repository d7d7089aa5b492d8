//! The real presets against the tensor lists of the originals. This binary counts allocations.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use burn::prelude::*;
use gradzoo_models::{
    ClipTextConfig, Hallo, HalloConfig, ModelFolder, StableDiffusion, StableDiffusionConfig, UnetConfig,
};
use gradzoo_ops::{Pattern, Rng, params};
use peak_alloc::PeakAlloc;
use rstest::rstest;

#[global_allocator]
static ALLOCATOR: PeakAlloc = PeakAlloc;

fn manifest(file: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../fixtures/manifests").join(file)
}

/// Compares the parameters of `model` whose names begin with `prefix`.
fn assert_fits<M: Module>(model: &M, prefix: &str, name: &str, parameters: usize) {
    let text = std::fs::read_to_string(manifest(&format!("{name}.tsv"))).unwrap();
    let rows = text.lines().filter_map(|line| line.strip_suffix("\tparameter")?.split_once('\t'));
    let expected: BTreeMap<String, Vec<usize>> = rows
        .map(|(name, shape)| {
            (format!("{prefix}{name}"), shape.split(',').map(|size| size.parse().unwrap()).collect())
        })
        .collect();
    let layout = params::layout(model).into_iter().filter(|param| param.name.starts_with(prefix));
    let found: BTreeMap<_, _> = layout.map(|param| (param.name, param.shape)).collect();
    assert_eq!(found, expected, "{name}");
    assert_eq!(
        found.values().map(|shape| shape.iter().product::<usize>()).sum::<usize>(),
        parameters,
        "{name}"
    );
    assert!(ALLOCATOR.peak_usage() < 30 << 20, "{name} allocated its weights");
}

#[rstest]
#[case(StableDiffusionConfig::sd15(), "sd15-unet", 859_520_964)]
#[case(StableDiffusionConfig::sd21(), "sd21-unet", 865_910_724)]
#[case(StableDiffusionConfig::sdxl(), "sdxl-unet", 2_567_463_684)]
#[case(StableDiffusionConfig::sdxl_refiner(), "sdxl-refiner-unet", 2_259_526_660)]
#[case(StableDiffusionConfig::tune_a_video(), "tune-a-video-unet", 909_120_004)]
fn a_unet_has_the_published_tensors(
    #[case] preset: StableDiffusionConfig,
    #[case] name: &str,
    #[case] parameters: usize,
) {
    for config in [preset.unet(), &UnetConfig::from_file(&manifest(&format!("{name}.config.json"))).unwrap()]
    {
        assert_fits(&config.init(&Rng::new(0), &Device::flex()), "", name, parameters);
    }
}

#[rstest]
#[case(StableDiffusionConfig::sd15(), 0, "clip-l-text", 123_060_480)]
#[case(StableDiffusionConfig::sd21(), 0, "clip-h-text", 340_387_840)]
#[case(StableDiffusionConfig::sdxl_refiner(), 0, "clip-bigg-text", 694_659_840)]
#[case(StableDiffusionConfig::sdxl(), 0, "clip-l-text", 123_060_480)]
#[case(StableDiffusionConfig::sdxl(), 1, "clip-bigg-text", 694_659_840)]
fn a_text_encoder_has_the_published_tensors(
    #[case] preset: StableDiffusionConfig,
    #[case] index: usize,
    #[case] name: &str,
    #[case] parameters: usize,
) {
    let from_file = ClipTextConfig::from_file(&manifest(&format!("{name}.config.json"))).unwrap();
    for config in [&preset.text_encoders()[index], &from_file] {
        assert_fits(&config.init(&Rng::new(0), &Device::flex()), "", name, parameters);
    }
}

#[test]
fn hallo_has_the_published_tensors() {
    let components = [
        ("reference_unet", "hallo-reference-unet", 859_508_800),
        ("denoising_unet", "hallo-denoising-unet", 1_525_528_324),
        ("face_locator", "hallo-face-locator", 514_896),
        ("imageproj", "hallo-imageproj", 1_577_472),
        ("audioproj", "hallo-audioproj", 36_465_152),
    ];
    let folder = tempfile::TempDir::new().unwrap();
    for (component, name, _) in components {
        let component = folder.path().join(component);
        std::fs::create_dir(&component).unwrap();
        std::fs::copy(manifest(&format!("{name}.config.json")), component.join("config.json")).unwrap();
    }
    for config in
        [HalloConfig::stage2(), HalloConfig::from_folder(&ModelFolder::open(folder.path()).unwrap()).unwrap()]
    {
        let model = config.init(&Rng::new(0), &Device::flex());
        for (component, name, parameters) in components {
            assert_fits(&model, &format!("{component}."), name, parameters);
        }
        assert_eq!(count(&model, &["*"]).1, 2_423_594_644);
        assert_eq!(count(&model, &Hallo::TRAINABLE), (1226, 702_472_512));
        assert_eq!(count(&model, &model.unreachable()), (130, 180_358_400));
    }
}

#[test]
fn tune_a_video_trains_the_published_set() {
    let model = StableDiffusionConfig::tune_a_video().init(&Rng::new(0), &Device::flex());
    assert_eq!(count(&model, &StableDiffusion::TUNE_A_VIDEO_TRAINABLE), (112, 74_354_880));
}

/// The tensors that the patterns select, and their values.
fn count<M: Module>(model: &M, patterns: &[impl AsRef<str>]) -> (usize, usize) {
    let patterns: Vec<_> = patterns.iter().map(|text| Pattern::new(text.as_ref()).unwrap()).collect();
    let mut layout = params::layout(model);
    layout.retain(|param| patterns.iter().any(|pattern| pattern.matches(&param.name)));
    (layout.len(), layout.iter().map(|param| param.shape.iter().product::<usize>()).sum())
}

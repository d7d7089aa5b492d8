//! What the descriptions promise beyond their cells.

use burn::tensor::{DType, Device};
use gradzoo_conformance::BatchRequest;
use gradzoo_families::{AnyFamily, BatchShape, Family, Preset, Trainable};
use gradzoo_models::{ModelFolder, StableDiffusionConfig};
use gradzoo_ops::{Precision, Rng};
use gradzoo_training::Objective;

fn diffusion(name: &str) -> &'static gradzoo_families::Diffusion {
    let Some(AnyFamily::Diffusion(family)) = AnyFamily::named(name) else { panic!("{name}") };
    family
}

#[test]
fn each_family_recognises_what_it_saves() {
    for &any in AnyFamily::ALL {
        let (folder, rng, device) = (tempfile::TempDir::new().unwrap(), Rng::new(0), Device::flex());
        match any {
            AnyFamily::Diffusion(family) => {
                family.preset(Preset::Tiny).init(&rng, &device).save(folder.path(), Precision::F16)
            }
            AnyFamily::Hallo(family) => {
                family.preset(Preset::Tiny).init(&rng, &device).save(folder.path(), Precision::F16)
            }
        }
        .unwrap();
        let found = AnyFamily::of_folder(&ModelFolder::open(folder.path()).unwrap()).unwrap();
        assert_eq!(found[0].name(), any.name());
    }
}

#[test]
fn the_refiner_trains_on_the_cleanest_fifth_of_the_timesteps() {
    let (family, device) = (diffusion("sdxl-refiner"), Device::flex());
    let model = family.preset(Preset::Tiny).init(&Rng::new(0), &device);
    let shape = BatchShape { latents: [1, 4, 1, 9, 9], context_tokens: 0 };
    let clips = family.random_batch(&model, shape, &mut BatchRequest::new(Rng::new(0), device, DType::F32));
    for seed in 0..4 {
        let found: f32 = family.loss(&model, &clips, &mut Rng::new(seed)).unwrap().into_scalar();
        let mut rng = Rng::new(seed);
        let expected = model.video_loss_at(
            clips.latents.clone(),
            &[rng.below(200)],
            &clips.prompt,
            clips.options,
            &mut rng,
        );
        assert_eq!(found, expected.unwrap().into_scalar::<f32>());
    }
}

#[test]
fn what_is_all_exempt_cannot_learn() {
    let family = diffusion("sdxl");
    let model = family.preset(Preset::Tiny).init(&Rng::new(0), &Device::flex());
    let can_learn = |patterns: &[&str]| {
        let trainable =
            Trainable { adapters: Vec::new(), patterns: patterns.iter().map(ToString::to_string).collect() };
        trainable.can_learn(&model, &family.exemptions(&model)).unwrap()
    };
    assert!(!can_learn(&["k_proj.bias", "text_encoder.text_model.final_layer_norm"]));
    assert!(can_learn(&["k_proj.bias", "final_layer_norm"]));
}

#[test]
fn a_unet_without_its_encoders_takes_the_time_ids_of_the_family_that_is_asked_for() {
    let (rng, device) = (Rng::new(0), Device::flex());
    let offered = |config: StableDiffusionConfig| {
        let scratch = tempfile::TempDir::new().unwrap();
        config.init(&rng, &device).save(scratch.path(), Precision::F16).unwrap();
        let folder = ModelFolder::open(scratch.path()).unwrap();
        let time_ids = |family: AnyFamily| {
            let model = diffusion(family.name()).load(&folder, &rng, &device).unwrap();
            (family.name(), model.unet().config().time_ids())
        };
        Vec::from_iter(AnyFamily::of_folder(&folder).unwrap().into_iter().map(time_ids))
    };
    let base = diffusion("sdxl").preset(Preset::Tiny);
    assert_eq!(offered(base.clone()), [("sdxl", 6)]);
    assert_eq!(offered(base.without_text_encoders()), [("sdxl", 6), ("sdxl-refiner", 5)]);
}

//! wav2vec2's files and inputs.

use std::path::Path;

use gradzoo_models::{Precision, Wav2Vec2, Wav2Vec2Config};
use gradzoo_ops::files::{FileError, TensorFile, write_json, write_tensors};
use gradzoo_ops::{Rng, params};
use rstest::rstest;
use serde_json::{Value, json};

use crate::{assert_refuses, copy_of, device, edit, fingerprints, fixture, normal};

fn load(case: &Path) -> Result<Wav2Vec2, FileError> {
    Wav2Vec2::load(&case.join("wav2vec2"), &device())
}

#[test]
fn the_base_preset_has_the_published_size() {
    let (config, model) = (Wav2Vec2Config::base(), Wav2Vec2Config::base().init(&Rng::new(0), &device()));
    let values: usize =
        params::layout(&model).iter().map(|param| param.shape.iter().product::<usize>()).sum();
    assert_eq!((values, config.features(), config.shortest_sound()), (94_370_944, [12, 768], 400));
}

#[test]
fn a_recogniser_and_a_saved_model_load_as_the_bare_encoder() {
    let (case, original) = (copy_of("wav2vec2"), load(&fixture("wav2vec2")).unwrap());
    let path = case.path().join("wav2vec2/model.safetensors");
    let file = TensorFile::open(&path).unwrap();
    let newer =
        |name: &str| format!("wav2vec2.{}", name.replace("weight_g", "parametrizations.weight.original0"));
    let mut tensors = Vec::from_iter(file.names().map(|name| (newer(name), file.data(name).unwrap())));
    tensors.extend(
        ["lm_head.weight", "wav2vec2.masked_spec_embed"].map(|name| (name.to_owned(), tensors[0].1.clone())),
    );
    write_tensors(&path, &tensors).unwrap();
    assert_eq!(fingerprints(&load(case.path()).unwrap()), fingerprints(&original));

    original.save(&case.path().join("wav2vec2"), Precision::F32).unwrap();
    assert_eq!(fingerprints(&load(case.path()).unwrap()), fingerprints(&original));
}

#[rstest]
#[case("feat_extract_norm", json!("layer"))]
#[case("do_stable_layer_norm", json!(true))]
#[case("model_type", json!("hubert"))]
#[case("conv_stride", json!([8, 8]))]
#[case("num_conv_pos_embedding_groups", json!(3))]
fn another_architecture_is_refused(#[case] key: &str, #[case] value: Value) {
    let case = copy_of("wav2vec2");
    edit(&case.path().join("wav2vec2/config.json"), json!({ key: value }));
    assert_refuses(load(case.path()).unwrap_err(), "config.json", key, &value);
}

#[test]
fn the_preprocessors_config_is_followed_or_refused() {
    let case = copy_of("wav2vec2");
    let with = |config: Value| {
        write_json(&case.path().join("wav2vec2/preprocessor_config.json"), &config).unwrap();
        load(case.path())
            .map(|model| Vec::from_iter(model.preprocess(&[1.0, 5.0], 1).into_data().iter::<f32>()))
    };
    assert_eq!(with(json!({})).unwrap(), [-1.0, 1.0, 0.0]);
    assert_eq!(with(json!({"do_normalize": false})).unwrap(), [1.0, 5.0, 0.0]);
    let refusal = with(json!({"sampling_rate": 8000})).unwrap_err();
    assert_refuses(refusal, "preprocessor_config.json", "sampling_rate", &json!(8000));
}

#[test]
fn the_shortest_sound_gives_one_step_and_a_shorter_one_an_error() {
    let model = load(&fixture("wav2vec2")).unwrap();
    assert_eq!(model.forward(normal([1, 400], 0)).unwrap().dims(), [1, 1, 3, 4]);
    assert_eq!(model.forward_resampled(normal([1, 400], 0), 3).unwrap().dims(), [1, 3, 3, 4]);
    assert!(model.forward(normal([1, 399], 0)).unwrap_err().to_string().contains("at least 400 samples"));
}

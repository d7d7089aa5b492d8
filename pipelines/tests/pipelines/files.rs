//! Models in their several forms, against what diffusers and transformers made of them.

use gradzoo_ops::files::{JsonFile, TensorFile};
use gradzoo_ops::{Precision, params, stats};
use gradzoo_pipelines::{ClipTokenizer, Method, ModelSource, Pipeline, Resume, Sampling};
use rstest::rstest;
use serde_json::json;

use crate::{Scratch, assert_refused, device, finish, fixture, load, sample};

#[rstest]
fn the_picture_is_that_of_diffusers(
    #[values("sd", "sdxl", "sdxl-refiner")] model: &str,
    #[values(Method::Ddim, Method::Euler)] method: Method,
) {
    let (path, mut sampling) =
        (fixture(&format!("{model}.expected.safetensors")), Sampling::new("the cat, in a hat!"));
    (sampling.latents, sampling.steps, sampling.guidance, sampling.method) =
        (Some(path.clone()), 4, 3.0, Some(method));
    let found = load(&fixture(model)).sample(&sampling, |_| {}).unwrap();
    let expected = TensorFile::open(&path).unwrap().data(&format!("{method:?}").to_lowercase()).unwrap();
    assert_eq!(found.pixels()[0].len(), expected.num_elements());
    assert!(
        found.pixels()[0]
            .iter()
            .zip(expected.iter::<f32>())
            .all(|(found, expected)| (f32::from(*found) - 255.0 * expected).abs() < 0.52)
    );
}

#[rstest]
fn a_single_file_is_the_same_model(#[values("sd", "sdxl", "sdxl-refiner")] model: &str) {
    let mut source = ModelSource::new(fixture(&format!("{model}.safetensors")));
    assert_refused(Pipeline::load(&source, &device()), &["a folder with this model's configs"]);
    source.config = Some(fixture(model));
    let pipelines = [Pipeline::load(&source, &device()).unwrap(), load(&fixture(model))];
    let hashes = |pipeline: &Pipeline| {
        Vec::from_iter(params::values(pipeline.model()).iter().map(|(_, value)| stats::fingerprint(value)))
    };
    assert!(hashes(&pipelines[0]) == hashes(&pipelines[1]) && sample(&pipelines[0]) == sample(&pipelines[1]));
}

#[rstest]
fn the_ids_are_those_of_transformers(
    #[values("tokenizer", "tokenizer_2")] name: &str,
    #[values(false, true)] as_on_windows: bool,
) {
    let scratch = Scratch::new();
    let folder = scratch.copy(&fixture("sdxl").join(name), "tokenizer");
    for name in ["vocab.json", "merges.txt", "tokenizer_config.json"].iter().filter(|_| as_on_windows) {
        let text = std::fs::read_to_string(folder.join(name)).unwrap();
        std::fs::write(folder.join(name), format!("\u{feff}{}", text.trim_end().replace('\n', "\r\n")))
            .unwrap();
    }
    let tokenizer = ClipTokenizer::open(&folder).unwrap();
    for (text, ids) in JsonFile::open(&fixture("token-ids.json")).unwrap().keys()[name].as_object().unwrap() {
        assert_eq!(json!(tokenizer.encode(text, 16).unwrap()), *ids, "{text}");
    }
}

#[test]
fn an_unknown_prediction_is_said_and_can_be_overridden() {
    let scratch = Scratch::new();
    let mut source = ModelSource::new(scratch.copy(&fixture("sd"), "model"));
    assert!(load(&source.model).notes().is_empty());
    std::fs::remove_dir_all(scratch.path("model/scheduler")).unwrap();
    std::fs::remove_file(scratch.path("model/model_index.json")).unwrap();
    assert!(load(&source.model).notes()[0].contains("assuming epsilon"));
    source.predicts_velocity = Some(true);
    let pipeline = Pipeline::load(&source, &device()).unwrap();
    assert!(pipeline.notes().is_empty() && sample(&pipeline) != sample(&load(&source.model)));
}

#[rstest]
#[case("unet/diffusion_pytorch_model.safetensors", "version https://git-lfs.github.com/spec/v1\n".into(), "Git LFS")]
#[case("tokenizer/vocab.json", "version https://git-lfs.github.com/spec/v1\n".into(), "Git LFS")]
#[case("tokenizer/merges.txt", "#version: 0.2\nq z".into(), "line 2")]
#[case("vae/diffusion_pytorch_model.safetensors", "\0\0\0\x7f\0\0\0\0{}".into(), "100000000 bytes")]
#[case::too_long("vae/config.json", " ".repeat(17 << 20), "at most 16777216 bytes")]
fn a_broken_file_is_named(#[case] name: &str, #[case] contents: String, #[case] words: &str) {
    let scratch = Scratch::new();
    let source = ModelSource::new(scratch.copy(&fixture("sd"), "model"));
    scratch.write(&format!("model/{name}"), contents);
    assert_refused(Pipeline::load(&source, &device()), &[name, words]);
}

#[test]
fn a_config_that_asks_for_too_much_memory_is_refused_at_once() {
    let scratch = Scratch::new();
    let mut source = ModelSource::new(scratch.copy(&fixture("sd"), "model"));
    scratch.write("model/vae/config.json", r#"{"block_out_channels": [65536, 65536]}"#);
    source.random_weights = true;
    assert_refused(Pipeline::load(&source, &device()), &["at most 20000000000 parameters"]);
}

#[rstest]
#[case("checkpoint-2", Precision::F32)]
#[case("run-2/checkpoint-2", Precision::F32)]
#[case("run-3/checkpoint-2", Precision::F32)]
#[case("run-3-bf16/checkpoint-2", Precision::Bf16)]
#[case("run-4/checkpoint-2", Precision::Bf16)]
fn a_checkpoint_of_each_version_resumes_and_its_adapters_open(
    #[case] name: &str,
    #[case] precision: Precision,
) {
    let scratch = Scratch::new();
    let (stored, mut tune) = (fixture(name), scratch.tune("sd", "out"));
    (tune.resume, tune.selection.unet_layers) = (Resume::From(stored.clone()), vec!["attn2.to_v".to_owned()]);
    tune.precision = precision;
    assert_eq!(finish(&tune).iter().filter(|event| event.starts_with("Step")).count(), 2);
    for name in ["pytorch_lora_weights.safetensors", "lora_kohya.safetensors", "peft"] {
        assert_ne!(
            sample(&load(&fixture("sd")).with_adapters(&stored.join(name), 9.0).unwrap()),
            sample(&load(&fixture("sd")))
        );
    }
}

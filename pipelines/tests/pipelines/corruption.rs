//! Every kind of file that is read, cut short or corrupted. It may work or be refused, but never panic.

use std::fs;
use std::path::Path;

use gradzoo_ops::files::{TensorFile, write_json};
use gradzoo_pipelines::{Data, ModelSource, Pipeline, PipelineError, Resume, Sampling};
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use rstest::rstest;

use crate::{Scratch, device, fixture, load, picture};

/// Uses `file` as its kind is used.
fn read(scratch: &Scratch, file: &str) -> Result<(), PipelineError> {
    let (path, mut sampling, mut source) =
        (scratch.path(file), Sampling::new("a cat"), ModelSource::new(scratch.path("model")));
    let (mut tune, base) = (scratch.tune("sd", "out"), || load(&fixture("sd")));
    (sampling.steps, sampling.guidance, tune.steps, tune.checkpoint_every) = (1, 1.0, Some(1), 0);
    fs::remove_dir_all(&tune.output).ok();
    let pipeline = match file.split('/').next().unwrap() {
        "model" => Pipeline::load(&source, &device())?,
        "sd.safetensors" => {
            (source.model, source.config) = (path, Some(fixture("sd")));
            Pipeline::load(&source, &device())?
        }
        "saved" => base().with_adapters(
            if file.contains("peft") { Path::new(&tune.output).with_file_name("saved/peft") } else { path }
                .as_ref(),
            1.0,
        )?,
        "learned_embeds.safetensors" => base().with_embedding(&path)?,
        "sd.expected.safetensors" => {
            sampling.latents = Some(path);
            base()
        }
        kind => {
            match kind {
                "clip.gif" => tune.data = Data::clip(path, "a cat"),
                "checkpoint" => {
                    (tune.resume, tune.steps) = (Resume::From(scratch.path(kind)), Some(3));
                    tune.selection.unet_layers = vec!["attn2.to_v".to_owned()];
                }
                _ => {}
            }
            return tune.run(&|_| {}).map(drop);
        }
    };
    pipeline.sample(&sampling, |_| {}).map(drop)
}

fn prepare(scratch: &Scratch, file: &str) {
    for (from, to) in [("sd", "model"), ("checkpoint-2", "saved"), ("checkpoint-2", "checkpoint")] {
        scratch.copy(&fixture(from), to);
    }
    let path = scratch.path(file);
    match path.file_name().unwrap().to_str().unwrap() {
        _ if path.exists() => {}
        "clip.gif" => {
            let frames = (1..4)
                .map(|number| image::Frame::new(image::DynamicImage::from(picture(number)).into_rgba8()));
            image::codecs::gif::GifEncoder::new(fs::File::create(path).unwrap())
                .encode_frames(frames)
                .unwrap();
        }
        "metadata.jsonl" => {
            fs::remove_file(scratch.path("data/1.txt")).unwrap();
            scratch.write(file, r#"{"file_name": "1.png", "text": "a cat"}"#);
        }
        "model.safetensors.index.json" => {
            fs::rename(path.with_file_name("model.safetensors"), path.with_file_name("shard.safetensors"))
                .unwrap();
            let shard = TensorFile::open(&path.with_file_name("shard.safetensors")).unwrap();
            write_json(&path, &serde_json::json!({"weight_map": serde_json::Value::from_iter(shard.names().map(|name| (name, "shard.safetensors")))})).unwrap();
        }
        name @ ("tokenizer.json" | "pytorch_model.bin") => {
            fs::remove_file(path.with_file_name(if name == "tokenizer.json" {
                "vocab.json"
            } else {
                "model.safetensors"
            }))
            .unwrap();
            scratch.copy(&fixture(name), file);
        }
        _ if file.starts_with("data/") => picture(1).save(path).unwrap(),
        name => drop(scratch.copy(&fixture(name), file)),
    }
}

#[rstest]
fn nothing_panics(
    #[values(
        "model/model_index.json",
        "model/unet/config.json",
        "model/vae/config.json",
        "model/text_encoder/config.json",
        "model/scheduler/scheduler_config.json",
        "model/vae/diffusion_pytorch_model.safetensors",
        "model/text_encoder/pytorch_model.bin",
        "model/text_encoder/model.safetensors.index.json",
        "model/tokenizer/vocab.json",
        "model/tokenizer/merges.txt",
        "model/tokenizer/tokenizer_config.json",
        "model/tokenizer/tokenizer.json",
        "sd.safetensors",
        "sd.expected.safetensors",
        "learned_embeds.safetensors",
        "saved/pytorch_lora_weights.safetensors",
        "saved/lora_kohya.safetensors",
        "saved/peft/unet/adapter_config.json",
        "checkpoint/run.json",
        "checkpoint/state.safetensors",
        "clip.gif",
        "data/1.txt",
        "data/metadata.jsonl",
        "data/1.png",
        "data/1.jpg",
        "data/1.webp",
        "data/1.bmp",
        "data/1.gif"
    )]
    file: &str,
) {
    let scratch = Scratch::new();
    prepare(&scratch, file);
    read(&scratch, file).unwrap();
    let (whole, refusals) = (fs::read(scratch.path(file)).unwrap(), std::cell::Cell::new(0));
    // The start of a file holds its structure, and another digit gets past a parser where another byte does not.
    let digits =
        Vec::from_iter((0..whole.len().min(4096)).filter(|&at| whole[at].is_ascii_digit()).chain([0]));
    let config = Config {
        rng_seed: RngSeed::Fixed(0),
        failure_persistence: None,
        max_shrink_iters: 0,
        ..Config::default()
    };
    let cases = if std::env::var_os("PROPTEST_CASES").is_some() { config.cases } else { 24 };
    let changes = (0..5, any::<Index>(), any::<u8>());
    let outcome = TestRunner::new(Config { cases, ..config }).run(&changes, |(kind, place, byte)| {
        let mut bytes = whole.clone();
        match kind {
            0 => bytes.truncate(place.index(whole.len())),
            1 => bytes[place.index(whole.len())] = byte,
            2 => bytes[place.index(whole.len().min(200))] = byte,
            3 => bytes[*place.get(&digits)] = b'0' + byte % 10,
            _ => bytes.insert(*place.get(&digits), b"0-9.e"[usize::from(byte % 5)]),
        }
        scratch.write(file, bytes);
        refusals.set(refusals.get() + usize::from(read(&scratch, file).is_err()));
        Ok(())
    });
    assert!(outcome.is_ok() && refusals.get() > 0, "{outcome:?}");
}

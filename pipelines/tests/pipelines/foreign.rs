//! Models, adapters and embeddings as other tools write them.

use std::path::{Path, PathBuf};

use burn::tensor::{DType, TensorData};
use gradzoo_ops::Rng;
use gradzoo_ops::files::{JsonFile, TensorFile, TensorWriter, write_json};
use gradzoo_pipelines::{Frames, Method, ModelSource, Pipeline, PipelineError, Sampling};
use rstest::rstest;
use serde_json::{Value, json};

use crate::{Scratch, assert_refused, device, finish, fixture, load, sample};

type Tensors = Vec<(String, TensorData)>;

const SCHEDULER: &str = "model/scheduler/scheduler_config.json";
const TO_V: &str = "mid_block.attentions.0.transformer_blocks.0.attn2.to_v";

fn read(path: &Path) -> Tensors {
    let file = TensorFile::open(path).unwrap();
    file.names().map(|name| (name.to_owned(), file.data(name).unwrap())).collect()
}

fn write(scratch: &Scratch, name: &str, tensors: &Tensors, metadata: &[(&str, &str)]) -> PathBuf {
    let (path, mut writer) = (scratch.write(name, ""), TensorWriter::default());
    for (name, data) in tensors {
        writer.add(name, data.dtype(), data.shape().as_slice(), || data.clone());
    }
    metadata.iter().for_each(|(key, value)| writer.note(key, value));
    writer.write(&path).unwrap();
    path
}

/// The values follow from the shape alone.
fn random(name: impl Into<String>, shape: &[usize]) -> (String, TensorData) {
    (name.into(), Rng::new(0).normal(shape, 1.0, &device()).to_data())
}

fn edit(path: &Path, changes: Value) {
    let mut keys = JsonFile::open(path).unwrap().keys().clone();
    keys.extend(changes.as_object().unwrap().clone());
    write_json(path, &keys.into()).unwrap();
}

fn draw(pipeline: &Pipeline, change: impl FnOnce(&mut Sampling)) -> Result<Frames, PipelineError> {
    let mut sampling = Sampling::new("a zq cat");
    sampling.steps = 4;
    change(&mut sampling);
    pipeline.sample(&sampling, |_| {})
}

/// The tiny single file with more tensors and metadata, beside configs that have no scheduler.
fn single_file(scratch: &Scratch, more: Tensors, metadata: &[(&str, &str)]) -> ModelSource {
    let tensors = [read(&fixture("sd.safetensors")), more].concat();
    let mut source = ModelSource::new(write(scratch, "one.safetensors", &tensors, metadata));
    source.config = Some(scratch.copy(&fixture("sd"), "model"));
    std::fs::remove_dir_all(scratch.path("model/scheduler")).unwrap();
    std::fs::remove_file(scratch.path("model/model_index.json")).unwrap();
    source
}

#[rstest]
#[case(&[("modelspec.prediction_type", "v")], true)]
#[case(&[("modelspec.prediction_type", "epsilon")], false)]
#[case(&[("ss_v_parameterization", "True")], true)]
fn the_metadata_says_what_a_single_file_predicts(#[case] metadata: &[(&str, &str)], #[case] velocity: bool) {
    let scratch = Scratch::new();
    let pipeline = Pipeline::load(&single_file(&scratch, Vec::new(), metadata), &device()).unwrap();
    assert_eq!((pipeline.model().schedule().predicts_velocity(), pipeline.notes().len()), (velocity, 0));
}

#[rstest]
fn an_edm_model_is_refused(#[values("edm_mean", "edm_vpred.sigma_max")] mark: &str) {
    let scratch = Scratch::new();
    let source = single_file(&scratch, vec![random(mark, &[4])], &[]);
    assert_refused(Pipeline::load(&source, &device()), &[mark, "EDM"]);
}

#[test]
fn what_a_trainer_has_left_in_a_single_file_is_named_and_not_read() {
    let scratch = Scratch::new();
    let more = vec![random("embedding_manager.rows", &[8]), random("first_stage_model.loss.logvar", &[1])];
    let pipeline = Pipeline::load(&single_file(&scratch, more, &[]), &device()).unwrap();
    assert!(pipeline.notes().iter().any(|note| note.contains("`embedding_manager`")));
    assert_eq!(sample(&pipeline), sample(&load(&fixture("sd"))));
}

#[test]
fn stable_diffusion_2_must_be_told_what_it_predicts() {
    let scratch = Scratch::new();
    let mut source = single_file(&scratch, Vec::new(), &[]);
    edit(&scratch.path("model/unet/config.json"), json!({"use_linear_projection": true}));
    assert_refused(Pipeline::load(&source, &device()), &["--prediction_type", "base model"]);
    source.predicts_velocity = Some(false);
    assert!(Pipeline::load(&source, &device()).is_ok());
}

#[test]
fn a_vae_may_be_one_file_in_either_naming() {
    let scratch = Scratch::new();
    let original = read(&fixture("sd.safetensors")).into_iter();
    let original =
        original.filter_map(|(name, data)| Some((name.strip_prefix("first_stage_model.")?.to_owned(), data)));
    let files = [
        write(&scratch, "vae.safetensors", &original.collect(), &[]),
        fixture("sd/vae/diffusion_pytorch_model.safetensors"),
    ];
    let with = |vae: &Path| {
        let mut source = ModelSource::new(fixture("sdxl"));
        source.vae = Some(vae.to_owned());
        sample(&Pipeline::load(&source, &device()).unwrap())
    };
    let expected = with(&fixture("sd"));
    assert!(files.iter().all(|file| with(file) == expected) && expected != sample(&load(&fixture("sdxl"))));
}

#[test]
fn a_variant_is_taken_where_there_is_one() {
    let scratch = Scratch::new();
    let mut source = ModelSource::new(scratch.copy(&fixture("sd"), "model"));
    let shard = "diffusion_pytorch_model-00001-of-00001.fp16.safetensors";
    let tensors = read(&fixture("sdxl/vae/diffusion_pytorch_model.safetensors"));
    write(&scratch, &format!("model/vae/{shard}"), &tensors, &[]);
    let map: serde_json::Map<_, _> = tensors.into_iter().map(|(name, _)| (name, json!(shard))).collect();
    scratch.write(
        "model/vae/diffusion_pytorch_model.safetensors.fp16.index.json",
        json!({"weight_map": map}).to_string(),
    );
    source.variant = Some("ema".to_owned());
    assert_refused(Pipeline::load(&source, &device()), &["variant `ema`"]);
    source.variant = Some("fp16".to_owned());
    let found = sample(&Pipeline::load(&source, &device()).unwrap());
    (source.variant, source.vae) = (None, Some(fixture("sdxl")));
    assert_eq!(found, sample(&Pipeline::load(&source, &device()).unwrap()));
}

#[test]
fn weights_in_8_bits_are_widened() {
    let scratch = Scratch::new();
    let header = br#"{"w":{"dtype":"F8_E4M3","shape":[3],"data_offsets":[0,3]}}"#;
    let path = scratch.write(
        "w.safetensors",
        [&(header.len() as u64).to_le_bytes(), &header[..], &[0x38, 0xc4, 0x01]].concat(),
    );
    let data = TensorFile::open(&path).unwrap().data("w").unwrap();
    assert_eq!(
        (data.dtype(), Vec::from_iter(data.iter::<f32>())),
        (DType::F32, vec![1.0, -3.0, 1.0 / 512.0])
    );
}

#[test]
fn a_folder_gets_the_sampler_that_it_names_and_keeps_it_when_it_is_tuned() {
    let scratch = Scratch::new();
    let model = scratch.copy(&fixture("sd"), "model");
    let text = std::fs::read_to_string(scratch.path(SCHEDULER)).unwrap();
    scratch.write(
        SCHEDULER,
        text.replace(
            "\"DDIMScheduler\"",
            r#""DPMSolverMultistepScheduler", "lambda_min_clipped": -Infinity"#,
        ),
    );
    let expected = draw(&load(&fixture("sd")), |sampling| sampling.method = Some(Method::DpmSolver)).unwrap();
    assert_eq!(draw(&load(&model), |_| {}).unwrap(), expected);
    assert_ne!(draw(&load(&model), |sampling| sampling.karras_sigmas = true).unwrap(), expected);

    let mut tune = scratch.tune("sd", "out");
    (tune.model.model, tune.selection.full) = (model.clone(), true);
    finish(&tune);
    let saved = std::fs::read_to_string(scratch.path("out/scheduler/scheduler_config.json")).unwrap();
    assert!(saved.contains("DPMSolverMultistepScheduler") && !saved.contains("lambda_min_clipped"));

    scratch.write(SCHEDULER, text.replace("DDIMScheduler", "UniPCMultistepScheduler"));
    assert_refused(draw(&load(&model), |_| {}), &["UniPCMultistepScheduler", "--sampler"]);
    assert!(draw(&load(&model), |sampling| sampling.method = Some(Method::Lcm)).is_ok());
}

#[rstest]
#[case("sd", true)]
#[case("sdxl", false)]
fn only_the_pipeline_of_stable_diffusion_overrides_the_offset_and_the_clipping(
    #[case] family: &str,
    #[case] overrides: bool,
    #[values(json!({"steps_offset": 0}), json!({"clip_sample": true}))] change: Value,
) {
    let scratch = Scratch::new();
    let model = scratch.copy(&fixture(family), "model");
    edit(&scratch.path(SCHEDULER), change);
    assert_eq!(sample(&load(&model)) == sample(&load(&fixture(family))), overrides);
}

#[test]
fn a_sampler_that_adds_noise_follows_the_seed() {
    let pipeline = load(&fixture("sd"));
    let [first, again, other] = [0, 0, 1].map(|seed| {
        let latents = Some(fixture("sd.expected.safetensors"));
        draw(&pipeline, |own| {
            (own.method, own.seed, own.latents) = (Some(Method::EulerAncestral), seed, latents)
        })
        .unwrap()
    });
    assert!(first == again && first != other);
}

fn adapter(stem: &str, down: &str, up: &str) -> Tensors {
    vec![random(format!("{stem}.{down}.weight"), &[2, 8]), random(format!("{stem}.{up}.weight"), &[12, 2])]
}

fn with_adapters(tensors: Tensors) -> Result<Pipeline, PipelineError> {
    let scratch = Scratch::new();
    load(&fixture("sd")).with_adapters(&write(&scratch, "lora.safetensors", &tensors, &[]), 1.0)
}

fn plain_adapter() -> Tensors {
    adapter(&format!("unet.{TO_V}"), "lora_A", "lora_B")
}

#[rstest]
#[case::own_name(adapter(&format!("unet.base_model.model.{TO_V}"), "lora_A.my_style", "lora_B.my_style"))]
#[case::converted(adapter(&format!("lora_unet_base_model_model_{}", TO_V.replace('.', "_")), "lora_down", "lora_up"))]
#[case::bare(adapter(&format!("lora_{}", TO_V.replace('.', "_")), "lora_down", "lora_up"))]
fn other_spellings_of_an_adapter_are_the_same(#[case] tensors: Tensors) {
    let expected = sample(&with_adapters(plain_adapter()).unwrap());
    assert!(
        sample(&with_adapters(tensors).unwrap()) == expected && expected != sample(&load(&fixture("sd")))
    );
}

#[test]
fn only_a_text_encoder_may_lack_layers_of_an_adapter() {
    let beside = |stem| with_adapters([plain_adapter(), adapter(stem, "lora_down", "lora_up")].concat());
    assert!(
        beside("lora_te_text_projection").unwrap().notes()[0].ends_with("1, such as lora_te_text_projection")
    );
    assert_refused(beside("lora_unet_down_blocks_9_conv"), &["unused: lora_unet_down_blocks_9_conv"]);
    assert_refused(beside("lora_te2_text_projection"), &["unused: lora_te2"]);
    assert_refused(
        with_adapters(adapter("lora_te_text_projection", "lora_down", "lora_up")),
        &["adapter tensors"],
    );
}

#[rstest]
#[case::web_ui(&["emb_params"])]
#[case::original(&["string_to_param.*", "string_to_token.*"])]
#[case::of_sdxl(&["clip_g", "clip_l"])]
fn a_web_uis_embedding_answers_to_its_file_and_to_its_stored_name(#[case] keys: &[&str]) {
    let scratch = Scratch::new();
    let with = |name: &str, keys: &[&str], metadata: &[(&str, &str)]| {
        let tensors = keys.iter().map(|&key| random(key, &[2, 8])).collect();
        load(&fixture("sd")).with_embedding(&write(&scratch, name, &tensors, metadata)).unwrap()
    };
    let expected = draw(&with("plain.safetensors", &["zq"], &[]), |_| {}).unwrap();
    let pipeline = with("ink.safetensors", keys, &[("name", "zq")]);
    assert_eq!(draw(&pipeline, |_| {}).unwrap(), expected);
    assert_eq!(draw(&pipeline, |own| own.prompt = "a ink cat".to_owned()).unwrap(), expected);
    let notes = pipeline.notes_on(&Sampling::new("a pink cat")).unwrap();
    assert!(notes.len() == 1 && notes[0].contains("has no effect, since no prompt has its token `ink`"));
}

#[test]
fn embeddings_that_are_bundled_with_an_adapter_are_added() {
    let scratch = Scratch::new();
    let bundled = [plain_adapter(), vec![random("bundle_emb.zq cat.string_to_param.*", &[2, 8])]].concat();
    let token = write(&scratch, "token.safetensors", &vec![random("<zq>", &[2, 8])], &[]);
    let apart = with_adapters(plain_adapter()).unwrap().with_embedding(&token).unwrap();
    let expected = draw(&apart, |own| own.prompt = "a <zq>".to_owned()).unwrap();
    assert_eq!(draw(&with_adapters(bundled).unwrap(), |_| {}).unwrap(), expected);
}

#[test]
fn a_prompt_that_is_cut_gets_a_note() {
    let notes = |prompt: String| load(&fixture("sdxl")).notes_on(&Sampling::new(prompt)).unwrap();
    assert!(notes("cat ".repeat(14)).is_empty());
    for long in ["cat ".repeat(15), "!".repeat(1 << 20)] {
        assert!(notes(long)[0].contains("cut to its first 14 tokens"));
    }
}

#[test]
fn a_token_that_its_file_cannot_hold_is_refused() {
    let scratch = Scratch::new();
    let mut tune = scratch.tune("sd", "out");
    tune.selection.token = Some(("__metadata__".to_owned(), "cat".to_owned()));
    assert_refused(tune.run(&|_| {}), &["--placeholder_token", "reserves"]);
}

#[test]
fn an_error_is_short_and_spells_out_control_characters() {
    let odd = (0..50).map(|number| random(format!("x\x1b[2J\nerror: {number}"), &[1])).collect();
    let message = with_adapters(odd).unwrap_err().to_string();
    assert!(
        message.lines().count() == 20 && message.ends_with("and 32 more") && !message.contains('\x1b'),
        "{message}"
    );
}

#[test]
fn a_web_uis_embedding_is_pooled_at_the_end_and_diffusers_at_its_token() {
    let (scratch, base) = (Scratch::new(), load(&fixture("sdxl")));
    let widths = base.model().text_encoders().into_iter().map(|encoder| encoder.config().width());
    let [first, second] = Vec::from_iter(widths)[..] else { panic!("SDXL has two encoders") };
    let web_ui = write(
        &scratch,
        "zq.safetensors",
        &vec![random("clip_l", &[1, first]), random("clip_g", &[1, second])],
        &[],
    );
    write(&scratch, "learned_2.safetensors", &vec![random("zq", &[1, second])], &[]);
    let diffusers = write(&scratch, "learned.safetensors", &vec![random("zq", &[1, first])], &[]);
    let with = |path: &Path| draw(&base.clone().with_embedding(path).unwrap(), |_| {}).unwrap();
    assert_ne!(with(&web_ui), with(&diffusers));
}

#[test]
fn the_scheduler_of_the_index_counts_too() {
    let scratch = Scratch::new();
    load(&fixture("sd")).save(&scratch.path("model"), gradzoo_ops::Precision::F32).unwrap();
    let naming = |class: &str| {
        edit(&scratch.path("model/model_index.json"), json!({"scheduler": ["diffusers", class]}));
        Pipeline::load(&ModelSource::new(scratch.path("model")), &device())
    };
    assert_refused(naming("EDMEulerScheduler"), &["model_index.json", "EDMEulerScheduler"]);
    assert!(naming("LMSDiscreteScheduler").unwrap().notes()[0].contains("names LMSDiscrete"));
}

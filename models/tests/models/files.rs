//! Loading is strict, and saving gives back what was loaded.

use std::path::Path;

use burn::prelude::*;
use gradzoo_lora::Lora;
use gradzoo_models::{
    ClipText, ModelFolder, Precision, StableDiffusion, StableDiffusionConfig, Unet, UnetConfig,
};
use gradzoo_ops::files::{FileError, Mismatch, TensorFile};
use gradzoo_ops::{Rng, params, stats};
use rstest::rstest;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{assert_refuses, edit, fingerprints, fixture};

const UNET_WEIGHTS: &str = "unet/diffusion_pytorch_model.safetensors";

fn load(folder: &Path) -> Result<StableDiffusion, FileError> {
    StableDiffusion::load(&ModelFolder::open(folder)?, &crate::device().autodiff())
}

fn saved(precision: Precision) -> TempDir {
    let folder = TempDir::new().unwrap();
    load(&fixture("sd15")).unwrap().save(folder.path(), precision).unwrap();
    folder
}

#[rstest]
#[case(Precision::F32, "F32", 0.0)]
#[case(Precision::F16, "F16", 0.0)]
#[case(Precision::Bf16, "BF16", 4e-3)]
fn a_saved_model_loads_again(#[case] precision: Precision, #[case] dtype: &str, #[case] tolerance: f64) {
    let folder = saved(precision);
    let names = |root: &Path| {
        Vec::from_iter(TensorFile::open(&root.join(UNET_WEIGHTS)).unwrap().names().map(str::to_owned))
    };
    assert_eq!(names(folder.path()), names(&fixture("sd15")));
    let bytes = std::fs::read(folder.path().join(UNET_WEIGHTS)).unwrap();
    assert!(String::from_utf8_lossy(&bytes[..400]).contains(&format!("\"dtype\":\"{dtype}\"")));

    let [original, again] =
        [&fixture("sd15"), folder.path()].map(|path| params::values(&load(path).unwrap()));
    assert_eq!(again.len(), 478);
    for ((name, original), (_, again)) in original.iter().zip(&again) {
        assert!(again.is_trainable() && again.dtype() == original.dtype(), "{name}");
        assert!(stats::relative_error(again, original) <= tolerance, "{name}");
    }
}

#[rstest]
#[case(StableDiffusionConfig::sd21_tiny())]
#[case(StableDiffusionConfig::sdxl_tiny())]
#[case(StableDiffusionConfig::tune_a_video_tiny())]
fn a_preset_can_be_saved_and_loaded(#[case] config: StableDiffusionConfig) {
    let (folder, model) = (TempDir::new().unwrap(), config.init(&Rng::new(0), &crate::device()));
    model.save(folder.path(), Precision::F32).unwrap();
    assert_eq!(fingerprints(&load(folder.path()).unwrap()), fingerprints(&model));
}

#[test]
fn adapters_are_not_dropped_by_a_save() {
    let (model, _) =
        Lora::new(2, 2.0).targets(["q_proj"]).attach(load(&fixture("sd15")).unwrap(), &Rng::new(0)).unwrap();
    let folder = TempDir::new().unwrap();
    assert!(model.save(folder.path(), Precision::F32).unwrap_err().to_string().contains("merge or remove"));
    assert_eq!(std::fs::read_dir(folder.path()).unwrap().count(), 0);
}

#[test]
fn every_tensor_that_does_not_fit_is_named() {
    let folder = saved(Precision::F32);
    let path = folder.path().join(UNET_WEIGHTS);
    let mut bytes = std::fs::read(&path).unwrap();
    let mut replace = |old: &str, new: &str| {
        let at = bytes.windows(old.len()).position(|window| window == old.as_bytes()).unwrap();
        bytes[at..at + old.len()].copy_from_slice(new.as_bytes());
    };
    replace("conv_in.bias", "conv_on.bias");
    replace("conv_out.bias\":{\"dtype\":\"F32", "conv_out.bias\":{\"dtype\":\"I32");
    replace("[8,4,3,3]", "[4,8,3,3]");
    std::fs::write(&path, bytes).unwrap();

    let Err(FileError::Tensors { mismatches, .. }) = load(folder.path()) else {
        panic!("the file was accepted")
    };
    let expected = [
        "misshapen: conv_in.weight: expected [8, 4, 3, 3], found [4, 8, 3, 3]",
        "missing: conv_in.bias",
        "wrong type: conv_out.bias: expected F32, F16 or BF16, found I32",
        "unused: conv_on.bias",
    ];
    assert_eq!(Vec::from_iter(mismatches.iter().map(Mismatch::to_string)), expected);
}

#[rstest]
#[case("unet/config.json", "act_fn", json!("mish"))]
#[case("unet/config.json", "_class_name", json!("AutoencoderKL"))]
#[case("unet/config.json", "class_embed_type", json!("timestep"))]
#[case("unet/config.json", "mid_block_type", json!(null))]
#[case("unet/config.json", "flip_sin_to_cos", json!(null))]
#[case("unet/config.json", "layers_per_block", json!(null))]
#[case("scheduler/scheduler_config.json", "beta_end", json!(null))]
#[case("unet/config.json", "dropout", json!(0.1))]
#[case("unet/config.json", "only_cross_attention", json!([true, false, false, false]))]
#[case("unet/config.json", "down_block_types", json!(["DownBlock2D", "AttnDownBlock2D", "DownBlock2D", "DownBlock2D"]))]
#[case("unet/config.json", "up_block_types", json!(["UpBlock2D"]))]
#[case("unet/config.json", "block_out_channels", json!([]))]
#[case("unet/config.json", "block_out_channels", json!([8, 0, 16, 16]))]
#[case("unet/config.json", "attention_head_dim", json!([2, 2]))]
#[case("unet/config.json", "attention_head_dim", json!(9))]
#[case("unet/config.json", "norm_num_groups", json!(8))]
#[case("unet/config.json", "norm_num_groups", json!(0))]
#[case("unet/config.json", "layers_per_block", json!(1_000_000_000))]
#[case("unet/config.json", "in_channels", json!("four"))]
#[case("unet/config.json", "norm_eps", json!(-1))]
#[case("unet/config.json", "cross_attention_dim", json!(16))]
#[case("text_encoder/config.json", "hidden_act", json!("relu"))]
#[case("text_encoder/config.json", "num_attention_heads", json!(5))]
#[case("text_encoder/config.json", "model_type", json!("t5"))]
#[case("scheduler/scheduler_config.json", "prediction_type", json!("sample"))]
#[case("scheduler/scheduler_config.json", "beta_schedule", json!("squaredcos_cap_v2"))]
#[case("scheduler/scheduler_config.json", "trained_betas", json!([0.1]))]
fn an_unsupported_value_is_refused_by_name(#[case] file: &str, #[case] key: &str, #[case] value: Value) {
    let folder = saved(Precision::F16);
    edit(&folder.path().join(file), json!({ key: value }));
    assert_refuses(load(folder.path()).unwrap_err(), file, key, &value);
}

#[test]
fn a_component_that_the_index_lists_must_be_there() {
    let folder = saved(Precision::F16);
    std::fs::remove_dir_all(folder.path().join("text_encoder")).unwrap();
    assert!(load(folder.path()).unwrap().text_encoder().is_none());
    std::fs::write(
        folder.path().join("model_index.json"),
        r#"{"text_encoder": ["transformers", "CLIPTextModel"]}"#,
    )
    .unwrap();
    assert!(load(folder.path()).unwrap_err().to_string().contains("text_encoder/config.json"));
}

#[test]
fn a_half_precision_variant_is_found() {
    let root = saved(Precision::F16);
    let folder = root.path().join("text_encoder");
    std::fs::rename(folder.join("model.safetensors"), folder.join("model.fp16.safetensors")).unwrap();
    assert_eq!(ClipText::load(&folder, &crate::device()).unwrap().config().width(), 12);
}

#[rstest]
#[case(json!({"block_out_channels": [6], "norm_num_groups": 3, "down_block_types": ["DownBlock2D"], "up_block_types": ["CrossAttnUpBlock2D"]}))]
#[case(json!({"block_out_channels": [9, 6, 15, 12], "norm_num_groups": 3, "attention_head_dim": [2, 6, 4, 1]}))]
#[case(json!({"layers_per_block": [1, 3, 2, 1], "transformer_layers_per_block": [2, 1, 1, 3], "in_channels": 9}))]
fn unusual_unets_keep_the_size_of_any_input(
    #[case] changes: Value,
    #[values([1, 1], [5, 11])] size: [usize; 2],
) {
    let folder = saved(Precision::F16);
    let path = folder.path().join("unet/config.json");
    edit(&path, changes);
    let (config, device) = (UnetConfig::from_file(&path).unwrap(), crate::device());
    let unet: Unet = config.init(&Rng::new(0), &device);
    let sample = Tensor::ones([3, config.in_channels(), size[0], size[1]], &device);
    let output = unet.forward(sample, &[1.0, 2.0, 999.0], Tensor::ones([3, 2, 12], &device)).unwrap();
    assert_eq!(output.dims(), [3, 4, size[0], size[1]]);
    assert!(stats::norm(&output.into()).is_finite());
}

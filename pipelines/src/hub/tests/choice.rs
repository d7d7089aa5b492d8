//! Which files of a repository are chosen.

use super::machine::{UNET, UNET_FP16, VAE, assert_mentions};
use crate::hub::files::{Selection, Wanted};

fn choose(listed: &[&str], variant: Option<&str>, with_weights: bool) -> Result<Vec<String>, String> {
    let listed = listed.iter().map(|path| path.to_string()).collect();
    let selection = Selection::new(&listed, Wanted { with_weights, variant })?;
    Ok(selection.paths().cloned().collect())
}

#[test]
fn one_version_of_each_component_is_chosen() {
    let configs = ["model_index.json", "unet/config.json", "vae/config.json", "text_encoder/config.json"];
    let encoder = "text_encoder/pytorch_model.bin";
    let others = [
        "config.json",
        "model.safetensors",
        "v1-5-pruned.ckpt",
        "safety_checker/config.json",
        "safety_checker/model.safetensors",
        "text_encoder/model.onnx",
        "unet/diffusion_pytorch_model.bin",
        "unet/diffusion_pytorch_model.non_ema.safetensors",
    ];
    let listed = [&configs[..], &others, &[UNET, UNET_FP16, VAE, encoder]].concat();
    assert_eq!(choose(&listed, None, false).unwrap(), configs);
    assert_eq!(choose(&listed, None, true).unwrap(), [&configs[..], &[UNET, VAE, encoder]].concat());
    assert_eq!(
        choose(&listed, Some("fp16"), true).unwrap(),
        [&configs[..], &[UNET_FP16, VAE, encoder]].concat()
    );
    assert_mentions(&choose(&listed, Some("bf16"), true).unwrap_err(), &["no weights of the variant `bf16`"]);
}

#[test]
fn half_precision_is_chosen_where_there_is_nothing_else() {
    let listed = ["unet/config.json", UNET_FP16];
    assert_eq!(choose(&listed, None, true).unwrap(), listed);
}

#[test]
fn a_repository_may_be_one_component() {
    let vae = ["config.json", "diffusion_pytorch_model.safetensors"];
    assert_eq!(choose(&vae, None, true).unwrap(), vae);
    assert_eq!(choose(&["tokenizer.json", "model.safetensors"], None, false).unwrap(), ["tokenizer.json"]);
}

#[test]
fn a_repository_of_another_kind_is_described() {
    let refusal = |listed| choose(listed, None, true).unwrap_err();
    assert_mentions(&refusal(&["README.md", "art\x1b.ckpt"]), &["single files", "`art\\u{1b}.ckpt`"]);
    assert_mentions(&refusal(&["config.json", "art.safetensors"]), &["single files", "give its path"]);
    assert_mentions(&refusal(&["README.md", "data.json"]), &["no files of a diffusers model"]);
    assert_mentions(&refusal(&["config.json", "model.onnx"]), &["no weights"]);
}

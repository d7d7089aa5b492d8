//! Adapter files on the zoo's models.

use std::path::Path;

use burn::prelude::*;
use gradzoo_lora::{Dialect, Lora, save};
use gradzoo_models::{ModelFolder, Prompt, StableDiffusion, Tokens};
use gradzoo_ops::files::{TensorFile, write_tensors};
use gradzoo_ops::{Rng, params};
use rstest::rstest;
use tempfile::TempDir;

use crate::{device, distance, fixture, normal};

fn base(case: &str) -> StableDiffusion {
    StableDiffusion::load(&ModelFolder::open(&fixture(case)).unwrap(), &device()).unwrap()
}

fn adapted(case: &str, path: &Path) -> Result<StableDiffusion, gradzoo_lora::LoraError> {
    Ok(Lora::from_path(path)?.attach(base(case), &Rng::new(0))?.0)
}

fn output(model: &StableDiffusion) -> Tensor<4> {
    let tokens = Tokens::new([[3, 9, 21]]).unwrap();
    let prompt = if model.dual_clip().is_some() {
        Prompt::sdxl(tokens.clone(), tokens, &[[8.0; 6]])
    } else {
        tokens.into()
    };
    model.unet().forward(normal([1, 4, 9, 9], 0), &[300.0], model.encode(&prompt).unwrap()).unwrap()
}

/// A file of `sd15-lora`, with each key replaced by what `rename` returns.
fn changed(scratch: &TempDir, source: &str, rename: impl Fn(&str) -> Vec<String>) -> std::path::PathBuf {
    let (file, path) = (
        TensorFile::open(&fixture("sd15-lora").join(source)).unwrap(),
        scratch.path().join("changed.safetensors"),
    );
    let tensors =
        file.names().flat_map(|key| rename(key).into_iter().map(|new| (new, file.data(key).unwrap())));
    write_tensors(&path, &Vec::from_iter(tensors)).unwrap();
    path
}

#[rstest]
fn every_dialect_gives_the_output_of_pytorch(
    #[values("peft", "diffusers", "diffusers-folded", "kohya/lora.safetensors")] name: &str,
) {
    let [inputs, expected] = ["inputs", "expected"]
        .map(|name| TensorFile::open(&fixture(&format!("sd15-lora/{name}.safetensors"))).unwrap());
    let model = adapted("sd15", &fixture("sd15-lora").join(name)).unwrap();
    let tokens =
        Tokens::new(inputs.indices("input_ids").unwrap().chunks(inputs.shape("input_ids").unwrap()[1]))
            .unwrap();
    let timesteps = Vec::from_iter(inputs.data("timestep").unwrap().iter::<f32>());
    let found = model.unet().forward(
        inputs.floats("sample", &device()).unwrap().into_ranked(),
        &timesteps,
        model.encode(&tokens.into()).unwrap(),
    );
    assert!(distance(&found.unwrap(), &expected.floats("output", &device()).unwrap().into_ranked()) < 1e-5);
}

#[test]
fn so_do_the_names_of_attention_processors() {
    let (scratch, folded) = (TempDir::new().unwrap(), "diffusers-folded/pytorch_lora_weights.safetensors");
    let oldest = changed(&scratch, folded, |key| {
        let key = key
            .replace("to_out.0", "to_out")
            .replace(".to_", ".processor.to_")
            .replace(".lora.", "_lora.")
            .replace("unet.", "");
        vec![key.replace("self_attn.", "self_attn.to_").replace("_proj.lora_linear_layer", "_lora")]
    });
    let [old, new] =
        [oldest, fixture("sd15-lora").join(folded)].map(|path| output(&adapted("sd15", &path).unwrap()));
    assert_eq!(distance(&old, &new), 0.0);
}

#[rstest]
fn saved_adapters_of_mixed_ranks_come_back(
    #[values("sd15", "sdxl")] case: &str,
    #[values(Dialect::Diffusers, Dialect::Kohya, Dialect::Peft)] dialect: Dialect,
) {
    let sets = [
        Lora::new(3, 5.0).targets(["to_q", "proj_in", "q_proj"]),
        Lora::new(2, 0.5).targets(["conv1", "conv", "fc2", "time_emb_proj"]),
    ];
    let model = sets.iter().fold(base(case), |model, lora| lora.attach(model, &Rng::new(0)).unwrap().0);
    let model = params::map(model, |name, own| {
        gradzoo_lora::is_up_matrix(name).then(|| Rng::new(0).fork(name).normal(&own.shape(), 0.2, &device()))
    });
    let scratch = TempDir::new().unwrap();
    save(&model, &scratch.path().join(dialect.file_name()), dialect).unwrap();
    assert!(distance(&output(&adapted(case, scratch.path()).unwrap()), &output(&model)) < 2e-6);
    assert!(distance(&output(&base(case)), &output(&model)) > 1e-2);
    if (case, dialect) == ("sdxl", Dialect::Kohya) {
        let file = TensorFile::open(&scratch.path().join(dialect.file_name())).unwrap();
        for layer in [
            "unet_input_blocks_2_0_op",
            "unet_output_blocks_1_2_conv",
            "unet_middle_block_2_in_layers_2",
            "te2_text_model_encoder_layers_0_mlp_fc2",
        ] {
            assert_eq!(file.shape(&format!("lora_{layer}.alpha")), Some(vec![]), "{layer}");
        }
    }
}

const LAYER: &str = "lora_unet_down_blocks_1_resnets_0_conv1";

#[rstest]
#[case(&["hada_w1_a"], "LoHa")]
#[case(&["lokr_w1"], "LoKr")]
#[case(&["lora_up.weight", "dora_scale"], "DoRA's magnitude of the shape")]
#[case(&["lora_up.weight", "lora_mid.weight"], "`lora_mid`")]
#[case(&["lora_up.weight", "other"], "unused: lora_unet_down_blocks_1_resnets_0_conv1.other")]
#[case(&["lora_up.weight", "lora_B.weight"], "one tensor for this place")]
#[case(&[], "the up matrix missing")]
fn a_file_that_cannot_be_used_whole_is_refused(#[case] parts: &[&str], #[case] words: &str) {
    let scratch = TempDir::new().unwrap();
    let path = changed(&scratch, "kohya/lora.safetensors", |key| {
        if key == format!("{LAYER}.lora_up.weight") {
            parts.iter().map(|part| format!("{LAYER}.{part}")).collect()
        } else {
            vec![key.to_owned()]
        }
    });
    let error = adapted("sd15", &path).unwrap_err().to_string();
    assert!(error.contains("changed.safetensors") && error.contains(words), "{error}");
}

#[rstest]
fn the_adapters_of_a_unet_alone_load_into_its_pipeline_and_back(
    #[values("sd15", "sdxl")] case: &str,
    #[values(Dialect::Kohya, Dialect::Diffusers)] dialect: Dialect,
) {
    let (scratch, unet) = (TempDir::new().unwrap(), base(case).unet().clone());
    let (path, lora) =
        (scratch.path().join("lora.safetensors"), Lora::new(2, 3.0).targets(["to_v", "conv1"]));
    let (alone, matches) = lora.attach(unet.clone(), &Rng::new(0)).unwrap();
    save(&alone, &path, dialect).unwrap();
    assert!(
        TensorFile::open(&path)
            .unwrap()
            .names()
            .all(|key| key.trim_start_matches("lora_").starts_with("unet"))
    );
    let stored = Lora::from_path(&path).unwrap();
    assert_eq!(stored.attach(base(case), &Rng::new(0)).unwrap().1.layers(), matches.layers());
    assert_eq!(stored.attach(unet, &Rng::new(0)).unwrap().1.layers(), matches.layers());
}

//! `gradzoo parity`, on cases that have been tampered with.

use rstest::rstest;

use crate::{Scratch, assert_refused, gradzoo};

const GRADIENT: &str = "grad.unet.mid_block.resnets.1.conv2.weight";
const KEY_BIAS: &str = "grad.text_encoder.text_model.encoder.layers.0.self_attn.k_proj.bias";
const SILENT_GRADIENT: &str = "uncond_audio/grad.denoising_unet.down_blocks.0.audio_modules.0.proj_in.weight";
const STEP: &str = "step5.unet.down_blocks.2.downsamplers.0.conv.lora_B.weight";

fn change_values(scratch: &Scratch, file: &str, tensor: &str, change: fn(f32) -> f32) {
    scratch.edit(file, |bytes| {
        let (header, metadata) = safetensors::SafeTensors::read_metadata(bytes).unwrap();
        let (start, end) = metadata.info(tensor).unwrap().data_offsets;
        for value in bytes[8 + header..][start..end].as_chunks_mut().0 {
            *value = change(f32::from_le_bytes(*value)).to_le_bytes();
        }
    });
}

#[test]
fn a_sound_case_exits_0() {
    let run = gradzoo(&["parity", "sd15"]);
    assert_eq!((run.code, run.stdout.lines().last()), (0, Some("pass  sd15: all 498 tensors agree")));
}

#[rstest]
#[case("sd15/expected.safetensors", GRADIENT, |value| value * 1.01)]
#[case("sd15/expected.safetensors", GRADIENT, |value| value * 1.0002)]
#[case("sd15/expected.safetensors", GRADIENT, |_| f32::NAN)]
#[case("sd15/expected.safetensors", GRADIENT, |_| 0.0)]
#[case("sd15/expected.safetensors", KEY_BIAS, |_| 1e-3)]
#[case("sd15/expected.safetensors", "output", |value| value * 1.00002)]
#[case("sd15/expected.safetensors", "loss", |value| value * 1.00002)]
#[case("sd15-lora/expected.safetensors", "output.without_adapter", |value| value * 1.01)]
#[case("sd15-lora/expected.adamw.safetensors", STEP, |value| value + 2e-5)]
#[case("sd15-lora/expected.adamw.safetensors", "losses", |value| value * 1.001)]
#[case("hallo/expected.variants.safetensors", "output.per_sample", |value| value * 1.001)]
#[case("hallo/expected.variants.safetensors", "output.uncond_img", |value| value * 1.001)]
#[case("hallo/expected.variants.safetensors", "output.motion_scale", |value| value * 1.001)]
#[case("hallo/expected.uncond_audio.safetensors", SILENT_GRADIENT, |value| value * 1.01)]
fn one_changed_tensor_exits_1_and_is_named(
    #[case] file: &str,
    #[case] tensor: &str,
    #[case] change: fn(f32) -> f32,
) {
    let scratch = Scratch::new();
    change_values(&scratch, file, tensor.rsplit('/').next().unwrap(), change);
    let run = gradzoo(&["parity", &scratch.path(file.split('/').next().unwrap())]);
    assert_eq!(run.code, 1, "{}", run.stdout);
    assert!(run.stdout.lines().nth(1).unwrap().ends_with(&format!(" in {tensor}")), "{}", run.stdout);
    assert!(run.stdout.contains(": 1 of "), "{}", run.stdout);
}

#[test]
fn a_wrong_model_is_traced_to_the_first_module_that_departs() {
    let scratch = Scratch::new();
    scratch.replace(
        "sd15/unet/config.json",
        "\"attention_head_dim\": 2",
        "\"attention_head_dim\": [2, 1, 2, 2]",
    );
    let run = gradzoo(&["parity", &scratch.path("sd15")]);
    let first = run.stdout.lines().next().unwrap();
    assert!(
        first.starts_with("first trace that departs") && first.ends_with("trace.unet.down_blocks.1"),
        "{first}"
    );
    assert_eq!(run.code, 1);
}

#[rstest]
#[case(
    "sd15/case.json",
    "\"no_grad\": []",
    "\"no_grad\": [\"unet.conv_in.bias\"]",
    "also lists it under `no_grad`"
)]
#[case(
    "sd15/expected.safetensors",
    "grad.unet.conv_in.bias",
    "grad.unet.conv_on.bias",
    "conv_in.bias: the case neither"
)]
#[case(
    "sd15/expected.safetensors",
    "trace.unet.conv_in",
    "trace.unet.conv_on",
    "conv_on: the model has no such value"
)]
#[case("sd15-lora/expected.adamw.safetensors", "step5.unet", "step6.unet", "the case lacks this tensor")]
fn nothing_in_a_case_goes_uncompared(
    #[case] file: &str,
    #[case] old: &str,
    #[case] new: &str,
    #[case] message: &str,
) {
    let scratch = Scratch::new();
    scratch.replace(file, old, new);
    let run = gradzoo(&["parity", &scratch.path(file.split('/').next().unwrap())]);
    assert!(run.code == 1 && run.stdout.contains(message), "{}", run.stdout);
}

#[test]
fn a_gradient_where_pytorch_has_none_departs() {
    let scratch = Scratch::new();
    scratch.replace("sd15/case.json", "\"no_grad\": []", "\"no_grad\": [\"unet.conv_in.bias\"]");
    scratch.replace("sd15/expected.safetensors", "grad.unet.conv_in.bias", "grad.unet.conv_on.bias");
    let run = gradzoo(&["parity", &scratch.path("sd15")]);
    assert!(
        run.code == 1 && run.stdout.contains("conv_in.bias: expected no gradient, found one"),
        "{}",
        run.stdout
    );
}

#[rstest]
#[case("case.json", "\"sd15\"", "\"sd99\"", &["`family`", "sd99"])]
#[case("inputs.safetensors", "\"target\"", "\"torget\"", &["inputs.safetensors", "`target`"])]
#[case("inputs.safetensors", "[2,4,10,13]", "[2,10,4,13]", &["`sample`", "[2, 10, 4, 13]"])]
fn a_case_that_cannot_run_exits_2(
    #[case] file: &str,
    #[case] old: &str,
    #[case] new: &str,
    #[case] words: &[&str],
) {
    let scratch = Scratch::new();
    scratch.replace(&format!("sd15/{file}"), old, new);
    assert_refused(&gradzoo(&["parity", &scratch.path("sd15")]), words);
}

#[test]
fn one_case_of_several_fails_the_command() {
    let scratch = Scratch::new();
    change_values(&scratch, "sd15/expected.safetensors", "loss", |value| value * 1.01);
    let run = gradzoo(&["parity", &scratch.path("sd15"), "hallo-audio"]);
    assert_eq!((run.code, run.stdout.lines().last()), (1, Some("cases: 1 passed, 1 failed")));
}

#[test]
fn the_kernels_are_tried_in_each_float_type() {
    let run = gradzoo(&["parity", "--kernels", "--device", "cpu"]);
    assert_eq!((run.code, run.stdout.lines().last()), (0, Some("cases: 64 passed, 0 failed")));
}

//! One file by itself, and an adapter against its base.

use gradzoo_audit::{State, compare, inspect};
use gradzoo_common::files::Element;
use tempfile::TempDir;

use crate::files::{NONE, Tensors, assert_blames, assert_passes, audit, fixture, model};

fn kohya() -> Tensors {
    Tensors::default().with_loras(["lora_unet_to_k", "lora_unet_to_v"])
}

fn peft() -> Tensors {
    Tensors::default().with_loras(["base_model.model.to_k", "base_model.model.to_v"])
}

#[test]
fn zero_up_matrices_of_the_text_encoder_are_found_in_every_dialect() {
    for (file, up, module) in [
        ("diffusers/pytorch_lora_weights.safetensors", "_proj.lora_B", "text_encoder"),
        ("diffusers-folded/pytorch_lora_weights.safetensors", "lora_linear_layer.up", "text_encoder"),
        ("kohya/lora.safetensors", "_proj.lora_up", "lora_te"),
        ("peft/text_encoder/adapter_model.safetensors", "lora_B", "base_model"),
    ] {
        let sound = Tensors::read(&fixture("sd15-lora").join(file)).without("time_emb");
        assert_passes(&sound.inspect());
        let audit = sound.zeroed(up).inspect();
        assert_blames(&audit, State::ZeroUp, module);
        assert!(
            audit.to_string().contains(&format!("\n    in the text encoder: all 8 under `{module}`\n")),
            "{audit}"
        );
    }
}

#[test]
fn zero_matrices_and_values_that_are_not_finite_are_found_but_not_zero_biases() {
    let tensors = model().zeroed("down").changed("up.bias", |_| f32::NAN);
    let audit = tensors.with_values("up.running_var", &[2], vec![1.0, f32::INFINITY]).inspect();
    assert_eq!(audit.tensors_with(State::ZeroMatrix), ["down.weight"]);
    assert_eq!(audit.tensors_with(State::NonFinite), ["up.bias", "up.running_var"]);
}

#[test]
fn an_adapter_that_lacks_a_part_is_incomplete() {
    for broken in [
        kohya().without("to_k.lora_up"),
        kohya().without("to_k.lora_down"),
        kohya().without("to_k.lora_"),
        peft().without("to_k.lora_A"),
        peft().with("base_model.model.to_k.lora_A.weight", &[1, 30], 0.2),
        peft().with("base_model.model.to_k.lora_A.weight", &[17], 0.2),
        peft().with("a.to_k.lora_magnitude_vector", &[40], 1.0),
        peft().with("base_model.model.to_k.lora_magnitude_vector", &[7], 1.0),
        peft().with("a.to_k.hada_w1_a", &[40, 2], 0.1),
    ] {
        assert_blames(&broken.inspect(), State::Incomplete, "to_k");
    }
}

#[test]
fn empty_tensors_are_found_but_not_marks() {
    let audit = peft().with("base_model.model.to_k.lora_A.weight", &[0], 0.0).inspect();
    assert_eq!(audit.tensors_with(State::Empty), ["base_model.model.to_k.lora_A.weight"]);
    let emptied = model().with("up.weight", &[0], 0.0);
    assert_blames(&emptied.inspect(), State::Empty, "up.weight");
    assert_blames(
        &crate::files::audit(&model(), &emptied.trained("", 1e-3), NONE),
        State::Empty,
        "up.weight",
    );
    assert_passes(&model().with("v_pred", &[0], 0.0).inspect());
}

#[test]
fn an_alpha_of_zero_is_found_wherever_it_is_stored() {
    assert_blames(&kohya().zeroed("to_k.alpha").inspect(), State::NoEffect, "to_k");
    assert_blames(&kohya().with_integer("lora_unet_to_k.alpha", 0.0).inspect(), State::NoEffect, "to_k");
    assert_blames(
        &kohya().without("to_k.alpha").noting("ss_network_alpha", "0").inspect(),
        State::NoEffect,
        "to_k",
    );
    let diffusers = Tensors::default().with_loras(["unet.to_k", "text_encoder.q"]);
    let metadata = r#"{"unet.lora_alpha": 0, "text_encoder.lora_alpha": 2}"#;
    assert_blames(&diffusers.noting("lora_adapter_metadata", metadata).inspect(), State::NoEffect, "unet");

    let folder = TempDir::new().unwrap();
    let path = peft().write(&folder, "adapter_model.safetensors");
    let with_config = |config: &str| {
        std::fs::write(folder.path().join("adapter_config.json"), config).unwrap();
        inspect(&path).unwrap()
    };
    assert_passes(&with_config(r#"{"lora_alpha": 8}"#));
    assert_blames(&with_config(r#"{"lora_alpha": 0}"#), State::NoEffect, "to_");
    assert_blames(
        &with_config(r#"{"lora_alpha": 8, "alpha_pattern": {"to_k": 0}}"#),
        State::NoEffect,
        "to_k",
    );
    assert_blames(&with_config(r#"{"lora_alpha": 8, "use_dora": true}"#), State::Incomplete, "to_");
}

#[test]
fn a_product_that_rounds_to_zero_has_no_effect_but_a_young_one_has() {
    let scaled = |by: f32| kohya().changed("to_k.lora", |value| value * by);
    assert_blames(&scaled(2e-3).cast(Element::F16).inspect(), State::NoEffect, "to_k");
    assert_passes(&scaled(2e-3).inspect());
    assert_blames(&scaled(1e-25).cast(Element::BF16).inspect(), State::NoEffect, "to_k");
    assert_passes(&kohya().changed("lora_up", |value| value * 1e-3).cast(Element::F16).inspect());
}

#[test]
fn what_diverged_has_exploded_but_not_what_is_strong_or_scaled_for_8_bits() {
    for size in [1e4, 1e30] {
        assert_blames(&kohya().trained("to_k.lora_up", size).inspect(), State::Exploded, "to_k");
    }
    assert_passes(&kohya().trained("lora_up", 0.5).inspect());
    assert_passes(&peft().trained("", 100.0).cast(Element::F8E5M2).inspect());
    assert_blames(&model().trained("up.weight", 1e4).inspect(), State::Exploded, "up.weight");
    assert_blames(&audit(&model(), &model().trained("up.weight", 20.0), NONE), State::Exploded, "up.weight");
    assert_passes(&audit(&model().zeroed("up"), &model(), NONE));
}

#[test]
fn other_methods_fail_as_they_start_and_pass_once_trained() {
    let with = |parts: &[(&str, &[usize])]| {
        let add = |all: Tensors, (part, shape): &(&str, &[usize])| all.with(&format!("q.{part}"), shape, 0.1);
        parts.iter().fold(Tensors::default(), add)
    };
    let (tall, wide): (&[usize], &[usize]) = (&[8, 2], &[2, 8]);
    for (trained, starts_at_zero) in [
        (with(&[("vera_lambda_b", &[8]), ("vera_lambda_d", &[4])]), "lambda_b"),
        (with(&[("hada_w1_a", tall), ("hada_w1_b", wide), ("hada_w2_a", tall), ("hada_w2_b", wide)]), "w2_b"),
        (with(&[("lokr_w1", &[2, 2]), ("lokr_w2_a", tall), ("lokr_w2_b", wide)]), "lokr_w1"),
        (with(&[("oft_R.weight", &[2, 6])]), "oft"),
        (with(&[("fourierft_spectrum", &[9])]), "spectrum"),
        (with(&[("lora_embedding_A", wide), ("lora_embedding_B", tall)]), "_A"),
        (with(&[("lora_A.weight", wide), ("lora_B.weight", tall), ("lora_magnitude_vector", &[8])]), "_B"),
    ] {
        assert_passes(&trained.inspect());
        assert_blames(&trained.zeroed(starts_at_zero).inspect(), State::ZeroUp, starts_at_zero);
    }
    let gains = with(&[("ia3_l", &[8, 1])]).changed("", |_| 1.0);
    assert_blames(&gains.inspect(), State::NoEffect, "ia3_l");
    assert_passes(&gains.trained("", 1e-3).inspect());
    let dora = peft().with("base_model.model.to_k.lora_magnitude_vector", &[40], 0.0);
    assert_blames(&dora.inspect(), State::ZeroMatrix, "magnitude");
}

#[test]
fn an_adapter_is_measured_against_its_base() {
    let base = Tensors::default().with_values("a.to_k.weight", &[2, 2], vec![0.0, 6.0, 8.0, 0.0]);
    // The product is [[1, 2], [2, 4]], whose norm is 5.
    let adapter = Tensors::default()
        .with_values("lora_unet_a_to_k.lora_down.weight", &[2, 2], vec![1.0, 2.0, 1.0, 2.0])
        .with_values("lora_unet_a_to_k.lora_up.weight", &[2, 2], vec![2.0, -1.0, 1.0, 1.0])
        .with_integer("lora_unet_a_to_k.alpha", 1.0);
    let text = audit(&base, &adapter, NONE).to_string();
    assert!(text.contains("1 LoRA, rank 2, alpha 1, norm 2.5e0, 2.5e-1 of the base"), "{text}");
    assert_blames(&audit(&base.with("a.to_k.weight", &[4, 4], 1.0), &adapter, NONE), State::Missing, "to_k");

    let ours = compare(&fixture("pipelines/sd"), &fixture("pipelines/checkpoint-2"), NONE).unwrap();
    assert!(ours.passed() && ours.facts().adapters.iter().all(|own| own.base_norm.is_some()), "{ours}");
    let error = compare(&fixture("vae"), &fixture("pipelines/checkpoint-2"), NONE).unwrap_err();
    assert!(error.to_string().contains("none of its names"), "{error}");
}

#[test]
fn vectors_that_diverged_and_tokens_that_are_zero_are_found() {
    assert_blames(&model().trained("up.norm", 1e30).inspect(), State::Exploded, "up.norm");
    assert_passes(&model().trained("up.norm", 3e3).with_values("mask_value", &[], vec![-1e9]).inspect());
    let tokens = Tensors::default().with("<cat>", &[768], 0.02).with("<dog>", &[768], 0.02);
    assert_passes(&tokens.inspect());
    assert_blames(&tokens.clone().trained("cat", 1e4).inspect(), State::Exploded, "cat");
    assert_blames(&tokens.zeroed("cat").inspect(), State::ZeroMatrix, "cat");
    assert_blames(&Tensors::default().with("sks", &[768], 0.0).inspect(), State::ZeroMatrix, "sks");
}

#[test]
fn an_adapter_that_lost_layers_of_its_start_fails() {
    let (start, end) = (peft().zeroed("lora_B"), peft().trained("", 1e-3).without("to_k"));
    assert_blames(&audit(&start, &end, NONE), State::Missing, "to_k");
    let both = Tensors::default().with_loras(["unet.to_k", "text_encoder.q"]);
    assert_passes(&audit(&both, &both.clone().without("text_encoder").trained("", 1e-3), NONE));
}

#[test]
fn adalora_may_prune_layers_but_not_all() {
    let of_rank = |layer: &str, rank: usize| {
        let factors = Tensors::default().with("lora_A", &[rank, 8], 0.1).with("lora_B", &[8, rank], 0.1);
        factors.with("lora_E", &[rank, 1], 0.1).under(layer)
    };
    let start = of_rank("q", 4).and(of_rank("v", 4)).zeroed("lora_E");
    for pruned in [0, 1].map(|rank| of_rank("q", rank).and(of_rank("v", 2))) {
        assert_passes(&pruned.inspect());
        assert_passes(&audit(&start, &pruned, &["*"]));
        assert_blames(&audit(&start, &pruned.zeroed("v.lora_E"), NONE), State::ZeroUp, "v.lora_E");
    }
    assert_blames(&of_rank("q", 0).inspect(), State::Empty, "q");
    let ungathered = of_rank("q", 0).with("q.lora_A", &[0], 0.0).and(of_rank("v", 2));
    assert_blames(&ungathered.inspect(), State::Empty, "q");
}

#[test]
fn a_method_that_starts_at_random_is_not_taken_to_have_trained() {
    let kernel = Tensors::default().with("q.c3a_kernel", &[4, 4, 8], 0.1);
    assert!(kernel.inspect().to_string().contains("not checked: whether it trained"));
    assert!(!audit(&model(), &model().and(kernel), NONE).passed());
}

//! An adapter's file against the model that it is for.

use gradzoo_audit::State;
use gradzoo_common::files::Element::BF16;

use crate::files::{NONE, Tensors, assert_blames, assert_passes, audit, fixture, model};

fn adapter() -> Tensors {
    Tensors::default().with_loras(["base_model.model.up"])
}

#[test]
fn whole_tensors_beside_the_adapters_are_compared_with_the_base() {
    let head = Tensors::default().with("lm_head.weight", &[9, 8], 0.1);
    let tied = head.clone().renamed(|_| "embed_tokens.weight".to_owned());
    for base in [model().and(head.clone()), model().and(tied)] {
        let dead = adapter().and(head.clone().under("base_model.model"));
        assert_blames(&audit(&base, &dead, &["up", "lm_head"]), State::NotMoved, "lm_head");
        assert_passes(&audit(&base, &dead, &["up"]));
        let trained = dead.trained("lm_head", 1e-3);
        assert_passes(&audit(&base, &trained, &["up", "lm_head"]));
        assert_blames(&audit(&base, &trained, &["up"]), State::FrozenMoved, "lm_head");
    }
    let with_a_new_head = audit(&model(), &adapter().and(head), &["up", "lm_head"]);
    assert_eq!((with_a_new_head.passed(), with_a_new_head.tensors_with(State::Unmatched).len()), (true, 1));
}

#[test]
fn a_product_is_too_large_or_too_small_for_its_base() {
    let scaled = |by: f32| adapter().changed("lora_B", |value| value * by);
    assert_passes(&scaled(4e3).inspect());
    assert_blames(&audit(&model(), &scaled(4e3), NONE), State::Exploded, "up");
    assert_passes(&audit(&model(), &scaled(1e2), NONE));
    assert_blames(&audit(&model().cast(BF16), &scaled(1e-5), NONE), State::NoEffect, "up");
    assert_passes(&audit(&model(), &scaled(1e-5), NONE));
    assert_passes(&audit(&model().cast(BF16), &scaled(1e-3), NONE));
}

#[test]
fn a_product_must_have_the_shape_of_its_base_or_of_the_transpose() {
    assert_blames(
        &audit(&model().with("up.weight", &[20, 60], 0.05), &adapter(), NONE),
        State::Missing,
        "up",
    );
    assert_passes(&audit(&model().with("up.weight", &[30, 40], 0.05), &adapter(), NONE));
}

#[test]
fn diffusers_names_are_found_in_a_single_file() {
    for name in ["sd", "sdxl"] {
        let unet =
            Tensors::read(&fixture(&format!("pipelines/{name}/unet/diffusion_pytorch_model.safetensors")));
        let single = Tensors::read(&fixture(&format!("pipelines/{name}.safetensors")));
        let mut adapter = Tensors::default();
        for (name, shape, values) in unet.entries().filter(|(_, shape, _)| shape.len() >= 2) {
            let layer = format!("unet.{}", name.strip_suffix(".weight").unwrap());
            adapter = adapter.with(&format!("{layer}.lora_A.weight"), &[1, values.len() / shape[0]], 0.1);
            adapter = adapter.with(&format!("{layer}.lora_B.weight"), &[shape[0], 1], 0.1);
        }
        let audit = audit(&single, &adapter, NONE);
        assert!(audit.passed() && audit.facts().left_out.is_empty(), "{audit}");
    }
}

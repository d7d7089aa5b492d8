//! The same tensors under other names, and those that only one side has.

use gradzoo_audit::{State, compare};

use crate::files::{NONE, Tensors, assert_blames, assert_passes, audit, fixture, model};

#[test]
fn wrappers_prefixes_and_old_words_do_not_hide_a_tensor() {
    let spellings: [fn(&str) -> String; 6] = [
        |name| format!("text_model.{name}"),
        |name| format!("module._orig_mod.{name}"),
        |name| format!("bert.{name}"),
        |name| format!("state_dict.model.backbone.{name}"),
        |name| name.replace("norm.weight", "norm.gamma"),
        |name| format!("bert.{}", name.replace("norm.weight", "norm.gamma")),
    ];
    let trained = model().trained("up", 1e-3);
    for spelling in spellings {
        for (before, after) in
            [(model().renamed(spelling), trained.clone()), (model(), trained.clone().renamed(spelling))]
        {
            let sound = audit(&before, &after, &["up"]);
            assert_eq!((sound.passed(), sound.tensors_with(State::Unchanged).len()), (true, 3), "{sound}");
            assert_blames(&audit(&before, &after, &["up.weight"]), State::FrozenMoved, "up");
        }
    }
}

#[test]
fn a_single_file_is_paired_with_its_folder() {
    for name in ["sd", "sdxl", "sdxl-refiner"] {
        let (folder, file) =
            (fixture("pipelines").join(name), fixture(&format!("pipelines/{name}.safetensors")));
        for audit in [compare(&folder, &file, NONE).unwrap(), compare(&file, &folder, NONE).unwrap()] {
            assert_eq!(audit.tensors_with(State::NotMoved).len(), audit.facts().tensors.len(), "{audit}");
        }
    }
}

#[test]
fn a_fused_projection_is_compared_by_its_thirds() {
    let names = ["attn.q_proj.weight", "attn.k_proj.weight", "attn.v_proj.weight"];
    let before = names.iter().fold(Tensors::default(), |all, name| all.with(name, &[8, 8], 0.1));
    let trained = before.clone().trained("q_proj", 1e-3).trained("v_proj", 1e-3);
    let values = names.iter().flat_map(|name| trained.values(name)).collect();
    let fused = Tensors::default().with_values("attn.in_proj_weight", &[24, 8], values);
    assert_blames(&audit(&before, &fused, &["*"]), State::NotMoved, "k_proj");
    assert_passes(&audit(&fused, &before, &["{q,v}_proj"]));
}

#[test]
fn a_new_head_is_sound_but_no_evidence() {
    let before = model().with("cls.weight", &[2, 30], 0.1);
    for head in ["classifier.weight", "tagger.weight"] {
        let with_head = model().with(head, &[2, 30], 0.1);
        let sound = audit(&before, &with_head.clone().trained("", 1e-3), &["*"]);
        assert_passes(&sound);
        assert!(sound.to_string().contains("the weights before training lack them"), "{sound}");
        assert!(sound.to_string().contains("the weights after training lack them"), "{sound}");
        assert!(!audit(&before, &with_head, NONE).passed());
        assert_blames(&audit(&before, &with_head, &[head]), State::Missing, head);
    }
    let resized = before.clone().with("cls.weight", &[5, 30], 0.1).trained("", 1e-3);
    assert_passes(&audit(&before, &resized, &["*"]));
    assert_blames(&audit(&before, &model().trained("", 1e-3), &["*"]), State::Missing, "cls");
}

#[test]
fn tensors_that_may_only_be_renamed_fail() {
    let after = model().trained("", 1e-3).renamed(|name| name.replace("down", "other"));
    for patterns in [NONE, &["up"]] {
        assert_eq!(
            audit(&model(), &after, patterns).tensors_with(State::Missing),
            ["down.weight", "other.weight"]
        );
    }
}

#[test]
fn an_expected_block_that_the_earlier_side_lacks_is_missing() {
    let after = model().with("layers.0.mlp.weight", &[4, 4], 0.1).trained("", 1e-3);
    assert_blames(&audit(&model(), &after, &["*"]), State::Missing, "layers.0");
}

#[test]
fn the_vae_is_not_called_the_unet() {
    let vae = Tensors::read(&fixture("pipelines/sd/vae/diffusion_pytorch_model.safetensors"));
    let text = vae.zeroed("decoder.mid_block").inspect().to_string();
    assert!(text.contains("in the VAE") && !text.contains("UNet"), "{text}");
}

#[test]
fn each_side_may_have_a_prefix_of_its_own() {
    let (before, after) = (model().under("net"), model().trained("up", 1e-3).under("model"));
    assert_passes(&audit(&before, &after, &["up"]));
    assert_blames(&audit(&before, &after, &["*"]), State::NotMoved, "down");
}

#[test]
fn a_tied_tensor_that_one_side_dropped_is_not_missing() {
    let tied = |own: &Tensors| {
        own.clone().with_values("decoder.embed_tokens.weight", &[9, 8], own.values("shared.weight"))
    };
    let saved = model().with("shared.weight", &[9, 8], 0.1).with("final_logits_bias", &[1, 9], 0.0);
    let trained = saved.clone().trained("weight", 1e-3);
    assert_passes(&trained.inspect());
    assert_passes(&audit(&tied(&saved), &trained, &["weight"]));
    assert_passes(&audit(&saved, &tied(&trained), &["weight"]));
    let untied = saved.with("decoder.embed_tokens.weight", &[9, 8], 0.1);
    assert_blames(&audit(&untied, &trained, &["weight"]), State::Missing, "embed_tokens");
}

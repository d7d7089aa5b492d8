//! Layers that no loss reads.

use gradzoo_audit::{State, compare, inspect};
use tempfile::TempDir;

use crate::files::{Tensors, assert_blames, assert_passes, audit, fixture};

fn encoder(name: &str, layers: usize) -> impl Iterator<Item = String> {
    (0..layers).flat_map(move |layer| {
        ["q", "v"].map(|own| format!("{name}_text_model_encoder_layers_{layer}_{own}"))
    })
}

/// Zeroes the up matrices of one layer.
fn dead(tensors: Tensors, name: &str, layer: usize) -> Tensors {
    let up = |own| format!("{name}_text_model_encoder_layers_{layer}_{own}.lora_up");
    tensors.zeroed(&up("q")).zeroed(&up("v"))
}

#[test]
fn only_the_last_layer_of_sdxls_first_encoder_is_spared() {
    let sdxl = Tensors::default().with_loras(encoder("lora_te1", 12).chain(encoder("lora_te2", 32)));
    let sound = dead(sdxl.clone(), "lora_te1", 11);
    assert_passes(&sound.inspect());
    assert_blames(&dead(sound.clone(), "lora_te2", 31).inspect(), State::ZeroUp, "te2");
    let shorter = sound.clone().without("te1_text_model_encoder_layers_11");
    assert_blames(&dead(shorter, "lora_te1", 10).inspect(), State::ZeroUp, "layers_10");
    // Its neighbour trained, so this run's loss does read the layer.
    let half = sdxl.zeroed("te1_text_model_encoder_layers_11_q.lora_up");
    assert_blames(&half.inspect(), State::ZeroUp, "layers_11_q");
    let flux = sound.with_loras(["lora_unet_double_blocks_0_img_attn_qkv"]);
    assert_blames(&flux.inspect(), State::ZeroUp, "layers_11");
}

#[test]
fn stable_diffusion_reads_its_last_layer_unless_it_was_skipped() {
    let adapter = dead(Tensors::default().with_loras(encoder("lora_te", 12)), "lora_te", 11);
    assert_blames(&adapter.inspect(), State::ZeroUp, "layers_11");
    assert_passes(&adapter.noting("ss_clip_skip", "2").inspect());
}

#[test]
fn a_tiny_sdxl_adapter_passes_as_a_file_and_as_peft_folders() {
    let layers =
        |start: &'static str| [0, 1].map(|layer| format!("{start}.text_model.encoder.layers.{layer}.q_proj"));
    let both = Tensors::default().with_loras(layers("text_encoder")).with_loras(layers("text_encoder_2"));
    assert_passes(&both.zeroed("text_encoder.text_model.encoder.layers.1.q_proj.lora_B").inspect());

    let (folder, peft) = (TempDir::new().unwrap(), Tensors::default().with_loras(layers("base_model.model")));
    let first =
        peft.clone().zeroed("1.q_proj.lora_B").write(&folder, "text_encoder/adapter_model.safetensors");
    assert!(!inspect(&first).unwrap().passed());
    peft.write(&folder, "text_encoder_2/adapter_model.safetensors");
    assert_passes(&inspect(&first).unwrap());
    assert_passes(&inspect(folder.path()).unwrap());
}

#[test]
fn a_full_sdxl_fine_tune_passes() {
    let (base, folder) = (fixture("pipelines/sdxl"), TempDir::new().unwrap());
    let file = "text_encoder/model.safetensors";
    let first = Tensors::read(&base.join(file)).trained("embeddings", 1e-3).trained(".layers.0", 1e-3);
    first.write(&folder, file);
    let tuned = compare(&base, folder.path(), &["text_encoder"]).unwrap();
    assert_eq!((tuned.passed(), tuned.tensors_with(State::Unread).len()), (true, 18), "{tuned}");

    let single = Tensors::read(&fixture("pipelines/sdxl.safetensors"));
    let after = single.clone().trained("embeddings", 1e-3).trained(".layers.0", 1e-3);
    assert_passes(&audit(&single, &after, &["embedders.0"]));
}

#[test]
fn only_the_text_queries_of_sd3s_last_block_are_spared() {
    let blocks = (0..3).flat_map(|block| {
        ["add_q_proj", "add_k_proj"].map(|own| format!("transformer.transformer_blocks.{block}.attn.{own}"))
    });
    let sound = Tensors::default().with_loras(blocks).zeroed("2.attn.add_q_proj.lora_B");
    assert_passes(&sound.inspect());
    assert_blames(&sound.clone().zeroed("1.attn.add_q_proj.lora_B").inspect(), State::ZeroUp, "blocks.1");
    for of_flux in [
        "transformer.single_transformer_blocks.0.attn.to_q",
        "transformer.transformer_blocks.2.attn.to_add_out",
    ] {
        assert_blames(&sound.clone().with_loras([of_flux]).inspect(), State::ZeroUp, "blocks.2");
    }
}

//! Which files of a folder are read.

use gradzoo_audit::{State, compare, inspect};
use gradzoo_common::files::Element;
use tempfile::TempDir;

use crate::files::{NONE, Tensors, assert_blames, assert_passes, fixture, model};
use crate::pickles::{dict, vector};

fn lora() -> Tensors {
    Tensors::default().with_loras(["q"])
}

#[test]
fn folders_and_pytorch_files_of_sound_weights_pass() {
    for name in
        ["sd15-lora", "sd15-lora/peft", "sd15/unet", "hallo-checkpoint/net.pth", "pickles/lightning.ckpt"]
    {
        assert_passes(&inspect(&fixture(name)).unwrap());
    }
    let audit = compare(&fixture("hallo"), &fixture("hallo-checkpoint"), NONE).unwrap();
    assert_eq!(
        (audit.tensors_with(State::NotMoved).len(), audit.tensors_with(State::Moved).len()),
        (1666, 0)
    );
}

#[test]
fn a_folder_is_its_shards_without_copies_and_trainer_state() {
    let [before, after] = [(); 2].map(|()| TempDir::new().unwrap());
    model().write(&before, "my unét/model.safetensors");
    model().cast(Element::F16).write(&before, "my unét/model.fp16.safetensors");
    let moved = model().trained("", 1e-3);
    moved.clone().without("up").write(&after, "my unét/model-1.safetensors");
    moved.without("down").write(&after, "my unét/model-2.SAFETENSORS");
    for stray in ["optimizer.bin", "my unét/model.bin", "my unét/._model.safetensors", "notes.txt", "a.gguf"]
    {
        std::fs::write(after.path().join(stray), "not weights").unwrap();
    }
    let audit = compare(before.path(), after.path(), &["my unét"]).unwrap();
    assert_eq!((audit.passed(), audit.tensors_with(State::Moved).len()), (true, 6));
    for name in ["optimizer.bin", "model.bin", "model.fp16.safetensors", "a.gguf"] {
        assert!(audit.to_string().contains(name), "{audit}");
    }
}

#[test]
fn checkpoints_are_not_the_result() {
    let folder = TempDir::new().unwrap();
    lora().zeroed("lora_B").write(&folder, "checkpoint-1/a.safetensors");
    assert!(inspect(folder.path()).unwrap_err().to_string().contains("only checkpoints"));
    assert!(!inspect(&folder.path().join("checkpoint-1")).unwrap().passed());
    lora().zeroed("lora_B").write(&folder, "a-000001.safetensors");
    lora().zeroed("lora_B").write(&folder, "a-step00000002.safetensors");
    lora().write(&folder, "a.safetensors");
    let audit = inspect(folder.path()).unwrap();
    assert_eq!((audit.passed(), audit.facts().left_out.len()), (true, 3), "{audit}");
}

#[test]
fn weights_whose_names_begin_like_a_trainers_state_are_read() {
    for name in ["sampler_style.safetensors", "optimizer_test.safetensors", "a-2.safetensors"] {
        let folder = TempDir::new().unwrap();
        lora().write(&folder, "a.safetensors");
        lora().zeroed("lora_B").write(&folder, name);
        assert_blames(&inspect(folder.path()).unwrap(), State::ZeroUp, "lora_B");
    }
}

#[test]
fn a_pytorch_file_beside_another_model_is_read() {
    let folder = TempDir::new().unwrap();
    lora().write(&folder, "a.safetensors");
    std::fs::copy(fixture("pickles/float8.pt"), folder.path().join("b.pt")).unwrap();
    assert_blames(&inspect(folder.path()).unwrap(), State::NonFinite, "e");
}

#[test]
fn an_empty_file_and_a_lost_shard_are_noticed() {
    let folder = TempDir::new().unwrap();
    lora().write(&folder, "unet/a.safetensors");
    Tensors::default().write(&folder, "text_encoder/a.safetensors");
    assert_blames(&inspect(folder.path()).unwrap(), State::Empty, "text_encoder");
    let index = r#"{"weight_map": {"w": "m-00002-of-00002.safetensors"}}"#;
    std::fs::write(folder.path().join("m.safetensors.index.json"), index).unwrap();
    assert!(inspect(folder.path()).unwrap_err().to_string().contains("m-00002"));
}

#[test]
fn a_folder_may_have_more_files_than_may_be_open() {
    let (folder, tensors) = (TempDir::new().unwrap(), Tensors::default().with("w", &[1], 1.0));
    for index in 0..1100 {
        tensors.write(&folder, &format!("{index}/w.safetensors"));
    }
    assert_eq!(inspect(folder.path()).unwrap().tensors_with(State::Sound).len(), 1100);
}

#[test]
fn checkpoints_are_known_by_the_names_of_many_trainers() {
    let with_a_dead_one = |name: &str| {
        let folder = TempDir::new().unwrap();
        lora().write(&folder, "a.safetensors");
        lora().zeroed("lora_B").write(&folder, name);
        inspect(folder.path()).unwrap()
    };
    for name in
        ["checkpoint-last", "checkpoint-epoch-1", "checkpoint-1-500", "tmp-checkpoint-5", "epoch=1-step=2"]
    {
        assert_passes(&with_a_dead_one(&format!("{name}/a.safetensors")));
    }
    assert_passes(&with_a_dead_one("a_000000250.safetensors"));
    for name in ["checkpoint", "checkpoint_encoder", "stepper"] {
        assert_blames(&with_a_dead_one(&format!("{name}/a.safetensors")), State::ZeroUp, name);
    }
}

#[test]
fn a_lost_shard_is_noticed_without_an_index() {
    let folder = TempDir::new().unwrap();
    model().without("up").write(&folder, "model-00001-of-00002.safetensors");
    assert!(inspect(folder.path()).unwrap_err().to_string().contains("all 2 shards"));
    model().without("down").write(&folder, "model-00002-of-00002.safetensors");
    assert_passes(&inspect(folder.path()).unwrap());
}

#[test]
fn files_without_weights_are_left_out_unless_named_like_weights() {
    let folder = TempDir::new().unwrap();
    lora().write(&folder, "a.safetensors");
    dict([]).write(&folder, "trainer_state.pt");
    vector(&[1.0, 2.0]).write(&folder, "0.pt");
    std::fs::write(folder.path().join("openvino_model.bin"), "raw numbers").unwrap();
    let audit = inspect(folder.path()).unwrap();
    assert_eq!((audit.passed(), audit.facts().left_out.len()), (true, 3), "{audit}");
    dict([]).write(&folder, "pytorch_model.bin");
    assert_blames(&inspect(folder.path()).unwrap(), State::Empty, "pytorch_model.bin");
}

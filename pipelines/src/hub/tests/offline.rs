//! What is found in a cache that another tool has filled.

use super::machine::{
    FIRST, Machine, SECOND, UNET, UNET_FP16, VAE, assert_mentions, files, model, repository, write,
};
use crate::hub::Repository;

fn offline() -> Machine {
    Machine::new(&[("HF_HUB_OFFLINE", "1")])
}

#[test]
fn a_path_is_not_taken_for_a_name() {
    for path in ["model", "./model", "../model", "/models/sd", "a/b/c", "my models/sd", ""] {
        assert!(Repository::new(path).is_err(), "{path}");
    }
    assert_mentions(&offline().fetch(&repository().revision("../x"), true).unwrap_err(), &["revision"]);
    assert_mentions(&offline().fetch(&repository().variant("x/y"), true).unwrap_err(), &["variant"]);
}

#[test]
fn a_branch_or_a_commit_is_found() {
    let machine = offline();
    machine.plant(FIRST, &model());
    let find = |revision| machine.fetch(&repository().revision(revision), true);
    assert_eq!(find("main"), Ok(machine.snapshot(FIRST)));
    assert_eq!(find(FIRST), Ok(machine.snapshot(FIRST)));
    assert_mentions(&find("other").unwrap_err(), &["`owner/name`", "none, and HF_HUB_OFFLINE is set"]);
    assert_eq!(machine.told(), "");
}

#[test]
fn a_snapshot_that_lacks_any_file_is_refused() {
    for path in model().keys().filter(|path| *path != "model_index.json") {
        let mut files = model();
        files.remove(path);
        let machine = offline();
        machine.plant(FIRST, &files);
        let (folder, _) = path.split_once('/').unwrap();
        assert_mentions(&machine.fetch_all().unwrap_err(), &[&format!("no `{folder}/"), "HF_HUB_OFFLINE"]);
        assert_eq!(machine.fetch(&repository(), false).is_ok(), [UNET, VAE].contains(&path.as_str()));
    }
}

#[test]
fn a_missing_shard_is_noticed() {
    let machine = offline();
    let mut files = files(&["config.json", "one.safetensors"]);
    let index = r#"{"weight_map": {"a": "one.safetensors", "b": "two.safetensors"}}"#;
    files.insert("model.safetensors.index.json".to_owned(), index.to_owned());
    machine.plant(FIRST, &files);
    assert_mentions(&machine.fetch_all().unwrap_err(), &["no `two.safetensors`"]);
}

#[test]
fn another_variant_is_refused() {
    let machine = offline();
    machine.plant(FIRST, &model());
    let half = repository().variant("fp16");
    assert_mentions(&machine.fetch(&half, true).unwrap_err(), &["variant `fp16`", "HF_HUB_OFFLINE"]);

    // Only the listing of huggingface_hub can show that the VAE has the variant too.
    machine.plant(FIRST, &files(&[UNET_FP16]));
    assert!(machine.fetch(&half, true).is_ok());
    assert_mentions(&machine.told(), &["no fp16 weights", VAE]);
    let vae_fp16 = "vae/diffusion_pytorch_model.fp16.safetensors";
    let mut listed = model();
    listed.extend(files(&[UNET_FP16, vae_fp16]));
    let tree = serde_json::json!({"format_version": 1, "files": listed});
    write(&machine.cached(&format!("trees/{FIRST}.json")), &tree.to_string());
    assert_mentions(&machine.fetch(&half, true).unwrap_err(), &[vae_fp16]);
}

#[test]
fn the_snapshot_before_an_unfinished_update_is_named() {
    let machine = offline();
    machine.plant(FIRST, &model());
    machine.plant(SECOND, &files(&["unet/config.json"]));
    assert_mentions(&machine.fetch_all().unwrap_err(), &["no weights", &format!("--revision {FIRST}")]);
}

#[cfg(not(feature = "hub"))]
#[test]
fn a_build_that_cannot_download_gives_the_command() {
    assert_mentions(&Machine::new(&[]).fetch_all().unwrap_err(), &["cargo install", "--features hub"]);
}

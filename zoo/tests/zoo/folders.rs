//! The suite on model folders of other shapes than the presets.

use gradzoo_conformance::{Status, Verdict};
use gradzoo_zoo::Suite;
use rstest::rstest;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{fixture, fixture_json, run_one};

/// The configs of a case, with some keys of each of its UNets replaced.
fn configs(case: &str, changes: Value) -> TempDir {
    let folder = TempDir::new().unwrap();
    for component in fixture_json(&format!("{case}/case.json"))["components"].as_object().unwrap().keys() {
        let mut config = fixture_json(&format!("{case}/{component}/config.json"));
        if component.ends_with("unet") {
            config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        }
        std::fs::create_dir(folder.path().join(component)).unwrap();
        std::fs::write(folder.path().join(component).join("config.json"), config.to_string()).unwrap();
    }
    folder
}

#[rstest]
#[case::inpainting("sd15", json!({"in_channels": 9}), "sd15")]
#[case::uneven_heads("sd15", json!({"block_out_channels": [9, 6, 15, 12], "norm_num_groups": 3, "attention_head_dim": [2, 3, 4, 1]}), "sd15")]
#[case::two_deep_levels("sd15", json!({
    "block_out_channels": [8, 16], "layers_per_block": 2, "transformer_layers_per_block": [1, 2], "use_linear_projection": true,
    "down_block_types": ["DownBlock2D", "CrossAttnDownBlock2D"], "up_block_types": ["CrossAttnUpBlock2D", "UpBlock2D"],
}), "sd21")]
#[case::sdxl("sdxl", json!({"block_out_channels": [6, 9, 15], "norm_num_groups": 3, "transformer_layers_per_block": 1}), "sdxl")]
#[case::refiner("sdxl-refiner", json!({"transformer_layers_per_block": 1}), "sdxl-refiner/")]
fn other_architectures_pass(
    #[case] case: &str,
    #[case] changes: Value,
    #[case] family: &str,
    #[values("off", "both")] lora: &str,
) {
    let folder = configs(case, changes);
    let cell = run_one(
        Suite::new()
            .model(folder.path())
            .random_weights(true)
            .seed(3)
            .cell(format!("*/ckpt-block/lora-{lora}/ddp-2")),
    );
    assert_eq!(cell.status(), Status::Pass, "{:#?}", cell.findings());
    assert!(cell.id().starts_with(family));
}

#[rstest]
#[case::tune_a_video("tune-a-video", json!({"block_out_channels": [9, 6, 15, 12], "norm_num_groups": 3, "attention_head_dim": [2, 3, 4, 1]}))]
#[case::hallo("hallo", json!({
    "block_out_channels": [8, 18, 12, 12], "norm_num_groups": 2, "attention_head_dim": [4, 3, 2, 6], "layers_per_block": 2,
    "motion_module_kwargs": {
        "attention_block_types": ["Temporal_Self"], "num_attention_heads": 5, "num_transformer_block": 2,
        "temporal_position_encoding": true, "temporal_position_encoding_max_len": 6, "norm_num_groups": 1,
    },
}))]
fn other_video_architectures_pass(
    #[case] case: &str,
    #[case] changes: Value,
    #[values("off", "unet")] lora: &str,
) {
    let folder = configs(case, changes);
    let cell = run_one(
        Suite::new()
            .model(folder.path())
            .random_weights(true)
            .cell(format!("{case}/ckpt-block/lora-{lora}/ddp-2")),
    );
    assert_eq!(cell.status(), Status::Pass, "{:#?}", cell.findings());
}

#[test]
fn a_2d_folder_is_inflated_for_tune_a_video() {
    let cell = run_one(
        Suite::new().model(fixture("sd15")).family("tune-a-video").cell("*/ckpt-block/lora-off/ddp-1"),
    );
    assert_eq!(
        (cell.status(), cell.updated(), cell.params_with(Verdict::Gated).len()),
        (Status::Pass, 70, 30)
    );
}

#[rstest]
#[case("sdxl", 34)]
#[case("sdxl-refiner", 32)]
fn an_sdxl_unet_runs_without_its_encoders(#[case] family: &str, #[case] added_width: usize) {
    let folder = configs(
        family,
        json!({"projection_class_embeddings_input_dim": added_width, "transformer_layers_per_block": 1}),
    );
    for encoder in ["text_encoder", "text_encoder_2"] {
        std::fs::remove_dir_all(folder.path().join(encoder)).ok();
    }
    let cell = run_one(
        Suite::new()
            .model(folder.path())
            .random_weights(true)
            .cell(format!("{family}/ckpt-off/lora-off/ddp-1")),
    );
    assert_eq!((cell.status(), cell.updated()), (Status::Pass, cell.trainable()));
}

#[test]
fn cells_for_a_missing_text_encoder_are_skipped() {
    let report =
        Suite::new().model(fixture("sd21")).cell("*/ckpt-off/*/ddp-1").plan().unwrap().run(|_| {}).unwrap();
    let statuses: Vec<_> = report.cells().iter().map(|cell| cell.status()).collect();
    assert_eq!(statuses, [Status::Pass, Status::Pass, Status::Skipped, Status::Skipped, Status::Skipped]);
    assert_eq!(report.cells()[2].skip_reason(), Some("the model has no text encoder"));
}

#[test]
fn what_cannot_fit_in_memory_is_not_started() {
    let cell = run_one(Suite::new().latent(50_000).cell("sd15/ckpt-off/lora-off/ddp-1"));
    assert_eq!(cell.status(), Status::Inconclusive);
    assert!(cell.skip_reason().unwrap().contains("GB of memory"));
    let folder = configs("sd15", json!({"block_out_channels": [200000, 200000, 200000, 200000]}));
    let error = Suite::new().model(folder.path()).random_weights(true).plan().unwrap_err().to_string();
    assert!(error.contains("weights that fit in memory"), "{error}");
}

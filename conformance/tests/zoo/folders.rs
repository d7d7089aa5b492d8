//! The suite on model folders of other shapes than the presets.

use gradzoo_conformance::Status;
use gradzoo_conformance::zoo::Suite;
use rstest::rstest;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{fixture, fixture_json, run_one};

/// The configs of the `sd15` case, with some of the UNet's keys replaced.
fn configs(changes: Value) -> TempDir {
    let folder = TempDir::new().unwrap();
    for (component, changes) in [("unet", changes), ("text_encoder", json!({}))] {
        let mut config = fixture_json(&format!("sd15/{component}/config.json"));
        config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        std::fs::create_dir(folder.path().join(component)).unwrap();
        std::fs::write(folder.path().join(component).join("config.json"), config.to_string()).unwrap();
    }
    folder
}

#[rstest]
#[case::inpainting(json!({"in_channels": 9}), "sd15")]
#[case::uneven_heads(json!({"block_out_channels": [9, 6, 15, 12], "norm_num_groups": 3, "attention_head_dim": [2, 3, 4, 1]}), "sd15")]
#[case::two_deep_levels(json!({
    "block_out_channels": [8, 16], "layers_per_block": 2, "transformer_layers_per_block": [1, 2], "use_linear_projection": true,
    "down_block_types": ["DownBlock2D", "CrossAttnDownBlock2D"], "up_block_types": ["CrossAttnUpBlock2D", "UpBlock2D"],
}), "sd21")]
fn other_architectures_pass(
    #[case] changes: Value,
    #[case] family: &str,
    #[values("off", "both")] lora: &str,
) {
    let folder = configs(changes);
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

#[test]
fn cells_for_a_missing_text_encoder_are_skipped() {
    let report =
        Suite::new().model(fixture("sd21")).cell("*/ckpt-off/*/ddp-1").plan().unwrap().run(|_| {}).unwrap();
    let statuses: Vec<_> = report.cells().iter().map(|cell| cell.status()).collect();
    assert_eq!(statuses, [Status::Pass, Status::Pass, Status::Skipped, Status::Skipped]);
    assert_eq!(report.cells()[2].skip_reason(), Some("the model has no text encoder"));
}

#[test]
fn what_cannot_fit_in_memory_is_not_started() {
    let cell = run_one(Suite::new().latent(5000).cell("sd15/ckpt-off/lora-off/ddp-1"));
    assert!(cell.skip_reason().unwrap().contains("GB of memory"));
    let folder = configs(json!({"block_out_channels": [200000, 200000, 200000, 200000]}));
    let error = Suite::new().model(folder.path()).random_weights(true).plan().unwrap_err().to_string();
    assert!(error.contains("weights that fit in memory"), "{error}");
}

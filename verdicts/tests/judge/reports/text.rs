//! The text for a terminal.

use gradzoo_verdicts::{CellReport, Report};
use serde_json::json;

use super::samples::{MARKUP_AS_TEXT, edited, every_status, mixture, with_markup};

#[test]
fn failures_come_first_and_what_the_loss_reaches_last() {
    insta::assert_snapshot!(every_status(), @r#"
    FAIL  moe/ckpt-ops/lora-off/ddp-1    2 of 4 tensors updated
      partly-trained: 2 tensors, only with ckpt-ops
        all 2 under `blocks`
          cause: most often, a part of a fused layer's output is never used, an expert is never chosen, or a part of its input is always zero
          fix: use every part, or make the layer smaller
        dead in `blocks.{0,1}.qkv.weight`: 16..32 of 48 on axis 1
        seen: `blocks.0.qkv.weight`: no batch reaches 16..32 of 48 on axis 1
        if this is meant, add to the recipe: .masked(["blocks"], "why")

    INCONCLUSIVE  moe/ckpt-off/lora-off/ddp-2  not a pass: it needs 9 GB of memory
    skip  moe/ckpt-block/lora-off/ddp-1  the model marks no block
    pass  moe/ckpt-off/lora-off/ddp-1    4 of 4 tensors updated

    reached only by `balance`: `router.weight`
    reached by `task`, `balance`: `embed.weight`
    reached by `task`, `balance`: all 2 under `blocks`
    rows that no batch looked up (no failure): 90 of `embed.weight`
    not checked: the cells that were skipped
    cells: 1 passed, 1 failed, 1 inconclusive, 1 skipped
    "#);
}

#[test]
fn cells_with_other_dead_slices_are_not_merged() {
    let text = |second| Report::new(vec![mixture("first", 16..32), mixture("second", second)]).to_string();
    assert_eq!(text(16..32).matches("dead in").count(), 1);
    assert!(text(32..48).contains("dead in `blocks.{0,1}.qkv.weight`: 16..32 of 48 on axis 1"));
    assert!(text(32..48).contains("dead in `blocks.{0,1}.qkv.weight`: 32..48 of 48 on axis 1"));
}

#[test]
fn many_dead_slices_are_cut_off_unless_all_names_are_asked_for() {
    let report = edited(&every_status(), |json| {
        let tensor = |index: usize| {
            let dead = json!([{"axis": 0, "size": 48, "ranges": [[index, 48]]}]);
            json!({"name": format!("{index}.weight"), "verdict": "partly-trained", "dead": dead})
        };
        json["cells"][1]["params"] = (0..20).map(tensor).collect();
    });
    assert_eq!(report.to_string().matches("dead in").count(), 8);
    assert!(report.to_string().contains("and 12 more such lines"));
    assert_eq!(format!("{report:#}").matches("dead in").count(), 20);
}

#[test]
fn what_holds_in_only_some_cells_says_so() {
    let report = edited(&every_status(), |json| {
        json["cells"][1]["params"][0]["unseen_rows"] = json!(95);
        json["cells"][1]["params"][3]["terms"] = json!([]);
    });
    let text = report.to_string();
    assert!(text.contains("reached only by `balance`: `router.weight` (1 of 2 cells)\n"), "{text}");
    assert!(text.contains("reached by no term: `router.weight` (1 of 2 cells)\n"), "{text}");
    assert!(text.contains("up to 95 of `embed.weight`"), "{text}");
}

#[test]
fn names_stay_text() {
    let text = format!("{:#}", with_markup());
    assert!(text.contains(MARKUP_AS_TEXT) && !text.contains('\u{1b}'), "{text}");
    assert_eq!(text.lines().count(), format!("{:#}", every_status()).lines().count());
}

#[test]
fn an_id_of_any_length_is_shown() {
    let id = "x".repeat(70_000);
    assert!(Report::new(vec![CellReport::skipped(&id, "why".to_owned())]).to_string().contains(&id));
}

//! The snapshot.

use std::collections::BTreeMap;

use gradzoo_verdicts::{CellReport, Report};
use proptest::prelude::*;
use serde_json::json;

use super::samples::{MARKUP_AS_TEXT, edited, every_status, mixture, with_markup};
use crate::table::Table;

/// Names, each with its verdict.
type Tensors = Vec<(String, &'static str)>;

fn cell(id: &str, tensors: &Tensors) -> CellReport {
    let params =
        Vec::from_iter(tensors.iter().map(|(name, verdict)| json!({"name": name, "verdict": verdict})));
    let cell =
        json!({"id": id, "status": "pass", "trainable": 1, "updated": 1, "findings": [], "params": params});
    serde_json::from_value(cell).unwrap()
}

fn updated(pattern: &str) -> Tensors {
    expand(pattern).into_iter().map(|name| (name, "updated")).collect()
}

fn transformer() -> Tensors {
    updated("blocks.{0..3}.{attn.{q,k,v}.weight,mlp.{weight,bias}}")
}

fn changing(mut tensors: Tensors, name: &str, new_name: &str, verdict: &'static str) -> Tensors {
    *tensors.iter_mut().find(|(own, _)| own == name).unwrap() = (new_name.to_owned(), verdict);
    tensors
}

fn diff(before: &str, after: &str) -> String {
    let only_in = |text: &str, other: &str, mark: char| {
        let lines = text.lines().filter(|line| other.lines().all(|own| own != *line));
        String::from_iter(lines.map(|line| format!("{mark}{line}\n")))
    };
    only_in(before, after, '-') + &only_in(after, before, '+')
}

fn diff_from_transformer(after: &Tensors) -> String {
    diff(&cell("net", &transformer()).to_string(), &cell("net", after).to_string())
}

/// The names that a pattern stands for.
fn expand(pattern: &str) -> Vec<String> {
    let Some((before, rest)) = pattern.split_once('{') else {
        return vec![pattern.to_owned()];
    };
    let (mut choices, mut start, mut depth) = (Vec::new(), 0, 0);
    for (at, letter) in rest.char_indices() {
        match letter {
            '{' => depth += 1,
            '}' if depth > 0 => depth -= 1,
            ',' | '}' if depth == 0 => {
                choices.extend(expand_range(&rest[start..at]));
                start = at + 1;
                if letter == '}' {
                    break;
                }
            }
            _ => {}
        }
    }
    choices.iter().flat_map(|choice| expand(&format!("{before}{choice}{}", &rest[start..]))).collect()
}

fn expand_range(choice: &str) -> Vec<String> {
    let (first, last) = choice.split_once("..").unwrap_or_default();
    match (first.parse::<u32>(), last.parse()) {
        (Ok(first), Ok(last)) => (first..=last).map(|number| number.to_string()).collect(),
        _ => vec![choice.to_owned()],
    }
}

/// The tensors of a snapshot of one cell, sorted.
fn read_back(snapshot: &str) -> Vec<(String, &str)> {
    let mut tensors = Vec::new();
    for line in snapshot.lines().skip(2) {
        let (verdict, pattern) = line.split_once(": ").unwrap();
        tensors.extend(expand(pattern).into_iter().map(|name| (name, verdict)));
    }
    tensors.sort();
    tensors
}

/// The cells of a matrix. They all have the transformer's verdicts, but for the last.
fn matrix(last: &Tensors) -> String {
    let mut cells = Vec::from_iter(
        expand("net/ckpt-{off,ops}/lora-off/ddp-{1,2}").iter().map(|id| cell(id, &transformer())),
    );
    cells[3] = cell(cells[3].id(), last);
    Report::new(cells).coverage()
}

#[test]
fn it_has_statuses_findings_and_loss_terms() {
    insta::assert_snapshot!(every_status().coverage(), @r"
    moe/ckpt-off/lora-off/ddp-1: pass, 4 of 4 trainable tensors updated

    updated [balance]: router.weight
    updated [task, balance]: embed.weight
    updated [task, balance]: blocks.{0,1}.qkv.weight

    moe/ckpt-ops/lora-off/ddp-1: FAIL, 2 of 4 trainable tensors updated
    finding: partly-trained (2)

    as in moe/ckpt-off/lora-off/ddp-1, except
    partly-trained [task, balance]: blocks.{0,1}.qkv.weight

    moe/ckpt-block/lora-off/ddp-1: skipped: the model marks no block

    moe/ckpt-off/lora-off/ddp-2: INCONCLUSIVE, 0 of 0 trainable tensors updated
    ");
}

#[test]
fn cells_that_agree_share_a_block() {
    insta::assert_snapshot!(matrix(&transformer()), @r"
    net/{ckpt-off,ckpt-ops}/lora-off/{ddp-1,ddp-2}: pass, 1 of 1 trainable tensors updated

    updated: blocks.{0..3}.attn.{q,k,v}.weight
    updated: blocks.{0..3}.mlp.{weight,bias}
    ");
}

#[test]
fn a_cell_that_departs_from_the_others_lists_only_that() {
    let last = changing(transformer(), "blocks.2.attn.k.weight", "blocks.2.attn.k.weight", "inert");
    insta::assert_snapshot!(diff(&matrix(&transformer()), &matrix(&last)), @r"
    -net/{ckpt-off,ckpt-ops}/lora-off/{ddp-1,ddp-2}: pass, 1 of 1 trainable tensors updated
    +net/ckpt-off/lora-off/{ddp-1,ddp-2}: pass, 1 of 1 trainable tensors updated
    +net/ckpt-ops/lora-off/ddp-1: pass, 1 of 1 trainable tensors updated
    +net/ckpt-ops/lora-off/ddp-2: pass, 1 of 1 trainable tensors updated
    +as in net/ckpt-off/lora-off/ddp-1, except
    +inert: blocks.2.attn.k.weight
    ");
}

#[test]
fn a_diff_names_a_frozen_tensor() {
    let after = changing(transformer(), "blocks.2.attn.k.weight", "blocks.2.attn.k.weight", "frozen");
    insta::assert_snapshot!(diff_from_transformer(&after), @r"
    -updated: blocks.{0..3}.attn.{q,k,v}.weight
    +updated: blocks.{0,1,3}.attn.{q,k,v}.weight
    +updated: blocks.2.attn.{q,v}.weight
    +frozen: blocks.2.attn.k.weight
    ");
}

#[test]
fn a_diff_names_a_renamed_tensor() {
    let after = changing(transformer(), "blocks.3.mlp.bias", "blocks.3.mlp.beta", "updated");
    insta::assert_snapshot!(diff_from_transformer(&after), @r"
    -updated: blocks.{0..3}.mlp.{weight,bias}
    +updated: blocks.{0..2}.mlp.{weight,bias}
    +updated: blocks.3.mlp.{weight,beta}
    ");
}

#[test]
fn a_diff_names_an_added_tensor() {
    let after = [transformer(), updated("blocks.1.gate.weight")].concat();
    assert_eq!(diff_from_transformer(&after), "+updated: blocks.1.gate.weight\n");
}

#[test]
fn a_diff_shows_a_removed_tensor() {
    let mut after = transformer();
    after.retain(|(name, _)| name != "blocks.0.mlp.bias");
    insta::assert_snapshot!(diff_from_transformer(&after), @r"
    -updated: blocks.{0..3}.mlp.{weight,bias}
    +updated: blocks.0.mlp.weight
    +updated: blocks.{1..3}.mlp.{weight,bias}
    ");
}

#[test]
fn a_unet_takes_few_lines() {
    let attention = "attentions.{0,1}.{{norm,proj_in,proj_out}.{weight,bias},transformer_blocks.0.\
                     {attn{1,2}.{to_{q,k,v}.weight,to_out.0.{weight,bias}},{norm{1..3},ff.net.{0.proj,2}}.{weight,bias}}}";
    let resnet = "resnets.{0,1}.{norm1,conv1,time_emb_proj,norm2,conv2}.{weight,bias}";
    let mut tensors = updated(&format!("{{{{down,up}}_blocks.{{0..4}},mid_block}}.{{{attention},{resnet}}}"));
    let snapshot = cell("unet", &tensors).to_string();
    assert!(tensors.len() > 700 && snapshot.lines().count() < 20, "{snapshot}");
    tensors.sort();
    assert_eq!(read_back(&snapshot), tensors);
}

#[test]
fn numbers_fold_with_a_stem_and_not_with_leading_zeros() {
    let snapshot = cell("net", &updated("{layer_{0..99}.w,0{7..9}.b,{0,1,2,5}.c}")).to_string();
    assert!(
        snapshot.ends_with("updated: layer_{0..99}.w\nupdated: {07,08,09}.b\nupdated: {0..2,5}.c\n"),
        "{snapshot}"
    );
}

#[test]
fn a_name_cannot_pose_as_a_pattern() {
    let snapshot = cell("net", &vec![("{q,k}.weight".to_owned(), "updated")]).to_string();
    assert!(snapshot.ends_with("updated: \\{q\\,k\\}.weight\n"), "{snapshot}");
}

#[test]
fn a_name_of_any_depth_is_shown() {
    let name = "a.".repeat(100_000) + "weight";
    assert!(cell("net", &vec![(name.clone(), "updated")]).to_string().contains(&name));
}

#[test]
fn an_unlisted_leaf_is_named() {
    let mut table = Table::sound();
    table.judge.run_facts().unlisted = Some(vec!["skipped.weight".to_owned()]);
    assert!(table.report().to_string().contains("\nunlisted: skipped.weight\n"));
}

#[test]
fn what_differs_between_machines_is_left_out() {
    let elsewhere = edited(&every_status(), |json| {
        json["cells"][0]["device"] = json!("cuda");
        json["cells"][0]["params"][0]["gradient_norm"] = json!(0.5);
        json["cells"][0]["params"][0]["unseen_rows"] = json!(7);
        json["cells"][1]["params"][1]["dead"][0]["ranges"] = json!([[15, 32]]);
        json["cells"][3]["reason"] = json!("it needs 8 GB of memory");
    });
    assert_eq!(elsewhere.coverage(), every_status().coverage());
}

#[test]
fn a_cell_displays_as_the_coverage_of_itself() {
    let cell = mixture("moe", 16..32);
    assert_eq!(cell.to_string(), Report::new(vec![cell]).coverage());
}

#[test]
fn names_stay_text() {
    let snapshot = with_markup().coverage();
    assert!(snapshot.contains(MARKUP_AS_TEXT) && !snapshot.contains('\u{1b}'), "{snapshot}");
    assert_eq!(snapshot.lines().count(), every_status().coverage().lines().count());
}

fn any_tensors() -> impl Strategy<Value = BTreeMap<String, &'static str>> {
    let segment = prop::sample::select(&["0", "1", "2", "3", "01", "w1", "w2", "w3", "q", "é"][..]);
    let name = prop::collection::vec(segment, 1..4).prop_map(|segments| segments.join("."));
    prop::collection::btree_map(name, prop::sample::select(&["updated", "updated", "frozen"][..]), 1..200)
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, failure_persistence: None, ..ProptestConfig::default() })]

    /// So no tensor can change unless a line that names it does.
    #[test]
    fn the_patterns_spell_out_each_tensor_once(tensors in any_tensors()) {
        let tensors = Tensors::from_iter(tensors);
        let snapshot = cell("net", &tensors).to_string();
        prop_assert_eq!(read_back(&snapshot), tensors);
    }
}

//! The forms of a report.

use std::path::Path;

use gradzoo_conformance::{Checker, Checkpointing, Gate, Recipe, Report, Status, Techniques, Verdict};

use crate::toy::{HEAD, Net, Toy};

#[test]
fn the_text_has_failures_first_with_cause_and_fix() {
    let report = Report::new(vec![Toy::default().check(), Toy::computing(Net::features).check()]);
    assert_eq!(report.status(), Status::Fail);
    insta::assert_snapshot!(report);
}

#[test]
fn a_report_in_which_nothing_ran_is_no_pass() {
    assert_eq!(Report::new(Vec::new()).status(), Status::Skipped);
}

#[test]
fn a_saved_report_loads_whole() {
    let (folder, report) =
        (tempfile::TempDir::new().unwrap(), Report::new(vec![Toy::computing(Net::features).check()]));
    let path = folder.path().join("report.json");
    report.save(&path).unwrap();
    assert_eq!(Report::load(&path).unwrap(), report);
    std::fs::write(&path, r#"{"schema": 2, "cells": []}"#).unwrap();
    assert!(Report::load(&path).unwrap_err().to_string().contains("`schema`: expected 1"));
}

#[test]
fn a_report_of_schema_1_opens() {
    let report =
        Report::load(&Path::new(env!("CARGO_MANIFEST_DIR")).join("../fixtures/reports/schema-1.json"))
            .unwrap();
    let [failed, skipped] = report.cells() else { panic!("expected two cells") };
    assert_eq!((failed.trainable(), failed.updated(), failed.gated_until("body.weight")), (4, 2, Some(2)));
    assert_eq!(
        (failed.findings()[0].kind(), failed.params_with(Verdict::NoGradient)),
        (Verdict::NoGradient, HEAD.to_vec())
    );
    assert_eq!(skipped.skip_reason(), Some("the model marks no block"));
}

const HOSTILE: &str = "<script>alert(1)</script>&\"']]>\u{1b}[2J\u{0}\nFAIL é";

/// The fixture's report, with hostile text in a name, a reason and a detail.
fn hostile(folder: &Path) -> Report {
    let text = std::fs::read_to_string(
        Path::new(env!("CARGO_MANIFEST_DIR")).join("../fixtures/reports/schema-1.json"),
    );
    let escaped = serde_json::to_string(HOSTILE).unwrap();
    let text = ["head", "toy", "no block", "rank 0"]
        .iter()
        .fold(text.unwrap(), |text, word| text.replace(word, escaped.trim_matches('"')));
    std::fs::write(folder.join("report.json"), text).unwrap();
    Report::load(&folder.join("report.json")).unwrap()
}

#[test]
fn names_stay_text_in_every_format() {
    let folder = tempfile::TempDir::new().unwrap();
    let (report, path) = (hostile(folder.path()), folder.path().join("out"));
    let shown = "<script>alert(1)</script>&\"']]>\\u{1b}[2J\\u{0}\\nFAIL é";
    for text in [format!("{report:#}"), report.coverage()] {
        assert!(
            text.contains(shown) && !text.contains(['\u{1b}', '\0']) && !text.contains("\nFAIL é"),
            "{text}"
        );
    }

    report.save_html(&path).unwrap();
    let page = std::fs::read_to_string(&path).unwrap();
    assert!(
        page.contains("&lt;script&gt;alert(1)")
            && !page.contains("<script")
            && !page.contains(['\u{1b}', '\0'])
    );

    report.save_junit(&path).unwrap();
    let xml = std::fs::read_to_string(&path).unwrap();
    let xml = roxmltree::Document::parse(&xml).unwrap();
    let failure = xml.descendants().find(|node| node.has_tag_name("failure")).unwrap();
    assert!(failure.text().unwrap().contains(&format!("- {shown}.weight")));
    assert_eq!(failure.parent().unwrap().attribute("classname"), Some(shown));
}

fn mixed() -> Report {
    let skipped =
        Toy::default().recipe(Recipe::expecting(["head"]).techniques(Techniques::new().train(["head"])));
    Report::new(vec![
        Toy::default().check(),
        Toy::computing(Net::features).check_with(Checker::new(), Checkpointing::Ops, 1),
        skipped.check_with(Checker::new(), Checkpointing::Block, 1),
    ])
}

#[test]
fn junit_has_a_case_for_each_cell() {
    let file = tempfile::NamedTempFile::new().unwrap();
    mixed().save_junit(file.path()).unwrap();
    let xml = std::fs::read_to_string(file.path()).unwrap();
    roxmltree::Document::parse(&xml).unwrap();
    insta::assert_snapshot!(xml);
}

#[test]
fn the_page_needs_no_other_file_and_draws_the_measures() {
    let file = tempfile::NamedTempFile::new().unwrap();
    mixed().save_html(file.path()).unwrap();
    let page = std::fs::read_to_string(file.path()).unwrap();
    assert!(
        ["http:", "https:", " src=", "<link", "<script", "url("]
            .iter()
            .all(|outside| !page.contains(outside))
    );
    for (index, status) in ["pass", "fail", "skip"].iter().enumerate() {
        assert!(page.contains(&format!("<td class=\"{status}\"><a href=\"#cell-{index}\">")));
        assert!(page.contains(&format!("id=\"cell-{index}\"")));
    }
    // Two bars for each of three layers and their six tensors, and in the failed cell an update of zero for the head.
    assert_eq!(page.matches("class=\"axis\"").count(), 2 * 9 + (2 * 6 + 3));
}

#[test]
fn the_measures_are_the_gradients_norm_and_the_relative_update() {
    let gate = Gate::new(
        "line",
        |device| burn::module::Param::from_tensor(burn::Tensor::<1>::from_floats([3.0, 4.0], device)),
        |_| (),
        |weight, ()| weight.val().square().sum(),
    );
    let checker =
        Checker::new().optimizer(gradzoo_conformance::AdamW::new().weight_decay(0.0)).learning_rate(0.5);
    let file = tempfile::NamedTempFile::new().unwrap();
    gate.recipe(Recipe::expecting(["*"]))
        .checker(checker)
        .cell("*off/*1")
        .run()
        .unwrap()
        .save(file.path())
        .unwrap();
    let json: serde_json::Value = serde_json::from_slice(&std::fs::read(file.path()).unwrap()).unwrap();
    let measure = |key: &str| json["cells"][0]["params"][0][key].as_f64().unwrap();
    assert!(
        (measure("gradient_norm") - 10.0).abs() < 1e-5
            && (measure("update_size") - 0.5f64.sqrt() / 5.0).abs() < 1e-5
    );
}

//! Reports to show in each form.

use std::path::Path;

use gradzoo_common::files::FileError;
use gradzoo_verdicts::observation::{Observation, Stage, StepObservation};
use gradzoo_verdicts::{Adapters, Axes, CellReport, Checkpointing, Declaration, Judge, Report, Role};
use serde_json::Value;

use crate::table::{all_but, moved, param};

pub(super) const MARKUP: &str = "<script>&\"]]>\u{1b}[2J\nFAIL";
pub(super) const MARKUP_AS_TEXT: &str = "<script>&\"]]>\\u{1b}[2J\\nFAIL";

/// A model with a table, two fused projections whose `dead` columns fail, and a router that only one term reaches.
pub(super) fn mixture(id: &str, dead: std::ops::Range<usize>) -> CellReport {
    let layer = Role::Layer { input_axis: 0 };
    let params = vec![
        param("embed.weight", &[100, 8], Role::Table),
        param("blocks.0.qkv.weight", &[8, 48], layer),
        param("blocks.1.qkv.weight", &[8, 48], layer),
        param("router.weight", &[8, 4], layer),
    ];
    let mut judge = Judge::new(Declaration::expecting(["*"]).resolve(params.clone()).unwrap());
    let mut step = StepObservation::new(Stage::Primed);
    for param in params {
        let terms = if param.name == "router.weight" { &["balance"][..] } else { &["task", "balance"] };
        judge.learn(&param.name, |facts| facts.terms = Some(terms.iter().map(ToString::to_string).collect()));
        step.params.push((param.name, Observation { gradient_norm: Some(0.25), ..moved() }));
    }
    judge.observe(step);
    judge.learn("embed.weight", |facts| facts.add_reach(all_but(&[100, 8], 0, 10..100)));
    for name in ["blocks.0.qkv.weight", "blocks.1.qkv.weight"] {
        judge.learn(name, |facts| facts.add_reach(all_but(&[8, 48], 1, dead.clone())));
    }
    judge.report(id)
}

/// A cell of each status.
pub(super) fn every_status() -> Report {
    let at = |checkpointing, ranks| Axes {
        family: "moe".to_owned(),
        checkpointing,
        adapters: Adapters::Off,
        ranks,
        precision: "f32".to_owned(),
    };
    Report::new(vec![
        mixture("", 0..0).with_axes(at(Checkpointing::Off, 1)),
        mixture("", 16..32).with_axes(at(Checkpointing::Ops, 1)),
        CellReport::skipped("", "the model marks no block".to_owned()).with_axes(at(Checkpointing::Block, 1)),
        CellReport::inconclusive("", "it needs 9 GB of memory".to_owned())
            .with_axes(at(Checkpointing::Off, 2)),
    ])
}

/// The same with markup in all that a user names: ids, tensors, terms and reasons.
pub(super) fn with_markup() -> Report {
    let markup = serde_json::to_string(MARKUP).unwrap();
    let mut json = serde_json::to_string(&every_status()).unwrap();
    for word in ["moe", "qkv", "embed", "balance", "memory", "marks", "why"] {
        json = json.replace(word, &markup[1..markup.len() - 1]);
    }
    serde_json::from_str(&json).unwrap()
}

/// The report that a file would hold after this edit.
pub(super) fn edited(report: &Report, edit: impl FnOnce(&mut Value)) -> Report {
    let mut json = serde_json::to_value(report).unwrap();
    edit(&mut json);
    serde_json::from_value(json).unwrap()
}

pub(super) fn saved(report: &Report, save: fn(&Report, &Path) -> Result<(), FileError>) -> String {
    let folder = tempfile::TempDir::new().unwrap();
    let path = folder.path().join("report");
    save(report, &path).unwrap();
    std::fs::read_to_string(path).unwrap()
}

//! The zoo: its matrix, its faults, and its parity with PyTorch.

mod catalogue;
mod faults;
mod folders;
mod matrix;
mod parity;
mod precision;
mod speech;
mod techniques;

use std::path::{Path, PathBuf};

use gradzoo_conformance::CellReport;
use gradzoo_zoo::Suite;

#[global_allocator]
static ALLOCATOR: gradzoo_ops::allocator::Allocator = gradzoo_ops::allocator::Allocator;

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../fixtures").join(name)
}

fn fixture_json(name: &str) -> serde_json::Value {
    serde_json::from_slice(&std::fs::read(fixture(name)).unwrap()).unwrap()
}

/// Runs a suite of one cell.
fn run_one(suite: Suite) -> CellReport {
    let report = suite.plan().unwrap().run(|_| {}).unwrap();
    let [cell] = report.cells() else { panic!("expected one cell:\n{report}") };
    cell.clone()
}

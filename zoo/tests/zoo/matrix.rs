//! One test and one snapshot for each cell of the matrix.

use std::collections::BTreeSet;
use std::io::Write;
use std::path::Path;

use gradzoo_conformance::{Report, Status};
use gradzoo_zoo::{Suite, cells};
use rstest::rstest;

use crate::run_one;

const SNAPSHOTS: &str = "snapshots/matrix";

#[rstest]
fn cell(
    #[values("sd15", "sd21", "sdxl", "tune-a-video")] family: &str,
    #[values("off", "ops", "block")] ckpt: &str,
    #[values("off", "unet", "text", "both")] lora: &str,
    #[values(1, 2)] ddp: usize,
) {
    check(&format!("{family}/ckpt-{ckpt}/lora-{lora}/ddp-{ddp}"));
}

#[rstest]
fn hallo_cell(
    #[values("off", "ops", "block")] ckpt: &str,
    #[values("off", "unet")] lora: &str,
    #[values(1, 2)] ddp: usize,
) {
    check(&format!("hallo/ckpt-{ckpt}/lora-{lora}/ddp-{ddp}"));
}

fn check(id: &str) {
    let cell = run_one(Suite::new().cell(id));
    // Before the snapshot, so that accepting one can never turn a failure green.
    assert_eq!(cell.status(), Status::Pass, "\n{}", Report::new(vec![cell.clone()]));
    insta::with_settings!({snapshot_path => SNAPSHOTS, prepend_module_to_snapshot => false, omit_expression => true}, {
        insta::assert_snapshot!(id.replace('/', "_"), cell);
    });
    // CI compares this log with `gradzoo list`, to prove that every cell ran.
    if let Some(log) = std::env::var_os("GRADZOO_CELL_LOG") {
        let mut log = std::fs::File::options().create(true).append(true).open(log).unwrap();
        log.write_all(format!("{id}\n").as_bytes()).unwrap();
    }
}

#[test]
fn the_snapshots_are_those_of_the_cells() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/zoo").join(SNAPSHOTS);
    let files =
        std::fs::read_dir(folder).unwrap().map(|file| file.unwrap().file_name().into_string().unwrap());
    let ids = cells().into_iter().map(|cell| format!("{cell}.snap").replace('/', "_"));
    assert_eq!(BTreeSet::from_iter(files.filter(|name| name.ends_with(".snap"))), BTreeSet::from_iter(ids));
}

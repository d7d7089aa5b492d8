//! One test and one snapshot for each family and adapter setting of the matrix, with its six cells.

use std::collections::BTreeSet;
use std::io::Write;
use std::path::Path;

use gradzoo_conformance::Status;
use gradzoo_zoo::{Suite, cells};
use rstest::rstest;

const SNAPSHOTS: &str = "snapshots/matrix";

#[rstest]
fn cells_of(
    #[values("sd15", "sd21", "sdxl", "sdxl-refiner", "tune-a-video")] family: &str,
    #[values("off", "unet", "text", "both", "token")] lora: &str,
) {
    check(family, lora);
}

#[rstest]
fn cells_of_hallo(#[values("off", "unet")] lora: &str) {
    check("hallo", lora);
}

fn check(family: &str, lora: &str) {
    let report = Suite::new().cell(format!("{family}/*/lora-{lora}/*")).plan().unwrap().run(|_| {}).unwrap();
    // Before the snapshot, so that accepting one can never turn a failure green.
    assert!(report.cells().iter().all(|cell| cell.status() == Status::Pass), "\n{report}");
    insta::with_settings!({snapshot_path => SNAPSHOTS, prepend_module_to_snapshot => false, omit_expression => true}, {
        insta::assert_snapshot!(format!("{family}_lora-{lora}"), report.coverage());
    });
    // CI compares this log with `gradzoo list`, to prove that every cell ran.
    if let Some(log) = std::env::var_os("GRADZOO_CELL_LOG") {
        let ids: String = report.cells().iter().flat_map(|cell| [cell.id(), "\n"]).collect();
        let mut log = std::fs::File::options().create(true).append(true).open(log).unwrap();
        log.write_all(ids.as_bytes()).unwrap();
    }
}

#[test]
fn the_snapshots_are_those_of_the_matrix() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/zoo").join(SNAPSHOTS);
    let files =
        std::fs::read_dir(folder).unwrap().map(|file| file.unwrap().file_name().into_string().unwrap());
    let names = cells().into_iter().map(|cell| {
        let id = cell.to_string();
        format!("{}_{}.snap", cell.family(), id.split('/').nth(2).unwrap())
    });
    assert_eq!(BTreeSet::from_iter(files.filter(|name| name.ends_with(".snap"))), BTreeSet::from_iter(names));
}

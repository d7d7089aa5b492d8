//! The models' files, inputs and losses. Their parity with PyTorch is tested in `gradzoo-zoo`.

mod adapters;
mod files;
mod half;
mod hallo;
mod hallo_files;
mod objective;
mod sampling;
mod sdxl;
mod shards;
mod speech;
mod video;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use burn::prelude::*;
use gradzoo_ops::files::FileError;
use gradzoo_ops::{Rng, params, stats};
use serde_json::Value;
use tempfile::TempDir;

fn device() -> Device {
    gradzoo_ops::devices::from_env().unwrap().remove(0)
}

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../fixtures").join(name)
}

/// A scratch copy of the component folders of a case.
fn copy_of(case: &str) -> TempDir {
    let entries = |folder: &Path| std::fs::read_dir(folder).unwrap().map(Result::unwrap);
    let copy = TempDir::new().unwrap();
    for component in entries(&fixture(case)).filter(|entry| entry.path().is_dir()) {
        let folder = copy.path().join(component.file_name());
        std::fs::create_dir(&folder).unwrap();
        for file in entries(&component.path()) {
            std::fs::write(folder.join(file.file_name()), std::fs::read(file.path()).unwrap()).unwrap();
        }
    }
    copy
}

/// Sets keys of a JSON file. A dot in a key steps into an object.
fn edit(path: &Path, changes: Value) {
    let mut config: Value = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
    for (key, value) in changes.as_object().unwrap() {
        *key.split('.').fold(&mut config, |object, name| &mut object[name]) = value.clone();
    }
    std::fs::write(path, config.to_string()).unwrap();
}

#[track_caller]
fn assert_refuses(error: FileError, file: &str, key: &str, value: &Value) {
    let message = error.to_string();
    assert!(message.contains(&format!("{file}: `{key}`: expected")), "{message}");
    assert!(message.ends_with(&format!("found {value}")), "{message}");
}

fn fingerprints<M: Module>(model: &M) -> BTreeMap<String, u128> {
    params::values(model).into_iter().map(|(name, value)| (name, stats::fingerprint(&value))).collect()
}

fn normal<const D: usize>(shape: [usize; D], seed: u64) -> Tensor<D> {
    Rng::new(seed).normal(&shape, 1.0, &device()).into_ranked()
}

fn distance<const D: usize>(found: &Tensor<D>, expected: &Tensor<D>) -> f64 {
    assert_eq!(found.dims(), expected.dims());
    stats::relative_error(&found.clone().into(), &expected.clone().into())
}

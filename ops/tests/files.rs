//! Files that are broken, or saved in unusual ways.

use std::path::{Path, PathBuf};

use burn::tensor::Device;
use gradzoo_ops::files::{JsonFile, TensorFile, write_atomically};
use rstest::rstest;
use serde_json::json;
use tempfile::TempDir;

fn file(bytes: &[u8]) -> (TempDir, PathBuf) {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("é file");
    std::fs::write(&path, bytes).unwrap();
    (folder, path)
}

fn weights() -> Vec<u8> {
    std::fs::read(
        Path::new(env!("CARGO_MANIFEST_DIR")).join("../fixtures/sd15/text_encoder/model.safetensors"),
    )
    .unwrap()
}

#[rstest]
#[case::empty(Vec::new(), "an empty file")]
#[case::cut_in_the_length(weights()[..5].to_vec(), "truncated")]
#[case::cut_in_the_header(weights()[..200].to_vec(), "truncated one: 200 bytes")]
#[case::cut_in_the_data(weights()[..11887].to_vec(), "truncated one: 11887 bytes of at least 11888")]
#[case::longer([weights(), vec![0]].concat(), "cannot be read")]
#[case::pointer(b"version https://git-lfs.github.com/spec/v1\n".to_vec(), "Git LFS pointer")]
#[case::pickle(b"PK\x03\x04 and so on".to_vec(), "another format")]
fn a_broken_weights_file_is_named_and_described(#[case] bytes: Vec<u8>, #[case] description: &str) {
    let (_folder, path) = file(&bytes);
    let message = TensorFile::open(&path).unwrap_err().to_string();
    assert!(message.contains("é file") && message.contains(description), "{message}");
}

#[test]
fn no_corruption_of_a_header_panics() {
    let (whole, mut rng) = (weights(), gradzoo_ops::Rng::new(0));
    let refused = (0..500).filter(|_| {
        let mut bytes = whole.clone();
        bytes[rng.below(4000)] = b"0189[]{},\"-F\xff"[rng.below(13)];
        let (_folder, path) = file(&bytes);
        let Ok(opened) = TensorFile::open(&path) else { return true };
        opened.names().for_each(|name| drop(opened.floats(name, &Device::flex())));
        false
    });
    assert!(refused.count() > 100);
}

#[derive(Debug, serde::Deserialize)]
struct Outer {
    inner: std::collections::BTreeMap<String, Inner>,
}

#[derive(Debug, serde::Deserialize)]
struct Inner {
    flags: Vec<bool>,
}

#[rstest]
#[case(json!({}), "`inner`: expected a value, found no such key")]
#[case(json!({"inner": {"a": {}}}), "`inner.a.flags`: expected a value, found no such key")]
#[case(json!({"inner": {"a": {"flags": null}}}), "`inner.a.flags`: expected a sequence, found null")]
#[case(json!({"inner": {"a": {"flags": [true, "expected x"]}}}), r#"`inner.a.flags`: expected a boolean, found [true,"expected x"]"#)]
fn a_struct_that_does_not_fit_names_the_key(#[case] value: serde_json::Value, #[case] ending: &str) {
    let parse = |value| JsonFile::from_value("config.json".as_ref(), value).unwrap().parse::<Outer>();
    assert_eq!(parse(value).unwrap_err().to_string(), format!("config.json: {ending}"));
    assert_eq!(parse(json!({"inner": {"a": {"flags": [true]}}})).unwrap().inner["a"].flags, [true]);
}

#[test]
fn json_may_have_a_byte_order_mark_and_crlf() {
    let (_folder, path) = file(b"\xef\xbb\xbf{\r\n\"width\": 3,\r\n\"scale\": 1.0, \"act\": null}");
    let json = JsonFile::open(&path).unwrap();
    assert_eq!(json.require::<usize>("width", "a number").unwrap(), 3);
    json.only("scale", &[json!(1)]).unwrap();
    json.only("act", &[json!(false)]).unwrap();
    assert!(json.only("act", &[json!("silu")]).unwrap_err().to_string().ends_with("found null"));
    let message = json.only("width", &[json!(1), json!(2)]).unwrap_err().to_string();
    assert!(message.ends_with("`width`: expected 1 or 2 (nothing else is supported), found 3"), "{message}");
}

#[rstest]
#[case(b"{\"a\": ", "syntax error")]
#[case(b"[1]", "expected a JSON object, found [1]")]
#[case(b"{\0}\0", "UTF-16 with a byte-order mark")]
#[case(b"\xff\xfe[\0]\0", "expected a JSON object, found []")]
#[case(b"{\"\xe9\": 1}", "another encoding")]
fn broken_json_is_described(#[case] bytes: &[u8], #[case] description: &str) {
    let (_folder, path) = file(bytes);
    let message = JsonFile::open(&path).unwrap_err().to_string();
    assert!(message.contains("é file") && message.contains(description), "{message}");
}

#[test]
fn a_folder_or_an_oversized_file_is_refused() {
    let (folder, path) = file(b"{      }");
    assert!(JsonFile::open_up_to(&path, 4).unwrap_err().to_string().contains("at most 4 bytes"));
    assert!(TensorFile::open(folder.path()).unwrap_err().to_string().contains("expected a file"));
}

#[test]
fn an_atomic_write_replaces_the_file_and_leaves_nothing_else() {
    let (folder, path) = file(b"old");
    let opened_before = std::fs::File::open(&path).unwrap();
    write_atomically(&path, b"new").unwrap();
    assert_eq!(std::fs::read(&path).unwrap(), b"new");
    assert_eq!(std::io::read_to_string(opened_before).unwrap(), "old");
    assert_eq!(std::fs::read_dir(folder.path()).unwrap().count(), 1);
    let nowhere = folder.path().join("absent/file");
    assert!(write_atomically(&nowhere, b"").unwrap_err().to_string().contains("absent/file"));
}

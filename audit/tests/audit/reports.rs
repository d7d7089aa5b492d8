//! The text, the JSON and the page.

use gradzoo_audit::{Audit, compare};
use serde_json::Value;
use tempfile::TempDir;

use crate::files::{NONE, Tensors, audit, fixture, model};

fn json_and_page(audit: &Audit) -> [String; 2] {
    let folder = TempDir::new().unwrap();
    let paths = ["a.json", "a.html"].map(|name| folder.path().join(name));
    audit.save(&paths[0]).and_then(|()| audit.save_html(&paths[1])).unwrap();
    paths.map(|path| std::fs::read_to_string(path).unwrap())
}

fn swapped() -> Audit {
    audit(&model(), &model().changed("up", |value| 1.5 * value), &["down"])
}

/// Whether `new` has every key and value of `old`.
fn contains(new: &Value, old: &Value) -> bool {
    match (new, old) {
        (_, Value::Object(keys)) => keys.iter().all(|(key, old)| contains(&new[key], old)),
        (Value::Array(new), Value::Array(old)) => {
            new.len() == old.len() && new.iter().zip(old).all(|(new, old)| contains(new, old))
        }
        _ => new == old,
    }
}

#[test]
fn the_text_says_what_failed_and_how_much_moved() {
    let text = swapped().to_string();
    let start = "FAIL  not-moved: 3 of 6\n    all 3 under `down`\n      meaning: they got no gradient";
    assert!(
        text.starts_with(start) && text.ends_with("FAIL  tensors: 3 not-moved, 3 frozen-moved\n"),
        "{text}"
    );
    assert!(text.contains("      0  `down`\n") && text.contains(" 5.0e-1  `up`\n"), "{text}");
    assert_eq!(format!("{:#}", swapped()).matches("\n    - ").count(), 6);
}

#[test]
fn one_file_alone_does_not_claim_that_a_model_trained() {
    assert!(model().inspect().to_string().contains("One file alone cannot show that a full model trained"));
}

#[test]
fn the_json_keeps_the_keys_of_its_version() {
    let [json, page] = json_and_page(&swapped());
    let stored = std::fs::read(fixture("reports/audit-1.json")).unwrap();
    assert!(
        contains(&serde_json::from_str(&json).unwrap(), &serde_json::from_slice(&stored).unwrap()),
        "{json}"
    );
    assert!(page.contains("<h3>not-moved: 3 of 6</h3>") && page.contains("5.0e-1"), "{page}");
}

#[test]
fn control_characters_from_a_file_are_spelt_out() {
    let odd = Tensors::default().with_loras(["a\u{1b}[2J\u{9b}\u{202e}<script>"]).zeroed("lora_B");
    let (folder, audit) = (TempDir::new().unwrap(), odd.inspect());
    let error = compare(&model().write(&folder, "a"), &odd.write(&folder, "b"), NONE).unwrap_err();
    let [json, page] = json_and_page(&audit);
    assert!(!page.contains("<script>") && serde_json::from_str::<Value>(&json).is_ok());
    for text in [format!("{audit:#}"), json, page, error.to_string()] {
        assert!(text.contains("[2J") && !text.contains(['\u{1b}', '\u{9b}', '\u{202e}']), "{text}");
    }
}

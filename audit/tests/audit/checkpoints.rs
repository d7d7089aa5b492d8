//! Files that hold more than one model's weights.

use gradzoo_audit::{State, compare, inspect};
use tempfile::TempDir;

use crate::files::{NONE, Tensors, assert_blames, assert_passes, audit, model};
use crate::pickles::{Item, dict, scalar, state_dict, vector};

/// Everything but the `weights` depends on the `step`.
fn checkpoint(weights: &Tensors, step: f32) -> Item {
    let moments =
        |name| dict([(name, Item::Tensor(vec![2, 2], vec![step, 1.0, -step, 2.0])), ("step", scalar(step))]);
    dict([
        ("net", state_dict(weights)),
        ("opt_g", dict([("state", dict([("0", moments("m"))]))])),
        ("sharded", dict([("up.weight", moments("exp_avg"))])),
        ("accuracy", scalar(step)),
        ("best", scalar(f32::INFINITY)),
        ("history", vector(&[1.0, step])),
        ("metrics", dict([("f1", scalar(step))])),
    ])
}

#[test]
fn a_trainers_state_is_no_evidence_and_no_fault_under_any_key() {
    let folder = TempDir::new().unwrap();
    let first = checkpoint(&model(), 1.0).write(&folder, "a.pt");
    let still = compare(&first, &checkpoint(&model(), 2.0).write(&folder, "b.pt"), NONE).unwrap();
    assert_eq!((still.tensors_with(State::NotMoved).len(), still.facts().tensors.len()), (6, 6), "{still}");
    let trained = checkpoint(&model().trained("", 1e-3), 2.0).write(&folder, "c.pt");
    assert_passes(&compare(&first, &trained, &["net"]).unwrap());
    assert!(inspect(&trained).unwrap().to_string().contains("`opt_g` in `c.pt`: a trainer's state"));

    let noting = |loss| model().with_values("train_loss", &[], vec![loss]);
    assert!(!audit(&noting(0.7), &noting(0.6), NONE).passed());
}

#[test]
fn a_scalar_among_the_weights_is_a_weight() {
    let (folder, before) = (TempDir::new().unwrap(), model().with("logit_scale", &[], 1.0));
    let after = before.clone().trained("logit_scale", 0.1);
    let forms: [fn(&Tensors) -> Item; 2] = [state_dict, |own| checkpoint(own, 1.0)];
    for form in forms {
        let (before, after) = (form(&before).write(&folder, "a.pt"), form(&after).write(&folder, "b.pt"));
        assert_passes(&compare(&before, &after, &["logit_scale"]).unwrap());
    }
}

#[test]
fn spectral_norms_vectors_are_no_evidence_but_weight_norms_are() {
    let spectral = model().with("a.weight_orig", &[4, 4], 0.1).with("a.weight_u", &[4], 0.5).with(
        "a.weight_v",
        &[4],
        0.5,
    );
    assert!(
        !audit(&spectral, &spectral.clone().trained("weight_u", 0.1).trained("weight_v", 0.1), NONE).passed()
    );
    let normed = model().with("a.weight_g", &[4, 1], 1.0).with("a.weight_v", &[4, 4], 0.1);
    let after = normed.clone().trained("a.weight_", 1e-2).renamed(|name| {
        name.replace("weight_g", "parametrizations.weight.original0")
            .replace("weight_v", "parametrizations.weight.original1")
    });
    let audit = audit(&normed, &after, &["a"]);
    assert_eq!((audit.passed(), audit.tensors_with(State::Moved).len()), (true, 2), "{audit}");
}

#[test]
fn what_cannot_be_read_is_left_out_unless_it_is_a_weight() {
    let folder = TempDir::new().unwrap();
    let with = |name| dict([("w", vector(&[1.0, 2.0])), (name, Item::Sparse)]).write(&folder, "a.pt");
    assert_passes(&inspect(&with("optimizer.weight")).unwrap());
    assert!(inspect(&with("adjacency")).unwrap().to_string().contains("`adjacency` in `a.pt`: not a dense"));
    assert!(inspect(&with("up.weight")).unwrap_err().to_string().contains("up.weight"));
}

#[test]
fn of_two_copies_the_patterns_choose_one() {
    let folder = TempDir::new().unwrap();
    let base = model().write(&folder, "base");
    for (trained, still) in [("a", "b"), ("b", "a")] {
        let both = model().trained("", 1e-3).under(trained).and(model().under(still)).write(&folder, "both");
        for patterns in [NONE, &["*"]] {
            let error = compare(&base, &both, patterns).unwrap_err().to_string();
            assert!(error.contains("`a.down.bias`, `b.down.bias`"), "{error}");
        }
        assert_passes(&compare(&base, &both, &[trained]).unwrap());
        assert_blames(&compare(&base, &both, &[still]).unwrap(), State::NotMoved, still);
    }
}

#[test]
fn of_two_files_with_the_same_names_neither_is_taken() {
    let folder = TempDir::new().unwrap();
    let base = model().write(&folder, "base");
    model().trained("", 1e-3).write(&folder, "run/lr0.1.safetensors");
    model().write(&folder, "run/model.safetensors");
    let error = compare(&base, &folder.path().join("run"), NONE).unwrap_err().to_string();
    assert!(error.contains("lr0_1.safetensors") && error.contains("model.safetensors"), "{error}");
}

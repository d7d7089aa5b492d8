//! Runs whose weights passed through other types than those of the two files.

use gradzoo_audit::State;
use gradzoo_common::files::Element::{BF16, F8E5M2, F16, F32};

use crate::files::{NONE, Tensors, assert_blames, assert_passes, audit, model};

/// Its gains are not all 1, so a cast changes them.
fn pretrained() -> Tensors {
    model().trained("norm", 0.013).trained("down.norm", 3e-4)
}

#[test]
fn two_copies_of_one_model_show_no_training_whichever_is_narrower() {
    for (earlier, later) in [(F16, F32), (BF16, F32), (BF16, F16), (F16, BF16), (F8E5M2, F32), (F8E5M2, BF16)]
    {
        let audit = audit(&pretrained().cast(earlier), &pretrained().cast(later), NONE);
        assert_eq!(audit.tensors_with(State::NotMoved).len(), 6, "{earlier} {later} {audit}");
    }
}

#[test]
fn a_narrower_base_tells_frozen_layers_from_trained_ones() {
    for earlier in [F16, BF16] {
        let (before, after) = (pretrained().cast(earlier), pretrained().trained("up", 1e-2));
        assert_passes(&audit(&before, &after, &["up"]));
        assert_blames(&audit(&before, &after, &["*"]), State::NotMoved, "down");
    }
}

#[test]
fn gains_that_train_within_the_rounding_of_the_base_have_moved() {
    let before = pretrained().cast(BF16);
    assert_passes(&audit(&before, &before.clone().cast(F32).trained("weight", 1e-4), &["weight"]));
}

#[test]
fn two_casts_in_a_row_are_no_movement() {
    for (first, second) in [(F16, BF16), (F32, F8E5M2), (BF16, F8E5M2)] {
        for later in [F32, F16, BF16] {
            let audit = audit(&pretrained(), &pretrained().cast(first).cast(second).cast(later), NONE);
            assert_eq!(audit.tensors_with(State::NotMoved).len(), 6, "{first} {second} {later} {audit}");
        }
    }
}

#[test]
fn a_stalled_bf16_run_is_found_between_files_of_any_types() {
    let run = |start: Tensors| (0..200).fold(start, |weights, _| weights.trained("", 2e-5));
    let (stalled, sound) = (run(model().cast(BF16)), run(model()).cast(BF16));
    for earlier in [F32, F16, BF16] {
        for later in [F32, F16, BF16] {
            let before = model().cast(earlier);
            assert_blames(&audit(&before, &stalled.clone().cast(later), NONE), State::RoundedAway, "");
            assert_passes(&audit(&before, &sound.clone().cast(later), NONE));
        }
    }
}

#[test]
fn decay_is_found_behind_a_cast_on_loading_or_on_saving() {
    for narrow in [F16, BF16] {
        for (loaded, share, saved) in [(narrow, 1e-6, F32), (narrow, 1e-4, F32), (F32, 3e-4, narrow)] {
            let run = pretrained().cast(loaded).cast(F32).decayed("", share, 100).trained("up", 0.02);
            let audit = audit(&pretrained(), &run.cast(saved).cast(F32), NONE);
            assert_blames(&audit, State::DecayOnly, "down");
            assert_eq!(audit.tensors_with(State::Moved).len(), 3, "{audit}");
        }
    }
}

#[test]
fn a_narrower_base_hides_neither_decay_nor_the_drift_of_an_average() {
    let average = |value: f32| (0..300).fold(value, |average, _| 0.9999 * average + 1e-4 * value);
    for earlier in [F16, BF16] {
        let before = pretrained().cast(earlier);
        for after in [pretrained().decayed("", 1e-6, 100), pretrained().changed("", average)] {
            assert_eq!(audit(&before, &after, NONE).tensors_with(State::NotMoved).len(), 6, "{earlier}");
        }
        let after = pretrained().decayed("", 1e-4, 100).trained("up", 0.02);
        assert_blames(&audit(&before, &after, NONE), State::DecayOnly, "down");
    }
}

#[test]
fn steps_as_long_as_the_rounding_of_a_small_model_are_movement() {
    let layer = |all: Tensors, index| {
        all.with(&format!("{index}.weight"), &[12, 8], 0.2).with(&format!("{index}.bias"), &[8], 0.1)
    };
    let before = (0..8).fold(Tensors::default(), layer).cast(F16);
    assert_passes(&audit(&before, &before.clone().cast(F32).trained("", 1e-5), &["*"]));
}

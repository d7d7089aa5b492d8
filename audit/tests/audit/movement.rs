//! Weights that were trained, decayed, averaged, cast or left alone.

use gradzoo_audit::State;
use gradzoo_common::files::Element::{BF16, F16, F32};

use crate::files::{NONE, Tensors, assert_blames, assert_passes, audit, fixture, model};

const DOWN: [&str; 3] = ["down.bias", "down.norm.weight", "down.weight"];

#[test]
fn a_cast_is_no_movement() {
    for earlier in [F32, F16, BF16] {
        for by_way_of in [F32, F16, BF16] {
            for later in [F32, F16, BF16] {
                let before = model().cast(earlier);
                let audit = audit(&before, &before.clone().cast(by_way_of).cast(later), NONE);
                assert_eq!(audit.tensors_with(State::NotMoved).len(), 6, "{audit}");
            }
        }
    }
}

#[test]
fn a_step_below_the_spacing_of_the_earlier_type_is_movement() {
    let before = model().cast(F16);
    let audit = audit(&before, &before.clone().cast(F32).trained("up", 2e-7), NONE);
    assert_eq!((audit.passed(), audit.tensors_with(State::Unchanged)), (true, DOWN.to_vec()));
}

#[test]
fn weight_decay_is_told_from_training() {
    for (share, steps, saved_as) in [
        (1e-5, 1, F32),
        (1e-7, 3000, F32),
        (1e-6, 500, F32),
        (1e-3, 700, F32),
        (1e-5, 1000, F16),
        (1e-4, 300, BF16),
    ] {
        let after = model().decayed("", share, steps).trained("up", 0.02).cast(saved_as);
        for patterns in [NONE, &["*"]] {
            let audit = audit(&model(), &after, patterns);
            assert_eq!(audit.tensors_with(State::DecayOnly), DOWN, "{audit}");
            assert_eq!(audit.tensors_with(State::Moved).len(), 3);
        }
    }
}

#[test]
fn gains_that_all_step_down_have_trained() {
    let after = model().trained("", 1e-3).changed("norm", |_| 0.999);
    assert_eq!(audit(&model(), &after, NONE).tensors_with(State::Moved).len(), 6);
}

/// Adam's first step is the same for every element, and the real one of PyTorch here also decays.
#[test]
fn pytorchs_own_adamw_steps_all_count_as_movement() {
    let steps = Tensors::read(&fixture("sd15-lora/expected.adamw.safetensors")).without("losses");
    let first = steps.clone().without("step5.").renamed(|name| name.replace("step1.", ""));
    let last = steps.without("step1.").renamed(|name| name.replace("step5.", ""));
    let audit = audit(&first, &last, &["*"]);
    assert_eq!((audit.passed(), audit.tensors_with(State::Moved).len()), (true, 180));
}

#[test]
fn patterns_say_what_must_move_and_what_must_not() {
    let after = model().trained("up", 1e-3);
    assert_passes(&audit(&model(), &after, &["up"]));
    let swapped = audit(&model(), &after, &["down"]);
    assert_eq!(swapped.tensors_with(State::NotMoved), DOWN);
    assert_eq!(swapped.tensors_with(State::FrozenMoved).len(), 3);
    let frozen_decays = audit(&model(), &after.clone().decayed("down", 1e-4, 1), &["up"]);
    assert_eq!(frozen_decays.tensors_with(State::FrozenMoved), DOWN);

    let partial = after.without("down");
    assert_eq!(audit(&model(), &partial, &["*"]).tensors_with(State::Missing), DOWN);
    let unasked = audit(&model(), &partial, &["up"]);
    assert_eq!((unasked.passed(), unasked.tensors_with(State::Unmatched)), (true, DOWN.to_vec()));
}

#[test]
fn one_element_at_the_end_of_a_long_tensor_counts() {
    let before = Tensors::default().with("table", &[250_001], 1.0);
    let mut values = before.values("table");
    values[250_000] *= 1.0001;
    let after = Tensors::default().with_values("table", &[250_001], values);
    assert_eq!(audit(&before, &after, NONE).tensors_with(State::Moved), ["table"]);
}

#[test]
fn the_rounding_of_an_average_is_no_movement() {
    let before = model().trained("norm", 0.1);
    for (decay, updates) in [(0.99, 100), (0.999, 300), (0.9999, 20_000), (0.995, 2000)] {
        let (kept, taken) = (decay as f32, (1.0_f64 - decay) as f32);
        let average = |value: f32| (0..updates).fold(value, |average, _| kept * average + taken * value);
        for saved_as in [F32, F16] {
            let still = before.clone().changed("", average);
            let after = still.clone().trained("up", 1e-2).cast(saved_as);
            assert_passes(&audit(&before, &after, &["up"]));
            assert_blames(&audit(&before, &after, &["*"]), State::NotMoved, "down");
            assert!(!audit(&before, &still.cast(saved_as), NONE).passed());
        }
    }
}

#[test]
fn a_very_slow_run_is_movement() {
    let after = model().trained("", 1e-6);
    assert_passes(&audit(&model(), &after, &["*"]));
    assert_eq!(audit(&model(), &after, &["up"]).tensors_with(State::FrozenMoved), DOWN);
}

#[test]
fn updates_that_round_away_are_found_even_if_the_result_is_widened() {
    for (element, rate) in [(BF16, 2e-5), (BF16, 1e-4), (F16, 4e-6)] {
        let before = model().cast(element);
        let run = |start: Tensors| (0..200).fold(start, |weights, _| weights.trained("", rate));
        let stalled = run(before.clone());
        assert_blames(&audit(&before, &stalled, NONE), State::RoundedAway, "");
        assert_blames(&audit(&before, &stalled.cast(F32), NONE), State::RoundedAway, "");
        assert_passes(&audit(&before, &run(before.clone().cast(F32)).cast(element), NONE));
    }
}

#[test]
fn a_sparse_update_in_bf16_is_sound() {
    let (before, mut count) = (model().cast(BF16), 0);
    let after = before.clone().changed("", |value| {
        count += 1;
        if count % 10 == 0 { value + 0.01 } else { value }
    });
    assert_passes(&audit(&before, &after, NONE));
}

#[test]
fn equal_gains_that_parted_have_trained_however_far_an_average_drifted() {
    let drifted = model().changed("down.weight", |value| if value > 0.05 { value * 1.0001 } else { value });
    assert_passes(&audit(&model(), &drifted.trained("up.norm", 5e-5), &["up.norm"]));
}

//! Each rule of the audit on a table of numbers, on both sides of its threshold.

use gradzoo_verdicts::audit::facts::{
    Adapter, Bounds, Coarse, Difference, Pairing, Residue, Role, Shrinking, Tensor, Unpaired, Values, Weights,
};
use gradzoo_verdicts::audit::{Audit, State};
use rstest::rstest;

/// Its typical element is 0.02.
const MATRIX: Values = Values {
    count: 10_000,
    is_matrix: true,
    bits: 32,
    epsilon: f32::EPSILON as f64,
    is_broken: false,
    is_zero: false,
    is_one: false,
    norm: 2.0,
};
const IN_F16: Values = Values { bits: 16, epsilon: 1.0 / 1024.0, ..MATRIX };
const ZERO: Values = Values { is_zero: true, norm: 0.0, ..MATRIX };
const TRAINED: Difference = Difference {
    is_cast: false,
    residue: None,
    has_split: false,
    norm_before: 2.0,
    norm: 0.02,
    changed: 10_000,
    largest_share: None,
    shrinking: None,
    coarse: None,
};
const SAME: Difference = Difference { is_cast: true, norm: 0.0, changed: 0, ..TRAINED };

fn tensor(role: Role, values: Values) -> Tensor {
    Tensor { name: "it".to_owned(), role, values: Some(values), ..Tensor::default() }
}

fn paired(difference: Difference, is_expected: Option<bool>) -> Tensor {
    Tensor { pairing: Pairing::Paired(difference), is_expected, ..tensor(Role::Weight, MATRIX) }
}

/// An adapter that adds this much to a typical element.
fn adding(typical: f64) -> Adapter {
    Adapter { norm: Some(100.0 * typical), count: 10_000, ..Adapter::default() }
}

fn on_bf16(adapter: Adapter) -> Adapter {
    Adapter { base_norm: Some(MATRIX.norm), base_epsilon: Some(1.0 / 128.0), ..adapter }
}

fn decayed(least: f64, most: f64) -> Difference {
    let bounds = Bounds { least, most };
    Difference {
        shrinking: Some(Shrinking {
            norm: 0.02,
            changed: 10_000,
            negative: 5000,
            share: bounds,
            amount: bounds,
        }),
        ..TRAINED
    }
}

/// Some of the elements changed, whose mean is `size` times that of all.
fn in_bf16(changed: usize, size: f64, norm: f64) -> Difference {
    let coarse =
        Coarse { epsilon: 1.0 / 128.0, magnitudes: 160.0, changed_magnitudes: changed as f64 * 0.016 * size };
    Difference { changed, norm, coarse: Some(coarse), ..TRAINED }
}

/// The earlier version is narrower, and each element lost this `share` beyond its rounding.
fn beside_a_copy(mean_square: f64, share: f64) -> Difference {
    Difference {
        residue: Some(Residue { share: Bounds { least: share, most: share }, mean_square }),
        ..TRAINED
    }
}

fn drifted(changed: usize, largest: f64) -> Difference {
    Difference { changed, norm: 2e-5, largest_share: Some(largest), ..TRAINED }
}

#[track_caller]
fn assert_state(tensors: Vec<Tensor>, adapters: Vec<Adapter>, state: State) {
    let audit = Audit::judge(Weights { tensors, adapters, is_comparison: true, left_out: Vec::new() });
    assert_eq!(audit.tensors_with(state), ["it"], "{audit}");
    assert_eq!(audit.passed(), !state.is_failure());
}

fn beside_one_that_moved(tensor: Tensor) -> Vec<Tensor> {
    vec![tensor, Tensor { name: "other".to_owned(), ..paired(TRAINED, None) }]
}

#[rstest]
#[case(Role::Buffer, Values { is_broken: true, ..MATRIX }, State::NonFinite)]
#[case(Role::Weight, Values { count: 0, ..ZERO }, State::Empty)]
#[case(Role::Weight, ZERO, State::ZeroMatrix)]
#[case(Role::Weight, Values { is_matrix: false, ..ZERO }, State::Sound)]
#[case(Role::Weight, Values { norm: 2e5, ..MATRIX }, State::Exploded)]
#[case(Role::Weight, Values { norm: 5e4, ..MATRIX }, State::Sound)]
fn a_tensor_alone(#[case] role: Role, #[case] values: Values, #[case] state: State) {
    assert_state(beside_one_that_moved(tensor(role, values)), Vec::new(), state);
}

#[rstest]
#[case(ZERO, adding(0.0), State::ZeroUp)]
#[case(MATRIX, Adapter { lacks: Some("down matrix"), ..Adapter::default() }, State::Incomplete)]
#[case(MATRIX, Adapter { alpha: Some(0.0), ..adding(0.0) }, State::NoEffect)]
#[case(MATRIX, Adapter { alpha: Some(f64::NAN), ..adding(1.0) }, State::NonFinite)]
#[case(MATRIX, adding(5e-10), State::NoEffect)]
#[case(MATRIX, adding(2e-8), State::Sound)]
#[case(IN_F16, adding(2e-8), State::NoEffect)]
#[case(IN_F16, adding(4e-8), State::Sound)]
#[case(MATRIX, adding(15.0), State::Sound)]
#[case(MATRIX, adding(25.0), State::Exploded)]
#[case(MATRIX, on_bf16(adding(1.9)), State::Sound)]
#[case(MATRIX, on_bf16(adding(2.1)), State::Exploded)]
#[case(MATRIX, on_bf16(adding(2e-7)), State::Sound)]
#[case(MATRIX, on_bf16(adding(1e-7)), State::NoEffect)]
#[case(Values { bits: 8, ..MATRIX }, adding(1e4), State::Sound)]
#[case(MATRIX, Adapter { misfits_base: true, ..adding(1.0) }, State::Missing)]
fn an_up_matrix(#[case] values: Values, #[case] adapter: Adapter, #[case] state: State) {
    assert_state(
        vec![Tensor { adapter: Some(0), ..tensor(Role::StartsAtZero, values) }],
        vec![adapter],
        state,
    );
}

#[rstest]
#[case(SAME, Some(true), State::NotMoved)]
#[case(SAME, None, State::Unchanged)]
#[case(TRAINED, Some(false), State::FrozenMoved)]
#[case(decayed(0.01, 0.01), None, State::DecayOnly)]
#[case(decayed(0.03, 0.01), Some(false), State::FrozenMoved)]
#[case(drifted(1500, 2e-5), Some(false), State::Unchanged)]
#[case(drifted(1500, 2e-5), Some(true), State::NotMoved)]
#[case(drifted(1500, 1e-3), Some(false), State::FrozenMoved)]
#[case(drifted(10_000, 2e-5), Some(false), State::Unchanged)]
#[case(drifted(10_000, 5e-4), Some(false), State::FrozenMoved)]
#[case(drifted(3, 2e-5), Some(false), State::FrozenMoved)]
#[case(Difference { has_split: true, ..drifted(1500, 2e-5) }, Some(false), State::FrozenMoved)]
#[case(beside_a_copy(0.083, 0.0), Some(true), State::NotMoved)]
#[case(beside_a_copy(0.09, 5e-4), None, State::Unchanged)]
#[case(beside_a_copy(0.2, 2e-3), None, State::DecayOnly)]
#[case(beside_a_copy(0.02, 0.0), Some(false), State::FrozenMoved)]
#[case(in_bf16(1000, 0.1, 1e-3), None, State::RoundedAway)]
#[case(in_bf16(4000, 0.3, 0.05), None, State::RoundedAway)]
fn a_paired_tensor(#[case] difference: Difference, #[case] is_expected: Option<bool>, #[case] state: State) {
    assert_state(beside_one_that_moved(paired(difference, is_expected)), Vec::new(), state);
}

#[rstest]
#[case(decayed(0.03, 0.01))]
#[case(in_bf16(1000, 0.9, 0.05))]
#[case(in_bf16(4000, 0.3, 1e-3))]
#[case(in_bf16(9000, 0.4, 0.05))]
fn what_is_unlike_decay_or_rounding_has_moved(#[case] difference: Difference) {
    assert_state(vec![paired(difference, None)], Vec::new(), State::Moved);
}

#[rstest]
#[case(Role::Weight, false, None, State::Unmatched)]
#[case(Role::Weight, true, None, State::Missing)]
#[case(Role::Weight, false, Some(true), State::Missing)]
#[case(Role::Head, false, Some(true), State::Unmatched)]
fn a_new_tensor(
    #[case] role: Role,
    #[case] has_lookalike: bool,
    #[case] is_expected: Option<bool>,
    #[case] state: State,
) {
    let new = Tensor {
        pairing: Pairing::OnlyAfter(Unpaired { has_lookalike }),
        is_expected,
        ..tensor(role, MATRIX)
    };
    assert_state(beside_one_that_moved(new), Vec::new(), state);
}

#[test]
fn an_unread_layer_is_spared_only_if_something_else_trained() {
    let unread = Tensor { unread: Some("the last layer".to_owned()), ..paired(SAME, Some(true)) };
    assert_state(beside_one_that_moved(unread.clone()), Vec::new(), State::Unread);
    assert_state(vec![unread], Vec::new(), State::NotMoved);
}

#[test]
fn a_comparison_in_which_nothing_moved_fails() {
    assert_state(vec![paired(SAME, None)], Vec::new(), State::NotMoved);
}

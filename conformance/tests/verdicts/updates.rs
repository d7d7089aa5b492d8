//! Sound gradients that do not become sound updates.

use burn::optim::SgdConfig;
use burn::prelude::*;
use gradzoo_conformance::{CellReport, Checker, Checkpointing, Verdict};
use gradzoo_training::Optimizer;

use crate::toy::{ALL, Toy, assert_findings};

const BIASES: &[&str] = &["stem.bias", "body.bias", "head.bias"];

/// Descends on matrices, and multiplies vectors by a factor whatever their gradient.
#[derive(Clone)]
struct Scaling(f32);

impl burn::optim::Optimizer for Scaling {
    type State<const D: usize> = burn::optim::SgdState<D>;

    fn step<const D: usize>(
        &self,
        rate: f64,
        weight: Tensor<D>,
        gradient: Tensor<D>,
        _: Option<Self::State<D>>,
    ) -> (Tensor<D>, Option<Self::State<D>>) {
        (if D == 1 { weight * self.0 } else { weight - gradient * rate }, None)
    }

    fn to_device<const D: usize>(state: Self::State<D>, _: &Device) -> Self::State<D> {
        state
    }
}

fn check(checker: Checker) -> CellReport {
    Toy::default().check_with(checker, Checkpointing::Off, 1)
}

#[test]
fn a_parameter_that_is_skipped_or_only_decays_is_not_applied() {
    for factor in [1.0, 0.99] {
        let report = check(Checker::new().optimizer(Optimizer::from_burn(Scaling(factor))));
        assert_findings(&report, &[(Verdict::NotApplied, BIASES)]);
    }
}

#[test]
fn an_update_to_nan_is_non_finite() {
    let report = check(Checker::new().optimizer(Optimizer::from_burn(Scaling(f32::NAN))));
    assert_eq!(report.params_with(Verdict::NonFinite), BIASES);
}

#[test]
fn an_update_below_the_spacing_is_rounded_away() {
    assert_findings(&check(Checker::new().learning_rate(1e-14)), &[(Verdict::RoundedAway, ALL)]);
}

#[test]
fn another_of_burns_optimizers_passes() {
    assert_findings(&check(Checker::new().optimizer(Optimizer::from_burn(SgdConfig::new().build()))), &[]);
}

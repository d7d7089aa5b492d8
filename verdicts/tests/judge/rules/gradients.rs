//! The rules on a tensor's gradient.

use gradzoo_verdicts::Verdict;
use gradzoo_verdicts::facts::Slope;
use gradzoo_verdicts::observation::{Comparison, Effect, LocalGradient, Observation, Signal, Update};

use crate::table::*;

fn routed(table: Table) -> Table {
    table.facts(|facts| (facts.hits, facts.batches) = (3, 8))
}

mod reached {
    use super::*;

    fn on_two_ranks(second: LocalGradient) -> Observation {
        let first = LocalGradient { norm: Some(0.5), is_due: true, loss_without_graph: false };
        Observation { ranks: vec![first, second], ..moved() }
    }

    #[test]
    fn some_batch_must_reach_it() {
        let missed = Table::matrix().primed(still(Signal::Absent));
        missed.fails(Verdict::NoGradient);
        assert_eq!(missed.exemption_line().unwrap(), r#".unreachable(["layer.weight"], "why")"#);
        missed.primed(moved()).passes();
    }

    #[test]
    fn one_rank_cannot_hide_that_another_lost_it() {
        let table =
            |is_due| Table::matrix().primed(on_two_ranks(LocalGradient { is_due, ..Default::default() }));
        table(true).fails(Verdict::NoGradient);
        assert_eq!(table(true).detail(), "the loss does not reach it on rank 1");
        table(false).passes();
    }

    #[test]
    fn a_declared_kind_of_batch_may_miss_only_what_is_exempt_or_routed() {
        let missed =
            |table: Table| table.primed(moved()).step(under_condition(), on_two_ranks(Default::default()));
        missed(Table::matrix()).fails(Verdict::NoGradient);
        missed(Table::exempt(Verdict::Conditional)).passes_as(Verdict::Conditional);

        let expert = missed(routed(Table::matrix()));
        expert.passes();
        assert!(expert.unchecked().contains("routing may have missed"));
    }
}

mod signal {
    use super::*;

    #[test]
    fn a_zero_gradient_fails_whether_or_not_decay_moves_the_weight() {
        let decayed = Update { has_changed: true, ..update(Effect::None) };
        Table::matrix()
            .primed(Observation { update: Some(decayed), ..still(Signal::Zero) })
            .fails(Verdict::DecayOnly);
        Table::matrix().primed(still(Signal::Zero)).fails(Verdict::ZeroGradient);
        Table::matrix().primed(still(Signal::Zero)).primed(moved()).passes();
    }

    #[test]
    fn noise_fails_a_matrix_and_not_a_bias() {
        let noise = || seen(Signal::Noise, Effect::Moved);
        Table::matrix().primed(noise()).fails(Verdict::ZeroGradient);
        Table::matrix().live(noise()).fails(Verdict::ZeroGradient);
        Table::vector().primed(noise()).passes_as(Verdict::Inert);
        Table::vector().live(noise()).passes_as(Verdict::Inert);
    }

    #[test]
    fn a_bias_may_have_an_exact_zero_only_if_it_cancels() {
        let table =
            |cancels| Table::vector().primed(still(Signal::Zero)).facts(|facts| facts.cancels = cancels);
        table(None).fails(Verdict::ZeroGradient);
        table(Some(false)).fails(Verdict::ZeroGradient);
        table(Some(true)).passes_as(Verdict::Inert);
    }

    #[test]
    fn a_declared_kind_of_batch_must_train_what_is_not_exempt() {
        let zeroed = |table: Table| table.primed(moved()).step(under_condition(), still(Signal::Zero));
        zeroed(Table::matrix()).fails(Verdict::ZeroGradient);
        zeroed(Table::exempt(Verdict::Conditional)).passes_as(Verdict::Conditional);
        zeroed(routed(Table::matrix())).passes();
    }
}

mod reference {
    use super::*;

    const SAME: Comparison = Comparison {
        signal: Signal::Real,
        error: 0.0,
        factor: 1.0,
        error_after_factor: 0.0,
        tolerance: 1e-4,
        rounding: 0.0,
    };

    fn compared(own: Observation, reference: Comparison) -> Table {
        Table::matrix().primed(Observation { reference: Some(reference), ..own })
    }

    #[test]
    fn the_error_must_be_within_the_tolerance() {
        let table = |error| compared(moved(), Comparison { error, error_after_factor: error, ..SAME });
        table(1.1e-4).fails(Verdict::WrongGradient);
        table(f64::NAN).fails(Verdict::WrongGradient);
        table(0.9e-4).passes();
    }

    #[test]
    fn measured_rounding_explains_a_bounded_error() {
        let table = |error| {
            compared(moved(), Comparison { error, error_after_factor: error, rounding: 0.01, ..SAME })
        };
        table(0.06).fails(Verdict::WrongGradient);
        table(0.04).passes();
    }

    #[test]
    fn a_sum_in_the_place_of_a_mean_is_named_by_its_factor() {
        let table = compared(moved(), Comparison { error: 1.0, factor: 2.0, ..SAME });
        table.fails(Verdict::WrongGradient);
        assert_eq!(table.detail(), "it is 2.000 times the reference's");
    }

    #[test]
    fn both_sides_must_have_a_gradient() {
        compared(moved(), Comparison { signal: Signal::Absent, ..SAME }).fails(Verdict::WrongGradient);
        compared(moved(), Comparison { signal: Signal::Zero, ..SAME }).fails(Verdict::WrongGradient);
        compared(still(Signal::Absent), SAME).fails(Verdict::WrongGradient);
        compared(still(Signal::Zero), Comparison { error: 1.0, ..SAME }).fails(Verdict::ZeroGradient);
        compared(moved(), SAME).passes();
    }

    #[test]
    fn noise_is_not_compared_with_noise() {
        let reference = Some(Comparison { signal: Signal::Noise, error: 1.4, ..SAME });
        Table::vector().primed(Observation { reference, ..still(Signal::Noise) }).passes_as(Verdict::Inert);
    }
}

mod slope {
    use super::*;

    fn measured(by_differences: f64, uncertainty: f64) -> Table {
        Table::sound()
            .facts(|facts| facts.slope = Some(Slope { by_gradient: 1.0, by_differences, uncertainty }))
    }

    #[test]
    fn the_gradient_must_be_the_slope_of_the_loss() {
        measured(1.001, 1e-6).fails(Verdict::WrongGradient);
        assert_eq!(measured(1.001, 1e-6).exemption_line().unwrap(), r#".surrogate(["layer"], "why")"#);
        measured(1.00001, 1e-6).passes();
    }

    #[test]
    fn the_uncertainty_of_the_measurement_is_allowed_for() {
        measured(1.06, 0.05).fails(Verdict::WrongGradient);
        measured(1.04, 0.05).passes();
        assert_eq!(measured(1.04, 0.05).unchecked(), "");
    }

    #[test]
    fn a_measurement_that_proves_nothing_is_listed() {
        measured(1.4, 0.5).passes();
        assert!(measured(1.4, 0.5).unchecked().contains("could not be measured: 1, first `layer.weight`"));
    }
}

mod random_layers {
    use super::*;

    fn with_them(table: Table, signal: Signal) -> Table {
        table.facts(|facts| facts.with_random_layers = Some(signal))
    }

    #[test]
    fn what_trains_without_them_must_train_with_them() {
        with_them(Table::sound(), Signal::Absent).fails(Verdict::NoGradient);
        with_them(Table::sound(), Signal::Zero).fails(Verdict::ZeroGradient);
        with_them(Table::sound(), Signal::Noise).fails(Verdict::ZeroGradient);
        with_them(Table::sound(), Signal::NonFinite).fails(Verdict::NonFinite);
        with_them(Table::sound(), Signal::Real).passes();
    }

    #[test]
    fn a_bias_that_cancels_may_lose_its_noise() {
        let inert = || Table::vector().primed(still(Signal::Noise));
        assert!(with_them(inert(), Signal::Zero).report().findings().is_empty());
        with_them(inert(), Signal::NonFinite).fails(Verdict::NonFinite);
    }
}

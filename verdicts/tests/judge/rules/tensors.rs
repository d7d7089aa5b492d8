//! The rules on what a tensor is, and on what is declared about it.

use gradzoo_verdicts::facts::{Reach, Slope};
use gradzoo_verdicts::observation::{
    Effect, LocalGradient, Observation, Signal, Stage, StepObservation, Update,
};
use gradzoo_verdicts::{Declaration, Judge, Role, Status, Verdict};

use crate::table::*;

mod tracked {
    use super::*;

    #[test]
    fn a_trainable_tensor_must_be_a_leaf() {
        Table::sound().facts(|facts| facts.is_tracked = Some(false)).fails(Verdict::Untracked);
        Table::sound().facts(|facts| facts.is_tracked = Some(true)).passes();
        Table::frozen().facts(|facts| facts.is_tracked = Some(false)).passes_as(Verdict::Frozen);
    }

    #[test]
    fn a_clone_fails() {
        Table::sound().facts(|facts| facts.shares_id = true).fails(Verdict::SharedId);
        Table::sound().facts(|facts| facts.shares_id = false).passes();
    }
}

mod finite {
    use super::*;

    #[test]
    fn a_nan_that_no_batch_reads_fails() {
        Table::sound().facts(|facts| facts.first_norm = Some(f64::NAN)).fails(Verdict::NonFinite);
        Table::frozen().facts(|facts| facts.first_norm = Some(f64::NAN)).fails(Verdict::NonFinite);
        Table::sound().facts(|facts| facts.first_norm = Some(1e30)).passes();
    }

    #[test]
    fn only_a_frozen_mask_may_hold_an_infinity() {
        Table::sound().facts(|facts| facts.first_norm = Some(f64::INFINITY)).fails(Verdict::NonFinite);
        Table::frozen().facts(|facts| facts.first_norm = Some(f64::INFINITY)).passes_as(Verdict::Frozen);
    }

    #[test]
    fn every_gradient_and_new_weight_must_be_finite() {
        let overflowed = Update { is_finite: false, ..update(Effect::Moved) };
        Table::sound().primed(Observation { update: Some(overflowed), ..moved() }).fails(Verdict::NonFinite);
        Table::sound().primed(still(Signal::NonFinite)).fails(Verdict::NonFinite);
        Table::sound().primed(moved()).passes();
    }
}

mod frozen {
    use super::*;

    #[test]
    fn a_frozen_tensor_must_keep_its_bits() {
        let changed = Table::frozen().facts(|facts| facts.has_changed = Some(true));
        changed.fails(Verdict::FrozenMoved);
        assert_eq!(changed.exemption_line().unwrap(), r#".averaged(["layer"], "why")"#);
        Table::frozen().facts(|facts| facts.has_changed = Some(false)).passes_as(Verdict::Frozen);
    }

    #[test]
    fn one_that_is_tracked_is_offered_no_exemption() {
        let table =
            Table::frozen().facts(|facts| (facts.has_changed, facts.is_tracked) = (Some(true), Some(true)));
        table.fails(Verdict::FrozenMoved);
        assert_eq!(table.exemption_line(), None);
    }

    #[test]
    fn rows_that_are_not_declared_must_keep_theirs() {
        let declaration =
            Declaration { rows: vec![(NAME.to_owned(), vec![3])], ..Declaration::expecting(["*"]) };
        let table = || Table::declared(&declaration, &[8, 4], Role::Table).primed(moved());
        table().facts(|facts| facts.has_changed = Some(true)).fails(Verdict::FrozenMoved);
        table().facts(|facts| facts.has_changed = Some(false)).passes();
    }

    #[test]
    fn a_running_statistic_may_change_only_if_its_layer_trains() {
        let report = |trains: &str| {
            let params = vec![
                param("norm.gamma", &[4], Role::Other),
                param("norm.running_mean", &[4], Role::Buffer),
                param("head.weight", &[4, 4], Role::Other),
            ];
            let mut judge = Judge::new(Declaration::expecting([trains]).resolve(params).unwrap());
            let mut step = StepObservation::new(Stage::Primed);
            step.params.extend(judge.scope().expected().map(|param| (param.name.clone(), moved())));
            judge.observe(step);
            judge.learn("norm.running_mean", |facts| facts.has_changed = Some(true));
            judge.report("norm")
        };
        assert_eq!(report("head").params_with(Verdict::FrozenMoved), ["norm.running_mean"]);
        assert_eq!(report("norm").status(), Status::Pass);
    }
}

mod exemptions {
    use super::*;

    #[test]
    fn what_is_unreachable_must_not_be_reached() {
        let table = || Table::exempt(Verdict::Frozen).partners_step();
        table().facts(|facts| facts.was_reached = true).fails(Verdict::StaleExemption);
        table().passes_as(Verdict::Frozen);
    }

    #[test]
    fn what_is_inert_must_not_train() {
        Table::exempt(Verdict::Inert).primed(moved()).fails(Verdict::StaleExemption);
        Table::exempt(Verdict::Inert).primed(seen(Signal::Noise, Effect::Moved)).passes_as(Verdict::Inert);
    }

    #[test]
    fn what_is_conditional_must_have_no_gradient_under_its_condition() {
        let table = |signal, norm| {
            let ranks = vec![LocalGradient { norm, ..LocalGradient::default() }];
            let observation = Observation { ranks, ..still(signal) };
            Table::exempt(Verdict::Conditional).primed(moved()).step(under_condition(), observation)
        };
        table(Signal::Real, Some(0.1)).fails(Verdict::StaleExemption);
        table(Signal::Zero, Some(0.0)).passes_as(Verdict::Conditional);
        table(Signal::Absent, None).passes_as(Verdict::Conditional);
    }

    #[test]
    fn what_is_masked_must_have_a_dead_part() {
        let table =
            |reach| Table::exempt(Verdict::Masked).primed(moved()).facts(|facts| facts.add_reach(reach));
        table(Reach::Whole).fails(Verdict::StaleExemption);
        table(all_but(&[8, 48], 1, 16..32)).passes_as(Verdict::Masked);
    }

    #[test]
    fn a_surrogate_must_differ_from_the_slope() {
        let table = |by_differences| {
            let slope = Slope { by_gradient: 1.0, by_differences, uncertainty: 1e-6 };
            Table::exempt(Verdict::Surrogate).primed(moved()).facts(|facts| facts.slope = Some(slope))
        };
        table(1.0).fails(Verdict::StaleExemption);
        table(0.0).passes_as(Verdict::Surrogate);
    }

    #[test]
    fn what_is_averaged_must_move() {
        let table = || Table::exempt(Verdict::Averaged).partners_step();
        table().facts(|facts| facts.has_changed = Some(false)).fails(Verdict::StaleExemption);
        table().facts(|facts| facts.has_changed = Some(true)).passes_as(Verdict::Averaged);
    }
}

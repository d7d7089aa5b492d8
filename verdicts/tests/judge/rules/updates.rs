//! The rules on what becomes of a weight.

use gradzoo_verdicts::observation::{Agreement, Effect, Observation, Signal, Stage, Update};
use gradzoo_verdicts::{Need, Verdict};

use crate::table::*;

mod applied {
    use super::*;

    fn shrunk(least: f64, most: f64) -> Observation {
        seen(Signal::Real, Effect::LikeDecay(least, most))
    }

    #[test]
    fn a_gradient_must_move_the_weight() {
        let table = |effect| Table::matrix().primed(seen(Signal::Real, effect));
        table(Effect::None).fails(Verdict::NotApplied);
        table(Effect::Refused).fails(Verdict::NotApplied);
        table(Effect::BelowSpacing).fails(Verdict::RoundedAway);
        table(Effect::Moved).passes();
    }

    #[test]
    fn a_warm_up_neither_fails_it_nor_speaks_for_it() {
        Table::matrix().step(Stage::WarmUp, moved()).primed(still(Signal::Real)).fails(Verdict::NotApplied);
        Table::matrix().step(Stage::WarmUp, still(Signal::Real)).primed(moved()).passes();
    }

    #[test]
    fn shrinking_is_training_only_if_no_single_rate_of_decay_explains_it() {
        Table::vector().live(shrunk(0.010, 0.012)).live(shrunk(0.011, 0.013)).fails(Verdict::NotApplied);
        Table::vector().live(shrunk(0.010, 0.012)).live(shrunk(0.013, 0.015)).passes();
    }

    #[test]
    fn adapters_must_change_the_output() {
        Table::sound().facts(|facts| facts.changes_output = Some(false)).fails(Verdict::NotApplied);
        Table::sound().facts(|facts| facts.changes_output = Some(true)).passes();
    }
}

mod downhill {
    use super::*;

    fn scoring(score: f64, of_change: Option<f64>, elements: f64) -> Observation {
        let agreement = Some(Agreement { score, elements });
        let agreement_of_change = of_change.map(|score| Agreement { score, elements });
        Observation {
            update: Some(Update { agreement, agreement_of_change, ..update(Effect::Moved) }),
            ..moved()
        }
    }

    fn rehearsed(scores: &[Option<f64>]) -> Table {
        Table::sound().facts(|facts| facts.rehearsal = scores.to_vec())
    }

    #[test]
    fn agreement_weighs_elements_by_their_effect_on_the_loss() {
        assert_eq!(Agreement::of([(1.0, -1.0), (-1.0, 1.0)]), Some(Agreement { score: 1.0, elements: 2.0 }));
        assert_eq!(Agreement::of([(3.0, 1.0), (1.0, -1.0)]), Some(Agreement { score: -0.5, elements: 1.6 }));
        assert_eq!(Agreement::of([(1.0, 0.0), (0.0, 1.0)]), None);
    }

    #[test]
    fn gradient_ascent_fails() {
        Table::matrix().primed(scoring(-1.0, None, 100.0)).fails(Verdict::Uphill);
        Table::matrix().primed(scoring(1.0, None, 100.0)).passes();
    }

    #[test]
    fn a_steady_gradient_must_reach_the_right_elements() {
        rehearsed(&[Some(1.0), Some(0.5)]).fails(Verdict::Uphill);
        rehearsed(&[Some(1.0), Some(0.9)]).passes();
    }

    #[test]
    fn a_steady_gradient_must_go_on_moving_it() {
        rehearsed(&[Some(1.0), Some(1.0), None]).fails(Verdict::Stalled);
        rehearsed(&[Some(1.0), Some(1.0), Some(1.0)]).passes();
    }

    #[test]
    fn in_a_live_run_old_momentum_is_told_from_wrong_elements() {
        Table::matrix().live(scoring(0.0, Some(0.0), 1000.0)).fails(Verdict::Uphill);
        Table::matrix().live(scoring(0.0, Some(0.95), 1000.0)).passes();
    }

    #[test]
    fn in_a_live_run_a_climb_is_not_excused_by_its_change() {
        Table::matrix().steps(4, Stage::Live, scoring(-1.0, Some(0.95), 1000.0)).fails(Verdict::Uphill);
        Table::matrix().steps(4, Stage::Live, scoring(1.0, Some(-0.95), 1000.0)).passes();
    }

    #[test]
    fn in_a_live_run_a_single_element_needs_several_steps() {
        let table = |steps| Table::vector().steps(steps, Stage::Live, scoring(-1.0, None, 1.0));
        table(4).fails(Verdict::Uphill);
        table(3).passes();
        assert_eq!(table(3).judge.pending(Need::Steps), [NAME]);
    }
}

mod start {
    use super::*;

    fn waiting(steps: usize, signal: Signal) -> Table {
        Table::sound().steps(steps, Stage::AsInitialised, still(signal))
    }

    #[test]
    fn it_may_wait_behind_a_zero_but_not_for_ever() {
        waiting(3, Signal::Zero).fails(Verdict::ZeroGradient);

        let gated = waiting(2, Signal::Zero).step(Stage::AsInitialised, moved());
        gated.passes_as(Verdict::Gated);
        assert_eq!(gated.report().gated_until(NAME), Some(3));
    }

    #[test]
    fn its_gradient_must_have_an_effect_as_initialised_too() {
        waiting(1, Signal::Real).fails(Verdict::NotApplied);
        Table::sound().step(Stage::AsInitialised, moved()).passes();
    }

    #[test]
    fn an_expert_fails_only_after_enough_chances() {
        let expert = |steps| waiting(steps, Signal::Zero).facts(|facts| (facts.hits, facts.batches) = (4, 7));
        expert(48).fails(Verdict::ZeroGradient);
        expert(47).passes();
        assert!(expert(47).unchecked().contains("few batches reach"));
    }
}

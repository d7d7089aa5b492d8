//! Numbers that prove nothing give no silent pass, and an exemption line exempts no more than it must.

use gradzoo_verdicts::facts::{Leak, Slope};
use gradzoo_verdicts::observation::{Comparison, Observation, Signal, Stage, StepObservation};
use gradzoo_verdicts::{Declaration, DeclarationError, Judge, Role, Verdict};

use crate::table::{Table, all_but, moved, param, still};

#[test]
fn a_gradient_that_rounding_could_turn_round_is_not_checked() {
    let reference = Comparison { signal: Signal::Real, error: 2.0, rounding: 0.4, ..Comparison::default() };
    let table = Table::matrix().primed(Observation { reference: Some(reference), ..moved() });
    assert!(table.unchecked().contains("too uncertain to compare"));
}

#[test]
fn a_slope_that_is_no_number_is_not_checked() {
    let slope = Slope { by_gradient: 1.0, by_differences: f64::NAN, uncertainty: 1e-6 };
    assert!(
        Table::sound().facts(|facts| facts.slope = Some(slope)).unchecked().contains("could not be measured")
    );
}

#[test]
fn an_output_that_another_sample_turns_into_a_nan_is_mixing() {
    let mut table = Table::sound();
    table.judge.run_facts().leaks.push(Leak {
        causal_axis: None,
        from: 0,
        to: 1,
        change: f64::NAN,
        rounding: 1e-5,
    });
    table.run_fails(Verdict::BatchMixing);
}

#[test]
fn what_every_primed_batch_reached_must_be_reached_as_initialised_too() {
    let table = Table::sound().facts(|facts| (facts.hits, facts.batches) = (8, 8));
    table.steps(64, Stage::AsInitialised, still(Signal::Absent)).fails(Verdict::ZeroGradient);
}

#[test]
fn a_number_has_no_rows() {
    let mut declaration = Declaration::expecting(["*"]);
    declaration.rows.push(("scale".to_owned(), vec![0]));
    let error = declaration.resolve(vec![param("scale", &[], Role::Other)]).unwrap_err();
    assert!(matches!(error, DeclarationError::NoSuchRow(0, _)));
}

/// A judge that has seen the first of these tensors fare as `first`, and the others move.
fn judge_of(names: &[&str], first: Observation) -> Judge {
    let params = names.iter().map(|name| param(name, &[8, 48], Role::Other)).collect();
    let mut judge = Judge::new(Declaration::expecting(["*"]).resolve(params).unwrap());
    let mut step = StepObservation::new(Stage::Primed);
    step.params = names.iter().map(|&name| (name.to_owned(), moved())).collect();
    step.params[0].1 = first;
    judge.observe(step);
    judge
}

#[test]
fn a_bare_parameter_is_exempted_without_its_module() {
    let mut judge = judge_of(&["encoder.scales", "encoder.a.weight"], moved());
    judge.learn("encoder.scales", |facts| facts.add_reach(all_but(&[8, 48], 1, 16..32)));
    assert_eq!(judge.report("cell").findings()[0].exemption(), Some(r#".masked(["encoder.scales"], "why")"#));
}

#[test]
fn a_name_that_is_also_the_end_of_another_is_anchored() {
    let judge = judge_of(&["head.weight", "aux.head.weight"], still(Signal::Absent));
    assert_eq!(
        judge.report("cell").findings()[0].exemption(),
        Some(r#".unreachable(["^head.weight"], "why")"#)
    );
}

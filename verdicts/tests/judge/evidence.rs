//! What the judge waits for, and what it says when the evidence does not come.

use gradzoo_verdicts::observation::{Observation, Signal, Stage, StepObservation};
use gradzoo_verdicts::{CellReport, Declaration, Judge, Need, Report, Role, Status, Verdict};

use crate::table::*;

const NEEDS: [Need; 4] = [Need::Gradient, Need::Slices, Need::Redraws, Need::Steps];

fn needs(table: &Table) -> Vec<Need> {
    NEEDS.into_iter().filter(|&need| table.judge.pending(need) == [NAME]).collect()
}

fn dead_third() -> Table {
    Table::sound().facts(|facts| facts.add_reach(all_but(&[8, 48], 1, 16..32)))
}

fn only_a_bias(observation: Observation) -> Judge {
    let params = vec![param("key.bias", &[4], Role::Other)];
    let mut judge = Judge::new(Declaration::expecting(["*"]).resolve(params).unwrap());
    let mut step = StepObservation::new(Stage::Primed);
    step.params.push(("key.bias".to_owned(), observation));
    judge.observe(step);
    judge
}

#[test]
fn a_tensor_is_pending_for_the_evidence_that_could_clear_it() {
    assert_eq!(needs(&Table::matrix().primed(still(Signal::Absent))), [Need::Gradient]);
    assert_eq!(needs(&Table::matrix().primed(still(Signal::Zero))), [Need::Gradient]);
    assert_eq!(needs(&Table::matrix().live(still(Signal::Real))), [Need::Steps]);
    assert_eq!(needs(&dead_third()), [Need::Slices]);
    assert_eq!(needs(&Table::sound()), []);
}

#[test]
fn a_certain_failure_waits_for_nothing_and_goes_before_a_suspected_one() {
    let table = dead_third().facts(|facts| facts.changes_output = Some(false));
    table.fails(Verdict::NotApplied);
    assert_eq!(needs(&table), []);
    assert!(!table.judge.open().contains(&NAME));
    assert!(dead_third().judge.open().contains(&NAME));
}

#[test]
fn a_model_is_routed_once_a_batch_misses_what_another_reached() {
    assert!(Table::sound().primed(still(Signal::Absent)).judge.is_routed());
    assert!(!Table::sound().step(under_condition(), still(Signal::Absent)).judge.is_routed());
}

#[test]
fn a_run_that_shows_nothing_to_train_is_inconclusive() {
    assert_eq!(Table::matrix().report().status(), Status::Inconclusive);
    assert_eq!(only_a_bias(still(Signal::Noise)).report("all inert").status(), Status::Inconclusive);

    assert_eq!(only_a_bias(moved()).report("twin").status(), Status::Pass);
}

#[test]
fn an_inconclusive_cell_outweighs_a_pass_and_not_a_failure() {
    let beside = |other| Report::new(vec![Table::sound().report(), other]).status();
    assert_eq!(beside(Table::matrix().report()), Status::Inconclusive);
    assert_eq!(beside(CellReport::skipped("other", "it has no block".to_owned())), Status::Pass);
    assert_eq!(Report::new(vec![Table::matrix().report(), dead_third().report()]).status(), Status::Fail);
}

#[test]
#[should_panic(expected = "not a pass: nothing was shown to train")]
fn an_inconclusive_report_fails_the_assertion() {
    Report::new(vec![Table::sound().report(), Table::matrix().report()]).assert_passed();
}

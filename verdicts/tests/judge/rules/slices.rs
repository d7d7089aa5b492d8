//! The rule on the parts of a tensor.

use gradzoo_verdicts::facts::Reach;
use gradzoo_verdicts::{Need, Role, Verdict};

use crate::table::*;

const SHAPE: [usize; 2] = [8, 48];
const SCATTERED: [usize; 4] = [3, 17, 30, 44];

fn reaching(table: Table, reach: Reach) -> Table {
    table.facts(|facts| facts.add_reach(reach))
}

fn redrawn(table: Table, draws: usize, reach: Reach) -> Table {
    table.facts(|facts| (0..draws).for_each(|_| facts.add_redraw(reach.clone())))
}

#[test]
fn a_dead_third_fails_with_its_axis_and_range() {
    let table = reaching(Table::sound(), all_but(&SHAPE, 1, 16..32));
    table.fails(Verdict::PartlyTrained);
    let report = table.report();
    let [dead] = report.dead_slices(NAME) else { panic!("expected one axis") };
    assert_eq!((dead.axis, dead.size, &dead.ranges[..], dead.count()), (1, 48, &[[16, 32]][..], 16));
    assert_eq!(table.exemption_line().unwrap(), r#".masked(["layer"], "why")"#);

    reaching(Table::sound(), all_but(&SHAPE, 1, (0..48).step_by(3))).passes();
}

#[test]
fn an_expert_fails_until_some_batch_reaches_it() {
    let shape = [8, 4, 4];
    let table = reaching(Table::of(&shape, Role::Stack { axis: 0 }).primed(moved()), all_but(&shape, 0, [5]));
    table.fails(Verdict::PartlyTrained);
    assert_eq!(table.judge.pending(Need::Slices), [NAME]);
    reaching(table, all_but(&shape, 0, [2])).passes();
}

#[test]
fn scattered_columns_fail_only_if_no_draw_of_the_weights_wakes_them() {
    let dead = || all_but(&SHAPE, 1, SCATTERED);
    let table = || reaching(Table::sound(), dead());
    redrawn(table(), 16, dead()).fails(Verdict::PartlyTrained);
    redrawn(table(), 16, all_but(&SHAPE, 1, [4, 18])).passes();

    let too_few = redrawn(table(), 15, dead());
    too_few.passes();
    assert_eq!(too_few.judge.pending(Need::Redraws), [NAME]);
    assert!(too_few.unchecked().contains("may be dead ReLUs"));
}

#[test]
fn an_input_may_have_a_blank_feature_but_no_missing_part() {
    let table = |dead: Reach| {
        let table = Table::of(&[48, 8], Role::Layer { input_axis: 0 }).primed(moved());
        redrawn(reaching(table, dead.clone()), 16, dead)
    };
    table(all_but(&[48, 8], 0, 20..24)).fails(Verdict::PartlyTrained);
    table(all_but(&[48, 8], 0, SCATTERED)).passes();
}

#[test]
fn a_table_may_have_unseen_rows_but_no_dead_columns() {
    let table =
        |axis| reaching(Table::of(&[48, 48], Role::Table).primed(moved()), all_but(&[48, 48], axis, 16..32));
    table(1).fails(Verdict::PartlyTrained);
    table(0).passes();
}

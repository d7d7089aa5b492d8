//! When a live run is looked at, and what later looks make of it.

use gradzoo_verdicts::observation::{Effect, Observation, Signal};
use gradzoo_verdicts::{CellReport, LiveJudge, Report, Status, Verdict};
use rstest::rstest;

use crate::table::{NAME, PARTNER, Table, moved, seen, still};

struct Run {
    looked_at: Vec<usize>,
    reports: Vec<(usize, CellReport)>,
    last: Option<CellReport>,
}

/// The partner always trains.
fn run(steps: usize, rate: fn(usize) -> f64, observation: impl Fn(usize) -> Observation) -> Run {
    let (mut live, mut looked_at, mut reports) =
        (LiveJudge::new(Table::matrix().judge, "run", 8), Vec::new(), Vec::new());
    for step in 1..=steps {
        let mut params = vec![(NAME.to_owned(), observation(step)), (PARTNER.to_owned(), moved())];
        params.retain(|(name, _)| live.watches(name));
        if live.is_looking() {
            let is_second = looked_at.last() == Some(&(step - 1));
            for name in [NAME, PARTNER] {
                live.judge().learn(name, |facts| facts.is_kept = is_second.then_some(true));
            }
            looked_at.push(step);
        }
        live.observe(rate(step), params);
        reports.extend(live.advance().map(|report| (step, report)));
    }
    Run { looked_at, reports, last: live.finish(0) }
}

#[test]
fn a_sound_run_is_looked_at_less_and_less_and_told_once() {
    let Run { looked_at, reports, last } = run(10_000, |_| 1e-3, |_| moved());
    assert_eq!(looked_at[..6], [1, 2, 5, 6, 9, 10]);
    assert!(looked_at.len() < 400 && looked_at.windows(2).all(|pair| pair[1] - pair[0] <= 65));
    assert!(matches!(&reports[..], [(2, report)] if report.status() == Status::Pass) && last.is_none());
}

#[rstest]
#[case(still(Signal::Real), true)]
#[case(still(Signal::Zero), true)]
#[case(still(Signal::Absent), true)]
#[case(seen(Signal::Real, Effect::LikeDecay(0.09, 0.11)), true)]
#[case(still(Signal::Noise), false)]
#[case(seen(Signal::Real, Effect::Faded), false)]
fn a_parameter_that_stops_has_stalled_unless_it_has_faded(#[case] later: Observation, #[case] stalls: bool) {
    let Run { reports, last, .. } =
        run(500, |_| 1e-3, |step| if step > 100 { later.clone() } else { moved() });
    assert_eq!(reports.len(), 1 + usize::from(stalls));
    assert_eq!(last.is_some_and(|report| report.params_with(Verdict::Stalled) == [NAME]), stalls);
}

#[rstest]
#[case(|step| if step > 910 { 0.0 } else { 1e-3 }, false)]
#[case(|step| if step > 890 { 0.0 } else { 1e-3 }, true)]
#[case(|step| if step > 500 { 2e-9 } else { 1e-3 }, false)]
#[case(|step| if step > 500 { 5e-10 } else { 1e-3 }, true)]
fn a_rate_may_idle_for_a_tenth_of_the_run(#[case] rate: fn(usize) -> f64, #[case] stalls: bool) {
    let last = run(1000, rate, |_| moved()).last;
    assert_eq!(last.map(|report| report.params_with(Verdict::Stalled).len()), stalls.then_some(2));
}

#[rstest]
#[case(2, Status::Pass, "too few")]
#[case(3, Status::Fail, "")]
fn a_run_that_is_too_short_fails_nothing_for_lack_of_evidence(
    #[case] steps: usize,
    #[case] status: Status,
    #[case] words: &str,
) {
    let report = Report::new(Vec::from_iter(run(steps, |_| 1e-3, |_| still(Signal::Absent)).last));
    assert_eq!((report.status(), report.cells()[0].updated()), (status, 1));
    assert_eq!(report.left_out().is_empty(), words.is_empty());
    assert!(report.left_out().concat().contains(words));
}

//! Monitors that compare their ranks. Here all ranks take the same steps, so they need no reduction.

use gradzoo_conformance::{Monitor, Verdict};
use gradzoo_training::ThreadRank;
use gradzoo_training::threads::{joined, on_threads};

use crate::training::{Loop, Said, changing, everything};

fn on_two_ranks(second: Loop) -> Vec<Said> {
    let ranks = ThreadRank::group(2).into_iter().zip([Loop::default(), second]);
    let said =
        on_threads("rank", ranks, |(rank, own)| own.under(Monitor::new(everything()).ranks(Box::new(rank))));
    said.into_iter().map(joined).collect()
}

#[test]
fn ranks_that_agree_pass() {
    for said in on_two_ranks(Loop::default()) {
        said.assert_passes();
        assert!(!said.0[0].1.unchecked().concat().contains("other ranks"));
    }
}

#[test]
fn every_rank_hears_of_one_that_drifts() {
    let keep = |step, _, new| if step == 300 { changing(new, "norm.gamma", |own| own * 1.001) } else { new };
    for said in on_two_ranks(Loop { keep, ..Loop::default() }) {
        said.assert_fails(Verdict::ReplicaDrift, &["norm.gamma"]);
    }
    for said in on_two_ranks(Loop { rate: |step| if step > 40 { 2e-3 } else { 1e-3 }, ..Loop::default() }) {
        assert_eq!(said.assert_fails(Verdict::ReplicaDrift, crate::training::ALL), 64);
    }
}

#[test]
fn a_rank_that_takes_fewer_steps_is_lost() {
    for said in on_two_ranks(Loop { steps: 100, ..Loop::default() }) {
        said.assert_fails(Verdict::LostRank, &[]);
    }
}

//! Faults that only show with two ranks.

use gradzoo_conformance::{CellReport, Checker, Checkpointing, Verdict};
use gradzoo_ops::{AnyTensor, Rng};
use gradzoo_training::{Collective, CollectiveError, ThreadRank};

use crate::toy::{ALL, Toy, assert_findings};

type Tensors = Result<Vec<AnyTensor>, CollectiveError>;

/// A connection with another `sum`.
struct Summing(ThreadRank, fn(&mut ThreadRank, Vec<AnyTensor>) -> Tensors);

impl Collective for Summing {
    fn rank(&self) -> usize {
        self.0.rank()
    }

    fn size(&self) -> usize {
        self.0.size()
    }

    fn gather(&mut self, bytes: Vec<u8>) -> Result<Vec<Vec<u8>>, CollectiveError> {
        self.0.gather(bytes)
    }

    fn broadcast(&mut self, tensors: Vec<AnyTensor>) -> Tensors {
        self.0.broadcast(tensors)
    }

    fn sum(&mut self, tensors: Vec<AnyTensor>) -> Tensors {
        self.1(&mut self.0, tensors)
    }
}

fn check(connect: fn(ThreadRank) -> Box<dyn Collective>) -> CellReport {
    Toy::default().check_with(Checker::new().collective(connect), Checkpointing::Off, 2)
}

#[test]
fn ranks_that_do_not_reduce_drift_apart() {
    assert_findings(
        &check(|rank| Box::new(Summing(rank, |_, own| Ok(own)))),
        &[(Verdict::ReplicaDrift, ALL)],
    );
}

#[test]
fn a_sum_in_the_place_of_a_mean_is_wrong_although_adam_hides_it() {
    let report = check(|rank| {
        Box::new(Summing(rank, |rank, own| rank.sum(own.into_iter().map(|share| share * 2.0).collect())))
    });
    assert_findings(&report, &[(Verdict::WrongGradient, ALL)]);
}

#[test]
fn a_gradient_that_is_off_by_a_fifth_of_a_percent_is_wrong() {
    let report = check(|rank| {
        Box::new(Summing(rank, |rank, own| rank.sum(own.into_iter().map(|share| share * 1.002).collect())))
    });
    assert_findings(&report, &[(Verdict::WrongGradient, ALL)]);
}

#[test]
fn a_rank_that_stops_is_named() {
    let report = check(|rank| {
        Box::new(Summing(
            rank,
            |rank, own| if rank.rank() == 1 { Err(CollectiveError::Lost(1)) } else { rank.sum(own) },
        ))
    });
    assert_findings(&report, &[(Verdict::LostRank, &[])]);
    assert!(report.findings()[0].detail().contains("rank 1"));
}

#[test]
fn ranks_with_the_same_data_fail() {
    let toy = Toy {
        data: |request| Rng::new(0).normal(&[5, 4], 1.0, request.device()).into_ranked(),
        ..Toy::default()
    };
    assert_findings(&toy.check_with(Checker::new(), Checkpointing::Off, 2), &[(Verdict::SameData, &[])]);
}

#[test]
fn a_panic_on_one_rank_is_reported_and_not_its_echo() {
    let toy = Toy::computing(|net, x| {
        assert!(std::thread::current().name() != Some("rank 1"), "out of luck");
        net.forward(x)
    });
    let report = toy.check_with(Checker::new(), Checkpointing::Block, 2);
    assert_findings(&report, &[(Verdict::Panic, &[])]);
    assert_eq!(report.findings()[0].detail(), "out of luck");
    assert_findings(&Toy::built(|_| panic!("no model")).check(), &[(Verdict::Panic, &[])]);
}

//! Whether the ranks of a user's loop still hold one model.
//!
//! They compare hashes after fixed numbers of steps, since what else their monitors do may differ.

use burn::module::Module;
use gradzoo_ops::{devices, params, stats};
use gradzoo_training::{Collective, CollectiveError};
use gradzoo_verdicts::{Judge, Role};
use serde::{Deserialize, Serialize};

/// They compare after each step whose number is a power of two, or a multiple of this.
const EVERY: usize = 128;

pub(super) struct Replicas {
    /// Absent if there are none, and once it has failed.
    others: Option<Box<dyn Collective>>,
    steps: usize,
}

/// What one rank has.
#[derive(Serialize, Deserialize)]
struct Replica {
    steps: usize,
    is_last: bool,
    /// Hashes from the CPU and from a GPU cannot be compared.
    is_on_cpu: bool,
    hashes: Vec<(String, String)>,
}

impl Replicas {
    pub(super) fn new(others: Box<dyn Collective>) -> Self {
        Self { others: (others.size() > 1).then_some(others), steps: 0 }
    }

    /// It returns whether the judge has been told of a fault.
    pub(super) fn after_step<M: Module>(&mut self, model: &M, judge: &mut Judge) -> bool {
        self.steps += 1;
        let is_due = self.steps.is_power_of_two() || self.steps.is_multiple_of(EVERY);
        is_due && self.compare(model, judge, false)
    }

    /// The frozen weights count only the first time and the last. Running statistics may differ between ranks.
    pub(super) fn compare<M: Module>(&mut self, model: &M, judge: &mut Judge, is_last: bool) -> bool {
        let Some(others) = &mut self.others else { return false };
        let mut values = params::values(model);
        values.retain(|(name, _)| {
            let param = judge.scope().get(name).filter(|param| param.role != Role::Buffer);
            param.is_some_and(|param| param.is_expected || self.steps == 1 || is_last)
        });
        let own = Replica {
            steps: self.steps,
            is_last,
            is_on_cpu: values.iter().all(|(_, value)| devices::is_cpu(&value.device())),
            hashes: values
                .into_iter()
                .map(|(name, own)| (name, stats::fingerprint(&own).to_string()))
                .collect(),
        };
        match exchange(others.as_mut(), &own) {
            Ok(all) => show_differences(&all, judge),
            Err(error) => {
                (judge.run_facts().lost_rank, self.others) = (Some(error.to_string()), None);
                true
            }
        }
    }
}

fn exchange(others: &mut dyn Collective, own: &Replica) -> Result<Vec<Replica>, CollectiveError> {
    let unreadable = |error: serde_json::Error| CollectiveError::OutOfStep(error.to_string());
    let mut all = Vec::new();
    for (rank, bytes) in others.gather(serde_json::to_vec(own).map_err(unreadable)?)?.iter().enumerate() {
        let other: Replica = serde_json::from_slice(bytes).map_err(unreadable)?;
        if (other.steps, other.is_last) != (own.steps, own.is_last) {
            let own_rank = others.rank();
            return Err(CollectiveError::OutOfStep(format!(
                "ranks {own_rank} and {rank} take different numbers of steps"
            )));
        }
        if !other.hashes.iter().map(|(name, _)| name).eq(own.hashes.iter().map(|(name, _)| name)) {
            return Err(CollectiveError::OutOfStep(format!("rank {rank} watches other parameters")));
        }
        all.push(other);
    }
    Ok(all)
}

fn show_differences(all: &[Replica], judge: &mut Judge) -> bool {
    let mut differs = false;
    for (rank, other) in all.iter().enumerate() {
        if other.is_on_cpu != all[0].is_on_cpu {
            judge.leave_unchecked("the ranks on another kind of device than rank 0");
            continue;
        }
        for ((name, _), _) in other.hashes.iter().zip(&all[0].hashes).filter(|(own, first)| own != first) {
            judge.learn(name, |facts| facts.differs_on_rank = facts.differs_on_rank.or(Some(rank)));
            differs = true;
        }
    }
    differs
}

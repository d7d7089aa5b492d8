//! How the processes of a cell keep in step.
//!
//! The first one leads: it computes the reference, judges, and announces what all ranks do next. The others follow.
//! All of it is rounds in which each process says one thing and hears everyone, so whichever stops, and whenever, the
//! rest hear why in the next round.

use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use gradzoo_training::{Collective, CollectiveError, TrainError};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{Checker, Stop};
use crate::{Cell, CellReport, Finding, Verdict};

pub(super) struct Link {
    rank: usize,
    state: Mutex<State>,
}

struct State {
    ranks: Box<dyn Collective>,
    /// The leader's last word, once it has been heard.
    ending: Option<Result<CellReport, String>>,
    last_round: Instant,
    /// Once a round has failed, no other is tried.
    failure: Option<CollectiveError>,
}

#[derive(Serialize, Deserialize)]
enum Message {
    /// As JSON.
    Says(String),
    Skips(String),
    GivesUp(String),
    Finds(Finding),
    Fails(String),
    /// Only from the leader.
    Ends(Box<Result<CellReport, String>>),
}

impl Message {
    fn of(stop: &Stop) -> Self {
        match stop {
            Stop::Skip(reason) => Self::Skips(reason.clone()),
            Stop::GiveUp(reason) => Self::GivesUp(reason.clone()),
            Stop::Fail(finding) => Self::Finds(finding.clone()),
            Stop::Error(error) => Self::Fails(error.to_string()),
        }
    }
}

impl Link {
    /// Connects the processes, if the ranks are processes, and makes sure that they have come for the same.
    pub(super) fn open(checker: &Checker, cell: &Cell) -> Result<Option<Self>, TrainError> {
        let Some(processes) = checker.transport.processes() else {
            return Ok(None);
        };
        let (_, mut ranks) = checker.transport.connect(processes, &checker.devices)?.swap_remove(0);
        let purposes = ranks.gather(format!("{cell} with seed {}", checker.seed).into_bytes())?;
        if let Some(other) = purposes.iter().position(|purpose| *purpose != purposes[0]) {
            let [first, second] = [0, other].map(|rank| String::from_utf8_lossy(&purposes[rank]));
            return Err(CollectiveError::OutOfStep(format!(
                "rank 0 checks {first}, and rank {other} {second}"
            ))
            .into());
        }
        Ok(Some(Self {
            rank: ranks.rank(),
            state: Mutex::new(State { ranks, ending: None, last_round: Instant::now(), failure: None }),
        }))
    }

    pub(super) fn leads(&self) -> bool {
        self.rank == 0
    }

    /// Tells the others now and then that the leader is still at work on its own, so that they do not time out.
    ///
    /// If one of them has stopped, the next round says so again.
    pub(super) fn keep_waiting(&self) {
        let silence = self.state.lock().unwrap_or_else(PoisonError::into_inner).last_round.elapsed();
        if self.leads() && silence > Duration::from_millis(250) {
            self.round(&Message::Says(json(&None::<()>))).ok();
        }
    }

    /// What every process has to say, in their order, or why one of them has stopped.
    pub(super) fn pool<T: Serialize + DeserializeOwned>(&self, own: Result<T, Stop>) -> Result<Vec<T>, Stop> {
        let said = own.as_ref().map_or_else(Message::of, |own| Message::Says(json(own)));
        let messages = self.round(&said).map_err(|error| Stop::Error(error.into()))?;
        let mut own = Some(own);
        let heard = messages.into_iter().enumerate().map(|(rank, message)| {
            own.take_if(|_| rank == self.rank).unwrap_or_else(|| match message {
                Message::Says(text) => {
                    parse(text.as_bytes(), rank).map_err(|error| Stop::Error(error.into()))
                }
                Message::Skips(reason) => Err(Stop::Skip(format!("on rank {rank}: {reason}"))),
                Message::GivesUp(reason) => Err(Stop::GiveUp(format!("on rank {rank}: {reason}"))),
                Message::Finds(finding) => Err(Stop::Fail(finding)),
                Message::Fails(error) => Err(Stop::Error(CollectiveError::Failed(rank, error).into())),
                Message::Ends(_) => {
                    Err(Stop::Fail(Finding::of_cell(Verdict::LostRank, "rank 0 has ended the cell")))
                }
            })
        });
        Stop::first_cause(heard.collect())
    }

    /// Gives every process the leader's `report` of its `outcome`.
    pub(super) fn conclude(
        self,
        outcome: Result<CellReport, Stop>,
        report: impl FnOnce(Result<CellReport, Stop>) -> Result<CellReport, TrainError>,
    ) -> Result<CellReport, TrainError> {
        if self.leads() {
            let report = report(outcome);
            let heard =
                self.round(&Message::Ends(Box::new(report.as_ref().cloned().map_err(ToString::to_string))));
            return report.and_then(|report| Ok(heard.map(|_| report)?));
        }
        let stopped =
            outcome.as_ref().map_or_else(Message::of, |_| Message::Skips("nothing trains".to_owned()));
        loop {
            if let Some(ending) = self.state.lock().unwrap_or_else(PoisonError::into_inner).ending.take() {
                return ending.map_err(|error| CollectiveError::Failed(0, error).into());
            }
            self.round(&stopped)?;
        }
    }

    fn round(&self, own: &Message) -> Result<Vec<Message>, CollectiveError> {
        let mut state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(failure) = &state.failure {
            return Err(failure.clone());
        }
        let heard = state.ranks.gather(json(own).into_bytes());
        (state.last_round, state.failure) = (Instant::now(), heard.as_ref().err().cloned());
        let heard = heard?;
        let messages: Vec<_> =
            (0..).zip(heard).map(|(rank, bytes)| parse(&bytes, rank)).collect::<Result<_, _>>()?;
        if let Some(Message::Ends(ending)) = messages.first() {
            state.ending = Some((**ending).clone());
        }
        Ok(messages)
    }
}

fn json(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("every map in a message has texts for keys")
}

fn parse<T: DeserializeOwned>(bytes: &[u8], rank: usize) -> Result<T, CollectiveError> {
    serde_json::from_slice(bytes).map_err(|error| {
        CollectiveError::OutOfStep(format!("rank {rank} sent something unexpected: {error}"))
    })
}

/// An f64 that travels as its bits, since JSON has no NaN and its decimals are not read back exactly.
pub(super) mod bits {
    use serde::{Deserialize, Deserializer, Serializer};

    pub(in crate::gate) fn serialize<S: Serializer>(value: &f64, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_u64(value.to_bits())
    }

    pub(in crate::gate) fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<f64, D::Error> {
        u64::deserialize(deserializer).map(f64::from_bits)
    }
}

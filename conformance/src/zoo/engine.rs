//! What a suite's cells run on, and with which numbers.

use gradzoo_ops::{Precision, devices};
use gradzoo_training::Transport;

use super::ZooError;
use crate::Checker;

/// Far more threads than any machine has cards.
const MOST_RANKS: usize = 64;

#[derive(Clone, Debug, Default)]
pub(super) struct Engine {
    pub(super) devices: Option<String>,
    pub(super) transport: Option<Transport>,
    pub(super) ranks: Option<usize>,
    pub(super) precisions: Vec<Precision>,
    pub(super) dtype: Option<Precision>,
    pub(super) learning_rate: Option<f64>,
}

impl Engine {
    /// A checker whose devices are open.
    pub(super) fn checker(&self, seed: u64) -> Result<Checker, ZooError> {
        if let Some(ranks) = self.ranks {
            match self.processes() {
                Some(processes) if processes != ranks => {
                    return Err(ZooError::option(
                        "ranks",
                        format!("the {processes} processes of the MPI job"),
                        ranks,
                    ));
                }
                None if !(1..=MOST_RANKS).contains(&ranks) => {
                    return Err(ZooError::option("ranks", format!("1 to {MOST_RANKS}"), ranks));
                }
                _ => {}
            }
        }
        if let Some(rate) = self.learning_rate.filter(|rate| !(rate.is_finite() && *rate >= 0.0)) {
            return Err(ZooError::option("learning-rate", "a finite number, zero or more", rate));
        }
        let devices = self.devices.as_deref().map_or_else(devices::from_env, devices::open_all)?;
        if self.transport.as_ref().is_some_and(|transport| transport.name() == "nccl") {
            devices::check_nccl(&devices)?;
        }
        let checker = Checker::new().seed(seed).devices(devices);
        let checker = self.transport.iter().cloned().fold(checker, Checker::transport);
        let checker = self.learning_rate.into_iter().fold(checker, Checker::learning_rate);
        let checker =
            self.dtype.into_iter().fold(checker, |checker, dtype| checker.dtype(dtype.dtype().into()));
        Ok(checker.on_devices()?)
    }

    pub(super) fn processes(&self) -> Option<usize> {
        self.transport.as_ref().and_then(Transport::processes)
    }

    /// The options that give it, as far as a cell's id does not.
    pub(super) fn options(&self) -> String {
        let is_nccl = self.transport.as_ref().is_some_and(|transport| transport.name() == "nccl");
        let options = [
            self.devices
                .as_ref()
                .map(|names| format!(" --device {}", names.replace(char::is_whitespace, ""))),
            is_nccl.then(|| " --transport nccl".to_owned()),
            self.ranks.map(|ranks| format!(" --ranks {ranks}")),
            self.dtype.map(|dtype| format!(" --dtype {dtype}")),
            self.learning_rate.map(|rate| format!(" --learning-rate {rate:e}")),
        ];
        options.into_iter().flatten().collect()
    }
}

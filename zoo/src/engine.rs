//! What a suite's cells run on, and with which numbers.

use gradzoo_conformance::Checker;
use gradzoo_ops::{Precision, devices};
use gradzoo_training::Transport;

use crate::ZooError;

/// Far more threads than any machine has cards.
const MOST_RANKS: usize = 64;

#[derive(Clone, Debug, Default)]
pub(crate) struct Engine {
    pub(crate) devices: Option<String>,
    pub(crate) transport: Option<Transport>,
    pub(crate) ranks: Option<usize>,
    pub(crate) precisions: Vec<Precision>,
    pub(crate) dtype: Option<Precision>,
    pub(crate) learning_rate: Option<f64>,
}

impl Engine {
    /// A checker whose devices are open.
    pub(crate) fn checker(&self, seed: u64) -> Result<Checker, ZooError> {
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
        if devices.len() > MOST_RANKS {
            return Err(ZooError::option("device", format!("at most {MOST_RANKS} devices"), devices.len()));
        }
        if self.transport.as_ref().is_some_and(|transport| transport.name() == "nccl") {
            devices::check_nccl(&devices)?;
        }
        let mut checker = Checker::new().seed(seed).devices(devices);
        if let Some(transport) = &self.transport {
            checker = checker.transport(transport.clone());
        }
        if let Some(rate) = self.learning_rate {
            checker = checker.learning_rate(rate);
        }
        if let Some(dtype) = self.dtype {
            checker = checker.dtype(dtype.dtype().into());
        }
        Ok(checker.on_devices()?)
    }

    pub(crate) fn processes(&self) -> Option<usize> {
        self.transport.as_ref().and_then(Transport::processes)
    }

    /// The options that give it, as far as a cell's id does not.
    pub(crate) fn options(&self) -> String {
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

//! The options that say how ranks reach each other.

use std::time::Duration;

use clap::{Args, ValueEnum};
use gradzoo_conformance::{TrainError, Transport};

#[derive(Args)]
pub(crate) struct Link {
    /// How the ranks reach each other [default: mpi under mpirun, and otherwise threads]
    #[arg(long, value_name = "NAME")]
    transport: Option<Engine>,
    /// How long a rank waits for another
    #[arg(long, value_name = "SECONDS", default_value_t = Transport::TIMEOUT.as_secs(), value_parser = clap::value_parser!(u64).range(1..=1_000_000))]
    timeout: u64,
}

impl Link {
    pub(crate) fn transport(&self) -> Result<Transport, TrainError> {
        let timeout = Duration::from_secs(self.timeout);
        match self.transport {
            None => Transport::from_env(timeout),
            Some(Engine::Threads) => Ok(Transport::threads(timeout)),
            Some(Engine::Mpi) => Transport::mpi(timeout),
            Some(Engine::Nccl) => Ok(Transport::nccl(timeout)),
        }
    }
}

#[derive(Clone, Copy, ValueEnum)]
enum Engine {
    Threads,
    Mpi,
    Nccl,
}

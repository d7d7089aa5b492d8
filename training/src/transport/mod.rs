//! The engines behind [`Collective`].

mod buckets;
mod launcher;
#[cfg(feature = "mpi")]
mod mpi;
mod nccl;
mod place;
mod threads;

use std::time::Duration;

use burn::tensor::Device;
use gradzoo_ops::devices;

use launcher::Launcher;
use nccl::NcclRank;
use place::Place;
pub use threads::ThreadRank;

use crate::error::require;
use crate::{Collective, TrainError};

/// A rank's device, and its line to the others.
pub type Connection = (Device, Box<dyn Collective>);

/// How ranks reach each other: as threads, through NCCL or through MPI.
///
/// The same program serves all three, since it runs whichever ranks [`connect`](Self::connect) gives it.
///
/// ```
/// use gradzoo_training::Transport;
///
/// let transport = Transport::from_env(Transport::TIMEOUT)?;
/// let size = transport.processes().unwrap_or(2);
/// let ranks = transport.connect(size, &gradzoo_ops::devices::from_env()?)?;
/// std::thread::scope(|scope| {
///     for (_device, mut rank) in ranks {
///         // `Trainer::distributed` takes the device and the rank.
///         scope.spawn(move || assert_eq!(rank.gather(vec![7]).unwrap(), vec![vec![7]; size]));
///     }
/// });
/// # Ok::<(), gradzoo_training::TrainError>(())
/// ```
#[derive(Clone, Debug)]
pub struct Transport {
    engine: Engine,
    timeout: Duration,
}

#[derive(Clone, Debug)]
enum Engine {
    Threads,
    Nccl,
    #[cfg(feature = "mpi")]
    Mpi(std::sync::Arc<mpi::Job>),
}

impl Transport {
    /// The usual time for which one call waits for a rank that is still alive.
    pub const TIMEOUT: Duration = threads::TIMEOUT;

    /// Ranks as threads of this process, on any devices.
    pub fn threads(timeout: Duration) -> Self {
        Self { engine: Engine::Threads, timeout }
    }

    /// Ranks as threads of this process, with a CUDA device each, whose gradients NCCL adds up.
    pub fn nccl(timeout: Duration) -> Self {
        Self { engine: Engine::Nccl, timeout }
    }

    /// Ranks as the processes of an MPI job. It needs the cargo feature `mpi`, and waits for the others.
    ///
    /// MPI starts once in a process, so keep this or a clone until the end. Dropping the last one waits for the other
    /// processes to drop theirs. After a timeout every call fails, and the process should exit.
    ///
    /// It refuses a job in which MPI connects another number of processes than the launcher has started.
    #[cfg(feature = "mpi")]
    pub fn mpi(timeout: Duration) -> Result<Self, TrainError> {
        // First, since MPI sets such variables itself.
        let launcher = Launcher::from_env();
        let job = mpi::Job::join(timeout)?;
        if let Some(launcher) = launcher {
            launcher.check(job.place.size)?;
        }
        Ok(Self { engine: Engine::Mpi(job), timeout })
    }

    /// Ranks as the processes of an MPI job. This build refuses that, since it lacks the cargo feature `mpi`.
    #[cfg(not(feature = "mpi"))]
    pub fn mpi(_timeout: Duration) -> Result<Self, TrainError> {
        Err(match Launcher::from_env().filter(|launcher| launcher.has_others()) {
            Some(launcher) => launcher.refusal(),
            None => TrainError::setting("MPI", "a build with the cargo feature `mpi`", "one without"),
        })
    }

    /// [MPI](Self::mpi) if `mpirun`, `srun` or the like started this as one of several processes, and otherwise threads.
    pub fn from_env(timeout: Duration) -> Result<Self, TrainError> {
        if Launcher::from_env().is_some_and(Launcher::has_others) {
            Self::mpi(timeout)
        } else {
            Ok(Self::threads(timeout))
        }
    }

    /// What a user should know about how a launcher has started this process, such as that it is bound to one core.
    pub fn notes(&self) -> Vec<String> {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        Launcher::from_env()
            .map(|launcher| launcher.notes(cores, self.processes().is_some()))
            .unwrap_or_default()
    }

    /// `threads`, `nccl` or `mpi`.
    pub fn name(&self) -> &'static str {
        match self.engine {
            Engine::Threads => "threads",
            Engine::Nccl => "nccl",
            #[cfg(feature = "mpi")]
            Engine::Mpi(_) => "mpi",
        }
    }

    /// How long one call waits for a rank that is still alive.
    pub fn timeout(&self) -> Duration {
        self.timeout
    }

    /// The number of processes, if the ranks are processes.
    pub fn processes(&self) -> Option<usize> {
        self.place().map(|place| place.size)
    }

    /// This process's number, from 0.
    pub fn process(&self) -> usize {
        self.place().map_or(0, |place| place.rank)
    }

    /// Those of a machine's `devices` that this process uses. Several processes take one each, in turn.
    pub fn share<'a>(&self, devices: &'a [Device]) -> &'a [Device] {
        let own = self.place().and_then(|place| place.rank_on_host.checked_rem(devices.len()));
        own.map_or(devices, |own| &devices[own..=own])
    }

    /// Connects `size` ranks, and returns those that live in this process, each with one of the `devices`.
    ///
    /// Processes must all call it, equally often and in the same order.
    pub fn connect(&self, size: usize, devices: &[Device]) -> Result<Vec<Connection>, TrainError> {
        require(size > 0, "the number of ranks", "at least 1", size)?;
        require(!devices.is_empty(), "the ranks' devices", "at least one", 0)?;
        let devices = Vec::from_iter(self.share(devices).iter().cycle().take(size).cloned());
        let threads = || ThreadRank::group(size).into_iter().map(|rank| rank.timeout(self.timeout));
        let ranks: Vec<Box<dyn Collective>> = match &self.engine {
            Engine::Threads => threads().map(|rank| Box::new(rank) as _).collect(),
            Engine::Nccl => {
                devices::check_nccl(&devices)?;
                threads().map(|rank| Box::new(NcclRank::new(rank, &devices)) as _).collect()
            }
            #[cfg(feature = "mpi")]
            Engine::Mpi(job) => {
                require(size == job.place.size, "the number of ranks", "that of MPI's processes", size)?;
                vec![Box::new(mpi::MpiRank::new(job.clone(), self.timeout))]
            }
        };
        Ok(devices.into_iter().zip(ranks).collect())
    }

    fn place(&self) -> Option<Place> {
        match &self.engine {
            #[cfg(feature = "mpi")]
            Engine::Mpi(job) => Some(job.place),
            _ => None,
        }
    }
}

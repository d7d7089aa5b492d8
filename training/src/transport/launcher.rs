//! What a launcher such as `mpirun` or `srun` says about the job that it has started.

use crate::TrainError;

/// The variables in which launchers give the number of processes: Open MPI's, MPICH's, MVAPICH's and `srun`'s.
const SIZES: [&str; 4] = ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS"];
/// Those that count only beside another. A batch script has `SLURM_NTASKS` too, and is one process.
const SIZES_WITH: [(&str, &str); 3] =
    [("SLURM_NTASKS", "SLURM_STEP_ID"), ("SLURM_NTASKS", "PMIX_RANK"), ("WORLD_SIZE", "LOCAL_RANK")];

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Launcher {
    /// What has given it away.
    variable: &'static str,
    /// PMIx tells that only to MPI.
    size: Option<usize>,
}

impl Launcher {
    /// The one that started this process, if any did.
    pub(super) fn from_env() -> Option<Self> {
        Self::find(|name| std::env::var(name).ok())
    }

    fn find(value: impl Fn(&str) -> Option<String>) -> Option<Self> {
        let paired = SIZES_WITH.into_iter().filter(|(_, other)| value(other).is_some()).map(|(size, _)| size);
        let with_size = |variable| Some(Self { variable, size: Some(value(variable)?.trim().parse().ok()?) });
        let sized = SIZES.into_iter().chain(paired).find_map(with_size);
        sized.or_else(|| value("PMIX_RANK").map(|_| Self { variable: "PMIX_RANK", size: None }))
    }

    /// Whether it may have started other processes too.
    pub(super) fn has_others(self) -> bool {
        self.size.is_none_or(|size| size > 1)
    }

    /// Refuses a job in which MPI has connected another number of `processes` than were started.
    #[cfg(any(feature = "mpi", test))]
    pub(super) fn check(self, processes: usize) -> Result<(), TrainError> {
        match self.size {
            Some(size) if size != processes => Err(TrainError::setting(
                "MPI",
                "as many processes as the launcher started; use this MPI's own `mpirun`, or `srun --mpi=pmix`",
                format!("{processes}, where {} is {size}", self.variable),
            )),
            _ => Ok(()),
        }
    }

    /// For a build that cannot join the others.
    #[cfg(not(feature = "mpi"))]
    pub(super) fn refusal(self) -> TrainError {
        TrainError::setting(
            "MPI",
            "a build with the cargo feature `mpi`",
            format!("one without, though {} says that this is one of several processes", self.variable),
        )
    }

    /// What to tell the user at the start, if this process may use these `cores` and has `joined` the others or not.
    pub(super) fn notes(self, cores: usize, has_joined: bool) -> Vec<String> {
        let mut notes = Vec::new();
        if self.has_others() && !has_joined {
            notes.push(format!(
                "this process works alone, though {} says that it is one of several",
                self.variable
            ));
        }
        // One core may have two hardware threads.
        notes.push(if cores <= 2 {
            format!(
                "the launcher lets this process use {cores} of the machine's CPUs; for more cores, give `mpirun` \
                 `--map-by slot:PE=N` or `--bind-to none`, or `srun` `--cpus-per-task N`"
            )
        } else {
            format!("the launcher lets this process use {cores} of the machine's CPUs")
        });
        notes
    }
}

#[cfg(test)]
mod tests {
    use super::Launcher;

    fn launcher(variables: &[(&str, &str)]) -> Option<Launcher> {
        Launcher::find(|name| {
            variables.iter().find(|(own, _)| *own == name).map(|(_, value)| value.to_string())
        })
    }

    #[test]
    fn a_launcher_is_told_from_a_batch_script() {
        let has_others = |variables| launcher(variables).map(Launcher::has_others);
        assert_eq!(has_others(&[("SLURM_NTASKS", "4"), ("SLURM_PROCID", "0")]), None);
        assert_eq!(has_others(&[("SLURM_NTASKS", "4"), ("PMIX_RANK", "0")]), Some(true));
        assert_eq!(has_others(&[("SLURM_NTASKS", "4"), ("SLURM_STEP_NUM_TASKS", "1")]), Some(false));
        assert_eq!(has_others(&[("PMIX_RANK", "1")]), Some(true));
        assert_eq!(has_others(&[("PMIX_RANK", "0"), ("OMPI_COMM_WORLD_SIZE", "1")]), Some(false));
        assert_eq!(has_others(&[("WORLD_SIZE", "2"), ("LOCAL_RANK", "0")]), Some(true));
    }

    #[test]
    fn another_size_than_mpis_is_refused() {
        let launcher = launcher(&[("PMI_SIZE", "2")]).unwrap();
        assert!(launcher.check(2).is_ok());
        assert!(launcher.check(1).unwrap_err().to_string().contains("found 1, where PMI_SIZE is 2"));
    }

    #[test]
    fn a_process_that_is_bound_or_alone_is_told_so() {
        let launcher = launcher(&[("OMPI_COMM_WORLD_SIZE", "2")]).unwrap();
        assert!(launcher.notes(1, true).concat().contains("--bind-to none"));
        assert!(!launcher.notes(16, true).concat().contains("--bind-to none"));
        assert!(launcher.notes(16, false)[0].contains("works alone"));
    }
}

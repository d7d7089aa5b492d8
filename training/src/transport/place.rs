//! A process among those of its job.

/// Where a process is in its job.
#[derive(Clone, Copy, Debug)]
pub(super) struct Place {
    pub(super) rank: usize,
    pub(super) size: usize,
    pub(super) rank_on_host: usize,
}

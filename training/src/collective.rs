//! How ranks talk to each other.

use std::time::Duration;

use gradzoo_ops::AnyTensor;

/// One rank's connection to the others. Every rank makes the same calls in the same order.
///
/// Tensors are without autodiff. A call never waits for ever, and dropping the connection ends the other
/// ranks' calls with [`CollectiveError::Lost`].
pub trait Collective: Send {
    /// This rank's number, from 0.
    fn rank(&self) -> usize;

    /// The number of ranks.
    fn size(&self) -> usize;

    /// Every rank's `bytes`, in the order of the ranks.
    fn gather(&mut self, bytes: Vec<u8>) -> Result<Vec<Vec<u8>>, CollectiveError>;

    /// Rank 0's `tensors`, each on the device of the one that this rank passed.
    fn broadcast(&mut self, tensors: Vec<AnyTensor>) -> Result<Vec<AnyTensor>, CollectiveError>;

    /// The sums of all ranks' `tensors`, added in a fixed order so that every rank gets the same bits.
    fn sum(&mut self, tensors: Vec<AnyTensor>) -> Result<Vec<AnyTensor>, CollectiveError>;
}

/// Why the ranks could not finish a call together.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum CollectiveError {
    /// This rank panicked, failed or finished while others still needed it.
    #[error("rank {0} stopped while the others were waiting for it")]
    Lost(usize),
    /// This rank did not arrive within this time.
    #[error("rank {0} did not answer within {1:?}")]
    Timeout(usize, Duration),
    /// The ranks are not making the same call.
    #[error("the ranks are out of step: {0}")]
    OutOfStep(String),
    /// This rank, in another process, ended with this error.
    #[error("on rank {0}: {1}")]
    Failed(usize, String),
    /// Two ranks share this GPU, and one could overwrite what the other has yet to read.
    #[error(
        "ranks that share {0}: expected one stream on it, found several; \
         take the program's first device from `devices::open`, or set `streaming.max_streams = 1` in cubecl.toml"
    )]
    SeveralStreams(String),
}

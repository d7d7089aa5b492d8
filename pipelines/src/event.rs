//! What a fine-tune or a download tells its caller.

use std::path::Path;

use gradzoo_conformance::Report;

/// What a run has to tell while it goes.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the fields are what their names say")]
pub enum Event<'a> {
    /// Something that the user should know.
    Note(&'a str),
    /// A file of the model is being downloaded. The counts are of bytes.
    #[non_exhaustive]
    Downloading { file: &'a str, done: u64, of: u64 },
    /// The data is being read.
    #[non_exhaustive]
    Reading { done: usize, of: usize },
    /// The class pictures of prior preservation are being drawn.
    #[non_exhaustive]
    Drawing { done: usize, of: usize },
    /// The loss on the fixed samples has been taken, after this many steps.
    #[non_exhaustive]
    Validated { done: u64, loss: f64 },
    /// A step has been taken.
    #[non_exhaustive]
    Step { done: u64, of: u64, loss: f64, learning_rate: f64 },
    /// The monitor has found nothing wrong.
    Checked(&'a Report),
    /// A checkpoint has been written.
    Saved(&'a Path),
}

/// How a run ended.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Ending {
    /// It took all of its steps, and the result is in the output folder.
    Finished,
    /// It was interrupted after this step, and can be resumed.
    Interrupted(u64),
    /// The monitor stopped it, with this report, after a checkpoint and without a result. Only the first process of several has one.
    NotTraining(Option<Report>),
}

//! What a command writes, and how it ends.

use std::error::Error;
use std::fmt::Display;
use std::io::{ErrorKind, Write};
use std::time::Duration;

use gradzoo_ops::printable;
use indicatif::{ProgressBar, ProgressFinish};

/// Whether all was well, or why the command could not say.
pub(crate) type Outcome = Result<bool, Box<dyn Error>>;

/// Writes a line to stderr in one piece, so that those of an MPI job's processes do not mix.
///
/// A log that cannot be written, as on a full disk, does not end the run.
pub(crate) fn say(line: impl Display) {
    let text: String = line.to_string().split('\n').map(|line| printable(line) + "\n").collect();
    std::io::stderr().write_all(text.as_bytes()).ok();
}

/// CubeCL reports a failed transfer or kernel only to the log. `RUST_LOG` chooses another level than warnings.
#[cfg(any(feature = "cuda", feature = "vulkan"))]
pub(crate) fn show_the_log() {
    env_logger::Builder::from_env(env_logger::Env::default().default_filter_or("warn"))
        .format(|_, record| {
            say(format_args!(
                "{} from {}: {}",
                record.level().as_str().to_lowercase(),
                record.target(),
                record.args()
            ));
            Ok(())
        })
        .init();
}

/// It draws on stderr, and only if that is a terminal.
pub(crate) fn spinner(message: &'static str) -> ProgressBar {
    let bar = ProgressBar::new_spinner().with_message(message).with_finish(ProgressFinish::AndClear);
    bar.enable_steady_tick(Duration::from_millis(200));
    bar
}

pub(crate) fn print_report(report: impl Display, verbose: bool) -> std::io::Result<()> {
    if verbose { print(format_args!("{report:#}")) } else { print(report) }
}

/// A reader that has seen enough, such as `head`, does not change the exit status.
pub(crate) fn print(text: impl Display) -> std::io::Result<()> {
    match write!(std::io::stdout().lock(), "{text}") {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        other => other,
    }
}

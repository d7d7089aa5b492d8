//! Ends a cell that hangs.
//!
//! A stuck thread borrows the subject and may hold Burn's global locks. So the cell cannot be left behind, and no
//! other could run after it: all that remains is to say so and to end the process.

use std::io::Write;
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::time::Duration;

use gradzoo_verdicts::{CellReport, Finding, Report, Verdict};

use crate::Cell;

/// Lets the ranks' own timeout come first, after which a rank that was only slow ends in an ordinary finding.
const GRACE: Duration = Duration::from_secs(10);

pub(super) struct Watchdog(Sender<()>);

impl Watchdog {
    /// Runs `work`, which must show a [sign of life](Self::beat) within each `timeout`.
    pub(super) fn guard<T>(cell: &Cell, timeout: Duration, work: impl FnOnce(&Self) -> T) -> T {
        let (sender, beats) = channel();
        std::thread::scope(|scope| {
            scope.spawn(move || {
                loop {
                    match beats.recv_timeout(timeout.saturating_add(GRACE)) {
                        Ok(()) => {}
                        Err(RecvTimeoutError::Disconnected) => return,
                        Err(RecvTimeoutError::Timeout) => end_process(cell, timeout),
                    }
                }
            });
            let watchdog = Self(sender);
            work(&watchdog)
        })
    }

    pub(super) fn beat(&self) {
        self.0.send(()).ok();
    }
}

fn end_process(cell: &Cell, timeout: Duration) -> ! {
    let detail = format!("a pass did not end within the timeout of {timeout:?}, so the process ends here");
    let report = Report::new(vec![CellReport::stopped(cell, Finding::of_cell(Verdict::LostRank, detail))]);
    // Not `eprint!`, whose text a test harness would hold back for good.
    std::io::stderr().write_all(report.to_string().as_bytes()).ok();
    std::process::exit(1)
}

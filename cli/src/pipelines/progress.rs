//! A run's progress on stderr: a bar in a terminal, and otherwise a line every few seconds.

use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use gradzoo_pipelines::Event;
use indicatif::{HumanBytes, HumanDuration, ProgressBar, ProgressStyle};

use crate::terminal::{say, spinner};

const LINE_EVERY: Duration = Duration::from_secs(10);

pub(super) struct Progress {
    bar: ProgressBar,
    /// When the last line was written, from the first step until the last.
    last_line: Mutex<Option<Instant>>,
}

impl Progress {
    pub(super) fn new() -> Self {
        Self { bar: spinner("loading"), last_line: Mutex::new(None) }
    }

    pub(super) fn show(&self, event: Event<'_>) {
        match event {
            Event::Note(note) => self.say(&format!("note: {}", gradzoo_ops::printable(note))),
            Event::Downloading { file, done, of, .. } => self.download(file, done, of),
            Event::Reading { done, of, .. } => {
                self.bar.set_message(format!("reading the data, {done} of {of}"))
            }
            Event::Step { done, of, loss, learning_rate, .. } => {
                self.step(done, of, &format!("  loss {loss:.4}  rate {learning_rate:.1e}"))
            }
            Event::Drawing { done, of, .. } => {
                self.bar.set_message(format!("drawing class pictures, {done} of {of}"))
            }
            Event::Validated { done, loss, .. } => {
                self.say(&format!("validation loss {loss:.4} after {done} steps"))
            }
            Event::Saved(folder) => self.say(&format!("saved {}", folder.display())),
            Event::Checked(report) => report.cells().iter().for_each(|cell| {
                self.say(&format!(
                    "monitor: {} of {} trainable tensors have moved by their own gradient",
                    cell.updated(),
                    cell.trainable()
                ));
                report.left_out().iter().for_each(|line| self.say(&format!("  {line}")));
                report.unchecked().iter().for_each(|what| self.say(&format!("  not checked: {what}")));
            }),
            _ => {}
        }
    }

    fn download(&self, file: &str, done: u64, of: u64) {
        const WIDTH: u64 = 24;
        let filled = (WIDTH * done).checked_div(of).unwrap_or(WIDTH).min(WIDTH) as usize;
        let (bar, file) = ("=".repeat(filled), gradzoo_ops::printable(file));
        self.bar.set_message(format!("[{bar:24}] {} of {}  {file}", HumanBytes(done), HumanBytes(of)));
        if done == of && self.bar.is_hidden() {
            self.say(&format!("downloaded {file}, {}", HumanBytes(of)));
        }
    }

    pub(super) fn step(&self, done: u64, of: u64, figures: &str) {
        let mut last_line = self.last_line.lock().unwrap_or_else(PoisonError::into_inner);
        let (is_first, is_last) = (last_line.is_none(), done == of);
        self.bar.set_position(done);
        // This also brings the estimate of the time left up to date.
        self.bar.set_length(of);
        let mut text = format!("step {done}/{of}{figures}");
        if is_first {
            let style = ProgressStyle::with_template("{spinner} [{bar:24}] {wide_msg}")
                .expect("the template is valid");
            self.bar.set_style(style.progress_chars("=> "));
            self.bar.reset_eta();
        } else if !is_last && !self.bar.eta().is_zero() {
            text += &format!("  {} left", HumanDuration(self.bar.eta()));
        }
        if is_last || last_line.is_none_or(|time| time.elapsed() > LINE_EVERY) {
            *last_line = (!is_last).then(Instant::now);
            if self.bar.is_hidden() {
                self.say(&text);
            }
        }
        self.bar.set_message(text);
    }

    pub(super) fn say(&self, line: &str) {
        self.aside(|| say(line));
    }

    /// Runs `write` while the bar is out of the way.
    pub(super) fn aside<T>(&self, write: impl FnOnce() -> T) -> T {
        self.bar.suspend(write)
    }
}

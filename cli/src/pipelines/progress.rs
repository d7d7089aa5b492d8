//! A run's progress on stderr: a bar in a terminal, and otherwise a line every few seconds.

use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use gradzoo_pipelines::Event;
use indicatif::{HumanDuration, ProgressBar, ProgressStyle};

const LINE_EVERY: Duration = Duration::from_secs(10);

pub(super) struct Progress {
    bar: ProgressBar,
    state: Mutex<State>,
}

struct State {
    /// The first step that was seen, and when it ended.
    first: Option<(u64, Instant)>,
    last_line: Instant,
}

impl Progress {
    pub(super) fn new() -> Self {
        Self {
            bar: crate::spinner("loading"),
            state: Mutex::new(State { first: None, last_line: Instant::now() }),
        }
    }

    pub(super) fn show(&self, event: Event<'_>) {
        match event {
            Event::Note(note) => self.say(&format!("note: {note}")),
            Event::Reading { done, of, .. } => {
                self.bar.set_message(format!("reading the data, {done} of {of}"))
            }
            Event::Step { done, of, loss, learning_rate, .. } => {
                self.step(done, of, &format!("  loss {loss:.4}  rate {learning_rate:.1e}"))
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

    pub(super) fn step(&self, done: u64, of: u64, figures: &str) {
        let mut state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        let (first, start) = *state.first.get_or_insert((done, Instant::now()));
        let left =
            (done > first).then(|| start.elapsed().mul_f64((of - done) as f64 / (done - first) as f64));
        let left = left
            .filter(|_| done < of)
            .map(|left| format!("  {} left", HumanDuration(left)))
            .unwrap_or_default();
        let text = format!("step {done}/{of}{figures}{left}");
        if self.bar.is_hidden() && (done == first || done == of || state.last_line.elapsed() > LINE_EVERY) {
            state.last_line = Instant::now();
            self.say(&text);
        }
        if let Some(style) =
            ProgressStyle::with_template("{spinner} [{bar:24}] {wide_msg}").ok().filter(|_| done == first)
        {
            self.bar.set_style(style.progress_chars("=> "));
            self.bar.set_length(of);
        }
        self.bar.set_position(done);
        self.bar.set_message(text);
        state.first.take_if(|_| done == of);
    }

    pub(super) fn say(&self, line: &str) {
        self.bar.suspend(|| crate::say(line));
    }
}

//! An audit as text for a terminal.

use std::fmt;

use super::amounts;
use super::report::Audit;
use super::state::State;
use crate::line_of_text;

/// Of each list, unless the text is verbose.
const MAX_LINES: usize = 20;

impl fmt::Display for Audit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for state in self.states() {
            if !matches!(state, State::Moved | State::Sound) {
                self.write_state(f, state)?;
            }
        }
        let changes = amounts::changes(&self.weights).into_iter();
        let changes =
            changes.map(|own| format!("{:>7}  `{}`", amounts::shown(own.relative_change), own.module));
        write_list(f, "relative change", changes.collect())?;
        let adapted = amounts::adapted(&self.weights).into_iter();
        write_list(f, "adapters", adapted.map(|own| format!("`{}`: {}", own.module, own.summary)).collect())?;
        write_list(f, "left out", self.weights.left_out.clone())?;
        writeln!(f, "not checked: {}", self.not_checked())?;
        writeln!(f, "{}  tensors: {}", if self.passed() { "pass" } else { "FAIL" }, self.totals())
    }
}

impl Audit {
    fn write_state(&self, f: &mut fmt::Formatter<'_>, state: State) -> fmt::Result {
        writeln!(f, "{}  {}", if state.is_failure() { "FAIL" } else { "note" }, self.headline(state))?;
        for cause in self.causes(state) {
            for line in &cause.lines {
                line_of_text!(f, "    {line}")?;
            }
            if !cause.meaning.is_empty() {
                line_of_text!(f, "      meaning: {}", cause.meaning)?;
            }
            if f.alternate() && state.is_failure() {
                for name in &cause.names {
                    line_of_text!(f, "    - {name}")?;
                }
            }
        }
        writeln!(f)
    }
}

fn write_list(f: &mut fmt::Formatter<'_>, title: &str, lines: Vec<String>) -> fmt::Result {
    if lines.is_empty() {
        return Ok(());
    }
    writeln!(f, "{title}:")?;
    let shown = if f.alternate() { lines.len() } else { lines.len().min(MAX_LINES) };
    for line in &lines[..shown] {
        line_of_text!(f, "    {line}")?;
    }
    if shown < lines.len() {
        writeln!(f, "    and {} more, which --verbose lists", lines.len() - shown)?;
    }
    writeln!(f)
}

//! An audit as one page: the findings, how much changed, and every tensor.

use std::path::Path;

use gradzoo_common::files::{FileError, write_atomically};
use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::amounts;
use super::report::Audit;
use super::state::State;
use crate::names::printable;
use crate::report::{STYLE, prose};

/// A row for each of more tensors than this would make a page of tens of megabytes.
const MAX_TENSORS: usize = 10_000;
/// The powers of ten at the ends of the scale of relative change.
const SCALE: (f64, f64) = (-8.0, 2.0);

impl Audit {
    /// Writes one HTML page that needs no other file and runs no script, atomically.
    pub fn save_html(&self, path: &Path) -> Result<(), FileError> {
        write_atomically(path, self.page().into_string().as_bytes())
    }

    fn page(&self) -> Markup {
        let status = if self.passed() { "pass" } else { "fail" };
        let (changes, adapted) = (amounts::changes(&self.weights), amounts::adapted(&self.weights));
        html! {
            (DOCTYPE)
            html lang="en" {
                head {
                    meta charset="utf-8";
                    meta name="viewport" content="width=device-width, initial-scale=1";
                    meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'";
                    title { "gradzoo audit: " (status) }
                    style { (PreEscaped(STYLE)) ".row { grid-template-columns: 1fr 7rem 4rem 10rem; }" }
                }
                body {
                    h1 { "gradzoo audit " span.tag.(status) { (status) } }
                    p { "Tensors: " (self.totals()) }
                    @for state in self.states() {
                        @if !matches!(state, State::Moved | State::Sound) { (self.section(state)) }
                    }
                    @if !changes.is_empty() {
                        h2 { "Relative change" }
                        p.faint { "The norm of the difference over that of the earlier weights. The scale runs from 1e-8 to 100." }
                        @for own in &changes { (row(own.module, html! { (own.tensors) " tensors" }, own.relative_change)) }
                    }
                    @if !adapted.is_empty() {
                        h2 { "Adapters" }
                        ul { @for own in &adapted { li { code { (printable(own.module)) } " " (own.summary) } } }
                    }
                    h2 { "What a pass does not prove" }
                    ul {
                        li { "not checked: " (self.not_checked()) }
                        @for line in &self.weights.left_out { li { "left out: " (prose(line)) } }
                    }
                    (self.tensors())
                }
            }
        }
    }

    fn section(&self, state: State) -> Markup {
        html! {
            section.unproven[!state.is_failure()] {
                h3 { (self.headline(state)) }
                @for cause in self.causes(state) {
                    ul { @for line in &cause.lines { li { (prose(line)) } } }
                    p { (prose(cause.meaning)) }
                    details {
                        summary.faint { "Every name" }
                        pre { @for name in &cause.names { (printable(name)) "\n" } }
                    }
                }
            }
        }
    }

    fn tensors(&self) -> Markup {
        html! {
            details.cell {
                summary { "The tensors" @if self.answers.len() > MAX_TENSORS { ", up to " (MAX_TENSORS) } }
                @for (tensor, answer) in self.weights.tensors.iter().zip(&self.answers).take(MAX_TENSORS) {
                    @let change = tensor.difference().and_then(|own| amounts::ratio(own.norm, own.norm_before));
                    (row(&tensor.name, html! { span.bad[answer.state.is_failure()] { (answer.state) } }, change))
                }
            }
        }
    }
}

fn row(name: &str, label: Markup, change: Option<f64>) -> Markup {
    let percent =
        |change: f64| (100.0 * (change.log10() - SCALE.0) / (SCALE.1 - SCALE.0)).clamp(0.0, 100.0).round();
    html! {
        div.row {
            span { (printable(name)) }
            span { (label) }
            span { (amounts::shown(change)) }
            @if let Some(change) = change { span.axis { i style={ "left:" (percent(change)) "%" } {} } }
        }
    }
}

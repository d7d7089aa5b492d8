//! A cell's modules as a tree, each with its coverage, its gradient norms and its update sizes as bars.

use maud::{Markup, html};

use crate::Verdict;
use crate::names::{grouped, printable};
use crate::report::{Measures, ParamReport};

/// The powers of ten at the ends of the two scales.
const SCALE: (f32, f32) = (-8.0, 2.0);
/// Below this the tree is flat, which bounds the recursion whatever the names are.
const MAX_DEPTH: usize = 24;
/// The kinds of verdict, in the order of the coverage bar. The names are classes of the style sheet too.
const KINDS: [&str; 6] = ["updated", "gated", "inert", "failed", "averaged", "frozen"];
/// Those of the kinds that are verdicts. Every tree's key names them.
pub(super) const VERDICTS_IN_KEY: [Verdict; 5] =
    [Verdict::Updated, Verdict::Gated, Verdict::Inert, Verdict::Averaged, Verdict::Frozen];

/// Modules without a failure are not opened below `sound_depth`.
pub(super) fn render(params: &[ParamReport], sound_depth: usize) -> Markup {
    let scale = html! { span.scale { span { "≤1e" (SCALE.0) } span { "1e" (SCALE.0.midpoint(SCALE.1)) } span { "1e" (SCALE.1) } } };
    html! {
        @if !params.is_empty() {
            div.tree {
                div.row.head {
                    span { @for kind in KINDS { i.key.(kind) {} (kind) " " } }
                    span { "tensors" } span { "coverage" }
                    span { "gradient norm" (scale) } span { "update over weight" (scale) }
                }
                (branches(params.iter().collect(), 0, 0, sound_depth))
            }
        }
    }
}

/// The modules below the one whose path is the first `start` bytes of all these names.
fn branches(params: Vec<&ParamReport>, start: usize, depth: usize, sound_depth: usize) -> Markup {
    let segment = |param: &ParamReport| match param.name[start..].find('.') {
        Some(dot) if depth < MAX_DEPTH => start + dot + 1,
        _ => param.name.len(),
    };
    html! {
        @for (_, params) in grouped(params, |param| &param.name[start..segment(param)]) {
            @let end = shared_end(&params);
            @let label = params[0].name[start..end].trim_end_matches('.');
            @let failed = params.iter().filter(|param| param.verdict.is_failure()).count();
            @let is_frozen = params.iter().all(|param| param.verdict == Verdict::Frozen);
            @if end == params[0].name.len() || is_frozen || (failed == 0 && depth >= sound_depth) {
                div.row { (row(label, depth, &params)) }
            } @else {
                // The page opens down to the highest modules that a failure fills.
                @let is_mixed = failed > 0 && params.iter().any(|param| param.verdict.has_trained());
                details open[depth == 0 && failed == 0 || is_mixed] {
                    summary.row { (row(label, depth, &params)) }
                    (branches(params, end, depth + 1, sound_depth))
                }
            }
        }
    }
}

/// The length of the longest run of whole segments that all names begin with.
fn shared_end(params: &[&ParamReport]) -> usize {
    let first = &params[0].name;
    if params.iter().all(|param| param.name == *first) {
        return first.len();
    }
    let ends = first.match_indices('.').map(|(dot, _)| dot + 1);
    ends.take_while(|&end| params.iter().all(|param| param.name.starts_with(&first[..end])))
        .last()
        .unwrap_or(0)
}

fn kind(verdict: Verdict) -> &'static str {
    match verdict {
        Verdict::Gated => "gated",
        Verdict::Inert => "inert",
        Verdict::Averaged => "averaged",
        Verdict::Frozen => "frozen",
        _ if verdict.has_trained() => "updated",
        _ => "failed",
    }
}

fn row(label: &str, depth: usize, params: &[&ParamReport]) -> Markup {
    let counts = KINDS.map(|name| params.iter().filter(|param| kind(param.verdict) == name).count());
    let [updated, gated, inert, failed, averaged, frozen] = counts;
    let trainable = updated + gated + inert + failed;
    html! {
        span style={ "--d:" (depth) } { (printable(label)) }
        span.bad[failed > 0] {
            @if let [only] = params {
                (only.verdict) @if let Some(step) = only.step { " until " (step) }
            } @else if frozen == params.len() {
                (frozen) " frozen"
            } @else if trainable == 0 {
                (averaged) " averaged"
            } @else {
                (updated + gated) " of " (trainable)
            }
        }
        span.bar {
            @for (name, count) in KINDS.into_iter().zip(counts) {
                @if count > 0 { i.(name) style={ "flex:" (count) } {} }
            }
        }
        (range(params, |measures| measures.gradient_norm))
        (range(params, |measures| measures.update_size))
    }
}

/// From the least to the greatest value on a logarithmic scale. Zero lies at its left end.
fn range(params: &[&ParamReport], measure: fn(&Measures) -> Option<f32>) -> Markup {
    let values = || params.iter().filter_map(|param| measure(&param.measures));
    let (Some(least), Some(most)) = (values().reduce(f32::min), values().reduce(f32::max)) else {
        return html! { span {} };
    };
    let percent =
        |value: f32| (100.0 * (value.log10() - SCALE.0) / (SCALE.1 - SCALE.0)).clamp(0.0, 100.0).round();
    let title = if least == most { format!("{most:.1e}") } else { format!("{least:.1e} to {most:.1e}") };
    html! { span.axis title=(title) { i style={ "left:" (percent(least)) "%;width:" (percent(most) - percent(least)) "%" } {} } }
}

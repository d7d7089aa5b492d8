//! The dead slices of tensors, as a bar for each axis that has any.

use maud::{Markup, html};

use crate::DeadSlices;
use crate::names::printable;
use crate::report::reach::DeadPart;

pub(super) fn render(parts: &[DeadPart<'_>]) -> Markup {
    html! {
        @for part in parts {
            figure.slices {
                figcaption { code { (printable(&part.pattern)) } }
                @for slices in part.slices {
                    div.extent { @for &range in &slices.ranges { (mark(slices, range)) } }
                    span.faint { "dead: " (slices) }
                }
            }
        }
    }
}

/// A loaded report may hold any numbers, so only what lies within the axis is drawn.
fn mark(slices: &DeadSlices, [start, end]: [usize; 2]) -> Markup {
    let end = end.min(slices.size);
    if start >= end {
        return html! {};
    }
    let percent = |count: usize| 100.0 * count as f64 / slices.size as f64;
    let style = format!("left:{:.2}%;width:{:.2}%", percent(start), percent(end - start));
    html! { i style=(style) title={ (start) ".." (end) } {} }
}

//! Sentences on the page.

use maud::{Markup, html};

use crate::names::printable;

/// Text in which backquotes mark code.
pub(crate) fn prose(text: &str) -> Markup {
    html! {
        @for (index, part) in printable(text).split('`').enumerate() {
            @if index % 2 == 1 { code { (part) } } @else { (part) }
        }
    }
}

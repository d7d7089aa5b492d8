//! The narrow types that weights may have passed through between two files.

use gradzoo_common::files::Element;
use gradzoo_verdicts::audit::facts::Coarse;

use crate::floats::{Format, count, everywhere, sum};

/// Rounding to each of these types in turn.
#[derive(Clone, Copy)]
pub(crate) struct Cast([Format; 3]);

/// The casts by way of one narrow type, or of a 16-bit type and then another narrow one.
pub(crate) fn between(earlier: Format, later: Format) -> Vec<Cast> {
    let narrow = [Format::F16, Format::BF16, Format::of(Element::F8E4M3), Format::of(Element::F8E5M2)];
    let mut casts = Vec::new();
    for first in [Format::F32, Format::F16, Format::BF16] {
        for second in narrow {
            let is_direct = first == Format::F32 && (second == earlier || second == later);
            let is_repeated = first == second || (first == earlier && first != Format::F32);
            if !is_direct && !is_repeated {
                casts.push(Cast([first, second, later]));
            }
        }
    }
    casts
}

impl Cast {
    pub(crate) fn explains(self, before: &[f32], after: &[f32]) -> bool {
        let Self([first, second, last]) = self;
        everywhere(before, after, move |was, now| last.round(second.round(first.round(was))) == now)
    }
}

/// A type that the run may have kept its weights in, and which elements changed in it.
pub(crate) struct Narrow {
    pub(crate) format: Format,
    pub(crate) changed: usize,
    pub(crate) coarse: Coarse,
    earlier: Format,
    later: Format,
}

impl Narrow {
    /// Those that a file of the `later` type can hold, the coarsest first.
    pub(crate) fn within(earlier: Format, later: Format) -> Vec<Self> {
        let is_wide = later == Format::F32 || later == Format::F16;
        let formats = if is_wide { vec![Format::BF16, Format::F16] } else { vec![later] };
        let new = |format: Format| {
            let coarse = Coarse { epsilon: format.epsilon.into(), magnitudes: 0.0, changed_magnitudes: 0.0 };
            Self { format, changed: 0, coarse, earlier, later }
        };
        formats.into_iter().map(new).collect()
    }

    /// Returns whether the type holds this piece too.
    pub(crate) fn add(&mut self, before: &[f32], after: &[f32], is_same: bool) -> bool {
        let (format, earlier, later) = (self.format, self.earlier, self.later);
        if format != later && !everywhere(after, after, move |now, _| format.round(now) == now) {
            return false;
        }
        self.coarse.magnitudes += sum(before, before, |was, _| was.abs());
        if is_same {
            return true;
        }
        if format == earlier {
            self.add_changes(before, after, |was, now| was != now);
            return true;
        }
        // The run may have loaded the original of an f16 copy, which can lie on either side of a tie.
        let doubt = if earlier == Format::F16 && format == Format::BF16 { 0.5 } else { 0.0 };
        self.add_changes(before, after, move |was, now| {
            let slack = doubt * earlier.spacing(was);
            let loaded = |original: f32| later.round(format.round(original));
            (now < loaded(was - slack)) | (now > loaded(was + slack)) | now.is_nan() | was.is_nan()
        });
        true
    }

    fn add_changes(&mut self, before: &[f32], after: &[f32], differ: impl Fn(f32, f32) -> bool + Copy) {
        self.changed += count(before, after, differ);
        self.coarse.changed_magnitudes +=
            sum(before, after, |was, now| if differ(was, now) { was.abs() } else { 0.0 });
    }
}

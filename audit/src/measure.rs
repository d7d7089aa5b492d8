//! The numbers of one tensor, and of its difference from an earlier version, from pieces of both.

use std::borrow::Cow;
use std::ops::Range;

use gradzoo_common::files::FileError;
use gradzoo_verdicts::audit::facts::{Bounds, Coarse, Difference, Shrinking, Values};

use crate::floats::{Format, count, greatest, larger, squares, sum};
use crate::weight::Weight;

/// The elements of a piece. It stays in the processor's cache while it is measured.
const PIECE: usize = 1 << 16;
/// Beyond this, the largest share by which an element changed is of no interest.
const LARGEST_SHARE: f64 = 0.125;

pub(crate) fn values(weight: &Weight) -> Result<Values, FileError> {
    let (mut values, mut own) = (no_values(weight), Vec::new());
    for piece in pieces(weight.count(), weight.is_streamed()) {
        weight.read(piece, &mut own)?;
        add_values(&mut values, &own);
    }
    Ok(values)
}

/// The two have equally many elements.
pub(crate) fn difference(before: &Weight, after: &Weight) -> Result<(Values, Difference), FileError> {
    let (mut values, mut was, mut now) = (no_values(after), Vec::new(), Vec::new());
    let mut movement = Movement::new(Format::of(before.stored.element()), Format::of(after.stored.element()));
    for piece in pieces(after.count(), before.is_streamed() && after.is_streamed()) {
        before.read(piece.clone(), &mut was)?;
        after.read(piece, &mut now)?;
        let squares_after = add_values(&mut values, &now);
        movement.add(&was, &now, squares_after);
    }
    Ok((values, movement.finish()))
}

fn pieces(count: usize, is_streamed: bool) -> impl Iterator<Item = Range<usize>> {
    let length = if is_streamed { PIECE } else { count.max(1) };
    (0..count).step_by(length).map(move |start| start..count.min(start + length))
}

fn no_values(weight: &Weight) -> Values {
    Values {
        count: weight.count(),
        is_matrix: weight.shape.len() >= 2,
        bits: 8 * weight.stored.element().size(),
        epsilon: Format::of(weight.stored.element()).epsilon.into(),
        is_broken: false,
        is_zero: true,
        is_one: true,
        norm: 0.0,
    }
}

/// Returns the sum of the squares of the piece.
fn add_values(values: &mut Values, piece: &[f32]) -> f64 {
    let squares = squares(piece, piece, |value, _| value);
    values.is_broken |= !squares.is_finite();
    values.is_zero &= squares == 0.0;
    values.is_one = values.is_one && piece.iter().all(|&value| value == 1.0);
    values.norm = values.norm.hypot(squares.sqrt());
    squares
}

/// A [`Difference`] so far. What has been ruled out is measured no further, which keeps most tensors quick.
struct Movement {
    found: Difference,
    earlier: Format,
    later: Format,
    /// The types by way of which a cast explains all so far.
    casts: Vec<Format>,
    /// The narrow types that hold all later values so far, the coarsest first.
    narrow: Vec<Format>,
    coarse: Coarse,
}

impl Movement {
    fn new(earlier: Format, later: Format) -> Self {
        let any = Bounds { least: 0.0, most: f64::INFINITY };
        let shrinking = Some(Shrinking { negative: 0, share: any, amount: any });
        Self {
            found: Difference { largest_share: Some(0.0), shrinking, ..Difference::default() },
            earlier,
            later,
            casts: [Format::F16, Format::BF16]
                .into_iter()
                .filter(|&way| way != later && way != earlier)
                .collect(),
            narrow: if later == Format::F32 { vec![Format::BF16, Format::F16] } else { vec![later] },
            coarse: Coarse { epsilon: 0.0, magnitudes: 0.0, changed_magnitudes: 0.0 },
        }
    }

    fn add(&mut self, before: &[f32], after: &[f32], squares_after: f64) {
        let later = self.later;
        let kept: Cow<'_, [f32]> = if later == self.earlier || later == Format::F32 {
            before.into()
        } else {
            before.iter().map(|&was| later.round(was)).collect()
        };
        let changed = count(&kept, after, |was, now| was != now);
        self.found.changed += changed;
        let is_same = changed == 0 && matches!(kept, Cow::Borrowed(_));
        let squares_before = if is_same { squares_after } else { squares(before, before, |was, _| was) };
        self.found.norm_before = self.found.norm_before.hypot(squares_before.sqrt());
        self.casts
            .retain(|&way| count(before, after, move |was, now| later.round(way.round(was)) != now) == 0);
        if later == Format::F32 {
            self.narrow.retain(|&narrow| count(after, after, move |now, _| narrow.round(now) != now) == 0);
        }
        if !self.narrow.is_empty() {
            self.coarse.magnitudes += sum(before, before, |was, _| was.abs());
            self.coarse.changed_magnitudes +=
                sum(&kept, after, |was, now| if was == now { 0.0 } else { was.abs() });
        }
        if !is_same {
            self.found.norm = self.found.norm.hypot(squares(before, after, |was, now| now - was).sqrt());
        }
        if let Some(so_far) = self.found.largest_share.filter(|_| changed > 0) {
            let share =
                greatest(&kept, after, |was, now| (now - was).abs() / larger(was.abs(), later.least_normal));
            self.found.largest_share = Some(so_far.max(share)).filter(|&share| share <= LARGEST_SHARE);
        }
        self.add_shrinking(before, &kept, after, changed);
    }

    fn add_shrinking(&mut self, before: &[f32], kept: &[f32], after: &[f32], changed: usize) {
        let Some(own) = &mut self.found.shrinking else { return };
        let later = self.later;
        if changed == 0 && later == Format::F32 && before.iter().any(|was| was.is_normal()) {
            // A whole piece stood still, so no share beyond rounding explains it.
            own.share.most = own.share.most.min(later.epsilon.into());
            return;
        }
        if greatest(kept, after, |was, now| larger(now.abs() - was.abs(), -now * was)) > 0.0 {
            self.found.shrinking = None;
            return;
        }
        own.negative += count(kept, after, |was, now| now > was);
        // A whole step of the spacing, since the product may be rounded twice.
        let least = |was: f32, now: f32| was.abs() - now.abs() - later.spacing(was);
        let most = |was: f32, now: f32| was.abs() - now.abs() + later.spacing(was);
        // A zero gives an infinite share, which bounds nothing.
        own.share.least =
            own.share.least.max(greatest(before, after, |was, now| least(was, now) / was.abs()));
        own.share.most = own.share.most.min(-greatest(before, after, |was, now| -most(was, now) / was.abs()));
        // Bounds that have crossed so far stay crossed.
        if own.amount.least > 2.0 * own.amount.most {
            return;
        }
        own.amount.least = own.amount.least.max(greatest(before, after, least));
        let negated = |was: f32, now: f32| if was == 0.0 { f32::NEG_INFINITY } else { -most(was, now) };
        own.amount.most = own.amount.most.min(-greatest(before, after, negated));
    }

    fn finish(self) -> Difference {
        let coarse =
            self.narrow.first().map(|narrow| Coarse { epsilon: narrow.epsilon.into(), ..self.coarse });
        Difference { is_cast: self.found.changed == 0 || !self.casts.is_empty(), coarse, ..self.found }
    }
}

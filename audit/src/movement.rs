//! How a tensor differs from its earlier version, piece by piece.
//!
//! Several guesses about the run are followed at once. One that a piece refutes is measured no further, which keeps most
//! tensors quick.

use std::borrow::Cow;
use std::collections::HashMap;

use gradzoo_verdicts::audit::facts::{Bounds, Difference, Residue};

use crate::casts::{self, Cast, Narrow};
use crate::floats::{Format, PROBE, count, greatest, larger, squares, sum};
use crate::shrinking::Decay;

/// Beyond this, the largest share by which an element changed is of no interest.
const LARGEST_SHARE: f64 = 0.125;
/// Nor are the bounds on the share that an original lost, once they have crossed by this much.
const WIDEST_CROSSING: f64 = 0.005;

/// A [`Difference`] so far.
pub(crate) struct Movement {
    found: Difference,
    count: usize,
    is_matrix: bool,
    earlier: Format,
    later: Format,
    /// The casts that explain all so far.
    casts: Vec<Cast>,
    /// The narrow types that hold all later values so far, the coarsest first.
    narrow: Vec<Narrow>,
    /// The ways of loading and saving under which nothing has grown so far.
    decays: Vec<Decay>,
}

impl Movement {
    pub(crate) fn new(earlier: Format, later: Format, is_matrix: bool) -> Self {
        let any = Bounds { least: f64::NEG_INFINITY, most: f64::INFINITY };
        let may_be_a_copy = earlier != later && earlier != Format::F32;
        let residue = may_be_a_copy.then_some(Residue { share: any, mean_square: 0.0 });
        Self {
            found: Difference { largest_share: Some(0.0), residue, ..Difference::default() },
            count: 0,
            is_matrix,
            earlier,
            later,
            casts: casts::between(earlier, later),
            narrow: Narrow::within(earlier, later),
            decays: Decay::between(earlier, later),
        }
    }

    pub(crate) fn add(&mut self, before: &[f32], after: &[f32], squares_after: f64) {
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
        if !is_same {
            self.found.norm = self.found.norm.hypot(squares(before, after, |was, now| now - was).sqrt());
        }
        let probe = before.len().min(PROBE);
        self.add_residue(&before[..probe], &after[..probe]);
        self.add_residue(&before[probe..], &after[probe..]);
        if changed > 0 {
            self.add_largest_share(&kept, after);
        }

        // Of a piece that stood still, the start says enough about casts.
        let telling = if is_same { before.len().min(PROBE) } else { before.len() };
        self.casts.retain(|cast| cast.explains(&before[..telling], &after[..telling]));
        self.narrow.retain_mut(|narrow| narrow.add(before, after, is_same));
        self.decays.retain_mut(|decay| {
            if decay.is_direct() {
                return decay.add(before, &kept, after, changed);
            }
            let can_be_saved =
                decay.saved == later || self.narrow.iter().any(|own| own.format == decay.saved);
            can_be_saved && decay.add_through_casts(&before[..telling], &after[..telling])
        });
        self.count += before.len();
    }

    fn add_largest_share(&mut self, kept: &[f32], after: &[f32]) {
        let Some(so_far) = self.found.largest_share else { return };
        let least = self.later.least_normal;
        let share = greatest(kept, after, |was, now| (now - was).abs() / larger(was.abs(), least));
        self.found.largest_share = Some(so_far.max(share)).filter(|&share| share <= LARGEST_SHARE);

        if self.count == 0 && !self.is_matrix && self.earlier == self.later {
            let mut seen = HashMap::new();
            let mut pairs = kept.iter().zip(after).take(PROBE);
            self.found.has_split = pairs.any(|(was, now)| *seen.entry(was.to_bits()).or_insert(now) != now);
        }
    }

    /// Until the end, `mean_square` is the sum.
    fn add_residue(&mut self, before: &[f32], after: &[f32]) {
        let Some(Residue { share, mean_square }) = &mut self.found.residue else { return };
        let (earlier, later) = (self.earlier, self.later);
        let lost = |was: f32, now: f32| (was - now) * 1_f32.copysign(was);
        // Below a power of two the steps are half as long.
        let below = |was: f32| (earlier.spacing(was * (1.0 - f32::EPSILON)) + later.spacing(was)) / 2.0;
        let above = |was: f32| (earlier.spacing(was) + later.spacing(was)) / 2.0;
        share.least =
            share.least.max(greatest(before, after, |was, now| (lost(was, now) - below(was)) / was.abs()));
        share.most =
            share.most.min(-greatest(before, after, |was, now| -(lost(was, now) + above(was)) / was.abs()));
        // A zero that moved gives an infinite bound.
        if share.least > share.most + WIDEST_CROSSING || share.least > 1.0 || share.most < -1.0 {
            self.found.residue = None;
            return;
        }
        let in_steps = |was: f32, now: f32| (now - was) / larger(earlier.spacing(was), later.spacing(was));
        *mean_square += sum(before, after, |was, now| in_steps(was, now).powi(2).min(0.25));
    }

    pub(crate) fn finish(self) -> Difference {
        let mut found = self.found;
        if let Some(residue) = &mut found.residue {
            residue.mean_square /= self.count.max(1) as f64;
        }
        let shrinkings = self.decays.iter().map(|decay| decay.finish(&found));
        // The guess under which one share comes closest to explaining every element.
        let shrinking = shrinkings.min_by(|left, right| {
            (left.share.least - left.share.most)
                .max(0.0)
                .total_cmp(&(right.share.least - right.share.most).max(0.0))
        });
        found.shrinking = shrinking;
        found.is_cast = found.changed == 0 || !self.casts.is_empty();
        if let Some(narrow) = self.narrow.first() {
            (found.coarse, found.changed) = (Some(narrow.coarse), narrow.changed);
            found.is_cast |= narrow.changed == 0;
        }
        found
    }
}

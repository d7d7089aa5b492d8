//! What the elements of a tensor lost, as long as none of them grew.

use gradzoo_verdicts::audit::facts::{Bounds, Difference, Shrinking};

use crate::floats::{Format, count, everywhere, greatest, larger, squares};

/// A [`Shrinking`] so far, for a run that loaded and saved its weights through these types.
pub(crate) struct Decay {
    loaded: Format,
    pub(crate) saved: Format,
    later: Format,
    found: Shrinking,
}

/// Positive if an element grew or changed its sign.
fn growth(was: f32, now: f32) -> f32 {
    larger(now.abs() - was.abs(), -now * was)
}

impl Decay {
    /// The direct one comes first.
    pub(crate) fn between(earlier: Format, later: Format) -> Vec<Self> {
        let any = Bounds { least: 0.0, most: f64::INFINITY };
        let found = Shrinking { norm: 0.0, changed: 0, negative: 0, share: any, amount: any };
        let mut decays = vec![Self { loaded: Format::F32, saved: later, later, found }];
        for narrow in [Format::F16, Format::BF16] {
            if narrow != earlier {
                decays.push(Self { loaded: narrow, saved: later, later, found });
            }
            if narrow.epsilon > later.epsilon {
                decays.push(Self { loaded: Format::F32, saved: narrow, later, found });
            }
        }
        decays
    }

    /// Whether the only cast is the one to the later file's type.
    pub(crate) fn is_direct(&self) -> bool {
        self.loaded == Format::F32 && self.saved == self.later
    }

    /// Returns whether still nothing has grown.
    pub(crate) fn add_through_casts(&mut self, before: &[f32], after: &[f32]) -> bool {
        let (loaded, saved) = (self.loaded, self.saved);
        if !everywhere(before, after, move |was, now| growth(saved.round(loaded.round(was)), now) <= 0.0) {
            return false;
        }
        let start: Vec<_> = before.iter().map(|&was| loaded.round(was)).collect();
        let kept: Vec<_> = start.iter().map(|&was| saved.round(was)).collect();
        self.found.norm = self.found.norm.hypot(squares(&start, after, |was, now| now - was).sqrt());
        self.add(&start, &kept, after, count(&kept, after, |was, now| was != now))
    }

    /// `kept` is `before` as it would be saved, and differs from `after` in `changed` places.
    pub(crate) fn add(&mut self, before: &[f32], kept: &[f32], after: &[f32], changed: usize) -> bool {
        let (own, saved) = (&mut self.found, self.saved);
        if changed == 0 && saved == Format::F32 && before.iter().any(|was| was.is_normal()) {
            // A whole piece stood still, so no share beyond rounding explains it.
            own.share.most = own.share.most.min(saved.epsilon.into());
            return true;
        }
        if greatest(kept, after, growth) > 0.0 {
            return false;
        }
        own.changed += changed;
        own.negative += count(kept, after, |was, now| now > was);
        // A whole step of the spacing, since the product may be rounded twice.
        let least = |was: f32, now: f32| was.abs() - now.abs() - saved.spacing(was);
        let most = |was: f32, now: f32| was.abs() - now.abs() + saved.spacing(was);
        // A zero gives an infinite share, which bounds nothing.
        own.share.least =
            own.share.least.max(greatest(before, after, |was, now| least(was, now) / was.abs()));
        own.share.most = own.share.most.min(-greatest(before, after, |was, now| -most(was, now) / was.abs()));
        // Bounds that have crossed so far stay crossed.
        if own.amount.least > 2.0 * own.amount.most {
            return true;
        }
        own.amount.least = own.amount.least.max(greatest(before, after, least));
        let negated = |was: f32, now: f32| if was == 0.0 { f32::NEG_INFINITY } else { -most(was, now) };
        own.amount.most = own.amount.most.min(-greatest(before, after, negated));
        true
    }

    pub(crate) fn finish(&self, difference: &Difference) -> Shrinking {
        if self.is_direct() { Shrinking { norm: difference.norm, ..self.found } } else { self.found }
    }
}

//! How a tensor differs from an earlier version of itself, from pieces of both.
//!
//! Weight decay multiplies every element by one factor, so nothing grows and all shrink by the same share.
//! Training moves about half of the elements away from zero.

use burn::tensor::{DType, bf16, f16};

/// Over many steps in f32, rounding lets the shares by which decay shrinks two elements differ by up to 2 times.
const LOOSE: f64 = 2.5;
/// Nor do they differ by more than this, which is the rounding of 300,000 steps.
const WIDEST: f64 = 0.02;
const TIGHT: f64 = 1.01;
/// Training makes this many elements of both signs all shrink about once in 16 million.
const MANY: usize = 24;
const FEW: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Change {
    /// It is the same, but for a cast to another float type.
    None,
    /// It looks as if it has lost this `share` to weight decay. A few elements, or equal ones, can train like that too.
    Shrunk {
        share: f64,
        is_certain: bool,
    },
    Moved,
    /// The later version has an infinity or a NaN.
    NonFinite,
}

pub(crate) struct Movement {
    /// That of the later version.
    dtype: DType,
    /// Whether all so far is explained by a cast: a direct one, or one by way of f16 or of bf16.
    is_cast: [bool; 3],
    is_finite: bool,
    has_grown: bool,
    /// The changed elements that were negative, and those that were positive.
    changed: [usize; 2],
    /// The bounds within which one share, or one amount, explains what every element lost.
    share: Bounds,
    amount: Bounds,
    /// Sums of squares: of the earlier version, and of the difference.
    squares: [f64; 2],
}

#[derive(Clone, Copy)]
struct Bounds {
    least: f64,
    most: f64,
}

impl Bounds {
    const ANY: Self = Self { least: 0.0, most: f64::INFINITY };

    fn narrow(&mut self, value: f64, error: f64) {
        (self.least, self.most) = (self.least.max(value - error), self.most.min(value + error));
    }

    fn hold(self, slack: f64) -> bool {
        self.least <= slack * self.most
    }
}

impl Movement {
    pub(crate) fn new(dtype: DType) -> Self {
        Self {
            dtype,
            is_cast: [true; 3],
            is_finite: true,
            has_grown: false,
            changed: [0; 2],
            share: Bounds::ANY,
            amount: Bounds::ANY,
            squares: [0.0; 2],
        }
    }

    pub(crate) fn add(&mut self, before: &[f64], after: &[f64]) {
        let (dtype, pairs) = (self.dtype, || before.iter().copied().zip(after.iter().copied()));
        self.is_finite &= after.iter().all(|value| value.is_finite());
        for (is_cast, by_way_of) in self.is_cast.iter_mut().zip([dtype, DType::F16, DType::BF16]) {
            *is_cast = *is_cast && pairs().all(|(was, now)| round(round(was, by_way_of), dtype) == now);
        }
        for (was, now) in pairs() {
            self.squares = [self.squares[0] + was * was, self.squares[1] + (now - was) * (now - was)];
        }
        for (was, now) in pairs() {
            let kept = round(was, dtype);
            if self.has_grown || now.abs() > kept.abs() || now * kept < 0.0 {
                self.has_grown = true;
                return;
            }
            self.changed[usize::from(was > 0.0)] += usize::from(now != kept);
            if was != 0.0 {
                // A whole step of the spacing, since the product may be rounded twice.
                let (lost, error) = (was.abs() - now.abs(), spacing(was, dtype));
                self.amount.narrow(lost, error);
                self.share.narrow(lost / was.abs(), error / was.abs());
            }
        }
    }

    pub(crate) fn change(&self) -> Change {
        let ([negative, positive], share) = (self.changed, self.relative_size());
        let is_many = negative > 0 && positive > 0 && negative + positive >= MANY;
        let is_exact = self.share.hold(TIGHT) && !self.amount.hold(TIGHT) && negative + positive >= FEW;
        if !self.is_finite {
            Change::NonFinite
        } else if self.is_cast.contains(&true) {
            Change::None
        } else if self.has_grown || !self.share.hold(LOOSE) || self.share.least - self.share.most > WIDEST {
            Change::Moved
        } else {
            Change::Shrunk { share, is_certain: is_many || is_exact }
        }
    }

    /// The L2 norm of the difference over that of the earlier version.
    pub(crate) fn relative_size(&self) -> f64 {
        (self.squares[1] / self.squares[0]).sqrt()
    }
}

fn round(value: f64, dtype: DType) -> f64 {
    match dtype {
        DType::F64 => value,
        DType::F16 => f16::from_f32(value as f32).to_f64(),
        DType::BF16 => bf16::from_f32(value as f32).to_f64(),
        _ => f64::from(value as f32),
    }
}

/// The distance between neighbouring values of this type around `value`.
pub(crate) fn spacing(value: f64, dtype: DType) -> f64 {
    const EXPONENT: u64 = 0x7ff << 52;
    let (epsilon, least_normal) = match dtype {
        DType::F64 => (f64::EPSILON, f64::MIN_POSITIVE),
        DType::F16 => (f16::EPSILON.to_f64_const(), f16::MIN_POSITIVE.to_f64_const()),
        DType::BF16 => (bf16::EPSILON.to_f64_const(), bf16::MIN_POSITIVE.to_f64_const()),
        _ => (f32::EPSILON.into(), f32::MIN_POSITIVE.into()),
    };
    epsilon * f64::from_bits(value.abs().max(least_normal).to_bits() & EXPONENT)
}

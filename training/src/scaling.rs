//! Dynamic loss scaling, which keeps the gradients of an f16 backward pass within that type's range.

/// The constants are those of torch's `GradScaler`.
const FIRST: f64 = 65_536.0;
const STEPS_TO_DOUBLE: u64 = 2_000;
/// A loss without gradients to overflow would otherwise double it until it is infinite.
const HIGHEST: f64 = FIRST * FIRST;

/// It is always a power of two, so scaling and unscaling round nothing.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct LossScale {
    pub(crate) factor: f64,
    /// The steps that were taken since it last changed.
    pub(crate) streak: u64,
    pub(crate) skipped: u64,
}

impl LossScale {
    pub(crate) const START: Self = Self { factor: FIRST, streak: 0, skipped: 0 };

    /// The state of a saved run, if it is one that a run can reach.
    pub(crate) fn restore([exponent, streak, skipped]: [usize; 3]) -> Option<Self> {
        let (factor, streak) = ((exponent as f64).exp2(), streak as u64);
        (factor <= HIGHEST && streak < STEPS_TO_DOUBLE).then_some(Self {
            factor,
            streak,
            skipped: skipped as u64,
        })
    }

    /// What [`restore`](Self::restore) takes.
    pub(crate) fn numbers(&self) -> [i64; 3] {
        [self.factor.log2().round() as i64, self.streak as i64, self.skipped as i64]
    }

    pub(crate) fn count_step(&mut self) {
        self.streak += 1;
        if self.streak == STEPS_TO_DOUBLE {
            (self.factor, self.streak) = (HIGHEST.min(2.0 * self.factor), 0);
        }
    }

    /// Halves it after an overflow. At 1 it returns false: the scale is then not to blame, and a run that went on
    /// skipping would never train.
    pub(crate) fn back_off(&mut self) -> bool {
        let can = self.factor > 1.0;
        if can {
            *self = Self { factor: self.factor / 2.0, streak: 0, skipped: self.skipped + 1 };
        }
        can
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_doubles_after_2000_steps_in_a_row() {
        let mut scale = LossScale::START;
        (0..1_999).for_each(|_| scale.count_step());
        assert!(scale.back_off());
        (0..1_999).for_each(|_| scale.count_step());
        assert_eq!(scale.factor, 32_768.0);
        scale.count_step();
        assert_eq!(scale, LossScale { factor: 65_536.0, streak: 0, skipped: 1 });
        (0..100_000).for_each(|_| scale.count_step());
        assert_eq!(scale.factor, HIGHEST);
    }
}

//! The parts of a tensor that no gradient reaches.

use std::fmt;

use serde::{Deserialize, Serialize};

/// The most ranges that the text names.
const SHOWN: usize = 4;

/// The dead indices of one axis. It displays as `16..32 of 48 on axis 1`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct DeadSlices {
    /// The axis, from 0.
    pub axis: usize,
    /// Its length.
    pub size: usize,
    /// The first index of each run, and the one after its last.
    pub ranges: Vec<[usize; 2]>,
}

impl DeadSlices {
    pub(crate) fn of(axis: usize, size: usize, is_dead: impl Fn(usize) -> bool) -> Self {
        let mut ranges: Vec<[usize; 2]> = Vec::new();
        for index in (0..size).filter(|&index| is_dead(index)) {
            match ranges.last_mut() {
                Some([_, end]) if *end == index => *end += 1,
                _ => ranges.push([index, index + 1]),
            }
        }
        Self { axis, size, ranges }
    }

    /// The number of dead indices.
    pub fn count(&self) -> usize {
        self.ranges.iter().map(|[start, end]| end.saturating_sub(*start)).fold(0, usize::saturating_add)
    }
}

impl fmt::Display for DeadSlices {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let shown: Vec<_> =
            self.ranges.iter().take(SHOWN).map(|[start, end]| format!("{start}..{end}")).collect();
        f.write_str(&shown.join(", "))?;
        if self.ranges.len() > SHOWN {
            write!(f, " and {} more ranges", self.ranges.len() - SHOWN)?;
        }
        write!(f, " of {} on axis {}", self.size, self.axis)
    }
}

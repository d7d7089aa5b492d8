//! Adam's moments in a byte each.
//!
//! A block of 256 values shares the exponent of its largest. Each byte is a float with three bits after the point,
//! counted down from there. Values are rounded up or down at random, in proportion: a moment that changes by a
//! thousandth in a step would otherwise never move.

use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};

use super::elements::AdamStep;
use super::spread;

const BLOCK: usize = 256;
/// A block is its exponent and then its values.
const STORED_BLOCK: usize = BLOCK + 1;
/// The blocks in one task.
const BLOCKS: usize = 64;
/// The low bits of an f32 that are rounded away. The rest, without the sign, is its level.
const DROPPED_BITS: u32 = 20;
const LEVELS_AN_OCTAVE: i32 = 8;
const SIGN: u8 = 0x80;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Moment {
    /// With a sign and 16 octaves. What is smaller becomes zero.
    First,
    /// With 32 octaves. What is smaller is rounded up, since the update is divided by its root.
    Second,
}

/// The bytes of one moment of this many `values`. All zeros stand for zeros.
pub(crate) fn stored_length(values: usize) -> usize {
    values + values.div_ceil(BLOCK)
}

/// Takes a `step` with stored moments, and returns the new weight. The rounding follows from `seed`.
pub(crate) fn adam(
    step: AdamStep,
    weight: &[f32],
    gradient: &[f32],
    [first, second]: [&mut [u8]; 2],
    seed: u64,
) -> Vec<f32> {
    let mut out = vec![0.0; weight.len()];
    let (length, stored) = (BLOCKS * BLOCK, BLOCKS * STORED_BLOCK);
    let moments = first.chunks_mut(stored).zip(second.chunks_mut(stored));
    let tasks = weight.chunks(length).zip(gradient.chunks(length)).zip(moments).zip(out.chunks_mut(length));
    spread(
        64 * weight.len(),
        tasks.enumerate(),
        |(), (task, (((weight, gradient), (first, second)), out))| {
            let mut rng = Xoshiro256PlusPlus::seed_from_u64(seed << 32 ^ task as u64);
            let (mut wide_first, mut wide_second) = (Moment::First.read(first), Moment::Second.read(second));
            out.copy_from_slice(&step.apply(weight, gradient, [&mut wide_first, &mut wide_second]));
            Moment::First.write(&wide_first, first, &mut rng);
            Moment::Second.write(&wide_second, second, &mut rng);
        },
    );
    out
}

impl Moment {
    fn highest_code(self) -> u8 {
        if self == Self::First { !SIGN } else { u8::MAX }
    }

    /// The level that the code 0 would have in a block with this `exponent`.
    fn floor(self, exponent: u8) -> i32 {
        (i32::from(exponent) + 1) * LEVELS_AN_OCTAVE - 1 - i32::from(self.highest_code())
    }

    fn read(self, stored: &[u8]) -> Vec<f32> {
        let mut values = Vec::with_capacity(stored.len());
        for block in stored.chunks(STORED_BLOCK) {
            let floor = self.floor(block[0]);
            values.extend(block[1..].iter().map(|&byte| {
                let code = byte & self.highest_code();
                let level = if code == 0 { 0 } else { (floor + i32::from(code)).max(0) as u32 };
                let size = f32::from_bits(level << DROPPED_BITS);
                if byte == code { size } else { -size }
            }));
        }
        values
    }

    fn write(self, values: &[f32], stored: &mut [u8], rng: &mut Xoshiro256PlusPlus) {
        let mut levels = [0; BLOCK];
        for (values, block) in values.chunks(BLOCK).zip(stored.chunks_mut(STORED_BLOCK)) {
            let levels = &mut levels[..values.len()];
            for (level, value) in levels.iter_mut().zip(values) {
                let nudge = rng.random::<u32>() >> (u32::BITS - DROPPED_BITS);
                *level = (value.abs().to_bits().saturating_add(nudge) >> DROPPED_BITS) as i32;
            }
            block[0] = (levels.iter().max().unwrap_or(&0) / LEVELS_AN_OCTAVE) as u8;
            let floor = self.floor(block[0]);
            for ((byte, level), &value) in block[1..].iter_mut().zip(levels).zip(values) {
                let least = i32::from(self == Self::Second && value > 0.0);
                *byte = (*level - floor).max(least) as u8 | if value < 0.0 { SIGN } else { 0 };
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn round_trip(moment: Moment, values: &[f32], seed: u64) -> Vec<f32> {
        let mut stored = vec![0; stored_length(values.len())];
        moment.write(values, &mut stored, &mut Xoshiro256PlusPlus::seed_from_u64(seed));
        moment.read(&stored)
    }

    #[test]
    fn a_value_comes_back_within_an_eighth_and_right_on_average() {
        let values = Vec::from_iter((0..300).map(|index| (-1.03f32).powi(index % 256) * 1e-9));
        let trips = Vec::from_iter((0..400).map(|seed| round_trip(Moment::First, &values, seed)));
        for (index, value) in values.iter().enumerate() {
            assert!(trips.iter().all(|trip| (trip[index] / value - 1.0).abs() <= 0.125));
            let mean = trips.iter().map(|trip| trip[index]).sum::<f32>() / 400.0;
            assert!((mean / value - 1.0).abs() < 0.015, "{mean} for {value}");
        }
    }

    #[test]
    fn a_faint_second_moment_never_becomes_zero() {
        assert_eq!(round_trip(Moment::First, &[1.0, -1e-9, 0.0], 0), [1.0, 0.0, 0.0]);
        let second = round_trip(Moment::Second, &[1.0, 1e-18, 0.0], 0);
        assert!(second[0] == 1.0 && second[1] > 1e-18 && second[2] == 0.0);
    }
}

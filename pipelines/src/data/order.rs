//! The order in which a run sees its samples. It follows from the seed alone, so it is the same on all ranks and after resuming.

use std::sync::{Mutex, PoisonError};

use gradzoo_ops::Rng;

use crate::PipelineError;
use crate::error::refuse;

/// A sample's place in a run. In a round, every rank takes one micro-batch, and all of them from one bucket.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Turn {
    pub(crate) round: usize,
    /// Its place among the samples of the round.
    pub(crate) offset: usize,
    /// How many those are.
    pub(crate) width: usize,
}

pub(super) struct Order {
    rng: Rng,
    buckets: Vec<Bucket>,
    /// For each round of a cycle: its bucket, and how many rounds that has had in the cycle.
    rounds: Latest<(usize, usize)>,
}

/// An endless stream of samples, which is shuffled anew for each pass.
struct Bucket {
    rng: Rng,
    samples: Vec<usize>,
    pass: Latest<usize>,
}

/// The list that was last asked for, with its number, so that it is not made again for each sample.
#[derive(Default)]
struct Latest<T>(Mutex<Option<(usize, Vec<T>)>>);

impl Order {
    /// Each of the `buckets` has the samples of one pass, at least one.
    pub(super) fn new(rng: Rng, buckets: Vec<Vec<usize>>) -> Self {
        let is_alone = buckets.len() == 1;
        let bucket = |(number, samples)| {
            let rng = if is_alone { rng.clone() } else { rng.fork(&format!("bucket {number}")) };
            Bucket { rng, samples, pass: Latest::default() }
        };
        Self {
            buckets: buckets.into_iter().enumerate().map(bucket).collect(),
            rounds: Latest::default(),
            rng,
        }
    }

    /// The samples in one pass.
    pub(super) fn len(&self) -> usize {
        self.buckets.iter().map(|bucket| bucket.samples.len()).sum()
    }

    /// The sample whose `turn` it is, and the generator for this use of it.
    pub(super) fn at(&self, Turn { round, offset, width }: Turn) -> (usize, Rng) {
        let (cycle, within) = (round / self.len(), round % self.len());
        let (bucket, earlier) = self.rounds.get(cycle, within, || self.cycle(cycle));
        let Bucket { rng, samples, pass } = &self.buckets[bucket];
        let position = (cycle * samples.len() + earlier) * width + offset;
        let number = position / samples.len();
        let shuffle = || shuffled(samples.clone(), rng.fork(&format!("pass {number}")));
        (pass.get(number, position % samples.len(), shuffle), rng.fork(&format!("sample {position}")))
    }

    /// A bucket has as many rounds in a cycle as it has samples, so a picture in a small one counts as much as any
    /// other. Its rounds are spread evenly, each at a random time in its own stretch, so every epoch has its share.
    fn cycle(&self, number: usize) -> Vec<(usize, usize)> {
        const MOMENTS: usize = 1 << 20;
        let (mut rng, mut rounds) = (self.rng.fork(&format!("cycle {number}")), Vec::new());
        for (bucket, Bucket { samples, .. }) in self.buckets.iter().enumerate() {
            for earlier in 0..samples.len() {
                rounds.push(((earlier * MOMENTS + rng.below(MOMENTS)) / samples.len(), bucket, earlier));
            }
        }
        rounds.sort_unstable();
        rounds.into_iter().map(|(_, bucket, earlier)| (bucket, earlier)).collect()
    }
}

impl<T: Copy> Latest<T> {
    fn get(&self, number: usize, index: usize, make: impl FnOnce() -> Vec<T>) -> T {
        let mut latest = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        latest.take_if(|(own, _)| *own != number);
        latest.get_or_insert_with(|| (number, make())).1[index]
    }
}

/// Of `all` samples, which are `what`, at most `most_samples` that the seed chooses, in their order, each with whether it is held out.
pub(super) fn choose(
    (all, what): (usize, &str),
    most_samples: Option<usize>,
    split: f64,
    seed: u64,
) -> Result<Vec<(usize, bool)>, PipelineError> {
    let mut chosen = shuffled((0..all).collect(), Rng::new(seed).fork("samples"));
    chosen.truncate(most_samples.unwrap_or(usize::MAX));
    let held = (split * chosen.len() as f64).ceil() as usize;
    if held >= chosen.len() {
        let expected = format!("a share that leaves one of the {} {what} to train on", chosen.len());
        return refuse("validation_split", expected, split);
    }
    let mut chosen =
        Vec::from_iter(chosen.into_iter().enumerate().map(|(place, index)| (index, place < held)));
    chosen.sort_unstable();
    Ok(chosen)
}

/// The samples that are `held_out`, or without any, `all`. If there are more than `most`, they are at even distances.
pub(super) fn for_validation(held_out: &[usize], all: usize, most: usize) -> impl Iterator<Item = usize> {
    let all = if held_out.is_empty() { all } else { held_out.len() };
    let count = all.min(most);
    (0..count)
        .map(move |number| number * all / count)
        .map(|place| held_out.get(place).copied().unwrap_or(place))
}

pub(crate) fn shuffled<T>(mut items: Vec<T>, mut rng: Rng) -> Vec<T> {
    for index in 1..items.len() {
        items.swap(index, rng.below(index + 1));
    }
    items
}

#[cfg(test)]
mod tests {
    use super::*;

    const WIDTH: usize = 4;

    fn rounds(order: &Order, rounds: impl Iterator<Item = usize>) -> Vec<[usize; WIDTH]> {
        rounds
            .map(|round| std::array::from_fn(|offset| order.at(Turn { round, offset, width: WIDTH }).0))
            .collect()
    }

    fn uneven() -> Order {
        Order::new(Rng::new(3), vec![vec![0], (1..4).collect(), (4..40).collect()])
    }

    #[test]
    fn a_round_has_one_bucket_and_every_picture_counts_alike() {
        let seen = rounds(&uneven(), 0..80);
        let bucket = |sample: usize| usize::from(sample >= 1) + usize::from(sample >= 4);
        assert!(seen.iter().all(|round| round.iter().all(|&sample| bucket(sample) == bucket(round[0]))));
        for sample in 0..40 {
            assert_eq!(seen.concat().iter().filter(|&&own| own == sample).count(), 2 * WIDTH, "{sample}");
        }
        // The large bucket has nine of an epoch's ten rounds, or one more or fewer.
        assert!(seen.chunks(10).all(|epoch| epoch.iter().filter(|round| bucket(round[0]) == 2).count() >= 8));
    }

    #[test]
    fn a_round_does_not_depend_on_those_that_were_asked_for_before() {
        let mut backwards = rounds(&uneven(), (0..100).rev());
        backwards.reverse();
        assert_eq!(rounds(&uneven(), 0..100), backwards);
    }
}

//! Broken checkpoints, reducers, operations and losses.

use burn::tensor::Tensor;
use gradzoo_checkpointing::{Call, Checkpoint, Output};
use gradzoo_ops::{AnyTensor, Rng, custom_vjp, stats};
use gradzoo_training::{Collective, CollectiveError, LossError, Objective, ThreadRank};

use super::net::Net;
use super::toy::{Batch, Toy};

type Tensors = Result<Vec<AnyTensor>, CollectiveError>;

/// A checkpoint that keeps every activation.
pub(super) struct NoOp;

impl Checkpoint for NoOp {
    fn run(&self, call: Call<'_>) -> Output {
        call.run()
    }
}

/// A connection with another way to add gradients up.
pub(super) struct Reducer(pub(super) ThreadRank, pub(super) fn(&mut ThreadRank, Vec<AnyTensor>) -> Tensors);

impl Collective for Reducer {
    fn rank(&self) -> usize {
        self.0.rank()
    }

    fn size(&self) -> usize {
        self.0.size()
    }

    fn gather(&mut self, bytes: Vec<u8>) -> Result<Vec<Vec<u8>>, CollectiveError> {
        self.0.gather(bytes)
    }

    fn broadcast(&mut self, tensors: Vec<AnyTensor>) -> Tensors {
        self.0.broadcast(tensors)
    }

    fn sum(&mut self, tensors: Vec<AnyTensor>) -> Tensors {
        self.1(&mut self.0, tensors)
    }
}

/// A rank that did not use a parameter takes no part in its reduction.
pub(super) fn among_users(rank: &mut ThreadRank, own: Vec<AnyTensor>) -> Tensors {
    let sums = rank.sum(own.clone())?;
    Ok(own.into_iter().zip(sums).map(|(own, sum)| if stats::norm(&own) == 0.0 { own } else { sum }).collect())
}

/// The ranks' own means are added up. The step hands in shares of the overall mean, so they are scaled back first.
pub(super) fn undivided(rank: &mut ThreadRank, shares: Vec<AnyTensor>) -> Tensors {
    let size = rank.size() as f64;
    rank.sum(shares.into_iter().map(|share| share * size).collect())
}

/// The last rank drops its connection without a word, and goes on alone.
pub(super) fn last_leaves(rank: &mut ThreadRank, own: Vec<AnyTensor>) -> Tensors {
    if rank.rank() + 1 == rank.size() {
        *rank = ThreadRank::group(1).remove(0);
    }
    rank.sum(own)
}

/// A fused square, whose hand-written backward pass takes its slope to be `factor * x`.
pub(super) fn square(x: Tensor<2>, factor: f64) -> Tensor<2> {
    let (x, plain) = (AnyTensor::from(x.clone()), x.without_autodiff());
    let output = AnyTensor::from(plain.clone().square()).constant_on(&x.device());
    let backward = move |gradients: Vec<Option<AnyTensor>>| {
        gradients
            .into_iter()
            .map(|gradient| Some((gradient?.into_ranked::<2>() * plain.clone() * factor).into()))
            .collect()
    };
    custom_vjp(vec![output], &[x], backward).swap_remove(0).into_ranked()
}

/// A loss that is not divided by the number of micro-batches. The step divides, so this multiplies.
pub(super) struct Summed<'a>(pub(super) &'a Toy, pub(super) usize);

impl Objective<Net> for Summed<'_> {
    type Batch = Batch;

    fn loss(&self, net: &Net, batch: &Batch, _: &mut Rng) -> Result<Tensor<1>, LossError> {
        Ok(self.0.error(net, batch) * self.1 as f64)
    }
}

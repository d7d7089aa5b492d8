//! Ranks as threads with a card each, whose sums go through Burn's NCCL.

use burn::tensor::Device;
use burn::tensor::distributed::{ReduceOperation, all_reduce};
use gradzoo_ops::AnyTensor;

use super::{ThreadRank, buckets};
use crate::{Collective, CollectiveError};

pub(super) struct NcclRank {
    thread: ThreadRank,
    cards: Vec<Device>,
}

impl NcclRank {
    pub(super) fn new(thread: ThreadRank, cards: &[Device]) -> Self {
        Self { thread, cards: cards.iter().map(|card| card.clone().without_autodiff()).collect() }
    }
}

impl Collective for NcclRank {
    fn rank(&self) -> usize {
        self.thread.rank()
    }

    fn size(&self) -> usize {
        self.thread.size()
    }

    fn gather(&mut self, bytes: Vec<u8>) -> Result<Vec<Vec<u8>>, CollectiveError> {
        self.thread.gather(bytes)
    }

    fn broadcast(&mut self, tensors: Vec<AnyTensor>) -> Result<Vec<AnyTensor>, CollectiveError> {
        self.thread.broadcast(tensors)
    }

    fn sum(&mut self, tensors: Vec<AnyTensor>) -> Result<Vec<AnyTensor>, CollectiveError> {
        self.thread.meet("sum", &tensors)?;
        let sums = buckets::through(tensors, |bucket| {
            // NCCL waits for ever for a rank that does not come, so no rank enters it until all are at the door.
            self.thread.meet("sum of a bucket", &[])?;
            Ok(all_reduce(bucket, ReduceOperation::Sum, self.cards.clone()).resolve())
        })?;
        // A rank that went on could have another's card send it a tensor before that card has joined the sum.
        self.thread.meet("end of a sum", &sums)?;
        Ok(sums)
    }
}

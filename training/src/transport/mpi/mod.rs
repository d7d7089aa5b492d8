//! Ranks as the processes of an MPI job.
//!
//! MPI's own collectives neither time out nor say which rank is missing, and do not promise every rank the same bits.
//! So every call here is one or two rounds in which each rank sends each other a message.

mod arrival;
mod job;
mod post;

use std::sync::Arc;
use std::time::{Duration, Instant};

use burn::tensor::{DType, Device, Tensor, TensorData};
use gradzoo_ops::AnyTensor;

pub(super) use job::Job;

use super::buckets;
use crate::{Collective, CollectiveError};

/// It travels with every message, so that ranks that are out of step do not take one kind for another.
#[derive(Clone, Copy, Debug)]
enum Call {
    Gather,
    Broadcast,
    Sum,
}

pub(super) struct MpiRank {
    job: Arc<Job>,
    line: u64,
    timeout: Duration,
}

impl MpiRank {
    pub(super) fn new(job: Arc<Job>, timeout: Duration) -> Self {
        Self { line: job.open(), job, timeout }
    }

    /// Sends each rank what `part` makes for it, and returns what each has sent.
    fn round(&self, call: Call, part: impl Fn(usize) -> Vec<u8>) -> Result<Vec<Vec<u8>>, CollectiveError> {
        let own = self.rank();
        for to in (0..self.size()).filter(|&to| to != own) {
            let mut bytes = part(to);
            bytes.push(call as u8);
            self.job.send(self.line, to, bytes);
        }
        let start = Instant::now();
        let receive = |from: usize| {
            if from == own {
                return Ok(part(own));
            }
            let mut bytes = self.job.receive(self.line, from, start, self.timeout)?;
            if bytes.pop() == Some(call as u8) {
                Ok(bytes)
            } else {
                Err(CollectiveError::OutOfStep(format!(
                    "rank {own} called {call:?}, and rank {from} something else"
                )))
            }
        };
        (0..self.size()).map(receive).collect()
    }

    /// Packs `tensors` into buckets, once all ranks have the same shapes, and gives `carry` the bytes of each.
    fn in_buckets(
        &self,
        call: Call,
        tensors: Vec<AnyTensor>,
        carry: impl Fn(&[u8], DType) -> Result<Vec<u8>, CollectiveError>,
    ) -> Result<Vec<AnyTensor>, CollectiveError> {
        let own =
            format!("{:?}", Vec::from_iter(tensors.iter().map(|tensor| (tensor.dtype(), tensor.shape()))));
        let lists = self.round(call, |_| own.clone().into_bytes())?;
        if let Some(other) = lists.iter().position(|list| *list != lists[0]) {
            let difference =
                format!("ranks 0 and {other} called {call:?} on tensors of different shapes or types");
            return Err(CollectiveError::OutOfStep(difference));
        }
        buckets::through(tensors, |bucket| {
            let (dtype, device) = (bucket.dtype(), bucket.device());
            Ok(tensor(carry(bucket.into_data().as_bytes(), dtype)?, dtype, &device))
        })
    }
}

fn tensor(bytes: Vec<u8>, dtype: DType, device: &Device) -> Tensor<1> {
    let length = bytes.len() / dtype.size();
    Tensor::from_data(TensorData::from_bytes_vec(bytes, [length], dtype), (device, dtype))
}

impl Collective for MpiRank {
    fn rank(&self) -> usize {
        self.job.place.rank
    }

    fn size(&self) -> usize {
        self.job.place.size
    }

    fn gather(&mut self, bytes: Vec<u8>) -> Result<Vec<Vec<u8>>, CollectiveError> {
        self.round(Call::Gather, |_| bytes.clone())
    }

    fn broadcast(&mut self, tensors: Vec<AnyTensor>) -> Result<Vec<AnyTensor>, CollectiveError> {
        self.in_buckets(Call::Broadcast, tensors, |bytes, _| {
            let part = |_| if self.rank() == 0 { bytes.to_vec() } else { Vec::new() };
            Ok(self.round(Call::Broadcast, part)?.swap_remove(0))
        })
    }

    /// Each rank adds up one stretch of a bucket, in the order of the ranks, and sends it to all.
    fn sum(&mut self, tensors: Vec<AnyTensor>) -> Result<Vec<AnyTensor>, CollectiveError> {
        self.in_buckets(Call::Sum, tensors, |bytes, dtype| {
            let edge = |rank: usize| bytes.len() / dtype.size() * rank / self.size() * dtype.size();
            let stretches = self.round(Call::Sum, |to| bytes[edge(to)..edge(to + 1)].to_vec())?;
            let terms = stretches.into_iter().filter(|stretch| !stretch.is_empty());
            let sum = terms.map(|term| tensor(term, dtype, &Device::flex())).reduce(|sum, term| sum + term);
            let sum = sum.map(|sum| sum.into_data().as_bytes().to_vec()).unwrap_or_default();
            Ok(self.round(Call::Sum, |_| sum.clone())?.concat())
        })
    }
}

impl Drop for MpiRank {
    fn drop(&mut self) {
        self.job.close(self.line);
    }
}

//! Ranks as threads of one process.

use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::time::{Duration, Instant};

use burn::tensor::Device;
use gradzoo_ops::{AnyTensor, devices};

use super::buckets;
use crate::{Collective, CollectiveError};

pub(super) const TIMEOUT: Duration = Duration::from_secs(600);

/// A rank that is a thread. Ranks on one device exchange handles, so a broadcast copies nothing. Between
/// devices, sums travel in buckets.
#[derive(Debug)]
pub struct ThreadRank {
    rank: usize,
    /// One channel to and from each rank, this one included, so that a dropped rank shows at once.
    outboxes: Vec<Sender<Message>>,
    inboxes: Vec<Receiver<Message>>,
    timeout: Duration,
}

type Combine = fn(&mut dyn Iterator<Item = AnyTensor>) -> Option<AnyTensor>;

#[derive(Clone, Debug)]
struct Message {
    call: &'static str,
    bytes: Vec<u8>,
    tensors: Vec<AnyTensor>,
}

impl Message {
    fn device(&self) -> Option<Device> {
        self.tensors.first().map(AnyTensor::device)
    }
}

impl ThreadRank {
    /// Connects `size` ranks, one for each thread. Each waits up to ten minutes for the others.
    pub fn group(size: usize) -> Vec<Self> {
        let new = |rank| Self { rank, outboxes: Vec::new(), inboxes: Vec::new(), timeout: TIMEOUT };
        let mut ranks: Vec<_> = (0..size).map(new).collect();
        for from in 0..size {
            for to in 0..size {
                let (outbox, inbox) = channel();
                ranks[from].outboxes.push(outbox);
                ranks[to].inboxes.push(inbox);
            }
        }
        ranks
    }

    /// Sets how long one call waits for a rank that is still alive.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// Waits until all ranks have come to this `call` with tensors of these shapes, and says whether those are all
    /// on one device.
    pub(super) fn meet(
        &mut self,
        call: &'static str,
        tensors: &[AnyTensor],
    ) -> Result<bool, CollectiveError> {
        let messages = self.exchange(Message { call, bytes: Vec::new(), tensors: tensors.to_vec() })?;
        Ok(messages.iter().all(|message| message.device() == messages[0].device()))
    }

    fn exchange(&mut self, own: Message) -> Result<Vec<Message>, CollectiveError> {
        // A rank must add its own tensors as the others see them, and not fused with the work that makes them.
        own.tensors.iter().take(1).for_each(|tensor| devices::separate(&tensor.device()));
        for outbox in &self.outboxes {
            // A rank that is gone is reported below, when its message is missed.
            outbox.send(own.clone()).ok();
        }
        let start = Instant::now();
        let receive = |(rank, inbox): (usize, &Receiver<Message>)| {
            let message = inbox.recv_timeout(self.timeout.saturating_sub(start.elapsed())).map_err(
                |error| match error {
                    RecvTimeoutError::Disconnected => CollectiveError::Lost(rank),
                    RecvTimeoutError::Timeout => CollectiveError::Timeout(rank, self.timeout),
                },
            )?;
            let shapes = |message: &Message| message.tensors.iter().map(AnyTensor::shape).collect::<Vec<_>>();
            if message.call != own.call || shapes(&message) != shapes(&own) {
                return Err(CollectiveError::OutOfStep(format!(
                    "rank {} called `{}` and rank {rank} called `{}`, on {} and {} tensors that must have equal shapes",
                    self.rank,
                    own.call,
                    message.call,
                    own.tensors.len(),
                    message.tensors.len(),
                )));
            }
            if let Some(device) = own.device()
                && rank != self.rank
                && message.device().as_ref() == Some(&device)
                && !devices::keeps_order(&device)
            {
                return Err(CollectiveError::SeveralStreams(devices::describe(&device)));
            }
            Ok(message)
        };
        self.inboxes.iter().enumerate().map(receive).collect()
    }

    /// For each of `tensors`, `combine` of the ranks' versions of it, in the order of the ranks.
    fn combine(
        &mut self,
        call: &'static str,
        tensors: Vec<AnyTensor>,
        combine: Combine,
    ) -> Result<Vec<AnyTensor>, CollectiveError> {
        let messages = self.exchange(Message { call, bytes: Vec::new(), tensors: tensors.clone() })?;
        // Taken one by one, so that each rank's tensor is freed as soon as all ranks have used it.
        let mut ranks: Vec<_> = messages.into_iter().map(|message| message.tensors.into_iter()).collect();
        let result = |own: AnyTensor| {
            let versions: Vec<_> = ranks.iter_mut().filter_map(Iterator::next).collect();
            combine(&mut versions.into_iter().map(|version| version.constant_on(&own.device())))
                .unwrap_or(own)
        };
        Ok(tensors.into_iter().map(result).collect())
    }
}

impl Collective for ThreadRank {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.inboxes.len()
    }

    fn gather(&mut self, bytes: Vec<u8>) -> Result<Vec<Vec<u8>>, CollectiveError> {
        let messages = self.exchange(Message { call: "gather", bytes, tensors: Vec::new() })?;
        Ok(messages.into_iter().map(|message| message.bytes).collect())
    }

    fn broadcast(&mut self, tensors: Vec<AnyTensor>) -> Result<Vec<AnyTensor>, CollectiveError> {
        self.combine("broadcast", tensors, |versions| versions.next())
    }

    fn sum(&mut self, tensors: Vec<AnyTensor>) -> Result<Vec<AnyTensor>, CollectiveError> {
        let add: Combine = |versions| versions.reduce(|sum, version| sum + version);
        if self.meet("sum", &tensors)? {
            return self.combine("sum", tensors, add);
        }
        buckets::through(tensors, |bucket| {
            Ok(self.combine("sum", vec![bucket.into()], add)?.remove(0).into_ranked())
        })
    }
}

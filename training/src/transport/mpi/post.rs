//! The one thread that calls MPI. Any of those calls can block for ever, so the ranks wait for this thread instead.

use std::collections::{BTreeMap, VecDeque};
use std::sync::mpsc::{Receiver, Sender, TryRecvError};
use std::time::{Duration, Instant};

use mpi::Threading;
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, Destination, Source};

use super::arrival::Arrival;
use crate::transport::place::Place;

/// What one process sends another.
pub(super) enum Letter {
    /// Bytes on this line, or none to close it.
    OnLine(u64, Option<Vec<u8>>),
    /// The sender has been waiting a while for this rank, or is waiting no longer.
    Waiting(Option<usize>),
    /// The sender's last.
    Leaving,
}

const BYTES: i32 = 0;
const CLOSED: i32 = 1;
const LEAVING: i32 = 2;
const WAITING: i32 = 3;

/// A large letter moves only while MPI is called, so for this long the post does not sleep over one.
const USUAL_TRANSFER: Duration = Duration::from_secs(1);

impl Letter {
    /// MPI's tag, and the bytes with the line's number after them.
    fn seal(self) -> (i32, Vec<u8>) {
        let (tag, mut bytes, line) = match self {
            Self::OnLine(line, Some(bytes)) => (BYTES, bytes, line),
            Self::OnLine(line, None) => (CLOSED, Vec::new(), line),
            Self::Waiting(rank) => (WAITING, Vec::new(), rank.map_or(0, |rank| rank as u64 + 1)),
            Self::Leaving => (LEAVING, Vec::new(), 0),
        };
        bytes.extend(line.to_le_bytes());
        (tag, bytes)
    }

    fn open(tag: i32, mut bytes: Vec<u8>) -> Self {
        let Some(line) = bytes.last_chunk().map(|line| u64::from_le_bytes(*line)).filter(|_| tag != LEAVING)
        else {
            return Self::Leaving;
        };
        if tag == WAITING {
            return Self::Waiting((line as usize).checked_sub(1));
        }
        bytes.truncate(bytes.len() - size_of::<u64>());
        Self::OnLine(line, (tag == BYTES).then_some(bytes))
    }
}

/// Starts MPI and carries letters, until `outgoing` has disconnected and all other processes have left.
pub(super) fn run(
    started: &Sender<Place>,
    outgoing: &Receiver<(usize, Letter)>,
    deliver: impl Fn(usize, Letter),
) {
    let Some((universe, _)) = mpi::initialize_with_threading(Threading::Funneled) else {
        return;
    };
    let world = universe.world();
    let rank_on_host = world.split_shared(world.rank()).rank() as usize;
    started.send(Place { rank: world.rank() as usize, size: world.size() as usize, rank_on_host }).ok();

    let mut post = Post {
        world: &world,
        outgoing,
        deliver,
        arriving: BTreeMap::new(),
        present: world.size() - 1,
        last_busy: Instant::now(),
    };
    loop {
        match outgoing.try_recv() {
            Ok(first) => post.send(first),
            Err(TryRecvError::Disconnected) if post.present == 0 => return,
            Err(_) => post.receive(),
        }
    }
}

struct Post<'a, F> {
    world: &'a SimpleCommunicator,
    outgoing: &'a Receiver<(usize, Letter)>,
    deliver: F,
    /// By their senders, in the order in which they were sent.
    arriving: BTreeMap<usize, VecDeque<Arrival>>,
    /// How many others have not left.
    present: i32,
    last_busy: Instant,
}

impl<F: Fn(usize, Letter)> Post<'_, F> {
    /// Sends `first` and the letters behind it. A large one is not sent until the other side takes it, which a rank
    /// that is stopped never does. So meanwhile it goes on receiving, and sending to the others.
    fn send(&mut self, first: (usize, Letter)) {
        let letters = [first].into_iter().chain(self.outgoing.try_iter());
        let sealed = Vec::from_iter(letters.map(|(to, letter)| (to, letter.seal())));
        self.last_busy = Instant::now();
        mpi::request::scope(|scope| {
            let mut pending = Vec::from_iter(sealed.iter().map(|(to, (tag, bytes))| {
                self.world.process_at_rank(*to as i32).immediate_send_with_tag(scope, &bytes[..], *tag)
            }));
            loop {
                pending = pending.into_iter().filter_map(|request| request.test().err()).collect();
                if pending.is_empty() {
                    return;
                }
                match self.outgoing.try_recv() {
                    Ok(next) => self.send(next),
                    Err(_) => self.receive(),
                }
            }
        });
    }

    /// Delivers the letters that are whole, or sleeps a little. MPI can only be polled, and the cores are needed for training.
    fn receive(&mut self) {
        let found = self.world.any_process().immediate_matched_probe();
        let is_new = found.is_some();
        if let Some((message, status)) = found {
            let queue = self.arriving.entry(status.source_rank() as usize).or_default();
            queue.push_back(Arrival::start(message, &status));
            self.last_busy = Instant::now();
        }
        for (&from, queue) in &mut self.arriving {
            while let Some((tag, bytes)) = queue.front_mut().and_then(Arrival::finish) {
                queue.pop_front();
                let letter = Letter::open(tag, bytes);
                self.present -= i32::from(matches!(letter, Letter::Leaving));
                (self.deliver)(from, letter);
                self.last_busy = Instant::now();
            }
        }
        self.arriving.retain(|_, queue| !queue.is_empty());
        let idle = self.last_busy.elapsed();
        if !is_new && (self.arriving.is_empty() || idle > USUAL_TRANSFER) {
            std::thread::sleep((idle / 8).clamp(Duration::from_micros(10), Duration::from_millis(2)));
        }
    }
}

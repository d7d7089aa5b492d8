//! This process's part in an MPI job: its lines to the others, and the messages that wait on them.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, Weak};
use std::time::{Duration, Instant};

use super::post::{self, Letter};
use crate::transport::place::Place;
use crate::{CollectiveError, TrainError};

/// After this long a rank says whom it is waiting for, so that it is not blamed for that one.
const A_WHILE: Duration = Duration::from_millis(100);
/// It says so this often within a timeout, since a rank that dies while it waits cannot take its word back.
const REMINDERS: u32 = 8;

/// A *line* is one connection of all ranks. Each process numbers its lines as it opens them.
#[derive(Debug)]
pub(in crate::transport) struct Job {
    pub(in crate::transport) place: Place,
    outgoing: Sender<(usize, Letter)>,
    inbox: Arc<Inbox>,
    /// It disconnects when MPI has ended.
    ended: Mutex<Receiver<Place>>,
    timeout: Duration,
}

#[derive(Debug, Default)]
struct Inbox {
    state: Mutex<State>,
    arrived: Condvar,
}

#[derive(Debug, Default)]
struct State {
    /// By line and sender. None stands for the sender's closing the line.
    waiting: HashMap<(u64, usize), VecDeque<Option<Vec<u8>>>>,
    lines_opened: u64,
    open: HashSet<u64>,
    /// For each rank that has been waiting a while, for which, and when it last said so.
    held_up: HashMap<usize, (usize, Instant)>,
    /// The ranks that have left the job.
    gone: HashSet<usize>,
    /// The first timeout. What a stalled rank will still send is unknown, so nothing works after it.
    broken: Option<CollectiveError>,
}

impl State {
    /// The rank that `late` is waiting for in its turn, and so on. In a circle it is the one that fell silent first.
    fn culprit(&self, late: usize, own: usize) -> usize {
        let (mut chain, mut last) = (vec![own, late], late);
        while let Some(&(next, _)) = self.held_up.get(&last) {
            if let Some(start) = chain.iter().position(|&rank| rank == next) {
                let words =
                    chain[start..].iter().filter_map(|&rank| Some((self.held_up.get(&rank)?.1, rank)));
                return words.min().map_or(last, |(_, rank)| rank);
            }
            chain.push(next);
            last = next;
        }
        last
    }
}

impl Inbox {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn deliver(&self, from: usize, letter: Letter) {
        let mut state = self.state();
        match letter {
            Letter::OnLine(line, _) if line < state.lines_opened && !state.open.contains(&line) => {}
            Letter::OnLine(line, bytes) => state.waiting.entry((line, from)).or_default().push_back(bytes),
            Letter::Waiting(Some(rank)) => drop(state.held_up.insert(from, (rank, Instant::now()))),
            Letter::Waiting(None) => drop(state.held_up.remove(&from)),
            Letter::Leaving => drop(state.gone.insert(from)),
        }
        self.arrived.notify_all();
    }
}

impl Job {
    /// Starts MPI, or returns the job that is running.
    pub(in crate::transport) fn join(timeout: Duration) -> Result<Arc<Self>, TrainError> {
        static RUNNING: Mutex<Weak<Job>> = Mutex::new(Weak::new());
        let mut running = RUNNING.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(job) = running.upgrade() {
            return Ok(job);
        }
        let (inbox, (outgoing, to_send), (started, ended)) = (Arc::<Inbox>::default(), channel(), channel());
        let deliveries = inbox.clone();
        std::thread::spawn(move || {
            post::run(&started, &to_send, |from, letter| deliveries.deliver(from, letter))
        });
        let place = ended.recv_timeout(timeout).map_err(|error| match error {
            std::sync::mpsc::RecvTimeoutError::Timeout => {
                TrainError::setting("MPI", "all processes to start", format!("one missing after {timeout:?}"))
            }
            _ => TrainError::setting("MPI", "one start in a process", "that it has been started before"),
        })?;
        let job = Arc::new(Self { place, outgoing, inbox, ended: Mutex::new(ended), timeout });
        *running = Arc::downgrade(&job);
        Ok(job)
    }

    pub(super) fn open(&self) -> u64 {
        let mut state = self.inbox.state();
        let line = state.lines_opened;
        state.lines_opened += 1;
        state.open.insert(line);
        line
    }

    pub(super) fn close(&self, line: u64) {
        let mut state = self.inbox.state();
        // After a timeout, those who wait for this rank are to blame the one that it waited for.
        if state.broken.is_none() {
            self.tell_others(|| Letter::OnLine(line, None));
        }
        state.open.remove(&line);
        state.waiting.retain(|&(other, _), _| other != line);
    }

    pub(super) fn send(&self, line: u64, to: usize, bytes: Vec<u8>) {
        // If the post has ended, the answer is missed.
        self.outgoing.send((to, Letter::OnLine(line, Some(bytes)))).ok();
    }

    pub(super) fn receive(
        &self,
        line: u64,
        from: usize,
        start: Instant,
        timeout: Duration,
    ) -> Result<Vec<u8>, CollectiveError> {
        let (mut state, mut has_told, mut next_word) = (self.inbox.state(), false, A_WHILE);
        let outcome = loop {
            if let Some(error) = &state.broken {
                return Err(error.clone());
            }
            let queue = state.waiting.entry((line, from)).or_default();
            if let Some(bytes) = queue.pop_front_if(|letter| letter.is_some()).flatten() {
                break Ok(bytes);
            }
            if !queue.is_empty() || state.gone.contains(&from) {
                break Err(CollectiveError::Lost(from));
            }
            let waited = start.elapsed();
            if waited >= next_word {
                self.tell_others(|| Letter::Waiting(Some(from)));
                (has_told, next_word) = (true, waited + timeout / REMINDERS);
            }
            if waited >= timeout {
                state.broken = Some(CollectiveError::Timeout(state.culprit(from, self.place.rank), timeout));
            } else {
                let pause = next_word.min(timeout) - waited;
                state =
                    self.inbox.arrived.wait_timeout(state, pause).unwrap_or_else(PoisonError::into_inner).0;
            }
        };
        if has_told {
            self.tell_others(|| Letter::Waiting(None));
        }
        outcome
    }

    fn tell_others(&self, letter: impl Fn() -> Letter) {
        for to in (0..self.place.size).filter(|&to| to != self.place.rank) {
            self.outgoing.send((to, letter())).ok();
        }
    }
}

impl Drop for Job {
    /// A process that exits before MPI has ended makes `mpirun` kill the others, which is right only after a timeout.
    fn drop(&mut self) {
        if self.inbox.state().broken.is_none() {
            self.tell_others(|| Letter::Leaving);
            self.outgoing = channel().0;
            self.ended.get_mut().unwrap_or_else(PoisonError::into_inner).recv_timeout(self.timeout).ok();
        }
    }
}

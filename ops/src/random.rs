//! Seeded randomness: a generator that is passed around, and a way to tame Burn's process-wide one.

use std::cell::{Cell, RefCell};
use std::sync::{Mutex, MutexGuard, PoisonError};

use burn::tensor::{Device, Distribution, Tensor, TensorData};
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use rand_distr::StandardNormal;

use crate::AnyTensor;

/// A seeded generator that gives the same numbers on every machine, device and thread.
#[derive(Clone, Debug)]
pub struct Rng {
    seed: u64,
    stream: Xoshiro256PlusPlus,
}

impl Rng {
    /// Starts the stream that `seed` names.
    pub fn new(seed: u64) -> Self {
        Self { seed, stream: Xoshiro256PlusPlus::seed_from_u64(seed) }
    }

    /// An independent stream. It depends on the seed and `label`, not on what was drawn so far.
    pub fn fork(&self, label: &str) -> Self {
        Self::new(xxhash_rust::xxh3::xxh3_64_with_seed(label.as_bytes(), self.seed))
    }

    /// Draws 64 bits.
    pub fn next_u64(&mut self) -> u64 {
        self.stream.random()
    }

    /// Draws a whole number below `end`, or 0 if `end` is 0.
    pub fn below(&mut self, end: usize) -> usize {
        self.stream.random_range(0..end.max(1) as u64) as usize
    }

    /// Draws a constant from the normal distribution around zero.
    pub fn normal(&mut self, shape: &[usize], deviation: f32, device: &Device) -> AnyTensor {
        self.fill(shape, device, |stream| deviation * stream.sample::<f32, _>(StandardNormal))
    }

    /// Draws a constant uniformly from `-bound..bound`.
    pub fn uniform(&mut self, shape: &[usize], bound: f32, device: &Device) -> AnyTensor {
        self.fill(shape, device, |stream| bound * (2.0 * stream.random::<f32>() - 1.0))
    }

    fn fill(
        &mut self,
        shape: &[usize],
        device: &Device,
        draw: impl Fn(&mut Xoshiro256PlusPlus) -> f32,
    ) -> AnyTensor {
        let values: Vec<f32> = (0..shape.iter().product()).map(|_: usize| draw(&mut self.stream)).collect();
        AnyTensor::from_data(TensorData::new(values, shape.to_vec()), device)
    }
}

static BURN_GENERATOR: Mutex<()> = Mutex::new(());

thread_local! {
    /// The seeded regions that this thread is in, each with the stream that seeds the regions inside it.
    static REGIONS: RefCell<Vec<Rng>> = const { RefCell::new(Vec::new()) };
    /// What this thread has seen drawn, while it is in a [`watched`] region.
    static WATCH: Cell<Option<Watch>> = const { Cell::new(None) };
}

/// Runs `work` with Burn's generator seeded by `seed`, and keeps other seeded regions out meanwhile.
///
/// Burn's generator is process-wide, and its `Dropout` and initialisers draw from it. Two runs of a region
/// draw the same numbers provided that no other thread draws outside a region. Regions nest. `work` must not
/// wait for another thread that opens one.
pub fn seeded<T>(seed: u64, device: &Device, work: impl FnOnce() -> T) -> T {
    Region::open(Some(seed), device).run(|_| work())
}

/// Like [`seeded`], with a new seed, which `work` is told so that it can be run again.
///
/// The seed follows from that of the enclosing region, or from Burn's generator outside any.
pub fn reseeded<T>(device: &Device, work: impl FnOnce(u64) -> T) -> T {
    Region::open(None, device).run(work)
}

/// What was drawn from Burn's generator during a [`watched`] region, by any thread.
///
/// Two runs with one seed have equal values if they drew equally much.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Draws(Option<u64>);

impl Draws {
    /// Whether anything was drawn.
    pub fn any(self) -> bool {
        self.0.is_some()
    }
}

/// Like [`seeded`], and also tells what was drawn meanwhile, in the regions inside it too.
///
/// Inside another watched region, it also tells of what was drawn there before.
pub fn watched<T>(seed: u64, device: &Device, work: impl FnOnce() -> T) -> (T, Draws) {
    seeded(seed, device, || {
        let outer = WATCH.get();
        let _end = EndOfWatch { is_outermost: outer.is_none() };
        WATCH.set(outer.or(Some(Watch { seed, draws: Draws::default() })));
        let result = work();
        reseed(device, seed);
        (result, WATCH.get().map(|watch| watch.draws).unwrap_or_default())
    })
}

#[derive(Clone, Copy)]
struct Watch {
    /// The seed that the generator was last given.
    seed: u64,
    /// What was drawn before that.
    draws: Draws,
}

impl Watch {
    /// Adds what was drawn since the last seed. The generator must be seeded anew afterwards.
    fn look(self, device: &Device) -> Draws {
        let next = draw_bits(device);
        let is_first_draw = || {
            device.seed(self.seed);
            draw_bits(device) == next
        };
        // Twice, since another thread may move the generator just as far before one comparison.
        if is_first_draw() && is_first_draw() {
            return self.draws;
        }
        Draws(Some(self.draws.0.unwrap_or(0).rotate_left(1) ^ next))
    }
}

struct EndOfWatch {
    is_outermost: bool,
}

impl Drop for EndOfWatch {
    fn drop(&mut self) {
        if self.is_outermost {
            WATCH.set(None);
        }
    }
}

/// Seeds Burn's generator, which wipes out the traces of earlier draws, so a watch looks at them first.
fn reseed(device: &Device, seed: u64) {
    if let Some(watch) = WATCH.get() {
        WATCH.set(Some(Watch { seed, draws: watch.look(device) }));
    }
    device.seed(seed);
}

struct Region<'a> {
    device: &'a Device,
    seed: u64,
    /// Burn's state cannot be saved. Leaving it where a replay ended would repeat earlier draws.
    seed_afterwards: u64,
    _lock: Option<MutexGuard<'static, ()>>,
}

impl<'a> Region<'a> {
    fn open(seed: Option<u64>, device: &'a Device) -> Self {
        let outermost = REGIONS.with_borrow(Vec::is_empty);
        let lock = outermost.then(|| BURN_GENERATOR.lock().unwrap_or_else(PoisonError::into_inner));
        let seed = seed.unwrap_or_else(|| next_seed(device));
        let seed_afterwards = next_seed(device);
        REGIONS.with_borrow_mut(|regions| regions.push(Rng::new(seed).fork("inner regions")));
        reseed(device, seed);
        Self { device, seed, seed_afterwards, _lock: lock }
    }

    fn run<T>(self, work: impl FnOnce(u64) -> T) -> T {
        work(self.seed)
    }
}

impl Drop for Region<'_> {
    fn drop(&mut self) {
        REGIONS.with_borrow_mut(Vec::pop);
        reseed(self.device, self.seed_afterwards);
    }
}

fn next_seed(device: &Device) -> u64 {
    REGIONS
        .with_borrow_mut(|regions| regions.last_mut().map(Rng::next_u64))
        .unwrap_or_else(|| draw_bits(device))
}

fn draw_bits(device: &Device) -> u64 {
    let draw = Tensor::<1>::random([8], Distribution::Default, &device.clone().without_autodiff());
    xxhash_rust::xxh3::xxh3_64(draw.into_data().as_bytes())
}

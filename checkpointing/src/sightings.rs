//! The way from a block to its observer, on which the runs that are thrown away are held back.

use std::cell::RefCell;
use std::sync::Arc;

use gradzoo_ops::AnyTensor;

use crate::provisional;

pub(crate) type Observer = Arc<dyn Fn(&[AnyTensor]) + Send + Sync>;

/// The calls of observers that a run would have made, its inner blocks' included.
#[derive(Default)]
pub(crate) struct Sightings(Vec<(Observer, Vec<AnyTensor>)>);

thread_local! {
    static WITHHELD: RefCell<Option<Sightings>> = const { RefCell::new(None) };
}

/// Shows `outputs` to `observer`. Those of a provisional pass are shown as constants.
pub(crate) fn report(observer: &Observer, mut outputs: Vec<AnyTensor>) {
    if provisional::is_running() {
        outputs = outputs.iter().map(AnyTensor::constant).collect();
    }
    match WITHHELD.take() {
        Some(mut sightings) => {
            sightings.0.push((observer.clone(), outputs));
            WITHHELD.set(Some(sightings));
        }
        None => observer(&outputs),
    }
}

/// Runs `work` without calling any observer.
pub(crate) fn withhold<T>(work: impl FnOnce() -> T) -> (T, Sightings) {
    let _outer = Restore(WITHHELD.replace(Some(Sightings::default())));
    let result = work();
    (result, WITHHELD.take().unwrap_or_default())
}

impl Sightings {
    /// Makes the calls after all.
    pub(crate) fn deliver(self) {
        for (observer, outputs) in self.0 {
            report(&observer, outputs);
        }
    }
}

struct Restore(Option<Sightings>);

impl Drop for Restore {
    fn drop(&mut self) {
        WITHHELD.set(self.0.take());
    }
}

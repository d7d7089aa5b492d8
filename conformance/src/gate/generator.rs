//! Who draws from Burn's process-wide generator: the subject, and other threads.

use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use burn::tensor::{Distribution, Tensor};
use gradzoo_ops::{seeded, stats};
use gradzoo_training::TrainError;
use gradzoo_verdicts::Role;

use super::context::{Context, constant};
use super::weights::fill_zeros;
use crate::Subject;

/// How long the generator must rest to count as left alone.
pub(super) const PAUSE: Duration = Duration::from_millis(200);
/// How long other threads may draw on end before no cell of this process waits for them any more.
const PATIENCE: Duration = Duration::from_secs(30);

/// What other threads have done to the generator.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Others {
    Rested,
    DrewAndStopped,
    KeepDrawing,
}

/// A time in which every look at the generator found another thread drawing.
#[derive(Clone, Copy)]
struct Spell {
    start: Instant,
    last_look: Instant,
}

/// Waits until the generator is left alone, or has not been for [`PATIENCE`].
pub(super) fn wait_for_others<S: Subject>(context: &Context<'_, S>) -> Others {
    static SPELL: Mutex<Option<Spell>> = Mutex::new(None);
    let spell = || SPELL.lock().unwrap_or_else(PoisonError::into_inner);
    let mut others = Others::Rested;
    while is_contested(context) {
        let (mut spell, now) = (spell(), Instant::now());
        let start = spell.filter(|spell| now - spell.last_look < PATIENCE).map_or(now, |spell| spell.start);
        *spell = Some(Spell { start, last_look: now });
        drop(spell);
        if now - start >= PATIENCE {
            return Others::KeepDrawing;
        }
        others = Others::DrewAndStopped;
        context.beat();
        std::thread::sleep(PAUSE);
    }
    *spell() = None;
    others
}

/// Whether another thread draws from Burn's generator while this one waits.
pub(super) fn is_contested<S: Subject>(context: &Context<'_, S>) -> bool {
    let device = context.checker.device();
    let draw_after = |pause| {
        seeded(0, device, || {
            std::thread::sleep(pause);
            stats::fingerprint(&Tensor::<1>::random([8], Distribution::Default, device).into())
        })
    };
    let at_once = draw_after(Duration::ZERO);
    [PAUSE / 100, PAUSE / 10, PAUSE].into_iter().any(|pause| draw_after(pause) != at_once)
}

/// Whether the batch or the loss follows Burn's generator.
pub(super) fn is_random<S: Subject>(context: &Context<'_, S>, model: &S::Model) -> Result<bool, TrainError> {
    if !context.subject.draws_from_burn() {
        return Ok(false);
    }
    let (context, model) = context.widened(model);
    let (rng, device) = (context.checker.rng("randomness"), context.plain_device());
    // A layer of zeros would hide the dropout before it.
    let model =
        fill_zeros(model, &rng, |name| context.scope.get(name).is_some_and(|own| own.role != Role::Buffer));
    let loss_with_seed = |seed| {
        let model = constant(&model);
        let loss = seeded(seed, &device, || {
            let batch = context.subject.batch(&mut context.request(&rng, &device));
            context.subject.loss(&model, &batch, &mut rng.clone())
        });
        loss.map(Tensor::into_scalar::<f64>).map_err(TrainError::Loss)
    };
    let first = loss_with_seed(0)?;
    // Layers that are dropped at random may be the same ones a few times.
    for seed in 1..context.budget(16) as u64 + 1 {
        if !context.is_same_loss(first, loss_with_seed(seed)?) {
            return Ok(true);
        }
    }
    Ok(false)
}

//! Who draws from Burn's process-wide generator: the subject, and other threads.

use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use burn::tensor::{Distribution, Tensor};
use gradzoo_ops::{Draws, seeded, stats, watched};
use gradzoo_training::TrainError;
use gradzoo_verdicts::Role;

use super::context::{Context, constant};
use super::weights::fill_zeros;
use crate::Subject;

/// How long the generator must rest to count as left alone.
pub(super) const PAUSE: Duration = Duration::from_millis(200);
/// How long a cell waits for other threads. Once they have drawn for so long on end, no later cell waits for them.
const PATIENCE: Duration = Duration::from_secs(30);
/// If nobody has looked for so long, they may have rested.
const GAP: Duration = Duration::from_secs(3);
/// For a question about the subject's randomness.
const PASSES: usize = 16;

/// A time in which every look at the generator found another thread drawing.
#[derive(Clone, Copy)]
struct Spell {
    start: Instant,
    last_look: Instant,
}

/// Waits until the generator is left alone, and says whether it is. It adds to what the cell has `waited` so far.
pub(super) fn wait_for_others<S: Subject>(context: &Context<'_, S>, waited: &mut Duration) -> bool {
    static SPELL: Mutex<Option<Spell>> = Mutex::new(None);
    let spell = || SPELL.lock().unwrap_or_else(PoisonError::into_inner);
    let (start, before) = (Instant::now(), *waited);
    while is_contested(context) {
        let (mut spell, now) = (spell(), Instant::now());
        let since = spell.filter(|spell| now - spell.last_look < GAP).map_or(now, |spell| spell.start);
        *spell = Some(Spell { start: since, last_look: now });
        drop(spell);
        *waited = before + (now - start);
        if (now - since).max(*waited) >= PATIENCE {
            return false;
        }
        context.beat();
        // A look keeps the other gates from the generator.
        std::thread::sleep(PAUSE / 10);
    }
    *spell() = None;
    true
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
    let pass = passes(context, model);
    let (first, draws) = pass(0)?;
    // Layers that are dropped at random may be the same ones many times, but each pass draws to choose them.
    let mut always_draws = draws.any();
    for seed in 1..=context.budget(PASSES) as u64 {
        let (loss, draws) = pass(seed)?;
        if !context.is_same_loss(first, loss) {
            return Ok(true);
        }
        always_draws &= draws.any();
    }
    Ok(always_draws)
}

/// Whether passes that draw the very same from Burn's generator still differ, which no other thread can cause.
pub(super) fn varies_by_itself<S: Subject>(
    context: &Context<'_, S>,
    model: &S::Model,
) -> Result<bool, TrainError> {
    let (pass, start) = (passes(context, model), Instant::now());
    let ((first, draws), mut varies) = (pass(0)?, false);
    for _ in 0..PASSES {
        let (loss, draws_again) = pass(0)?;
        if draws_again != draws {
            return Ok(false);
        }
        varies |= !context.is_same_loss(first, loss);
    }
    // A thread that has drawn equally often in each pass also draws in the time of two.
    let pause = PAUSE.max(2 * start.elapsed() / PASSES as u32);
    Ok(varies && !watched(0, context.checker.device(), || std::thread::sleep(pause)).1.any())
}

/// For a seed of Burn's generator, the loss of one batch and what was drawn meanwhile.
fn passes<'a, S: Subject>(
    context: &Context<'a, S>,
    model: &S::Model,
) -> impl Fn(u64) -> Result<(f64, Draws), TrainError> + use<'a, S> {
    let (context, model) = context.widened(model);
    let (rng, device) = (context.checker.rng("randomness"), context.plain_device());
    // A layer of zeros would hide the dropout before it.
    let model =
        fill_zeros(model, &rng, |name| context.scope.get(name).is_some_and(|own| own.role != Role::Buffer));
    move |seed| {
        context.beat();
        let model = constant(&model);
        let (loss, draws) = watched(seed, &device, || {
            let batch = context.subject.batch(&mut context.request(&rng, &device));
            context.subject.loss(&model, &batch, &mut rng.clone())
        });
        loss.map(|loss| (loss.into_scalar(), draws)).map_err(TrainError::Loss)
    }
}

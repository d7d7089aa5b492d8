//! Telling a fault from another thread that draws from Burn's generator.
//!
//! That generator is process-wide, so a test that runs beside the gate can give a step and its reference different
//! dropout masks. A cell that is left alone repeats exactly. So if a subject that draws random numbers fails, it runs
//! again, and a failure counts once it has come twice with the same losses. If another thread was seen to draw, it must
//! also win a vote of further attempts. If it does not repeat, the cell runs with dropout and the like switched off.

use std::time::Duration;

use burn::tensor::{Distribution, Tensor};
use gradzoo_ops::{params, seeded, stats};
use gradzoo_training::TrainError;
use gradzoo_verdicts::facts::BlockRuns;
use gradzoo_verdicts::{CellReport, Judge, Role, Status, Verdict};

use super::context::{Context, Trace, Traces, constant};
use super::shared::Results;
use super::weights::fill_zeros;
use super::{Stop, starts};
use crate::Subject;

const ATTEMPTS: usize = 8;
/// So many of the first have the model as it is. The others are without its random layers.
const WITH_RANDOM_LAYERS: usize = 3;
/// So many of the last come after a pause, in which what disturbs them may end.
const AFTER_A_PAUSE: usize = 3;
/// By how many attempts those that repeat a failure must outnumber the others, while another thread draws.
const LEAD: usize = 6;
const MOST_VOTES: usize = 16;
/// How long the generator must rest to count as left alone, and the wait before the last attempts.
const PAUSE: Duration = Duration::from_millis(200);

struct Attempt {
    report: CellReport,
    traces: Traces,
    shared: Results,
    /// The blocks whose replay differed from their own first pass, which needs no reference to show.
    broken_replays: Vec<BlockRuns>,
}

pub(super) fn run<S: Subject>(
    context: Context<'_, S>,
    model: S::Model,
    judge: Judge,
) -> Result<CellReport, Stop> {
    let mut last = Attempt::run(context, &model, judge.clone())?;
    if last.is_clean() || context.link.is_some() || !is_random(&context, &model)? {
        return Ok(last.accept(&context));
    }
    let (mut broken_replays, mut was_contested) = (Vec::new(), false);
    for index in 1..ATTEMPTS {
        let has_random_layers = index < WITH_RANDOM_LAYERS;
        broken_replays.append(&mut last.broken_replays);
        let (mut model, mut judge) = (model.clone(), judge.clone());
        if !has_random_layers {
            model = params::without_random_layers(model);
            judge.run_facts().blocks.clone_from(&broken_replays);
            judge.leave_unchecked(
                "dropout, which was switched off since another thread drew from Burn's generator",
            );
        }
        if index >= ATTEMPTS - AFTER_A_PAUSE {
            std::thread::sleep(PAUSE);
        }
        was_contested = is_contested(&context) && is_random(&context, &model)?;
        let run = || Attempt::run(Context { has_random_layers, ..context }, &model, judge.clone());
        let attempt = run()?;
        let is_repeat = attempt.repeats(&last, &context);
        if attempt.is_clean() || (is_repeat && !was_contested) {
            return Ok(attempt.accept(&context));
        }
        if is_repeat && let Some(winner) = vote(&context, &attempt, run)? {
            return Ok(winner.accept(&context));
        }
        last = attempt;
    }
    let has_own_fault = !broken_replays.is_empty() || !(was_contested || is_contested(&context));
    if has_own_fault && last.report.status() == Status::Fail {
        return Ok(last.report);
    }
    Err(Stop::GiveUp(
        "no two runs were alike, as when the batch or the loss draws from Burn's generator while another thread does; \
         draw the noise from the batch's request, or run this test alone"
            .to_owned(),
    ))
}

/// Tries a `failure` that has come twice again, and returns a clean attempt, the same failure, or nothing.
///
/// A pass draws in only a few places, so a thread that keeps drawing may disturb two attempts alike. It does not do so
/// in most of them, whereas a fault comes in each one that is left alone.
fn vote<S: Subject>(
    context: &Context<'_, S>,
    failure: &Attempt,
    run: impl Fn() -> Result<Attempt, Stop>,
) -> Result<Option<Attempt>, Stop> {
    let mut lead = 2;
    for _ in 0..MOST_VOTES {
        let attempt = run()?;
        lead = if attempt.repeats(failure, context) { lead + 1 } else { lead - 1 };
        if attempt.is_clean() || lead == LEAD {
            return Ok(Some(attempt));
        }
        if lead == 0 {
            break;
        }
    }
    Ok(None)
}

impl Attempt {
    fn run<S: Subject>(context: Context<'_, S>, model: &S::Model, mut judge: Judge) -> Result<Self, Stop> {
        let (trace, mut shared) = (Trace::default(), context.checker.shared.results_for(context.cell));
        trace.with(|traces| {
            traces.noise.clone_from(&shared.noise);
            traces.passes = std::mem::take(&mut shared.passes);
        });
        let replays =
            starts::observe(Context { trace: &trace, ..context }, model.clone(), &mut judge, &mut shared)?;
        // An earlier attempt's broken replay adds nothing where the reference names the parameters that it harms.
        if judge.failures().iter().any(|(_, failure)| failure.verdict == Verdict::WrongGradient) {
            judge.run_facts().blocks.iter_mut().for_each(|block| block.replay_differs = false);
        }
        let traces = trace.with(std::mem::take);
        shared.noise.clone_from(&traces.noise);
        let report = judge.report(context.cell).with_skipped_steps(traces.skipped_steps);
        Ok(Self { report, traces, shared, broken_replays: replays })
    }

    fn is_clean(&self) -> bool {
        self.report.status() == Status::Pass && !self.traces.has_varied
    }

    fn repeats<S: Subject>(&self, other: &Self, context: &Context<'_, S>) -> bool {
        let findings = |attempt: &Self| {
            let all = attempt.report.findings().iter();
            all.map(|finding| (finding.kind(), finding.params().to_vec())).collect::<Vec<_>>()
        };
        let (own, others) = (&self.traces.losses, &other.traces.losses);
        let has_same_losses =
            own.len() == others.len() && own.iter().zip(others).all(|(&a, &b)| context.is_same_loss(a, b));
        has_same_losses && findings(self) == findings(other) && !self.traces.has_varied
    }

    fn accept<S: Subject>(mut self, context: &Context<'_, S>) -> CellReport {
        // Only a step that agrees with a pass shows that nothing has disturbed it.
        if self.is_clean() {
            self.shared.passes = self.traces.passes;
        }
        context.checker.shared.keep(context.cell, self.shared);
        self.report
    }
}

/// Whether the batch or the loss follows Burn's generator.
fn is_random<S: Subject>(context: &Context<'_, S>, model: &S::Model) -> Result<bool, TrainError> {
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

/// Whether another thread draws from Burn's generator while this one waits.
fn is_contested<S: Subject>(context: &Context<'_, S>) -> bool {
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

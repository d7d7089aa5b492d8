//! Telling a fault from another thread that draws from Burn's generator.
//!
//! That generator is process-wide, so a test that runs beside the gate can give a step and its reference different
//! dropout masks. A cell that is left alone repeats exactly. So if a subject that draws random numbers fails, it runs
//! again once the other threads rest, and a failure counts when most attempts have it, with the same losses. If it
//! does not repeat, the cell runs with dropout and the like switched off, and those get only the checks that any mask
//! will do for.

use std::time::{Duration, Instant};

use gradzoo_checkpointing::was_disturbed_since;
use gradzoo_ops::params;
use gradzoo_verdicts::facts::BlockRuns;
use gradzoo_verdicts::{CellReport, Judge, Status, Verdict};

use super::context::{Context, Trace, Traces};
use super::generator::{PAUSE, is_contested, is_random, varies_by_itself, wait_for_others};
use super::random_layers::Effects;
use super::shared::Results;
use super::{Stop, starts};
use crate::Subject;

/// The most attempts at the model as it is.
const WITH_RANDOM_LAYERS: usize = 8;
/// So many of them are made even beside a thread that never rests.
const IN_ANY_CASE: usize = 3;
/// The wait before each attempt without the random layers, in which what disturbs it may end.
const WITHOUT_RANDOM_LAYERS: [Duration; 5] = [Duration::ZERO, Duration::ZERO, PAUSE, PAUSE, PAUSE];
/// By how many attempts those that repeat a failure must outnumber the others. A large model, which draws in
/// many more places, needs fewer.
const LEAD: usize = 6;
const MOST_VOTES: usize = 16;
/// How a checkpointed block's panic begins if another thread has disturbed its first pass and its rehearsal alike.
const LOST_MASK: &str = "a checkpointed block did not repeat its forward pass";
const RETRIES_AFTER_A_LOST_MASK: usize = 2;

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
    let run = || Attempt::run(context, &model, judge.clone(), &Effects::default());
    let mut last = run()?;
    if last.is_clean() || context.link.is_some() || !is_random(&context, &model)? {
        return Ok(last.accept(&context));
    }
    if last.report.status() == Status::Fail && varies_by_itself(&context, &model)? {
        return Ok(last.report);
    }
    let (mut broken_replays, mut waited) = (last.broken_replays.clone(), Duration::ZERO);
    for index in 1..WITH_RANDOM_LAYERS {
        if !wait_for_others(&context, &mut waited) && index >= IN_ANY_CASE {
            break;
        }
        if let Some(report) = try_again(&context, &mut last, true, run)? {
            return Ok(report);
        }
        broken_replays.append(&mut last.broken_replays);
    }
    without_random_layers(context, model, judge, last, broken_replays)
}

/// Goes on after the `last` attempt at the model as it is.
fn without_random_layers<S: Subject>(
    context: Context<'_, S>,
    model: S::Model,
    mut judge: Judge,
    mut last: Attempt,
    mut broken_replays: Vec<BlockRuns>,
) -> Result<CellReport, Stop> {
    let effects = Effects::of(context, &starts::of(&context, model.clone()).1)?;
    let (context, model) =
        (Context { has_random_layers: false, ..context }, params::without_random_layers(model));
    judge.leave_unchecked("dropout, which was switched off since another thread drew from Burn's generator");
    let (is_still_random, mut was_contested) = (is_random(&context, &model)?, false);
    for pause in WITHOUT_RANDOM_LAYERS {
        std::thread::sleep(pause);
        judge.run_facts().blocks.clone_from(&broken_replays);
        was_contested = is_still_random && is_contested(&context);
        let run = || Attempt::run(context, &model, judge.clone(), &effects);
        if let Some(report) = try_again(&context, &mut last, is_still_random, run)? {
            let Some(name) = effects.missed_in(&report) else { return Ok(report) };
            return Err(Stop::GiveUp(format!(
                "`{name}` trains only with dropout and the like, which another thread's draws from Burn's generator \
                 kept disturbing; run this test alone"
            )));
        }
        broken_replays.append(&mut last.broken_replays);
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

/// Returns the cell's report if one more attempt settles it. If not, that attempt becomes the `last`.
fn try_again<S: Subject>(
    context: &Context<'_, S>,
    last: &mut Attempt,
    is_random: bool,
    run: impl Fn() -> Result<Attempt, Stop>,
) -> Result<Option<CellReport>, Stop> {
    let attempt = run()?;
    let (is_repeat, needed) =
        (attempt.repeats(last, context), if is_random { context.budget(LEAD) } else { 0 });
    if attempt.is_clean() || (is_repeat && needed <= 2) {
        return Ok(Some(attempt.accept(context)));
    }
    if is_repeat && let Some(winner) = vote(context, &attempt, needed, run)? {
        return Ok(Some(winner.accept(context)));
    }
    *last = attempt;
    Ok(None)
}

/// Tries a `failure` that has come twice again, and returns a clean attempt, the same failure, or nothing.
///
/// A pass draws in only a few places, so another thread may disturb two attempts alike. It does not do so
/// in most of them, whereas a fault comes in each one that is left alone.
fn vote<S: Subject>(
    context: &Context<'_, S>,
    failure: &Attempt,
    needed: usize,
    run: impl Fn() -> Result<Attempt, Stop>,
) -> Result<Option<Attempt>, Stop> {
    let mut lead = 2;
    for _ in 0..MOST_VOTES {
        let attempt = run()?;
        lead = if attempt.repeats(failure, context) { lead + 1 } else { lead - 1 };
        if attempt.is_clean() || lead == needed {
            return Ok(Some(attempt));
        }
        if lead == 0 {
            break;
        }
    }
    Ok(None)
}

impl Attempt {
    /// Begins anew if a block has lost its mask, which is bad luck and says nothing of the model.
    fn run<S: Subject>(
        context: Context<'_, S>,
        model: &S::Model,
        judge: Judge,
        effects: &Effects,
    ) -> Result<Self, Stop> {
        for _ in 0..if context.link.is_none() { RETRIES_AFTER_A_LOST_MASK } else { 0 } {
            match Self::run_once(context, model, judge.clone(), effects) {
                Err(Stop::Fail(finding)) if finding.detail().contains(LOST_MASK) => context.beat(),
                outcome => return outcome,
            }
        }
        Self::run_once(context, model, judge, effects)
    }

    /// The `judge` is shown the `effects` at the end, since the diagnosis could not find their cause in this `model`.
    fn run_once<S: Subject>(
        context: Context<'_, S>,
        model: &S::Model,
        mut judge: Judge,
        effects: &Effects,
    ) -> Result<Self, Stop> {
        let (trace, start) = (Trace::default(), Instant::now());
        let mut shared = context.checker.shared.results_for(context.cell, context.has_random_layers);
        trace.with(|traces| {
            traces.noise.clone_from(&shared.noise);
            traces.passes = std::mem::take(&mut shared.passes);
        });
        let replays =
            starts::observe(Context { trace: &trace, ..context }, model.clone(), &mut judge, &mut shared)?;
        effects.show(&mut judge);
        // An earlier attempt's broken replay adds nothing where the reference names the parameters that it harms.
        if judge.failures().iter().any(|(_, failure)| failure.verdict == Verdict::WrongGradient) {
            judge.run_facts().blocks.iter_mut().for_each(|block| block.replay_differs = false);
        }
        let mut traces = trace.with(std::mem::take);
        // A block with a mask rightly keeps its activations while another thread draws, whatever the losses are.
        let has_kept = judge.run_facts().blocks.iter().any(|block| block.with_graph > block.without_graph);
        traces.has_varied |= has_kept && context.has_random_layers && was_disturbed_since(start);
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
        context.checker.shared.keep(context.cell, context.has_random_layers, self.shared);
        self.report
    }
}

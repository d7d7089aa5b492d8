//! The verdicts that need no step to be measured: on what is in no step, and on the run as a whole.

use std::collections::{BTreeSet, HashMap};

use gradzoo_verdicts::facts::{Facts, Withheld};
use gradzoo_verdicts::{Param, Role};
use pyo3::prelude::*;

use crate::advice::Hint;
use crate::cell::Cell;
use crate::options::Options;

/// Fewer backward passes than this show nothing.
const FEWEST_PASSES: usize = 3;
/// An optimizer may add up many passes, or begin late.
const MOST_PASSES: usize = 2048;
const LEAST_AFTER: usize = 16;
const TIMES_AS_MANY: usize = 3;

/// Whether it is sure that a tensor is left out, if it has stood still for so many backward `passes` with a gradient
/// and for so many `steps` of optimizers that do not have it.
#[pyfunction]
pub fn is_overdue(options: &Options, passes: usize, steps: usize, is_over: bool) -> bool {
    passes >= FEWEST_PASSES && (is_over || passes >= MOST_PASSES || steps >= options.patience)
}

/// Whether a run has given up its steps, if it ends with so many backward passes `after` the last one.
///
/// Some passes there are ordinary, as for saliency maps or a Fisher matrix.
#[pyfunction]
pub fn is_abandoned(before: usize, after: usize) -> bool {
    after >= LEAST_AFTER.max(TIMES_AS_MANY * before)
}

/// For tensors that have gradients and never move, each with whether an optimizer has it.
#[pyfunction]
pub fn unmoved(options: &Options, tensors: HashMap<String, bool>) -> PyResult<Cell> {
    let withheld = |name: &str| if tensors[name] { Withheld::NoStep } else { Withheld::NoOptimizer };
    with_facts(options, tensors.keys(), |name, facts| facts.withheld = Some(withheld(name)))
}

/// For frozen tensors that the user expects to train.
#[pyfunction]
pub fn untracked(options: &Options, names: Vec<String>) -> PyResult<Cell> {
    with_facts(options, &names, |_, facts| facts.is_tracked = Some(false))
}

/// For tensors that were one with another, which each is given with.
#[pyfunction]
pub fn broken_ties(options: &Options, others: HashMap<String, String>) -> PyResult<Cell> {
    with_facts(options, others.keys(), |name, facts| facts.lost_tie = Some(others[name].clone()))
}

/// For replicas, each with a rank on which it differs.
#[pyfunction]
pub fn drifted(options: &Options, ranks: HashMap<String, usize>) -> PyResult<Cell> {
    let mut judge = options.judge(params(ranks.keys()), true, BTreeSet::new())?;
    for (name, &rank) in &ranks {
        judge.learn(name, |facts| facts.differs_on_rank = Some(rank));
    }
    Ok(Cell::of(judge.report("ranks")))
}

/// For a run with so many steps in a row in which clipping got no gradient.
#[pyfunction]
pub fn idle_clips(options: &Options, steps: usize) -> PyResult<Cell> {
    let mut judge = options.judge(Vec::new(), false, BTreeSet::new())?;
    judge.run_facts().idle_clips = steps;
    Ok(Cell::of(judge.report("clipping")))
}

/// For frozen tensors, each with whether it is a running statistic and whether it has changed.
///
/// A frozen weight that the script changes is an average of some kind, unless the user has said what may change.
#[pyfunction]
pub fn resting(options: &Options, tensors: Vec<(String, bool, bool)>) -> PyResult<Cell> {
    let (mut params, mut averaged) = (Vec::new(), BTreeSet::new());
    for (name, is_statistic, has_changed) in &tensors {
        params.push(Param::new(name, &[], Role::Other));
        if *has_changed && !is_statistic && options.expects(name).is_none() {
            averaged.insert(name.clone());
        }
    }
    let mut judge = options.judge(params, false, averaged)?;
    let mut hints = HashMap::new();
    for (name, is_statistic, has_changed) in tensors {
        judge.learn(&name, |facts| facts.has_changed = Some(has_changed));
        hints.insert(name, if is_statistic { Hint::Statistic } else { Hint::Unexpected });
    }
    Ok(Cell { report: judge.report("resting"), hints })
}

fn with_facts<'a>(
    options: &Options,
    names: impl IntoIterator<Item = &'a String>,
    learn: impl Fn(&str, &mut Facts),
) -> PyResult<Cell> {
    let params = params(names);
    let (mut judge, mut hints) = (options.judge(params.clone(), true, BTreeSet::new())?, HashMap::new());
    for Param { name, .. } in params {
        judge.learn(&name, |facts| {
            learn(&name, facts);
            hints.extend(Hint::of(facts, false).map(|hint| (name.clone(), hint)));
        });
    }
    Ok(Cell { report: judge.report("outside"), hints })
}

fn params<'a>(names: impl IntoIterator<Item = &'a String>) -> Vec<Param> {
    BTreeSet::from_iter(names).into_iter().map(|name| Param::new(name, &[], Role::Other)).collect()
}

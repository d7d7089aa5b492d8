//! Why a gradient is exactly zero: which all-zero layer blocks it, or whether the layer's own input is zero.

use std::collections::{BTreeSet, HashSet};

use gradzoo_ops::{params, stats};
use gradzoo_training::TrainError;
use gradzoo_verdicts::names::layer_of;
use gradzoo_verdicts::{Cause, Role};

use crate::Subject;
use crate::gate::context::Context;
use crate::gate::reference::look;
use crate::gate::weights::fill_zeros;

/// The passes that may go into telling which zero layers are to blame.
const PASSES: usize = 96;
const NAMED: usize = 3;

pub(super) fn explain<S: Subject>(
    context: &Context<'_, S>,
    model: &S::Model,
    condition: Option<&str>,
    stuck: &[&str],
) -> Result<Vec<Cause>, TrainError> {
    let is_weight = |name: &str| {
        let is_shift = ["bias", "beta"].iter().any(|word| name.ends_with(word));
        !is_shift && context.scope.get(name).is_some_and(|param| param.role != Role::Buffer)
    };
    let zeros = params::values(model)
        .into_iter()
        .filter(|(name, value)| is_weight(name) && stats::norm(value) == 0.0);
    let zeros: Vec<_> = zeros.map(|(name, _)| name).collect();
    let mut blame =
        Blame { context, model, condition, stuck, passes_left: context.budget(PASSES), blockers: Vec::new() };

    let mut causes = Vec::new();
    let blocked = if zeros.is_empty() { Vec::new() } else { blame.revived_by(&zeros)? };
    if !blocked.is_empty() {
        blame.narrow(&zeros)?;
        causes.push(by_zero_layers(context, &blame.blockers, &blocked));
    }

    // A weight's gradient is its input times what its bias gets. So if the bias gets something, the input is zero.
    let layers: HashSet<_> = stuck.iter().map(|name| layer_of(name)).collect();
    let biases: HashSet<_> = layers.iter().map(|layer| format!("{layer}.bias")).collect();
    let model = params::map(model.clone(), |name, value| {
        biases.contains(name).then(|| value.constant().into_leaf(true))
    });
    let gradients = look(context, &model, context.first_draw(condition))?;
    let is_reached = |name: &str| gradients.get(name).is_some_and(|gradient| gradient.hits > 0);
    let unfed = stuck.iter().copied().filter(|name| {
        !blocked.contains(name) && !is_reached(name) && is_reached(&format!("{}.bias", layer_of(name)))
    });
    causes.push(Cause::new(
        "their input was zero: the gradient reaches the layer's output, and has nothing to be multiplied with",
        "see why nothing else comes in, such as a first state or a dropped condition; or freeze them",
        &unfed.collect::<Vec<_>>(),
    ));
    Ok(causes)
}

struct Blame<'a, S: Subject> {
    context: &'a Context<'a, S>,
    model: &'a S::Model,
    condition: Option<&'a str>,
    stuck: &'a [&'a str],
    passes_left: usize,
    blockers: Vec<String>,
}

impl<'a, S: Subject> Blame<'a, S> {
    /// The stuck parameters that get a gradient when these `zeros` are filled with noise.
    fn revived_by(&mut self, zeros: &[String]) -> Result<Vec<&'a str>, TrainError> {
        self.passes_left = self.passes_left.saturating_sub(1);
        let zeros: HashSet<_> = zeros.iter().map(String::as_str).collect();
        let filled = fill_zeros(self.model.clone(), &self.context.checker.rng("diagnosis"), |name| {
            zeros.contains(name)
        });
        let gradients = look(self.context, &filled, self.context.first_draw(self.condition))?;
        let is_reached = |name: &&str| gradients.get(*name).is_some_and(|gradient| gradient.hits > 0);
        Ok(self.stuck.iter().copied().filter(is_reached).collect())
    }

    /// Finds those that matter among `zeros`, which together revive something.
    fn narrow(&mut self, zeros: &[String]) -> Result<(), TrainError> {
        let found = self.blockers.len();
        if zeros.len() > 1 && self.passes_left > 0 {
            let (first, second) = zeros.split_at(zeros.len() / 2);
            for half in [first, second] {
                if !self.revived_by(half)?.is_empty() {
                    self.narrow(half)?;
                }
            }
        }
        // Neither half is enough if they stand in a row.
        if self.blockers.len() == found {
            self.blockers.extend_from_slice(zeros);
        }
        Ok(())
    }
}

fn by_zero_layers<S>(context: &Context<'_, S>, blockers: &[String], blocked: &[&str]) -> Cause {
    let mut seen = BTreeSet::new();
    let layers: Vec<_> =
        blockers.iter().map(|name| layer_of(name)).filter(|layer| seen.insert(*layer)).collect();
    let mut named =
        layers.iter().take(NAMED).map(|layer| format!("`{layer}`")).collect::<Vec<_>>().join(", ");
    if layers.len() > NAMED {
        named += &format!(" and {} more", layers.len() - NAMED);
    }
    if blockers.iter().any(|name| context.scope.expects(name)) {
        let cause = format!("all-zero weights hold each other still, in {named}");
        Cause::new(cause, "start only one of two layers in a row at zero", blocked)
    } else {
        let cause = format!("the gradient is blocked by frozen all-zero weights, in {named}");
        Cause::new(cause, "train those weights too, or load trained values for them", blocked)
    }
}

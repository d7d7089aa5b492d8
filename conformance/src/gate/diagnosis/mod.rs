//! Why parameters failed, found by running the model again.

mod cuts;
mod slices;
mod zeros;

use std::fmt;

use gradzoo_checkpointing::checkpointed_paths;
use gradzoo_ops::params;
use gradzoo_training::{TrainError, evaluate};
use gradzoo_verdicts::names::{grouped, layer_of};
use gradzoo_verdicts::observation::Stage;
use gradzoo_verdicts::{Cause, Judge, Verdict};

use super::context::{Context, Draw, constant};
use crate::Subject;

/// Gives `judge` the causes that can be measured. `initial` is the model before it was `primed`.
pub(super) fn explain<S: Subject>(
    context: Context<'_, S>,
    primed: &S::Model,
    initial: &S::Model,
    judge: &mut Judge,
) -> Result<(), TrainError> {
    let mut causes: Vec<(Verdict, Cause)> = Vec::new();
    let failures = judge.failures();
    for ((verdict, stage), failed) in
        grouped(&failures, |(_, failure)| (failure.verdict, stage_key(&failure.stage)))
    {
        let (wide, model) = context.widened(if stage == Start::Initial { initial } else { primed });
        let condition = if let Start::When(condition) = stage { Some(condition) } else { None };
        let names: Vec<_> = failed.iter().map(|(name, _)| *name).collect();
        let found = match verdict {
            Verdict::NoGradient => {
                let (wide, model) = context.widened(primed);
                let model = params::replica(&model, &wide.plain_device());
                cuts::explain(
                    &wide,
                    &model,
                    &wide.first_draw(condition),
                    &checkpointed_paths(primed),
                    &names,
                )?
            }
            Verdict::ZeroGradient | Verdict::DecayOnly => zeros::explain(&wide, &model, condition, &names)?,
            Verdict::PartlyTrained => slices::explain(&wide, &model, &failed),
            _ => Vec::new(),
        };
        causes.extend(found.into_iter().map(|cause| (verdict, cause.when(condition))));
    }
    for (verdict, cause) in causes {
        judge.explain(verdict, cause);
    }
    Ok(())
}

/// The weights and the kind of batch on which a failure showed.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Start<'a> {
    Primed,
    Initial,
    When(&'a str),
}

fn stage_key(stage: &Option<Stage>) -> Start<'_> {
    match stage {
        Some(Stage::Condition(condition)) => Start::When(condition),
        Some(Stage::AsInitialised) => Start::Initial,
        _ => Start::Primed,
    }
}

/// The parameters in the order in which a forward pass first reads them.
pub(super) fn reading_order<S: Subject>(
    context: &Context<'_, S>,
    model: &S::Model,
    (batch, rng): &Draw<S::Batch>,
) -> Result<Vec<String>, TrainError> {
    let (loss, order) = params::reads(&constant(model), |model| {
        evaluate(context.subject, model, batch, rng.clone(), &context.plain_device())
    });
    loss.map(|_| order)
}

/// Where in the forward pass the gradient goes wrong.
pub(super) struct Place {
    last_wrong: String,
    next_right: Option<String>,
}

impl Place {
    /// After the last of the parameters in `order` that `is_wrong`, and before the next that `is_judged`.
    pub(super) fn after(
        order: &[String],
        is_wrong: impl Fn(&str) -> bool,
        is_judged: impl Fn(&str) -> bool,
    ) -> Option<Self> {
        let last = order.iter().rposition(|name| is_wrong(name))?;
        let last_wrong = layer_of(&order[last]);
        let next = order[last..].iter().find(|name| is_judged(name) && layer_of(name) != last_wrong);
        Some(Self {
            last_wrong: last_wrong.to_owned(),
            next_right: next.map(|name| layer_of(name).to_owned()),
        })
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "after `{}`", self.last_wrong)?;
        match &self.next_right {
            Some(next) => write!(f, "; the next with a right gradient is `{next}`"),
            None => Ok(()),
        }
    }
}

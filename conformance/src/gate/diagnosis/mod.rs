//! Why parameters failed, found by running the model again.

mod cuts;
mod slices;
mod zeros;

use std::fmt;
use std::sync::Arc;

use gradzoo_checkpointing::checkpointed_paths;
use gradzoo_ops::params;
use gradzoo_training::{TrainError, evaluate};
use gradzoo_verdicts::names::{grouped, layer_of};
use gradzoo_verdicts::observation::Stage;
use gradzoo_verdicts::{Cause, Judge, Verdict};

use super::Stop;
use super::context::{Context, Draw, constant};
use super::shared::{Evidence, Results};
use crate::Subject;

/// Gives `judge` the causes that can be measured. `initial` is the model before it was `primed`.
pub(super) fn explain<S: Subject>(
    context: Context<'_, S>,
    primed: &S::Model,
    initial: &S::Model,
    judge: &mut Judge,
    shared: &mut Results,
) -> Result<(), Stop> {
    let failures: Vec<_> =
        judge.failures().into_iter().map(|(name, failure)| (name.to_owned(), failure)).collect();
    for ((verdict, start), failed) in
        grouped(&failures, |(_, failure)| (failure.verdict, stage_key(&failure.stage)))
    {
        let condition = if let Start::When(condition) = start { Some(condition) } else { None };
        let names: Vec<_> = failed.iter().map(|(name, _)| name.as_str()).collect();
        let evidence = |causes: Vec<Cause>| -> Evidence {
            Arc::new(move |judge| {
                for cause in &causes {
                    judge.explain(verdict, cause.clone());
                }
            })
        };
        let when = |causes: Vec<Cause>| causes.into_iter().map(|cause| cause.when(condition)).collect();
        let widened = || context.widened(if start == Start::Initial { initial } else { primed });
        match verdict {
            Verdict::NoGradient => {
                let (wide, model) = context.widened(primed);
                let (model, blocks) =
                    (params::replica(&model, &wide.plain_device()), checkpointed_paths(primed));
                let causes = cuts::explain(&wide, &model, &wide.first_draw(condition), &blocks, &names)?;
                evidence(when(causes))(judge);
            }
            Verdict::ZeroGradient | Verdict::DecayOnly => {
                shared.show(&format!("the cause of {verdict} from {start:?} in {names:?}"), judge, |_| {
                    let (wide, model) = widened();
                    Ok(evidence(when(zeros::explain(&wide, &model, condition, &names)?)))
                })?;
            }
            Verdict::PartlyTrained => {
                let (wide, model) = widened();
                evidence(slices::explain(&wide, &model, &failed))(judge);
            }
            _ => {}
        }
    }
    Ok(())
}

/// The weights and the kind of batch on which a failure showed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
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

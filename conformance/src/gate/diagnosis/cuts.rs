//! Why a parameter got no gradient, found by running the model again.
//!
//! One pass without checkpointing shows whether that is to blame, and which parameters the forward pass reads in
//! which order. Passes with changed weights then tell a result that is thrown away from a graph that is cut.

use std::collections::HashSet;

use gradzoo_ops::{AnyTensor, params};
use gradzoo_training::{TrainError, evaluate};
use gradzoo_verdicts::Cause;
use gradzoo_verdicts::names::layer_of;

use crate::gate::context::{Context, Draw, noise_like};
use crate::{Checkpointing, Subject};

/// `model` has no checkpoints. `blocks` are those that had one when the parameters `lost` got nothing from `draw`.
pub(super) fn explain<S: Subject>(
    context: &Context<'_, S>,
    model: &S::Model,
    draw: &Draw<S::Batch>,
    blocks: &[String],
    lost: &[&str],
) -> Result<Vec<Cause>, TrainError> {
    let (loss, order) = params::reads(model, |model| {
        evaluate(context.subject, model, &draw.0, draw.1.clone(), &context.plain_device())
    });
    let gradients = Some(loss?).filter(|loss| loss.is_tracked()).map(|loss| loss.backward());
    let has_gradient =
        |value: &AnyTensor| gradients.as_ref().is_some_and(|all| value.gradient(all).is_some());
    let reached: HashSet<_> = params::values(model)
        .into_iter()
        .filter(|(_, value)| has_gradient(value))
        .map(|(name, _)| name)
        .collect();
    drop(gradients);

    let (rescued, lost): (Vec<&str>, Vec<&str>) = lost.iter().partition(|name| reached.contains(**name));
    let (read, unread): (Vec<&str>, Vec<&str>) =
        lost.iter().partition(|name| order.iter().any(|read| read == *name));
    let mut layers: Vec<_> =
        order.iter().filter(|name| read.contains(&name.as_str())).map(|name| layer_of(name)).collect();
    layers.dedup();
    let last = last_that_matters(context, model, draw, &read, &layers)?;
    let (cut, ignored): (Vec<&str>, Vec<&str>) =
        read.iter().partition(|name| last.is_some_and(|last| layers[..=last].contains(&layer_of(name))));

    let mut causes = vec![
        by_checkpoints(context.cell.checkpointing, blocks, &rescued),
        Cause::new(
            "the forward pass never reads them",
            "call the layer, and read weights with `val()`; or declare them `unreachable`, or `conditional` on a kind of batch",
            &unread,
        ),
        Cause::new(
            "the forward pass reads them, but the loss does not depend on the result",
            "use the result, or declare them `unreachable`",
            &ignored,
        ),
    ];
    if let Some(last) = last.map(|last| layers[last]) {
        let mut later = order.iter().skip_while(|name| layer_of(name) != last);
        let next = later.find(|name| reached.contains(*name)).map(|name| format!("`{}`", layer_of(name)));
        causes.push(Cause::new(
            format!(
                "the loss depends on them, but the graph is cut after `{last}`; the next to get a gradient is {}",
                next.as_deref().unwrap_or("the loss"),
            ),
            "look there for a `detach`, a trip through `into_data` or `inner`, or an operation without a backward pass",
            &cut,
        ));
    }
    Ok(causes)
}

fn by_checkpoints(checkpointing: Checkpointing, blocks: &[String], rescued: &[&str]) -> Cause {
    if checkpointing != Checkpointing::Block {
        let cause = "they get a gradient in a plain pass over the same batch, but not in this cell's step";
        return Cause::new(
            cause,
            "take one forward path, whatever the device's settings and the rank",
            rescued,
        );
    }
    let is_cut = |block: &&String| rescued.iter().any(|name| name.starts_with(&format!("{block}.")));
    let place = match &Vec::from_iter(blocks.iter().filter(is_cut))[..] {
        [] => "a checkpoint between them and the loss".to_owned(),
        [only] => format!("the checkpoint of `{only}`"),
        [first, others @ ..] => format!("the checkpoints of `{first}` and {} more", others.len()),
    };
    Cause::new(
        format!("only with ckpt-block, the graph is cut at {place}"),
        "use a checkpoint that joins the graph through its parameters, and not only through its inputs",
        rescued,
    )
}

/// The index of the last of `layers` in which a change to the `read` parameters changes the loss.
///
/// No later one passes its result on, so a cut lies behind it.
fn last_that_matters<S: Subject>(
    context: &Context<'_, S>,
    model: &S::Model,
    draw: &Draw<S::Batch>,
    read: &[&str],
    layers: &[&str],
) -> Result<Option<usize>, TrainError> {
    let rng = context.checker.rng("diagnosis");
    let loss_with_noise_in = |layers: &[&str]| {
        let noisy = |name: &str, value: &AnyTensor| {
            let noise = || noise_like(value, 0.5, rng.fork(name));
            (layers.contains(&layer_of(name)) && read.contains(&name)).then(|| value.clone() + noise())
        };
        context.loss_with(model, draw, noisy)
    };
    if layers.is_empty() {
        return Ok(None);
    }
    let plain = loss_with_noise_in(&[])?;
    let is_plain = |loss: f64| context.is_same_loss(plain, loss);
    if is_plain(loss_with_noise_in(layers)?) {
        return Ok(None);
    }
    // The layers from `matters` on change the loss together, and those from `idle` on do not.
    let (mut matters, mut idle) = (0, layers.len());
    while idle - matters > 1 {
        let middle = matters.midpoint(idle);
        if is_plain(loss_with_noise_in(&layers[middle..])?) {
            idle = middle;
        } else {
            matters = middle;
        }
    }
    Ok(Some(matters))
}

//! Why a part of a tensor gets no gradient. A NaN in that part shows whether it takes part in the loss at all.

use gradzoo_ops::AnyTensor;
use gradzoo_verdicts::{Cause, DeadSlices, Failure, Role};

use crate::gate::context::Context;
use crate::gate::panics::quietly;
use crate::{Subject, tensors};

/// The tensors that get a pass of their own. The rest keep the usual cause.
const PASSES: usize = 64;

pub(super) fn explain<S: Subject>(
    context: &Context<'_, S>,
    model: &S::Model,
    failed: &[&(String, Failure)],
) -> Vec<Cause> {
    let draw = context.first_draw(None);
    let (mut unfed, mut unchosen, mut cancelled, mut unused) =
        (Vec::new(), Vec::new(), Vec::new(), Vec::new());
    for (name, failure) in failed.iter().take(context.budget(PASSES)) {
        let (role, dead) = (context.scope.get(name).map(|param| param.role), &failure.dead[0]);
        if role == Some(Role::Layer { input_axis: dead.axis }) {
            unfed.push(name.as_str());
        } else if role == Some(Role::Stack { axis: dead.axis }) {
            unchosen.push(name.as_str());
        } else {
            let poison = |other: &str, value: &AnyTensor| (other == name).then(|| with_nan(value, dead));
            match quietly(|| context.loss_with(model, &draw, poison)) {
                Some(Ok(loss)) if loss.is_nan() => cancelled.push(name.as_str()),
                Some(Ok(_)) => unused.push(name.as_str()),
                _ => {}
            }
        }
    }
    vec![
        Cause::new(
            "on those slices their input was zero in every batch",
            "feed that part, or make the layer smaller",
            &unfed,
        ),
        Cause::new(
            "those layers of the stack were chosen in no batch, even with the weights shaken",
            "look at the router's bias, its mask, and the range of the index that it returns",
            &unchosen,
        ),
        Cause::new(
            "what those slices compute is only multiplied with something else, and that input was zero in every batch",
            "see why that factor is zero, such as a first state or a mask",
            &cancelled,
        ),
        Cause::new(
            "what those slices compute is never used",
            "check how the layer's output is split: one part is probably taken twice",
            &unused,
        ),
    ]
}

fn with_nan(value: &AnyTensor, dead: &DeadSlices) -> AnyTensor {
    let run: usize = value.shape()[dead.axis + 1..].iter().product();
    let mut values = tensors::values(value);
    for (at, value) in values.iter_mut().enumerate() {
        let index = at / run % dead.size;
        if dead.ranges.iter().any(|&[start, end]| (start..end).contains(&index)) {
            *value = f64::NAN;
        }
    }
    tensors::like(value, values)
}

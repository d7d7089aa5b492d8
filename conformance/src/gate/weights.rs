//! Other weights for the same model, to tell what its code does from what its start happens to do.

use burn::module::Module;
use gradzoo_ops::{AnyTensor, Rng, params, stats};
use gradzoo_verdicts::Role;

use super::context::{Context, noise_like};
use crate::{Subject, tensors};

const NOISE: f64 = 0.02;

/// `model` with noise in those of the `selected` tensors that are all zero.
pub(super) fn fill_zeros<M: Module>(model: M, rng: &Rng, selected: impl Fn(&str) -> bool) -> M {
    params::map(model, |name, value| {
        let is_filled = selected(name) && stats::norm(value) == 0.0;
        is_filled.then(|| noise_like(value, NOISE, rng.fork(name)).in_place_of(value))
    })
}

/// `model` with `change` done to each finite parameter. Frozen zeros stay, as they do in training.
pub(super) fn changed<S: Subject>(
    context: &Context<'_, S>,
    model: &S::Model,
    change: fn(&str, &AnyTensor, Rng) -> AnyTensor,
) -> S::Model {
    let rng = Rng::new(context.seed);
    params::map(model.clone(), |name, value| {
        let is_buffer = context.scope.get(name).is_none_or(|param| param.role == Role::Buffer);
        if is_buffer || !stats::norm(value).is_finite() {
            return None;
        }
        let mut changed = change(name, value, rng.fork(name));
        if !context.scope.expects(name) {
            let is_zero = value.without_autodiff().flatten().equal_elem(0.0);
            changed = AnyTensor::from(changed.flatten().mask_fill(is_zero, 0.0)).reshape(&value.shape());
        }
        Some(changed.in_place_of(value))
    })
}

/// With noise as large as its typical element, or for a bias three times that, but not above 0.5. Zeros stay.
pub(super) fn shaken(_: &str, value: &AnyTensor, rng: Rng) -> AnyTensor {
    let values = tensors::values(value);
    let mut sizes: Vec<_> = values.iter().map(|value| value.abs()).collect();
    let middle = (sizes.len() - 1) / 2;
    let typical = *sizes.select_nth_unstable_by(middle, f64::total_cmp).1;
    let deviation = if value.shape().len() == 1 { 3.0 * typical } else { typical };
    let noise = tensors::values(&noise_like(value, deviation.min(0.5), rng));
    let shake = |(value, noise): (f64, f64)| if value == 0.0 { value } else { value + noise };
    tensors::like(value, values.into_iter().zip(noise).map(shake).collect())
}

/// Drawn so that activations keep their size from layer to layer.
pub(super) fn redrawn(name: &str, value: &AnyTensor, rng: Rng) -> AnyTensor {
    let shape = value.shape();
    let elements: usize = shape.iter().product();
    if shape.len() > 1 {
        let fan_in = if shape.len() == 2 { shape[0].max(shape[1]) } else { elements / shape[0] };
        return noise_like(value, (fan_in as f64).sqrt().recip(), rng);
    }
    let is_gain = ["gamma", "gain", "scale", "weight"].iter().any(|word| name.ends_with(word));
    noise_like(value, 0.3, rng) + tensors::like(value, vec![f64::from(u8::from(is_gain)); elements])
}

/// The same with matrices twice as large, which makes up for ReLUs and gates.
pub(super) fn amplified(name: &str, value: &AnyTensor, rng: Rng) -> AnyTensor {
    let factor = if value.shape().len() > 1 { 2.0 } else { 1.0 };
    redrawn(name, value, rng) * factor
}

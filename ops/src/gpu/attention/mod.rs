//! Flash attention, forward and backward: no score leaves shared memory.
//!
//! A cube owns some tokens of one head, and streams the others past them. The sums of tensor cores cannot be rescaled, so
//! the forward pass streams twice: for the softmax's denominators, and then for the output. The backward pass runs once
//! with the queries as owners and once with the keys, so that no two cubes add to one gradient.

mod passes;
mod plan;
mod seat;

use burn::tensor::{DType, Tensor};
use cubecl::prelude::CubeDim;
use passes::{add_means, backward, forward};
use plan::{Plan, SizesLaunch};

use super::Buffer;
use super::buffer::grid;
use super::elements::for_each;
use crate::step::{Inputs, any};

/// See [`attention`](crate::nn::attention). None if the kernels do not take these tensors.
pub(crate) fn attention(
    [queries, keys, values]: [&Tensor<3>; 3],
    heads: usize,
    is_causal: bool,
) -> Option<Tensor<3>> {
    let (inputs, [Some(queries), Some(keys), Some(values)]) =
        Inputs::<Buffer, 3>::of_one_type([queries, keys, values].map(any))?
    else {
        return None;
    };
    let (samples, length, count) = (queries.dims()[0], queries.dims()[1], keys.dims()[1]);
    let (width, rows) = (queries.dims()[2] / heads, samples * heads * length);
    let plan = Plan::of(&queries, width, is_causal).filter(|_| Buffer::can_hold(4 * rows))?;
    let scale = (width as f32).sqrt().recip();
    // A single key has the weight 1 whatever its score, and rounding must not give that a gradient.
    let back_scale = if count == 1 { 0.0 } else { scale };
    let sizes =
        move |owners, others| SizesLaunch::new(samples, heads, width, owners, others, scale, back_scale);
    let cubes = move |owners: usize| grid(samples * heads * owners.div_ceil(plan.owned()));
    let (client, units, element) =
        (queries.client().clone(), CubeDim::new_1d(plan.units() as u32), queries.element());
    let size = plan.engine.vector_size(&queries, width);

    let (out, totals) = (queries.empty_like(), queries.empty([rows, 4], DType::F32));
    forward::launch(
        &client,
        cubes(length),
        units,
        size,
        queries.arg(),
        keys.arg(),
        values.arg(),
        out.arg(),
        totals.arg(),
        sizes(length, count),
        plan,
        element,
    );

    let wanted = inputs.wanted;
    Some(inputs.attach_pass(out.clone(), move |gradient| {
        let (all, some) = for_each(rows);
        add_means::launch(
            &client,
            all,
            some,
            size,
            out.arg(),
            gradient.arg(),
            totals.arg(),
            sizes(length, count),
            element,
        );
        let pass = |owners: [&Buffer; 2], others: [&Buffer; 2], of_keys: bool| {
            let (first, tokens) = (owners[0].empty_like(), owners[0].dims()[1]);
            let second = if of_keys { first.empty_like() } else { first.empty([1], first.dtype()) };
            backward::launch(
                &client,
                cubes(tokens),
                units,
                size,
                owners[0].arg(),
                owners[1].arg(),
                others[0].arg(),
                others[1].arg(),
                totals.arg(),
                first.arg(),
                second.arg(),
                sizes(tokens, others[0].dims()[1]),
                of_keys,
                plan,
                element,
            );
            (first, second)
        };
        let (asking, answering) = ([&queries, &gradient], [&keys, &values]);
        let (of_keys, of_values) = (wanted[1] || wanted[2]).then(|| pass(answering, asking, true)).unzip();
        [wanted[0].then(|| pass(asking, answering, false).0), of_keys, of_values]
    }))
}

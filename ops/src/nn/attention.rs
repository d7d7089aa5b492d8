//! Attention whose memory grows with the number of tokens, and not with its square.

use burn::tensor::{DType, Tensor};

use super::bands::attention_in_bands;
use super::plain;
use crate::cpu::attention::Attention;
use crate::host::{Host, Inputs, arithmetic_of};
use crate::step::any;
use crate::{devices, supports_custom_vjp};

/// The scores of a band on the smallest GPU and on the largest: 128 MB and 1 GB of them.
const SCORES: [usize; 2] = [1 << 25, 1 << 28];
/// From this many queries and keys on, the scores are several times the size of the inputs.
const LONG: usize = 256;

/// Multi-head attention of queries `[B, N, D]` to keys and values `[B, M, D]`, giving `[B, N, D]`.
///
/// The scores and their softmax are in f32 at least: those of SD 2.1 overflow f16. If it `is_causal`, query `n` sees
/// the keys up to `n`.
pub fn attention(
    queries: Tensor<3>,
    keys: Tensor<3>,
    values: Tensor<3>,
    heads: usize,
    is_causal: bool,
) -> Tensor<3> {
    let (shape @ [batch, length, width], count) = (queries.dims(), keys.dims()[1]);
    let fits = width.is_multiple_of(heads) && [keys.dims(), values.dims()] == [[batch, count, width]; 2];
    #[cfg(feature = "gpu")]
    if fits && let Some(out) = crate::gpu::attention::attention([&queries, &keys, &values], heads, is_causal)
    {
        return out;
    }
    let Some((inputs, [Some(queries), Some(keys), Some(values)])) =
        Inputs::of([&queries, &keys, &values].map(any)).filter(|_| fits)
    else {
        return of_burns_operations([queries, keys, values], heads, is_causal);
    };
    let arithmetic = arithmetic_of(&[&queries, &keys, &values]);
    let attention =
        Attention { queries: length, keys: count, heads, width: width / heads, is_causal, arithmetic };
    let (out, totals) = attention.forward([&queries.floats(), &keys.floats(), &values.floats()]);
    let (out, all) = (Host::new(out, shape, values.dtype()), inputs.wanted[1] || inputs.wanted[2]);
    inputs.attach(out.clone(), move |gradient| {
        attention
            .backward(
                [&queries.floats(), &keys.floats(), &values.floats()],
                (&out.floats(), &totals),
                gradient,
                all,
            )
            .map(Some)
    })
}

/// [`attention`] without a kernel of ours. Few scores are kept for the backward pass, and many computed again.
fn of_burns_operations([queries, keys, values]: [Tensor<3>; 3], heads: usize, is_causal: bool) -> Tensor<3> {
    let ([batch, length, _], count, device) = (queries.dims(), keys.dims()[1], queries.device());
    // Bands never round to TF32.
    let needs_bands = is_long([batch, heads, length, count])
        || (queries.dtype() == DType::F32 && devices::uses_tf32(&device));
    if is_causal || !needs_bands || keys.dims()[0] != batch || !supports_custom_vjp(&device) {
        return plain::attention(queries, keys, values, heads, is_causal);
    }
    // About five tensors of that size are alive at once, so they take a twelfth of the memory.
    let scores = (devices::room_for_a_tensor(&device, 64) / 4).clamp(SCORES[0], SCORES[1]);
    attention_in_bands(queries, keys, values, heads, (scores / (heads * count)).max(16))
}

fn is_long([batch, heads, queries, keys]: [usize; 4]) -> bool {
    queries.min(keys) >= LONG || batch * heads * queries * keys > SCORES[0]
}

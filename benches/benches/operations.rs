//! Single operations at the sizes of SD 1.5, forward and backward with frozen weights, beside Burn's own.
//!
//! An item is one floating-point operation of a product, or for the others one element. So Gitem/s is GFLOP/s, and
//! `peak` is what the machine can do.

use std::hint::black_box;

use burn::tensor::ops::ConvOptions;
use burn::tensor::{Device, Tensor, module};
use divan::Bencher;
use divan::counter::ItemsCount;
use gradzoo_ops::nn::{self, plain};
use gradzoo_ops::{Rng, allocator, custom_vjp};
use pulp::{Simd, WithSimd};

const SIDES: [&str; 2] = ["gradzoo", "burn"];

#[global_allocator]
static ALLOCATOR: allocator::Allocator = allocator::Allocator;

fn main() {
    allocator::keep_freed_memory();
    divan::Divan::default().sample_count(5).sample_size(1).config_with_args().main();
}

fn frozen<const D: usize>(shape: [usize; D]) -> Tensor<D> {
    Rng::new(0).normal(&shape, 1.0, &Device::flex().autodiff()).into_ranked()
}

fn time<const D: usize>(
    bencher: Bencher,
    items: usize,
    shape: [usize; D],
    operation: impl Fn(Tensor<D>) -> Tensor<D> + Sync,
) {
    let x = frozen(shape);
    let gradient = operation(x.clone()).without_autodiff();
    bencher.counter(ItemsCount::new(items)).bench(|| {
        // The gradient is handed in, so that no loss is timed.
        let (output, gradient) = (operation(x.clone().detach().require_grad()), gradient.clone());
        let root = custom_vjp(vec![frozen([1]).into()], &[output.into()], |_| vec![Some(gradient.into())]);
        drop(root[0].clone().into_ranked::<1>().backward());
    });
}

struct Multiplying;

impl WithSimd for Multiplying {
    type Output = usize;

    /// It returns the number of its operations.
    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) -> usize {
        const ROUNDS: usize = 10_000_000;
        let (factor, mut sums) = (simd.splat_f32s(black_box(0.5)), black_box([simd.splat_f32s(1.0); 12]));
        for _ in 0..ROUNDS {
            for sum in &mut sums {
                *sum = simd.mul_add_e_f32s(*sum, factor, factor);
            }
        }
        black_box(sums).len() * 2 * S::F32_LANES * ROUNDS
    }
}

#[divan::bench]
fn peak(bencher: Bencher) {
    let run = || rayon::broadcast(|_| pulp::Arch::new().dispatch(Multiplying)).into_iter().sum::<usize>();
    bencher.counter(ItemsCount::new(run())).bench(run);
}

/// The operations of the direct method are counted. Winograd's does 4/9 or 1/4 of them, and so can pass `peak`.
#[divan::bench(args = SIDES, consts = [8, 32, 64])]
fn conv_3x3<const SIDE: usize>(bencher: Bencher, side: &str) {
    let (channels, options) = ((320 * 64 / SIDE).min(1280), ConvOptions::new([1, 1], [1, 1], [1, 1], 1));
    let ours = |x, weight, bias, options| nn::conv2d_with(x, weight, bias, options, nn::Locality::Loose);
    let conv2d = if side == "burn" { module::conv2d } else { ours };
    let weight = frozen([channels, channels, 3, 3]);
    time(bencher, 36 * (channels * SIDE).pow(2), [1, channels, SIDE, SIDE], |x| {
        conv2d(x, weight.clone(), None, options.clone())
    });
}

#[divan::bench(args = SIDES, consts = [256, 4096])]
fn linear<const TOKENS: usize>(bencher: Bencher, side: &str) {
    let width = 320 * 64 / TOKENS.isqrt();
    let (linear, weight) =
        (if side == "burn" { plain::linear } else { nn::linear }, frozen([8 * width, width]));
    time(bencher, 32 * TOKENS * width * width, [1, TOKENS, width], |x| linear(x, weight.clone(), None, None));
}

/// Six products are counted, and not the one that is done again.
#[divan::bench(args = SIDES, consts = [1024, 4096])]
fn attention<const TOKENS: usize>(bencher: Bencher, side: &str) {
    let (attention, width) =
        (if side == "burn" { plain::attention } else { nn::attention }, 320 * 64 / TOKENS.isqrt());
    time(bencher, 12 * TOKENS * TOKENS * width, [1, TOKENS, width], |x| {
        attention(x.clone(), x.clone(), x, 8, false)
    });
}

#[divan::bench(args = SIDES)]
fn group_norm_and_silu(bencher: Bencher, side: &str) {
    let (norm, affine) =
        (if side == "burn" { plain::group_norm } else { nn::group_norm }, [frozen([320]), frozen([320])]);
    time(bencher, 320 * 4096, [1, 320, 64, 64], |x| norm(x, affine.clone(), [1, 32], 1e-5, true));
}

#[divan::bench(args = SIDES)]
fn layer_norm(bencher: Bencher, side: &str) {
    let (norm, affine) =
        (if side == "burn" { plain::layer_norm } else { nn::layer_norm }, [frozen([320]), frozen([320])]);
    time(bencher, 320 * 4096, [1, 4096, 320], |x| norm(x, affine.clone(), 1e-5));
}

#[divan::bench(args = SIDES)]
fn geglu(bencher: Bencher, side: &str) {
    time(bencher, 2560 * 4096, [1, 4096, 2560], if side == "burn" { plain::geglu } else { nn::geglu });
}

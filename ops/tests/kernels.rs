//! Each kernel against its twin of Burn's operations in f64, forward and backward, on odd shapes.

use std::collections::BTreeSet;
use std::process::Command;

use burn::optim::{AdamWConfig, Optimizer};
use burn::tensor::ops::ConvOptions;
use burn::tensor::{DType, Device, Tensor, module};
use gradzoo_ops::nn::cases::{Case, Way};
use gradzoo_ops::nn::trial::{Operation, Trial};
use gradzoo_ops::nn::{self, FusedAdamW, Locality, plain};
use gradzoo_ops::{AnyTensor, Precision, Rng, devices, stats};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use rstest::rstest;

fn ranked<const D: usize>(tensor: &AnyTensor) -> Tensor<D> {
    tensor.clone().into_ranked()
}

fn run(operation: Operation<'_>, shapes: &[&[usize]], trained: u8) -> Vec<Option<AnyTensor>> {
    Trial { shapes, trained }.results(operation, [DType::F32; 2], &Device::flex())
}

fn assert_agree(kernel: Operation<'_>, twin: Operation<'_>, shapes: &[&[usize]], trained: u8) {
    for precision in [Precision::F32, Precision::Bf16] {
        let result = Trial { shapes, trained }.compare(kernel, twin, precision, &Device::flex());
        assert_eq!(result.err(), None, "in {precision}");
    }
}

/// On the device that `GRADZOO_DEVICE` names, in each float type that it has.
fn assert_passes(case: Case, trained: u8) {
    let device = devices::from_env().unwrap().remove(0);
    for precision in [Precision::F32, Precision::F16, Precision::Bf16] {
        if device.supports_dtype(precision.dtype()) && case.suits(precision) {
            assert_eq!(case.compare(trained, precision, &device).err(), None, "{case} in {precision}");
        }
    }
}

/// Mostly a few, and sometimes enough for several tiles and threads.
fn size(most: usize) -> impl Strategy<Value = usize> {
    prop_oneof![1..8usize, 1..=most]
}

proptest! {
    #![proptest_config(Config { cases: 48, rng_seed: RngSeed::Fixed(0), failure_persistence: None, ..Config::default() })]

    #[test]
    fn linear(rows in size(200), inputs in size(700), outputs in size(700), rank in 0..9usize, has_bias: bool, trained: u8) {
        assert_passes(Case::Linear { rows, inputs, outputs, rank, has_bias }, trained);
    }

    #[test]
    fn conv2d(
        (inputs, outputs, height, width) in (size(70), size(70), size(24), size(24)),
        (kernel, stride, padding) in ([1..5usize, 1..5], [1..4usize, 1..4], [0..3usize, 0..3]),
        trained: u8,
    ) {
        let (size, padding) = ([height + kernel[0], width + kernel[1]], [0, 1].map(|axis| padding[axis] % kernel[axis]));
        assert_passes(Case::Conv { channels: [inputs, outputs], size, kernel, stride, padding }, trained);
    }

    /// The sizes at which Winograd's method takes over, with several bands, depths, panels and strips.
    #[test]
    fn wide_conv2d_3x3(
        (inputs, outputs, height, width) in prop_oneof![
            4 => (32..48usize, 32..48usize, 11..18usize, 11..18usize),
            1 => (120..270usize, 32..60usize, 11..14usize, 11..14usize),
            1 => (32..60usize, 120..270usize, 11..14usize, 11..14usize),
            1 => (32..36usize, 32..36usize, 30..44usize, 30..44usize),
            1 => (32..36usize, 32..36usize, 3..5usize, 60..300usize),
            1 => (32..36usize, 32..36usize, 60..300usize, 3..5usize),
        ],
        padding in [(0..3usize, 0..3usize), (0..3, 0..3)],
    ) {
        let shapes: [&[usize]; 3] = [&[2, inputs, height, width], &[outputs, inputs, 3, 3], &[outputs]];
        let options = || ConvOptions { padding, ..ConvOptions::new([1, 1], [0, 0], [1, 1], 1) };
        let with = |conv2d: fn(_, _, _, _) -> Tensor<4>| move |all: &[AnyTensor]| conv2d(ranked(&all[0]), ranked(&all[1]), Some(ranked(&all[2])), options()).into();
        assert_agree(&with(nn::conv2d), &with(module::conv2d), &shapes, 1);
    }

    #[test]
    fn attention(tokens in [size(300), size(300)], heads in 1..4usize, width in size(80), is_causal: bool, band in 16..400usize, trained: u8) {
        for way in [if is_causal { Way::Causal } else { Way::Usual }, Way::InBands(band)] {
            assert_passes(Case::Attention { tokens, heads: [heads, width], way }, trained);
        }
    }

    #[test]
    fn group_norm(frames in 1..4usize, groups in 1..5usize, channels in 2..9usize, height in size(60), width in 3..40usize, silu: bool, trained: u8) {
        assert_passes(Case::GroupNorm { frames, groups: [groups, channels], size: [height, width], silu }, trained);
    }

    #[test]
    fn layer_norm_activations_and_transpose(rows in size(300), width in size(700), trained: u8) {
        assert_passes(Case::LayerNorm { rows, width }, trained);
        assert_passes(Case::Geglu { rows, width }, trained);
        let with = |operation: fn(Tensor<3>) -> Tensor<3>| move |all: &[AnyTensor]| operation(ranked(&all[0])).into();
        assert_agree(&with(nn::gelu), &with(plain::gelu), &[&[2, rows, width]], trained);
        assert_agree(&with(nn::transpose), &with(|x| x.swap_dims(1, 2)), &[&[2, rows, width]], trained);
    }

    #[test]
    fn adamw_has_the_bits_of_burns(length in size(40_000), decay in 0..2u8) {
        fn steps(optimizer: impl Optimizer, length: usize) -> u128 {
            let mut rng = Rng::new(0);
            let mut draw = || rng.normal(&[length], 1.0, &Device::flex()).into_ranked::<1>();
            let (weight, _) = (0..4).fold((draw(), None), |(weight, state), _| {
                // A step on a copy of the state, as a preview takes, must leave the state alone.
                optimizer.step(0.1, weight.clone(), draw(), state.clone());
                optimizer.step(0.1, weight, draw(), state)
            });
            stats::fingerprint(&weight.into())
        }
        let (decay, burns) = (0.1 * f32::from(decay), AdamWConfig::new().with_beta_1(0.8).with_beta_2(0.95).with_epsilon(1e-3));
        assert_eq!(steps(FusedAdamW::new([0.8, 0.95], 1e-3, decay), length), steps(burns.with_weight_decay(decay).build(), length));
    }
}

/// The sizes at which Winograd's squares are 4×4.
#[rstest]
#[case::one_panel([1, 128, 23, 26], 149, [(1, 1); 2])]
#[case::strips_that_end_inside_an_image([2, 131, 35, 31], 128, [(1, 1); 2])]
#[case::images_smaller_than_a_square([67, 150, 3, 2], 133, [(1, 1); 2])]
#[case::rows_longer_than_a_panel([3, 129, 1, 263], 140, [(1, 1); 2])]
#[case::uneven_padding([2, 200, 19, 18], 130, [(2, 0), (0, 1)])]
#[case::no_padding([2, 128, 19, 21], 197, [(0, 0); 2])]
fn loose_conv2d_3x3(#[case] x: [usize; 4], #[case] outputs: usize, #[case] padding: [(usize, usize); 2]) {
    let options = || ConvOptions { padding, ..ConvOptions::new([1, 1], [0, 0], [1, 1], 1) };
    let with = |conv2d: fn(_, _, _, _) -> Tensor<4>| {
        move |all: &[AnyTensor]| {
            conv2d(ranked(&all[0]), ranked(&all[1]), Some(ranked(&all[2])), options()).into()
        }
    };
    let loose = with(|x, weight, bias, options| nn::conv2d_with(x, weight, bias, options, Locality::Loose));
    assert_agree(&loose, &with(module::conv2d), &[&x, &[outputs, x[1], 3, 3], &[outputs]], 1);
}

#[rstest]
#[case::output(|x| x * 1.001, "the output is off by 1.0e-3")]
#[case::not_a_number(|x| x * f32::NAN, "the output is off by")]
#[case::gradient(|x: Tensor<1>| x.clone() * 2.0 - x.detach(), "the gradient of input 0 is off by 1.0e0")]
#[case::no_gradient(|x: Tensor<1>| x.without_autodiff().autodiff(), "the gradient of input 0 is missing")]
fn a_trial_names_what_departs(#[case] kernel: fn(Tensor<1>) -> Tensor<1>, #[case] words: &str) {
    let (kernel, twin) =
        (|all: &[AnyTensor]| kernel(ranked(&all[0])).into(), |all: &[AnyTensor]| all[0].clone());
    let result =
        Trial { shapes: &[&[100]], trained: 1 }.compare(&kernel, &twin, Precision::F32, &Device::flex());
    assert!(result.as_ref().is_err_and(|departure| departure.starts_with(words)), "{result:?}");
}

#[test]
fn views_are_read_as_their_values() {
    let view = |all: &[AnyTensor]| ranked::<3>(&all[0]).swap_dims(0, 2).narrow(1, 1, 3);
    let with = |linear: fn(Tensor<3>, _, _, _) -> Tensor<3>| {
        move |all: &[AnyTensor]| {
            linear(view(all), ranked::<2>(&all[1]).narrow(0, 2, 4), None, None).swap_dims(0, 1).into()
        }
    };
    assert_agree(&with(nn::linear), &with(plain::linear), &[&[5, 4, 3], &[7, 5]], 3);
}

type Convolution = fn(Tensor<4>, Tensor<4>, Option<Tensor<1>>, ConvOptions<2>) -> Tensor<4>;

/// What a pixel of the second of three images reaches in the output, and what its gradient reaches in the input.
/// Each is the image, the row and the column.
fn reach_of_a_pixel(conv2d: Convolution, channels: usize, [y, x]: [usize; 2]) -> [BTreeSet<[usize; 3]>; 2] {
    let device = Device::flex().autodiff();
    let weight = Rng::new(0).normal(&[channels, channels, 3, 3], 1.0, &device).into_ranked::<4>();
    let place = [1..2, 3..4, y..y + 1, x..x + 1];
    let marked = Tensor::<4>::zeros([3, channels, 13, 13], &device).slice_fill(place, f32::NAN);
    let images = marked.clone().detach().require_grad();
    let output = conv2d(images.clone(), weight, None, ConvOptions::new([1, 1], [1, 1], [1, 1], 1));
    let gradient = images.grad(&(output.clone() * marked).sum().backward()).unwrap();
    [output.into_data(), gradient.into_data()].map(|values| {
        let reached = values.iter::<f32>().enumerate().filter(|(_, value)| *value != 0.0);
        reached.map(|(index, _)| [index / (channels * 169), index / 13 % 13, index % 13]).collect()
    })
}

#[rstest]
fn a_pixel_of_a_wide_convolution_depends_on_its_own_patch_alone(#[values(32, 128)] channels: usize) {
    for [y, x] in [[4, 6], [5, 6], [4, 7], [5, 7]] {
        let patch = BTreeSet::from_iter((0..9).map(|tap| [1, y + 1 - tap / 3, x + 1 - tap % 3]));
        assert_eq!(reach_of_a_pixel(nn::conv2d, channels, [y, x]), [patch.clone(), patch]);
    }
}

#[test]
fn in_a_loose_one_it_reaches_its_square_and_no_other_image() {
    let loose: Convolution =
        |x, weight, bias, options| nn::conv2d_with(x, weight, bias, options, Locality::Loose);
    let square = BTreeSet::from_iter((0..16).map(|pixel| [1, 4 + pixel / 4, 4 + pixel % 4]));
    assert_eq!(reach_of_a_pixel(loose, 128, [5, 6]), [square.clone(), square]);
    for corner in [[0, 0], [12, 12]] {
        assert!(reach_of_a_pixel(loose, 128, corner).iter().flatten().all(|[image, ..]| *image == 1));
    }
}

#[test]
fn the_number_of_rows_changes_no_bit_of_a_linear_layer() {
    let (mut rng, device) = (Rng::new(0), Device::flex());
    let [x, weight] = [[64, 1280], [320, 1280]].map(|shape| ranked::<2>(&rng.normal(&shape, 1.0, &device)));
    let first_row = |rows| {
        let output = nn::linear(x.clone().narrow(0, 0, rows), weight.clone(), None, None);
        stats::fingerprint(&output.narrow(0, 0, 1).into())
    };
    assert_eq!([9, 48, 49, 64].map(first_row), [first_row(1); 4]);
}

#[test]
fn a_single_key_gives_the_queries_and_the_keys_exactly_no_gradient() {
    let attention =
        |all: &[AnyTensor]| nn::attention(ranked(&all[0]), ranked(&all[1]), ranked(&all[2]), 2, false).into();
    let results = run(&attention, &[&[2, 5, 14], &[2, 1, 14], &[2, 1, 14]], 7);
    assert_eq!(
        Vec::from_iter(results.iter().flatten().map(|result| stats::norm(result) == 0.0)),
        [false, true, true, false]
    );
}

#[rstest]
fn the_number_of_threads_changes_no_bit(#[values(90, 130)] inputs: usize) {
    let layers = |all: &[AnyTensor]| {
        let options = ConvOptions::new([1, 1], [1, 1], [1, 1], 1);
        let x = nn::conv2d_with(ranked(&all[0]), ranked(&all[1]), None, options, Locality::Loose);
        let x = nn::transpose(
            nn::group_norm(x, [ranked(&all[2]), ranked(&all[2])], [1, 4], 1e-5, true).flatten(2, 3),
        );
        let x = nn::linear(
            nn::layer_norm(x, [ranked(&all[2]), ranked(&all[2])], 1e-5),
            ranked(&all[3]),
            None,
            None,
        );
        nn::attention(x.clone(), x.clone(), x, 2, false).into()
    };
    let on = |threads| {
        let work = || run(&layers, &[&[1, inputs, 40, 37], &[200, inputs, 3, 3], &[200], &[150, 200]], 15);
        let results = rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap().install(work);
        Vec::from_iter(results.iter().flatten().map(stats::fingerprint))
    };
    assert_eq!([on(2), on(7)], [on(1), on(1)]);
}

/// The choice is made once in a process, so this runs the other tests again in one of their own.
#[rstest]
fn all_of_this_holds_for_either_arithmetic_of_bf16(#[values("pairs", "widened")] arithmetic: &str) {
    let is_the_usual = multiplies_in_pairs() == (arithmetic == "pairs");
    let filter: &[&str] = if is_the_usual {
        &["--exact", "the_arithmetic_is_the_one_asked_for"]
    } else {
        &["--skip", "all_of_this", "--skip", "3x3", "--skip", "norm", "--skip", "adamw"]
    };
    let mut command = Command::new(std::env::current_exe().unwrap());
    let output = command.env("GRADZOO_BF16", arithmetic).args(filter).output().unwrap();
    let said = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && said.contains("the_arithmetic_is_the_one_asked_for ... ok"), "{said}");
}

/// Pairs add their second product first, and of these the one that is added last survives.
fn multiplies_in_pairs() -> bool {
    let row = |values: [f32; 4]| Tensor::<2>::from_floats([values], &Device::flex()).cast(DType::BF16);
    nn::linear(row([1e10, 0.0, 1.0, -1e10]), row([1.0; 4]), None, None).into_scalar::<f32>() == 1.0
}

#[test]
fn the_arithmetic_is_the_one_asked_for() {
    let expected = match std::env::var("GRADZOO_BF16").as_deref() {
        Ok("pairs") => true,
        Ok("widened") => false,
        _ => std::fs::read_to_string("/proc/cpuinfo").map_or_else(
            |_| multiplies_in_pairs(),
            |about| about.contains("AuthenticAMD") && about.contains("avx512_bf16"),
        ),
    };
    assert_eq!(multiplies_in_pairs(), expected);
}

/// Rounding the queries after their scale would move scores of this size by whole units.
#[test]
fn large_scores_in_bf16_are_not_rounded() {
    let mut rng = Rng::new(0);
    let mut draw =
        |deviation| ranked::<3>(&rng.normal(&[1, 200, 40], deviation, &Device::flex()).cast(DType::BF16));
    let (queries, keys, values) = (draw(30.0), draw(30.0), draw(1.0));
    let wide = |own: &Tensor<3>| own.clone().cast(DType::F64);
    let expected = plain::attention(wide(&queries), wide(&keys), wide(&values), 1, false);
    let found = nn::attention(queries, keys, values, 1, false).cast(DType::F64);
    assert!(stats::relative_error(&found.into(), &expected.into()) < 4e-3);
}

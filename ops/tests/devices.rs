//! Device names, and what must hold on every device. `GRADZOO_DEVICE` chooses the one that is tried.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Barrier, mpsc};
use std::thread;
use std::time::Duration;

use burn::tensor::{DType, Device, Tensor, TensorData};
use gradzoo_ops::{
    AnyTensor, Rng, custom_vjp, devices,
    nn::{self, gelu},
    stats,
};
use rstest::rstest;

fn device() -> Device {
    devices::from_env().unwrap().remove(0)
}

#[rstest]
#[case("gpu", "expected cpu, cuda")]
#[case("cuda:", "expected cpu, cuda")]
#[case("cuda:-1", "expected cpu, cuda")]
#[case("cpu:1", "expected cpu, cuda")]
#[case("cpu,", "one kind")]
#[case("cpu,cuda:0", "one kind")]
#[case("cuda:9999", "expected")]
#[case("vulkan:9999", "expected")]
fn a_bad_name_is_refused(#[case] names: &str, #[case] message: &str) {
    let error = devices::open_all(names).unwrap_err().to_string();
    assert!(error.starts_with(&format!("device `{names}`: ")) && error.contains(message), "{error}");
}

#[test]
fn the_cpu_is_exact_and_has_no_nccl() {
    let all = devices::open_all("cpu, cpu").unwrap();
    assert_eq!((all.len(), devices::describe(&all[1].clone().autodiff())), (2, "cpu".to_owned()));
    assert!(devices::is_cpu(&all[0]) && !devices::uses_tf32(&all[0]));
    assert!(devices::check_nccl(&all[..1]).unwrap_err().to_string().contains("a CUDA device"));
}

/// The sizes lie on both sides of what is reduced on a GPU, and leave a last row that is not full.
#[rstest]
fn the_last_bit_of_any_element_changes_the_fingerprint(#[values(77, 20_480, 100_003)] count: usize) {
    let values: Vec<f32> = Rng::new(0).normal(&[count], 1.0, &Device::flex()).to_data().iter().collect();
    let device = device();
    let of = |values: &[f32]| {
        stats::fingerprint(&AnyTensor::from_data(TensorData::new(values.to_vec(), [count]), &device))
    };
    assert_eq!(of(&values), of(&values));
    for (place, bit) in [(0, 0), (count / 2, 0), (count - 1, 0), (5, 31), (count / 3, 30)] {
        let mut changed = values.clone();
        changed[place] = f32::from_bits(changed[place].to_bits() ^ 1 << bit);
        assert_ne!(of(&changed), of(&values), "bit {bit} of element {place}");
    }
    let mut swapped = values.clone();
    swapped.swap(3, 1027 % count);
    assert_ne!(of(&swapped), of(&values));
}

#[rstest]
fn measurements_are_those_of_the_cpu(#[values(DType::F32, DType::F16)] dtype: DType) {
    let on = |device: &Device| {
        let draw =
            |seed| Rng::new(seed).normal(&[301, 170], 1.0, &Device::flex()).cast(dtype).constant_on(device);
        let [a, b] = [0, 1].map(|seed| AnyTensor::from(draw(seed).into_ranked::<2>().transpose()));
        assert_eq!(
            stats::fingerprint(&a),
            stats::fingerprint(&AnyTensor::from_data_as_stored(a.to_data(), device))
        );
        [stats::norm(&a), stats::relative_error(&a, &b)]
    };
    for (found, expected) in on(&device()).into_iter().zip(on(&Device::flex())) {
        assert!((found / expected - 1.0).abs() < 1e-5, "{found}, {expected}");
    }
}

/// Zeros, but for two elements. It is too long to be read from a GPU.
fn sparse(first: f32, second: f32) -> AnyTensor {
    let mut values = vec![0.0; 40_001];
    (values[7], values[40_000]) = (first, second);
    AnyTensor::from_data(TensorData::new(values, [40_001]), &device())
}

#[rstest]
fn sizes_whose_squares_leave_f32_are_measured(#[values(1e-36, 1e-25, 1e-12, 1.0, 1e25, 1e37)] unit: f32) {
    let (tensor, other) = (sparse(3.0 * unit, -4.0 * unit), sparse(3.0 * unit, 0.0));
    assert!((stats::norm(&tensor) / f64::from(unit) - 5.0).abs() < 1e-5);
    assert!((stats::relative_error(&other, &tensor) - 0.8).abs() < 1e-5);
}

#[test]
fn zeros_and_broken_values_show_in_the_norm() {
    assert_eq!(stats::norm(&sparse(0.0, -0.0)), 0.0);
    for broken in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
        assert!(!stats::norm(&sparse(1.0, broken)).is_finite());
        assert!(!stats::norm(&sparse(broken, 0.0)).is_finite());
    }
}

/// The gradient of the input of a layer of ones, whose own gradient goes through `change`.
fn gradient_behind(change: fn(AnyTensor) -> AnyTensor) -> AnyTensor {
    let device = device().autodiff();
    let x = Tensor::<2>::from_floats([[1.0, 2.0], [3.0, 4.0]], &device).require_grad();
    let output = AnyTensor::from(nn::linear(x.clone(), Tensor::ones([2, 2], &device), None, None));
    let changed =
        move |gradients: Vec<Option<AnyTensor>>| gradients.into_iter().map(|own| own.map(change)).collect();
    let output = custom_vjp(vec![output.constant()], &[output], changed).remove(0);
    x.grad(&output.flatten().sum().backward()).unwrap().into()
}

#[test]
fn a_hand_written_gradient_of_another_type_is_read_as_its_values() {
    let gradient = gradient_behind(|own| own.cast(DType::F16));
    assert_eq!((gradient.dtype(), stats::widen(&gradient.to_data())), (DType::F32, vec![2.0; 4]));
}

#[test]
#[should_panic(expected = "a gradient must have the shape of its tensor")]
fn one_of_another_shape_is_refused() {
    gradient_behind(|own| own.into_ranked::<2>().narrow(0, 0, 1).into());
}

#[test]
fn gelu_has_the_gradient_of_the_exact_form() {
    let x = Tensor::<1>::from_floats([-2.0, 0.0, 1.0, 2.0], &device().autodiff()).require_grad();
    let gradient = x.grad(&gelu(x.clone()).sum().backward()).unwrap();
    // The normal distribution function plus x times its density. The tanh form is off by 9e-4 at 2.
    for (found, expected) in
        gradient.into_data().iter::<f64>().zip([-0.085_231_8, 0.5, 1.083_315_5, 1.085_231_8])
    {
        assert!((found - expected).abs() < 5e-6, "{found}, {expected}");
    }
}

#[rstest]
fn the_gradient_through_a_transpose_is_that_of_the_cpu(
    #[values([1, 2], [1, 3], [2, 1], [2, 2])] size: [usize; 2],
) {
    let [expected, found] = [Device::flex(), devices::from_env().unwrap().remove(0)].map(|device| {
        let (device, mut rng) = (device.autodiff(), Rng::new(0));
        let leaves = [[2, 16, size[0], size[1]], [1, 16, 1, 1]]
            .map(|shape| rng.normal(&shape, 1.0, &device).into_leaf(true));
        let tokens = nn::transpose(
            (leaves[0].clone().into_ranked::<4>() * leaves[1].clone().into_ranked()).flatten(2, 3),
        );
        let output = nn::linear(tokens, rng.normal(&[16, 16], 1.0, &device).into_ranked(), None, None);
        let mut gradients = output.square().sum().backward();
        leaves.map(|leaf| leaf.take_gradient(&mut gradients).unwrap())
    });
    assert!(
        found.iter().zip(&expected).all(|(found, expected)| stats::relative_error(found, expected) < 1e-2)
    );
}

#[test]
fn moves_in_opposite_directions_never_overlap() {
    let (under_way, start) = (AtomicUsize::new(0), Barrier::new(2));
    let one_move = || {
        let others = under_way.fetch_add(1, Ordering::SeqCst);
        thread::sleep(Duration::from_millis(2));
        under_way.fetch_sub(1, Ordering::SeqCst);
        others
    };
    let rank = || {
        let step = |_| {
            start.wait();
            devices::moving(|| devices::moving(one_move) + one_move())
        };
        (0..20).map(step).sum::<usize>()
    };
    let overlaps =
        thread::scope(|scope| [scope.spawn(rank), scope.spawn(rank)].map(|rank| rank.join().unwrap()));
    assert_eq!(overlaps, [0, 0]);
}

#[test]
fn a_move_that_panics_gives_up_its_turn() {
    assert!(thread::spawn(|| devices::moving(|| panic!("the card is gone"))).join().is_err());
    assert_eq!(devices::moving(|| 1), 1);
}

#[test]
fn a_tensor_waits_for_its_turn_only_if_it_changes_its_device() {
    let (tensor, target) = (Rng::new(0).normal(&[3], 1.0, &Device::flex()), device());
    let is_a_move = !devices::is_cpu(&target);
    let (done, arrivals) = mpsc::channel();
    devices::moving(|| {
        thread::spawn(move || done.send(tensor.constant_on(&target).shape()));
        let patience = Duration::from_secs(if is_a_move { 2 } else { 60 });
        assert_eq!(arrivals.recv_timeout(patience).is_err(), is_a_move);
    });
    assert_eq!(arrivals.recv().is_ok(), is_a_move);
}

#[test]
fn one_queue_does_not_overwrite_what_another_has_yet_to_read() {
    let (device, other) = (device(), devices::Queue::unused());
    let shared = Tensor::<1>::from_floats([1.0; 64], &device) + 1.0;
    devices::separate(&device);
    // These sums cannot be fused, so the product is launched, and lets go of its factor.
    let read = other.run(|| (shared.clone() * 3.0).cumsum(0).cumsum(0));
    assert_eq!((shared + 100.0).max().into_scalar::<f32>(), 102.0);
    assert_eq!(other.run(|| read.min().into_scalar::<f32>()), 6.0);
    assert!(devices::keeps_order(&device));
}

#[test]
fn a_device_that_computes_in_f64_has_exact_functions() {
    let device = device();
    let x = || Tensor::<1>::from_data(TensorData::from([0.3f64]), (&device, DType::F64));
    let is_exact = device.supports_dtype(DType::F64)
        && [
            (x().exp(), 0.3f64.exp()),
            (x().log(), 0.3f64.ln()),
            (x().sin(), 0.3f64.sin()),
            (nn::silu(x()), 0.3 / (1.0 + (-0.3f64).exp())),
        ]
        .into_iter()
        .all(|(found, expected)| (found.into_scalar::<f64>() - expected).abs() < 1e-14);
    assert_eq!(devices::computes_in_f64(&device), is_exact);
}

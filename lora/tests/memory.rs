//! Thin products must never allocate a dense weight. This is a binary of its own, since it counts allocations.

use burn::module::Param;
use burn::prelude::*;
use gradzoo_lora::Lora;
use gradzoo_ops::Rng;
use peak_alloc::PeakAlloc;

#[global_allocator]
static ALLOCATOR: PeakAlloc = PeakAlloc;

#[derive(Module, Debug)]
struct Layer {
    weight: Param<Tensor<2>>,
}

#[test]
fn a_step_through_an_adapter_takes_far_less_than_its_weight() {
    const WEIGHT_BYTES: usize = 4096 * 4096 * 4;
    let device = Device::flex().autodiff();
    let layer = Layer { weight: Param::from_tensor(Tensor::ones([4096, 4096], &device)) };
    let (layer, _) = Lora::new(4, 4.0).targets(["*"]).attach(layer, &Rng::new(0)).unwrap();
    let peak = |batch: usize, forward: fn(&Layer, Tensor<3>) -> Tensor<3>| {
        let before = ALLOCATOR.current_usage();
        ALLOCATOR.reset_peak_usage();
        forward(&layer, Tensor::ones([batch, 4, 4096], &device).require_grad()).sum().backward();
        ALLOCATOR.peak_usage() - before
    };
    // Burn multiplies a batch of one in another way.
    for batch in [1, 2] {
        let dense =
            peak(batch, |layer, x| burn::tensor::module::linear(x, layer.weight.val().transpose(), None));
        let thin = peak(batch, |layer, x| gradzoo_lora::linear(x, &layer.weight, None));
        assert!(dense >= WEIGHT_BYTES && thin < WEIGHT_BYTES / 4, "thin {thin}, dense {dense}");
    }
}

//! Seeded, lazy initial values.

use burn::module::{Param, ParamId};
use burn::tensor::{Device, Tensor};
use gradzoo_ops::{AnyTensor, Rng};

/// Makes parameters that allocate nothing until they are used, so that loading never pays for them.
///
/// Each takes its own seed when it is made. Its value does not depend on the order of first use.
pub(crate) struct Init {
    seeds: Rng,
    device: Device,
}

impl Init {
    pub(crate) fn new(rng: &Rng, component: &str, device: &Device) -> Self {
        Self { seeds: rng.fork(component), device: device.clone() }
    }

    /// PyTorch's default for linear and convolution layers: uniform within the inverse root of `fan_in`.
    pub(crate) fn uniform<const D: usize>(&mut self, shape: [usize; D], fan_in: usize) -> Param<Tensor<D>> {
        self.lazy(shape, move |rng, device| rng.uniform(&shape, (fan_in as f32).sqrt().recip(), device))
    }

    pub(crate) fn normal<const D: usize>(&mut self, shape: [usize; D], deviation: f32) -> Param<Tensor<D>> {
        self.lazy(shape, move |rng, device| rng.normal(&shape, deviation, device))
    }

    pub(crate) fn constant<const D: usize>(&mut self, shape: [usize; D], value: f32) -> Param<Tensor<D>> {
        self.lazy(shape, move |_, device| Tensor::<D>::full(shape, value, device).into())
    }

    /// Zeros in the place of `param`, which is never drawn.
    pub(super) fn zeros_like<const D: usize>(param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        Self { seeds: Rng::new(0), device: param.lazy_device() }.constant(param.lazy_shape().dims(), 0.0)
    }

    fn lazy<const D: usize>(
        &mut self,
        shape: [usize; D],
        draw: impl FnOnce(&mut Rng, &Device) -> AnyTensor + Send + Sync + 'static,
    ) -> Param<Tensor<D>> {
        let seed = self.seeds.next_u64();
        let init = move |device: &Device, trainable| {
            draw(&mut Rng::new(seed), device).into_leaf(trainable).into_ranked()
        };
        Param::uninitialized(ParamId::new(), init, self.device.clone(), true, shape.into())
    }
}

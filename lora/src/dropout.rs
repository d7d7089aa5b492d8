//! Dropout on the inputs of the adapters.
//!
//! Each adapter holds the seed of its mask, so a block that is recomputed drops the same inputs again.

use std::cell::RefCell;

use burn::module::{Module, ModuleMapper};
use burn::tensor::Tensor;
use gradzoo_ops::{Rng, cast};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Dropout {
    rate: f64,
    seed: u64,
}

thread_local! {
    /// Burn tells a mapper of parameters alone. So an adapter that is being mapped fetches its dropout from here.
    static DEALER: RefCell<Option<(f64, Rng)>> = const { RefCell::new(None) };
}

/// The model for one forward pass, in which each adapter misses this share of its inputs. `rate` is below 1.
///
/// It has the parameters of `model`. Only a layer that calls [`linear`](crate::linear) or [`conv2d`](crate::conv2d)
/// can drop anything, since any other sees one merged weight.
pub fn with_dropout<M: Module>(model: &M, rate: f64, rng: Rng) -> M {
    struct Unchanged;
    impl ModuleMapper for Unchanged {}

    DEALER.set(Some((rate, rng)));
    let model = model.clone().map(&mut Unchanged);
    DEALER.set(None);
    model
}

impl Dropout {
    /// That of the next adapter, during [`with_dropout`].
    pub(crate) fn deal() -> Option<Self> {
        DEALER.with_borrow_mut(|dealer| {
            dealer.as_mut().map(|(rate, rng)| Self { rate: *rate, seed: rng.next_u64() })
        })
    }

    pub(crate) fn apply<const D: usize>(self, input: Tensor<D>) -> Tensor<D> {
        let draws: Tensor<D> = Rng::new(self.seed).uniform(&input.dims(), 1.0, &input.device()).into_ranked();
        let kept = draws.ones_like().mask_fill(draws.lower_elem(2.0 * self.rate - 1.0), 0.0);
        let dtype = input.dtype();
        input * cast(kept / (1.0 - self.rate), dtype)
    }
}

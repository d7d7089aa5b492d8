//! What a block may take and return.

use burn::tensor::{Bool, Int, Tensor};
use gradzoo_ops::AnyTensor;

/// A value whose float tensors can be listed and replaced: a tensor, a number, or a tuple, `Option`, array or
/// `Vec` of them.
///
/// Implement it for a struct of your own by passing `replace` on to every field that holds a float tensor.
pub trait Tensors: Clone + Send + 'static {
    /// Replaces every float tensor, always in the same order.
    fn map_floats(self, replace: &mut dyn FnMut(AnyTensor) -> AnyTensor) -> Self;
}

pub(crate) fn floats<T: Tensors>(value: &T) -> Vec<AnyTensor> {
    let mut found = Vec::new();
    value.clone().map_floats(&mut |tensor| {
        found.push(tensor.clone());
        tensor
    });
    found
}

impl<const D: usize> Tensors for Tensor<D> {
    fn map_floats(self, replace: &mut dyn FnMut(AnyTensor) -> AnyTensor) -> Self {
        replace(self.into()).into_ranked()
    }
}

impl<T: Tensors> Tensors for Option<T> {
    fn map_floats(self, replace: &mut dyn FnMut(AnyTensor) -> AnyTensor) -> Self {
        self.map(|value| value.map_floats(replace))
    }
}

impl<T: Tensors> Tensors for Vec<T> {
    fn map_floats(self, replace: &mut dyn FnMut(AnyTensor) -> AnyTensor) -> Self {
        self.into_iter().map(|value| value.map_floats(replace)).collect()
    }
}

impl<T: Tensors, const N: usize> Tensors for [T; N] {
    fn map_floats(self, replace: &mut dyn FnMut(AnyTensor) -> AnyTensor) -> Self {
        self.map(|value| value.map_floats(replace))
    }
}

macro_rules! without_floats {
    ($($kind:ty $(where $rank:ident)?),*) => {$(
        impl$(<const $rank: usize>)? Tensors for $kind {
            fn map_floats(self, _: &mut dyn FnMut(AnyTensor) -> AnyTensor) -> Self {
                self
            }
        }
    )*};
}
without_floats!(Tensor<D, Int> where D, Tensor<D, Bool> where D, (), bool, usize, u32, u64, i32, i64, f32, f64);

macro_rules! tuples {
    ($(($($field:tt $kind:ident),*))*) => {$(
        impl<$($kind: Tensors),*> Tensors for ($($kind,)*) {
            fn map_floats(self, replace: &mut dyn FnMut(AnyTensor) -> AnyTensor) -> Self {
                ($(self.$field.map_floats(replace),)*)
            }
        }
    )*};
}
tuples! {
    (0 A, 1 B)
    (0 A, 1 B, 2 C)
    (0 A, 1 B, 2 C, 3 D)
    (0 A, 1 B, 2 C, 3 D, 4 E)
    (0 A, 1 B, 2 C, 3 D, 4 E, 5 F)
}

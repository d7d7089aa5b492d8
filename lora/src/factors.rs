//! A layer that can take an adapter, and the two factors that it gets.

use gradzoo_ops::AnyTensor;
use gradzoo_ops::params::ParamInfo;

/// A linear or convolution layer.
pub(crate) struct Layer {
    /// The name of its weight in the whole model.
    pub(crate) weight: String,
    /// Its path within the component.
    pub(crate) path: String,
    /// `[out, in, kernel…]`.
    pub(crate) shape: Vec<usize>,
    pub(crate) transposed: bool,
}

impl Layer {
    pub(crate) fn new(param: &ParamInfo, component: &str) -> Option<Self> {
        let is_table = param.owner.ends_with("Embedding");
        if param.reparameterizes.is_some() || is_table || !(2..=5).contains(&param.shape.len()) {
            return None;
        }
        let local = match component {
            "" => param.name.as_str(),
            component => param.name.strip_prefix(component)?.strip_prefix('.')?,
        };
        let path = if local == "weight" { "" } else { local.strip_suffix(".weight")? };
        let transposed = param.owner == "Linear" && param.shape.len() == 2;
        let shape = if transposed { vec![param.shape[1], param.shape[0]] } else { param.shape.clone() };
        Some(Self { weight: param.name.clone(), path: path.to_owned(), shape, transposed })
    }

    /// Its `weight` as `[out, in]`, if it is a linear layer.
    pub(crate) fn matrix(&self, weight: &AnyTensor) -> Option<AnyTensor> {
        if self.shape.len() != 2 {
            return None;
        }
        let matrix = weight.without_autodiff().into_ranked::<2>();
        Some(if self.transposed { matrix.transpose() } else { matrix }.into())
    }

    /// The shapes of the down and the up factor.
    pub(crate) fn factor_shapes(&self, rank: usize) -> [Vec<usize>; 2] {
        let (mut down, mut up) = (self.shape.clone(), vec![1; self.shape.len()]);
        (down[0], up[0], up[1]) = (rank, self.shape[0], rank);
        [down, up]
    }

    /// That of DoRA's magnitude, which has a length for each output.
    pub(crate) fn magnitude_shape(&self) -> Vec<usize> {
        let mut shape = vec![1; self.shape.len()];
        shape[0] = self.shape[0];
        shape
    }
}

/// An adapter's start, on the host's side of autodiff.
pub(crate) struct Factors {
    pub(crate) down: AnyTensor,
    pub(crate) up: AnyTensor,
    pub(crate) scale: f64,
    /// Only in DoRA.
    pub(crate) magnitude: Option<AnyTensor>,
}

impl Factors {
    pub(crate) fn rank(&self) -> usize {
        self.down.shape()[0]
    }

    /// Rounded to f32, so that a whole number comes back whole.
    pub(crate) fn alpha(&self) -> f64 {
        f64::from((self.scale * self.rank() as f64) as f32)
    }
}

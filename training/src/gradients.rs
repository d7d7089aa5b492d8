//! Gradients by parameter name.

use std::collections::BTreeMap;

use burn::tensor::Tensor;
use gradzoo_ops::{AnyTensor, stats};

use crate::TrainError;

/// Gradients by parameter name, without autodiff. A parameter that the loss did not reach has no entry.
#[derive(Clone, Debug, Default)]
pub struct Gradients(pub(crate) BTreeMap<String, AnyTensor>);

impl Gradients {
    /// The gradient of one parameter.
    pub fn get(&self, name: &str) -> Option<&AnyTensor> {
        self.0.get(name)
    }

    /// All gradients, sorted by name.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &AnyTensor)> {
        self.0.iter().map(|(name, gradient)| (name.as_str(), gradient))
    }

    /// Runs the backward pass of `loss`, and adds `convert` of what it gives each of the `leaves`.
    pub(crate) fn accumulate(
        &mut self,
        loss: Tensor<1>,
        leaves: &BTreeMap<String, AnyTensor>,
        convert: impl Fn(AnyTensor) -> AnyTensor,
    ) {
        if !loss.is_tracked() {
            return;
        }
        let mut found = loss.backward();
        for (name, leaf) in leaves {
            if let Some(gradient) = leaf.take_gradient(&mut found).map(&convert) {
                let sum = match self.0.remove(name) {
                    Some(earlier) => earlier + gradient,
                    None => gradient,
                };
                self.0.insert(name.clone(), sum);
            }
        }
    }

    /// The L2 norm of all gradients together, with one read from a GPU.
    pub(crate) fn global_norm(&self) -> Result<f64, TrainError> {
        if self.0.is_empty() {
            return Err(TrainError::NoGradients);
        }
        if let Some(norm) = stats::joint_norm(self.0.values()).filter(|norm| norm.is_finite()) {
            return Ok(norm);
        }
        let norms: Vec<_> = self.iter().map(|(name, gradient)| (name, stats::norm(gradient))).collect();
        let broken: Vec<_> =
            norms.iter().filter(|(_, norm)| !norm.is_finite()).map(|(name, _)| name.to_string()).collect();
        if broken.is_empty() {
            Ok(norms.iter().map(|(_, norm)| norm * norm).sum::<f64>().sqrt())
        } else {
            Err(TrainError::NonFinite(broken))
        }
    }
}

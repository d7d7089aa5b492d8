//! The gradients and updates of a step, summed up by module.

use std::collections::BTreeMap;

use gradzoo_ops::{AnyTensor, stats};
use gradzoo_training::{Gradients, StepObserver};

#[derive(Default)]
pub(in crate::train) struct ModuleNorms(BTreeMap<String, Squares>);

#[derive(Default)]
struct Squares {
    gradient: f64,
    update: f64,
    weight: f64,
}

impl ModuleNorms {
    /// The L2 norms of each module's gradient before clipping and of its update, and the latter over that of its weights.
    pub(super) fn scalars(&self) -> Vec<(String, f64)> {
        let mut scalars = Vec::new();
        for (module, Squares { gradient, update, weight }) in &self.0 {
            scalars.push((format!("gradient_norm/{module}"), gradient.sqrt()));
            scalars.push((format!("update_size/{module}"), update.sqrt()));
            if *weight > 0.0 {
                scalars.push((format!("update_ratio/{module}"), (update / weight).sqrt()));
            }
        }
        scalars
    }

    fn of(&mut self, parameter: &str) -> &mut Squares {
        self.0.entry(module_of(parameter)).or_default()
    }
}

impl StepObserver for ModuleNorms {
    fn averaged(&mut self, _: f64, gradients: &Gradients) {
        for (name, gradient) in gradients.iter() {
            self.of(name).gradient += stats::norm(gradient).powi(2);
        }
    }

    fn updated(&mut self, name: &str, before: &AnyTensor, after: &AnyTensor) {
        let squares = self.of(name);
        squares.update += stats::norm(&(after.clone().flatten() - before.clone().flatten()).into()).powi(2);
        squares.weight += stats::norm(before).powi(2);
    }
}

/// The name up to its first number, such as `unet.down_blocks.0`, or without one, its layer.
fn module_of(parameter: &str) -> String {
    let segments = Vec::from_iter(parameter.split('.').take_while(|segment| !segment.starts_with("lora_")));
    let number = segments.iter().position(|segment| segment.parse::<usize>().is_ok());
    let end = number.map_or(segments.len(), |at| at + 1);
    segments[..end].join(".").trim_end_matches(".weight").trim_end_matches(".bias").to_owned()
}

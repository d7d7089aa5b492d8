//! A block's module as it was before the first pass, so that its running statistics are updated once.

use burn::module::Module;
use burn::tensor::{Device, GradientCheckpointingStrategy};
use gradzoo_ops::{AnyTensor, params};

pub(crate) struct Snapshot<M> {
    module: M,
    copying: Copying,
}

/// Clones share their running statistics, and Burn has only `train` and `valid` to part them.
#[derive(Clone, Copy, PartialEq)]
enum Copying {
    /// There are no running statistics.
    Clone,
    Train,
    /// Under Burn's checkpointing strategy, which `train` would not give to a `Tensor` field.
    Valid,
}

impl<M: Module> Snapshot<M> {
    pub(crate) fn of(module: &M, parameters: &[AnyTensor], device: &Device) -> Self {
        let all_train = parameters.iter().all(AnyTensor::is_tracked);
        let copying = if all_train || params::buffer_names(module).is_empty() {
            Copying::Clone
        } else if device.gradient_checkpointing_strategy() == Some(GradientCheckpointingStrategy::Disabled) {
            Copying::Train
        } else {
            Copying::Valid
        };
        Self { module: copy(module, copying), copying }
    }

    /// A module for one replay, with constants for parameters.
    pub(crate) fn module(&self) -> M {
        copy(&self.module, self.copying)
    }

    /// Whether a tracked tensor in a field that is not a `Param` is a constant in the copies.
    pub(crate) fn detaches_fields(&self) -> bool {
        self.copying == Copying::Valid
    }

    /// Undoes what a pass did to the running statistics of `module`.
    pub(crate) fn restore_statistics(&self, module: &M) {
        // `valid` commits the pending update, which would otherwise overwrite the restored value later.
        drop(module.valid());
        let mut saved = params::values(&self.module).into_iter();
        params::map(module.clone(), |_, _| saved.next().map(|(_, value)| value));
    }
}

fn copy<M: Module>(module: &M, copying: Copying) -> M {
    match copying {
        Copying::Clone => with_constants(module),
        Copying::Train => params::training_copy(module),
        Copying::Valid => params::independent_copy(module, AnyTensor::constant),
    }
}

/// A clone with constants for parameters. It shares the running statistics.
pub(crate) fn with_constants<M: Module>(module: &M) -> M {
    params::map(module.clone(), |_, value| value.is_tracked().then(|| value.constant()))
}

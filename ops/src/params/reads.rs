//! The order in which a forward pass reads parameters. Burn has no hooks, but a lazy parameter tells of its first read.

use std::sync::{Arc, Mutex, PoisonError};

use burn::module::{Module, ModuleMapper, Param};
use burn::tensor::Tensor;

use super::path::{ModulePath, follow_path};

type Log = Arc<Mutex<Vec<String>>>;

/// Runs `work` on a view of `module`, and also returns the names of the parameters that it read, in that order.
///
/// The view has the module's own leaves and running statistics.
pub fn reads<M: Module, T>(module: &M, work: impl FnOnce(&M) -> T) -> (T, Vec<String>) {
    let log = Log::default();
    let take = || std::mem::take(&mut *log.lock().unwrap_or_else(PoisonError::into_inner));
    let view = module.clone().map(&mut Watcher { path: ModulePath::default(), log: log.clone() });
    // Running statistics cannot be lazy, and were read just now.
    take();
    (work(&view), take())
}

struct Watcher {
    path: ModulePath,
    log: Log,
}

impl ModuleMapper for Watcher {
    follow_path!();

    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let (value, name, log) = (param.base(), self.path.name(), self.log.clone());
        let (device, trainable, shape) = (value.device(), value.is_require_grad(), value.shape());
        let read = move |_: &_, _| {
            log.lock().unwrap_or_else(PoisonError::into_inner).push(name);
            value
        };
        Param::uninitialized(param.id, read, device, trainable, shape)
    }
}

//! Reaching the blocks of a model from outside, by path.
//!
//! Burn tells a mapper about parameters and field names, never about the modules themselves. So a block
//! announces itself with an empty `enter_module`/`exit_module` pair, which other mappers ignore, and lends its
//! settings through a thread-local slot for the length of that pair.

use std::cell::RefCell;
use std::sync::Arc;

use burn::module::{Module, ModuleMapper};
use gradzoo_ops::params::ModulePath;
use gradzoo_ops::{AnyTensor, Pattern, PatternError, supports_custom_vjp};

use crate::call::{Checkpoint, Recompute};
use crate::sightings::Observer;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Random,
    Deterministic,
    Probe,
}

/// What has been switched on from outside.
#[derive(Clone, Default)]
pub(crate) struct Hooks {
    pub(crate) checkpoint: Option<Arc<dyn Checkpoint>>,
    pub(crate) observer: Option<Observer>,
}

/// Why checkpointing could not be switched on.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum CheckpointError {
    /// A pattern does not parse.
    #[error(transparent)]
    Pattern(#[from] PatternError),
    /// A pattern selects no block.
    #[error("the checkpoint pattern `{pattern}` matches none of the model's {blocks} marked blocks")]
    #[non_exhaustive]
    NoMatch {
        /// The pattern.
        pattern: String,
        /// How many blocks the model has.
        blocks: usize,
    },
    /// The list of patterns is empty.
    #[error("expected at least one checkpoint pattern, found none; `*` selects every block")]
    NoPatterns,
    /// The model is on a backend that this build has no backward step for.
    #[error("cannot recompute blocks on {0}: switch on the cargo feature of gradzoo-ops for its backend")]
    Backend(String),
}

/// Switches recomputation on for the blocks that match one of the [patterns](Pattern). `*` selects all.
pub fn enable<M: Module>(model: M, patterns: &[impl AsRef<str>]) -> Result<M, CheckpointError> {
    enable_with(model, patterns, Arc::new(Recompute))
}

/// Like [`enable`], with another checkpoint in the place of ours.
pub fn enable_with<M: Module>(
    model: M,
    patterns: &[impl AsRef<str>],
    checkpoint: Arc<dyn Checkpoint>,
) -> Result<M, CheckpointError> {
    let patterns: Vec<Pattern> =
        patterns.iter().map(|text| Pattern::new(text.as_ref())).collect::<Result<_, _>>()?;
    if patterns.is_empty() {
        return Err(CheckpointError::NoPatterns);
    }
    let paths = block_paths(&model);
    if let Some(idle) = patterns.iter().find(|pattern| !paths.iter().any(|path| pattern.matches(path))) {
        return Err(CheckpointError::NoMatch { pattern: idle.to_string(), blocks: paths.len() });
    }
    if let Some(device) = model.devices().iter().find(|device| !supports_custom_vjp(device)) {
        return Err(CheckpointError::Backend(format!("{device:?}")));
    }
    Ok(each_block(model, &mut |path, kind, hooks| {
        if kind != Kind::Probe && patterns.iter().any(|pattern| pattern.matches(path)) {
            hooks.checkpoint = Some(checkpoint.clone());
        }
    }))
}

/// Switches recomputation off everywhere.
pub fn disable<M: Module>(model: M) -> M {
    each_block(model, &mut |_, _, hooks| hooks.checkpoint = None)
}

/// The paths of the blocks that can be recomputed, in field order.
pub fn block_paths<M: Module>(model: &M) -> Vec<String> {
    paths(model, |kind, _| kind != Kind::Probe)
}

/// The paths of the blocks that have a checkpoint switched on, in field order.
pub fn checkpointed_paths<M: Module>(model: &M) -> Vec<String> {
    paths(model, |_, hooks| hooks.checkpoint.is_some())
}

fn paths<M: Module>(model: &M, selected: fn(Kind, &Hooks) -> bool) -> Vec<String> {
    let mut paths = Vec::new();
    each_block(model.clone(), &mut |path, kind, hooks| {
        if selected(kind, hooks) {
            paths.push(path.to_owned());
        }
    });
    paths
}

/// Calls `observer` with the path and the float outputs of every block and probe, each time that one has run.
///
/// A recomputed block is seen twice: first with outputs that are not tracked, then with tracked ones. Runs that
/// are thrown away, such as a replay that drew the wrong dropout mask, are not seen. So a call that has to keep its
/// activations is seen once.
pub fn observe<M: Module>(model: M, observer: impl Fn(&str, &[AnyTensor]) + Send + Sync + 'static) -> M {
    let observer = Arc::new(observer);
    each_block(model, &mut |path, _, hooks| {
        let (observer, path) = (observer.clone(), path.to_owned());
        hooks.observer = Some(Arc::new(move |outputs| observer(&path, outputs)));
    })
}

const MARK: &str = "gradzoo:Block";

thread_local! {
    static LENT: RefCell<Option<(Kind, Hooks)>> = const { RefCell::new(None) };
}

pub(crate) fn announce(mapper: &mut impl ModuleMapper, kind: Kind, hooks: &mut Hooks) {
    LENT.set(Some((kind, hooks.clone())));
    mapper.enter_module("", MARK);
    mapper.exit_module("", MARK);
    if let Some((_, changed)) = LENT.take() {
        *hooks = changed;
    }
}

fn each_block<M: Module>(model: M, change: &mut dyn FnMut(&str, Kind, &mut Hooks)) -> M {
    model.map(&mut Switch { path: ModulePath::default(), change })
}

struct Switch<'a> {
    path: ModulePath,
    change: &'a mut dyn FnMut(&str, Kind, &mut Hooks),
}

impl ModuleMapper for Switch<'_> {
    fn enter_module(&mut self, name: &str, container: &str) {
        if container == MARK
            && let Some((kind, mut hooks)) = LENT.take()
        {
            (self.change)(&self.path.name(), kind, &mut hooks);
            LENT.set(Some((kind, hooks)));
        }
        self.path.enter(name, container);
    }

    fn exit_module(&mut self, _: &str, _: &str) {
        self.path.exit();
    }
}

//! What finished weight files say about their training, whoever wrote them. No model is needed.
//!
//! ```
//! use gradzoo_conformance::audit;
//!
//! # let path = std::path::Path::new("../fixtures/sd15-lora/peft");
//! let audit = audit::inspect(path)?;
//! assert!(audit.passed(), "{audit}");
//! # Ok::<(), audit::AuditError>(())
//! ```

mod report;
mod weights;

use std::path::Path;

use gradzoo_ops::files::FileError;
use gradzoo_ops::{Pattern, PatternError};

use report::is_up_matrix;
pub use report::{Audit, State};
use weights::Weights;

use crate::movement::{Change, Movement};

/// How far the share that a doubtful tensor lost may be from that of one which certainly decayed.
const SAME_DECAY: f64 = 1.5;

/// Bad input. Findings are never errors.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum AuditError {
    /// A file cannot be used.
    #[error(transparent)]
    File(#[from] FileError),
    /// A pattern does not parse.
    #[error(transparent)]
    Pattern(#[from] PatternError),
    /// A pattern selects nothing.
    #[error("the pattern `{0}` matches no tensor")]
    NoMatch(String),
}

/// Looks in a file or a folder for adapters whose up matrix is still zero, other all-zero matrices, and values that
/// are not finite.
pub fn inspect(path: &Path) -> Result<Audit, AuditError> {
    let weights = Weights::open(path)?;
    let mut states = Vec::new();
    for name in weights.names() {
        let is_matrix = weights.shape(name).is_some_and(|shape| shape.len() >= 2 && !shape.contains(&0));
        let state = match scan(&weights, name)? {
            Some(State::ZeroMatrix) if is_up_matrix(name) => State::ZeroUp,
            Some(State::ZeroMatrix) if !is_matrix => State::Sound,
            state => state.unwrap_or(State::Sound),
        };
        states.push((name.to_owned(), state));
    }
    states.extend(broken_buffers(&weights)?);
    Ok(Audit::new(states, false))
}

/// Compares the weights `before` and `after` training. Both are files, or both folders.
///
/// `trained` has [patterns](Pattern) for what should have moved, and then nothing else may have. Without any, it is
/// enough that something moved and nothing only decayed.
pub fn compare(before: &Path, after: &Path, trained: &[impl AsRef<str>]) -> Result<Audit, AuditError> {
    let patterns: Vec<_> =
        trained.iter().map(|text| Pattern::new(text.as_ref())).collect::<Result<_, _>>()?;
    let (was, now) = (Weights::open(before)?, Weights::open(after)?);
    let names: std::collections::BTreeSet<_> = was.names().chain(now.names()).collect();
    if let Some(idle) = patterns.iter().find(|pattern| !names.iter().any(|name| pattern.matches(name))) {
        return Err(AuditError::NoMatch(idle.to_string()));
    }
    if !was.names().any(|name| was.shape(name) == now.shape(name)) {
        let expected =
            format!("tensors of {}, such as `{}`", before.display(), was.names().next().unwrap_or_default());
        let found = format!("none of its names and shapes, but `{}`", now.names().next().unwrap_or_default());
        return Err(FileError::malformed(after, expected, found).into());
    }

    let changes = names.iter().map(|name| change(&was, &now, name)).collect::<Result<Vec<_>, _>>()?;
    let certain = |change: &Option<Change>| match change {
        Some(Change::Shrunk { share, is_certain: true }) => Some(*share),
        _ => None,
    };
    let decays: Vec<_> = changes.iter().filter_map(certain).collect();
    let is_decay =
        |share: f64| decays.iter().any(|decay| (1.0 / SAME_DECAY..=SAME_DECAY).contains(&(share / decay)));
    let state = |(name, change): (&str, Option<Change>)| {
        let should_move =
            (!patterns.is_empty()).then(|| patterns.iter().any(|pattern| pattern.matches(name)));
        let state = match (change, should_move) {
            (Some(Change::NonFinite), _) => State::NonFinite,
            (None, Some(true)) => State::Missing,
            (None, _) => State::Unmatched,
            (Some(Change::None), Some(true)) => State::NotMoved,
            (Some(Change::None), _) => State::Unchanged,
            (Some(_), Some(false)) => State::FrozenMoved,
            (Some(Change::Shrunk { share, .. }), _) if is_decay(share) => State::DecayOnly,
            (Some(_), _) => State::Moved,
        };
        (name.to_owned(), state)
    };
    let mut states: Vec<_> = names.into_iter().zip(changes).map(state).collect();
    if patterns.is_empty()
        && states.iter().all(|(_, state)| matches!(state, State::Unchanged | State::Unmatched))
    {
        states
            .iter_mut()
            .filter(|(_, state)| *state == State::Unchanged)
            .for_each(|(_, state)| *state = State::NotMoved);
    }
    states.extend(broken_buffers(&now)?);
    Ok(Audit::new(states, true))
}

/// None if the two sides have no tensors of this name and of one shape to compare.
fn change(before: &Weights, after: &Weights, name: &str) -> Result<Option<Change>, FileError> {
    let Some(dtype) = after.dtype(name).filter(|_| before.shape(name) == after.shape(name)) else {
        return Ok((scan(after, name)? == Some(State::NonFinite)).then_some(Change::NonFinite));
    };
    let mut movement = Movement::new(dtype);
    for (was, now) in before.pieces(name)?.zip(after.pieces(name)?) {
        movement.add(&was?, &now?);
    }
    Ok(Some(movement.change()))
}

/// Whether a tensor is not finite, or all zeros.
fn scan(weights: &Weights, name: &str) -> Result<Option<State>, FileError> {
    let mut is_zero = true;
    for piece in weights.pieces(name)? {
        let piece = piece?;
        if !piece.iter().all(|value| value.is_finite()) {
            return Ok(Some(State::NonFinite));
        }
        is_zero = is_zero && piece.iter().all(|&value| value == 0.0);
    }
    Ok(is_zero.then_some(State::ZeroMatrix))
}

fn broken_buffers(weights: &Weights) -> Result<Vec<(String, State)>, FileError> {
    let mut broken = Vec::new();
    for name in weights.buffers() {
        broken.extend(
            scan(weights, name)?
                .filter(|&state| state == State::NonFinite)
                .map(|state| (name.to_owned(), state)),
        );
    }
    Ok(broken)
}

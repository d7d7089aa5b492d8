//! What finished weight files say about their training, whoever wrote them. It needs no model, and no Burn.
//!
//! This crate only measures. The rules are in [`gradzoo_verdicts::audit`].
//!
//! ```
//! # let path = std::path::Path::new("../fixtures/sd15-lora/peft");
//! let audit = gradzoo_audit::inspect(path)?;
//! assert!(audit.passed(), "{audit}");
//! # Ok::<(), gradzoo_audit::AuditError>(())
//! ```

mod adapters;
mod base;
mod casts;
mod error;
mod floats;
mod folder;
mod measure;
mod methods;
mod model;
mod movement;
mod observe;
mod pairing;
mod parallel;
mod product;
mod roles;
mod settings;
mod shrinking;
mod spelling;
mod ties;
mod trainer;
mod unet;
mod unread;
mod weight;

use std::path::Path;

pub use error::AuditError;
use gradzoo_common::Pattern;
pub use gradzoo_verdicts::audit::{Audit, State};
use model::Model;

/// Looks in a file or a folder for adapters that do nothing or are not whole, and for weights that are empty, all
/// zeros, exploded or not finite.
pub fn inspect(path: &Path) -> Result<Audit, AuditError> {
    Ok(Audit::judge(observe::alone(&Model::open(path)?, None, &[])?))
}

/// Compares the weights `before` and `after` training. If `after` holds only adapters for `before`, it inspects them
/// and measures them, and any whole tensors beside them, against that base.
///
/// `trained` has [patterns](Pattern) for what should have moved, and then nothing else may have. Without any, it is
/// enough that something moved and nothing only decayed. If one side has two copies of the other, the patterns must
/// select one.
pub fn compare(before: &Path, after: &Path, trained: &[impl AsRef<str>]) -> Result<Audit, AuditError> {
    let patterns: Vec<_> =
        trained.iter().map(|text| Pattern::new(text.as_ref())).collect::<Result<_, _>>()?;
    let (before, after) = (Model::open(before)?, Model::open(after)?);
    if base::is_base_of(&before, &after) {
        return Ok(Audit::judge(observe::alone(&after, Some(&before), &patterns)?));
    }
    Ok(Audit::judge(observe::both(&before, &after, &patterns)?))
}

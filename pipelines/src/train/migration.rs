//! Runs that began with version 1 or 2 of `run.json`, when some options had other defaults.
//!
//! An option that is at today's default takes the value that such a run has had, so its command still resumes it.

use std::path::Path;

use gradzoo_ops::files::FileError;

use super::settings::Stored;
use super::{Decay, FineTune};
use crate::{Event, Interpolation};

/// The defaults that the command line has for a warm-up, and for a token's repeats.
const USUAL_WARM_UP: u64 = 500;
const TOKEN_REPEATS: usize = 100;

/// The options with which `tune` goes on from this `checkpoint`, if its run is one of those.
pub(super) fn migrated(
    tune: &FineTune,
    checkpoint: &Path,
    tell: &dyn Fn(Event<'_>),
) -> Result<Option<FineTune>, FileError> {
    let stored = Stored::open(checkpoint)?;
    if !stored.is_early() {
        return Ok(None);
    }
    let (mut migrated, mut kept) = (tune.clone(), vec!["bilinear scaling".to_owned()]);
    migrated.data.interpolation = Interpolation::Bilinear;

    let is_usual = tune.warm_up == USUAL_WARM_UP || (tune.warm_up == 0 && tune.decay == Decay::Constant);
    if let Some(warm_up) = stored.setting("lr_warmup_steps").filter(|&own| is_usual && own != tune.warm_up) {
        migrated.warm_up = warm_up;
        kept.push(format!("a warm-up of {warm_up} steps"));
    }
    if tune.selection.is_token_alone() {
        if let Some(limit) =
            stored.setting("max_grad_norm").filter(|&own| tune.clip_norm == 0.0 && own != 0.0)
        {
            migrated.clip_norm = limit;
            kept.push(format!("clipping at {limit}"));
        }
        if tune.data.random_flip && stored.setting("random_flip") == Some(false) {
            migrated.data.random_flip = false;
            kept.push("no flips".to_owned());
        }
        if tune.data.repeats == TOKEN_REPEATS {
            migrated.data.repeats = 1;
        }
    }
    if tune.data.is_clip {
        migrated.data.is_never_stretched = true;
        kept.push("frames that are cut and not stretched".to_owned());
    }
    if tune.selection.text_encoders {
        kept.push("one learning rate for all".to_owned());
    }
    tell(Event::Note(&format!("the run began with earlier defaults, and keeps them: {}", kept.join(", "))));
    Ok(Some(migrated))
}

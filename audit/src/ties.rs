//! Tied embeddings and heads. A PyTorch file has them under each name, and a safetensors file under one.

use gradzoo_common::files::FileError;
use gradzoo_verdicts::audit::facts::Role;

use crate::pairing::Pair;
use crate::weight::Weight;
use crate::{measure, roles};

/// A model ties a few tensors. Only so many are tried, so that the time stays linear.
const MOST_TRIED: usize = 16;

fn can_be_tied(weight: &Weight) -> bool {
    weight.shape.len() == 2 && matches!(roles::role(&weight.name), Role::Table | Role::Head)
}

/// Gives a tensor that one side lacks the partner of an equal one on its own side.
pub(crate) fn pair_dropped(pairs: &mut [Pair]) -> Result<(), FileError> {
    let paired = pairs.iter().filter_map(|pair| pair.before.clone().zip(pair.after.clone()));
    let paired: Vec<_> = paired.filter(|(before, _)| can_be_tied(before)).take(MOST_TRIED).collect();
    for pair in pairs {
        for (before, after) in &paired {
            match (&pair.before, &pair.after) {
                (Some(own), None) if is_tied(own, before)? => pair.after = Some(after.clone()),
                (None, Some(own)) if is_tied(own, after)? => pair.before = Some(before.clone()),
                _ => {}
            }
        }
    }
    Ok(())
}

fn is_tied(own: &Weight, other: &Weight) -> Result<bool, FileError> {
    if !can_be_tied(own) || own.shape != other.shape || own.file != other.file {
        return Ok(false);
    }
    let (values, difference) = measure::difference(own, other)?;
    Ok(difference.norm == 0.0 && !values.is_zero && !values.is_broken)
}

/// The table that a language model's head began as, if its base saved only that.
pub(crate) fn table_of<'a>(head: &Weight, base: impl Iterator<Item = &'a Weight>) -> Option<&'a Weight> {
    if !head.name.ends_with("lm_head.weight") {
        return None;
    }
    let mut tables = base.filter(|own| own.shape == head.shape && roles::role(&own.name) == Role::Table);
    tables.next().filter(|_| tables.next().is_none())
}

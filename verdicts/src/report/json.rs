//! The report as JSON.

use std::path::Path;

use gradzoo_common::files::{FileError, JsonFile, write_atomically};
use serde_json::json;

use super::matrix::{Report, SCHEMA};
use crate::Axes;

impl Report {
    /// Writes the JSON form, atomically.
    pub fn save(&self, path: &Path) -> Result<(), FileError> {
        let mut json =
            serde_json::to_vec_pretty(self).map_err(|error| FileError::write(path, error.into()))?;
        json.push(b'\n');
        write_atomically(path, &json)
    }

    /// Reads the JSON form.
    pub fn load(path: &Path) -> Result<Self, FileError> {
        let json = JsonFile::open_up_to(path, 1 << 30)?;
        let expected = format!("{SCHEMA}, the version that this release reads");
        if json.require::<u32>("schema", &expected)? != SCHEMA {
            return Err(json.refuse("schema", expected));
        }
        let mut report: Self = json.parse()?;
        for cell in report.cells.iter_mut().filter(|cell| cell.axes.is_none()) {
            cell.axes = axes_in(&cell.id);
        }
        Ok(report)
    }
}

/// A stored report may have a cell's axes only in its id.
fn axes_in(id: &str) -> Option<Axes> {
    let (id, precision) =
        id.rsplit_once('/').filter(|(_, last)| ["bf16", "f16"].contains(last)).unwrap_or((id, "f32"));
    let [ranks, adapters, checkpointing, family] = Vec::from_iter(id.rsplitn(4, '/')).try_into().ok()?;
    let axes = json!({
        "family": family,
        "checkpointing": checkpointing.strip_prefix("ckpt-")?,
        "adapters": adapters.strip_prefix("lora-")?,
        "ranks": ranks.strip_prefix("ddp-")?.parse::<usize>().ok()?,
        "precision": precision,
    });
    serde_json::from_value(axes).ok()
}

//! The report as JSON.

use std::path::Path;

use gradzoo_common::files::{FileError, JsonFile, write_atomically};

use super::matrix::{Report, SCHEMA};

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
        let unchecked = json.get("unchecked", "a list of texts")?.unwrap_or_default();
        Ok(Self { schema: SCHEMA, unchecked, cells: json.require("cells", "a list of cells")? })
    }
}

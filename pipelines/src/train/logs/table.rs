//! `loss.csv`, with a row for each step.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

use gradzoo_ops::files::{FileError, write_atomically};

use super::Record;

const FILE: &str = "loss.csv";
const HEADER: &str = "step,loss,learning_rate,gradient_norm,validation_loss,version\n";
const VERSION: u32 = 1;

pub(super) struct Table {
    path: PathBuf,
    file: File,
}

impl Table {
    /// Keeps the rows of the `taken` steps, so that a resumed run has the log of an unbroken one.
    pub(super) fn open(output: &Path, taken: u64, superseded: Option<&Path>) -> Result<Self, FileError> {
        let (path, rows) = (output.join(FILE), earlier_rows(output)?);
        if let Some(folder) = superseded.filter(|_| !rows.is_empty()) {
            write_atomically(&folder.join(FILE), format!("{HEADER}{rows}").as_bytes())?;
        }
        let is_kept = |row: &&str| {
            let step = row.split(',').next().and_then(|step| step.parse::<u64>().ok());
            taken > 0 && row.ends_with('\n') && step.is_some_and(|step| step <= taken)
        };
        let kept = String::from_iter(rows.split_inclusive('\n').filter(is_kept));
        write_atomically(&path, format!("{HEADER}{kept}").as_bytes())?;
        let file =
            File::options().append(true).open(&path).map_err(|source| FileError::write(&path, source))?;
        Ok(Self { path, file })
    }

    pub(super) fn add(
        &mut self,
        step: u64,
        record: Option<&Record>,
        validation_loss: Option<f64>,
    ) -> Result<(), FileError> {
        let figures = [
            record.map(|record| record.loss),
            record.map(|record| record.learning_rate),
            record.map(|record| record.gradient_norm),
            validation_loss,
        ];
        let cells =
            figures.map(|figure| figure.map(|figure| format!("{:?}", figure as f32)).unwrap_or_default());
        let row = format!("{step},{},{VERSION}\n", cells.join(","));
        self.file.write_all(row.as_bytes()).map_err(|source| FileError::write(&self.path, source))
    }
}

/// What the log in `output` has below its header, if it is there. Any other file of its name is refused.
pub(super) fn earlier_rows(output: &Path) -> Result<String, FileError> {
    let path = output.join(FILE);
    let text = match fs::read(&path) {
        Ok(bytes) => String::from_utf8_lossy(&bytes).replace('\r', ""),
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(String::new()),
        Err(source) => return Err(FileError::read(&path, source)),
    };
    match text.trim_start_matches('\u{feff}').strip_prefix(HEADER) {
        Some(rows) => Ok(rows.to_owned()),
        None => Err(FileError::malformed(
            &path,
            "the log of an earlier run, or no file of this name",
            "another file; move it away",
        )),
    }
}

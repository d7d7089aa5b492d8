//! A run's folder. Whatever is in it is whole: everything is written elsewhere and then renamed into place.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use gradzoo_lora::Dialect;
use gradzoo_ops::files::{FileError, JsonFile, write_json};
use serde_json::{Value, json};
use walkdir::WalkDir;

use crate::error::refuse;
use crate::{PipelineError, Resume, embeddings};

const CHECKPOINT: &str = "checkpoint-";
const RUN: &str = "run.json";
pub(super) const STATE: &str = "state.safetensors";

pub(super) struct Output {
    root: PathBuf,
    staging: PathBuf,
    /// The system releases it however the process ends.
    _lock: File,
}

impl Output {
    /// Takes the folder for this process, and clears away what a killed one has left.
    pub(super) fn open(root: &Path) -> Result<Self, FileError> {
        let unwritable = |source| FileError::write(root, source);
        fs::create_dir_all(root).map_err(unwritable)?;
        let lock = File::create(root.join(".lock")).map_err(unwritable)?;
        if matches!(lock.try_lock(), Err(fs::TryLockError::WouldBlock)) {
            return Err(FileError::malformed(
                root,
                "a folder of this run's own",
                "one that another run is writing to",
            ));
        }
        let output = Self { root: root.to_owned(), staging: root.join(".partial"), _lock: lock };
        fs::remove_dir_all(&output.staging).ok();
        Ok(output)
    }

    /// Adds the checkpoint that `write` fills, and then removes all but the `kept` latest.
    pub(super) fn checkpoint(
        &self,
        step: u64,
        settings: &Value,
        kept: Option<usize>,
        write: impl FnOnce(&Path) -> Result<(), PipelineError>,
    ) -> Result<PathBuf, PipelineError> {
        let folder = self.root.join(format!("{CHECKPOINT}{step}"));
        self.staged(|staging| {
            write(staging)?;
            write_json(&staging.join(RUN), &json!({"version": 1, "settings": settings}))?;
            Ok(settle(staging, &folder)?)
        })?;
        for (_, old) in checkpoints(&self.root).iter().rev().skip(kept.unwrap_or(usize::MAX)) {
            fs::rename(old, &self.staging)
                .and_then(|()| fs::remove_dir_all(&self.staging))
                .map_err(|source| FileError::write(old, source))?;
        }
        Ok(folder)
    }

    /// Puts the files that `write` makes in the folder itself, once all of them are whole.
    pub(super) fn result(
        &self,
        write: impl FnOnce(&Path) -> Result<(), PipelineError>,
    ) -> Result<(), PipelineError> {
        self.staged(|staging| {
            write(staging)?;
            let entries: Vec<_> = WalkDir::new(staging)
                .into_iter()
                .collect::<Result<_, _>>()
                .map_err(|error| FileError::read(staging, error.into()))?;
            for file in entries.iter().filter(|entry| entry.file_type().is_file()) {
                settle(
                    file.path(),
                    &self.root.join(file.path().strip_prefix(staging).unwrap_or(file.path())),
                )?;
            }
            Ok(())
        })
    }

    fn staged(&self, work: impl FnOnce(&Path) -> Result<(), PipelineError>) -> Result<(), PipelineError> {
        fs::create_dir_all(&self.staging).map_err(|source| FileError::write(&self.staging, source))?;
        let done = work(&self.staging);
        fs::remove_dir_all(&self.staging).ok();
        done
    }
}

/// Renames, and has the name survive a power cut where the system can.
fn settle(from: &Path, to: &Path) -> Result<(), FileError> {
    let (parent, sync) =
        (to.parent().unwrap_or(to), |path: &Path| drop(File::open(path).and_then(|file| file.sync_all())));
    sync(from);
    let renamed: io::Result<()> = fs::create_dir_all(parent).and_then(|()| fs::rename(from, to));
    sync(parent);
    renamed.map_err(|source| FileError::write(to, source))
}

/// By their steps, the earliest first.
fn checkpoints(root: &Path) -> Vec<(u64, PathBuf)> {
    let numbered = |entry: fs::DirEntry| {
        Some((entry.file_name().to_str()?.strip_prefix(CHECKPOINT)?.parse().ok()?, entry.path()))
    };
    let mut found = Vec::from_iter(fs::read_dir(root).into_iter().flatten().flatten().filter_map(numbered));
    found.sort();
    found
}

/// The checkpoint that a run in `root` goes on from, if any. A run that would replace another's files is refused.
pub(super) fn starting_point(root: &Path, resume: &Resume) -> Result<Option<PathBuf>, PipelineError> {
    let latest = checkpoints(root).pop().map(|(_, folder)| folder);
    let results = [Dialect::Diffusers, Dialect::Kohya, Dialect::Peft]
        .map(Dialect::file_name)
        .into_iter()
        .chain([embeddings::FILES[0], "model_index.json", "unet"]);
    let earlier = latest.clone().or_else(|| results.map(|name| root.join(name)).find(|path| path.exists()));
    let named = |folder: &Path| {
        Some(root.join(folder))
            .filter(|inside| !folder.exists() && inside.exists())
            .unwrap_or(folder.to_owned())
    };
    let chosen = match resume {
        Resume::No => None,
        Resume::Latest => latest,
        Resume::From(folder) => Some(named(folder)),
    };
    let real = |path: &Option<PathBuf>| path.as_ref().and_then(|path| path.canonicalize().ok());
    match &earlier {
        Some(found) if real(&chosen) != real(&earlier) => refuse(
            "output_dir",
            "a folder without an earlier run, or --resume from its latest checkpoint",
            found.display(),
        ),
        _ => Ok(chosen),
    }
}

/// Refuses a checkpoint of a run whose `settings` were other, since going on would not give that run.
pub(super) fn check_settings(checkpoint: &Path, settings: &Value) -> Result<(), FileError> {
    let run = JsonFile::open(&checkpoint.join(RUN))?;
    if run.require::<u64>("version", "1")? != 1 {
        return Err(run.refuse("version", "1"));
    }
    let saved = JsonFile::from_value(run.path(), run.require("settings", "the run's settings")?)?;
    match settings
        .as_object()
        .into_iter()
        .flatten()
        .find(|(key, value)| saved.keys().get(*key) != Some(value))
    {
        Some((key, value)) => Err(saved.refuse(key, format!("that of this command, {value}"))),
        None => Ok(()),
    }
}

//! A run's folder. Whatever is in it is whole: everything is written elsewhere and then renamed into place.

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

use gradzoo_lora::Dialect;
use gradzoo_ops::files::FileError;
use walkdir::WalkDir;

use crate::digest::hash_of;
use crate::error::refuse;
use crate::{PipelineError, Resume, embeddings};

const CHECKPOINT: &str = "checkpoint-";
const STAGING: &str = ".partial";
pub(super) const STATE: &str = "state.safetensors";
/// The monitor's, in the checkpoint of a run that it stopped.
pub(super) const REPORT: &str = "stopped.json";
const DIALECTS: [Dialect; 3] = [Dialect::Diffusers, Dialect::Kohya, Dialect::Peft];
/// What shows that a folder has a whole model: the index of a pipeline, or Hallo's weights.
const MODEL_MARKS: [&str; 2] = ["model_index.json", "net.pth"];
/// What else such a model is saved as, beside a `unet`.
const MODEL_PARTS: [&str; 12] = [
    "vae",
    "text_encoder",
    "text_encoder_2",
    "tokenizer",
    "tokenizer_2",
    "scheduler",
    "reference_unet",
    "denoising_unet",
    "face_locator",
    "imageproj",
    "audioproj",
    "wav2vec2",
];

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
        let found = match lock.try_lock() {
            Ok(()) => None,
            Err(TryLockError::WouldBlock) => Some("one that another run is writing to".to_owned()),
            Err(TryLockError::Error(error)) => Some(format!("one that cannot be locked ({error})")),
        };
        if let Some(found) = found {
            return Err(FileError::malformed(root, "a folder of this run's own", found));
        }
        let output = Self { root: root.to_owned(), staging: root.join(STAGING), _lock: lock };
        fs::remove_dir_all(&output.staging).ok();
        // The lock may be an old file in a folder that takes no new ones.
        fs::create_dir(&output.staging).and_then(|()| fs::remove_dir(&output.staging)).map_err(unwritable)?;
        Ok(output)
    }

    /// Adds the checkpoint that `write` fills.
    pub(super) fn checkpoint(
        &self,
        step: u64,
        write: impl FnOnce(&Path) -> Result<(), PipelineError>,
    ) -> Result<PathBuf, PipelineError> {
        let folder = self.root.join(format!("{CHECKPOINT}{step}"));
        self.staged(|staging| {
            write(staging)?;
            Ok(settle(staging, &folder)?)
        })?;
        Ok(folder)
    }

    pub(super) fn has_checkpoint(&self, step: u64) -> bool {
        checkpoints(&self.root).iter().any(|(own, _)| *own == step)
    }

    /// Removes all but this many of the latest checkpoints.
    pub(super) fn keep_latest(&self, count: usize) -> Result<(), FileError> {
        checkpoints(&self.root).iter().rev().skip(count).try_for_each(|(_, old)| self.remove(old))
    }

    pub(super) fn remove(&self, checkpoint: &Path) -> Result<(), FileError> {
        fs::rename(checkpoint, &self.staging)
            .and_then(|()| fs::remove_dir_all(&self.staging))
            .map_err(|source| FileError::write(checkpoint, source))
    }

    /// Moves to a new folder what a run from this `checkpoint` after this `step` would replace: the later checkpoints,
    /// or all if it is not one of them, and a result that the checkpoint does not hold. It returns that folder.
    pub(super) fn make_room(&self, checkpoint: &Path, step: u64) -> Result<Option<PathBuf>, FileError> {
        let all = checkpoints(&self.root);
        let is_own = all.iter().any(|(_, own)| is_within(checkpoint, own));
        let names = result_names(MODEL_MARKS.iter().any(|mark| self.root.join(mark).exists()));
        let mut moved: Vec<_> = names.map(|name| self.root.join(name)).filter(|path| path.exists()).collect();
        if moved.iter().all(|result| self.is_copied_in(result, checkpoint)) {
            moved.clear();
        }
        moved.extend(all.into_iter().rev().filter(|(own, _)| *own > step || !is_own).map(|(_, path)| path));
        if moved.is_empty() {
            return Ok(None);
        }
        let mut folders = (1..).map(|number| self.root.join(format!("superseded-{number}")));
        let folder = folders.find(|folder| !folder.exists()).unwrap_or_default();
        for path in moved {
            settle(&path, &folder.join(path.file_name().unwrap_or_default()))?;
        }
        Ok(Some(folder))
    }

    /// Whether `checkpoint` has every file of this part of the `result`, with the same bytes.
    fn is_copied_in(&self, result: &Path, checkpoint: &Path) -> bool {
        let is_copied = |file: &Path| {
            let copy = checkpoint.join(file.strip_prefix(&self.root).unwrap_or(file));
            matches!((hash_of(file), hash_of(&copy)), (Ok(own), Ok(copy)) if own == copy)
        };
        WalkDir::new(result)
            .into_iter()
            .all(|entry| entry.is_ok_and(|entry| entry.file_type().is_dir() || is_copied(entry.path())))
    }

    /// The dialects in which the folder has a result already.
    pub(super) fn dialects(&self) -> impl Iterator<Item = Dialect> {
        DIALECTS.into_iter().filter(|dialect| self.root.join(dialect.file_name()).exists())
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

/// What a result may be made of. Of a model, the marks and the UNet always count.
fn result_names(is_whole: bool) -> impl Iterator<Item = &'static str> {
    let model =
        MODEL_MARKS.into_iter().chain(["unet"]).chain(MODEL_PARTS.into_iter().filter(move |_| is_whole));
    DIALECTS.map(Dialect::file_name).into_iter().chain(embeddings::FILES).chain(model)
}

/// The checkpoint that a run in `root` goes on from, if any.
pub(super) fn starting_point(root: &Path, resume: &Resume) -> Option<PathBuf> {
    match resume {
        Resume::No => None,
        Resume::Latest => checkpoints(root).pop().map(|(_, folder)| folder),
        Resume::From(name) if !name.exists() && root.join(name).exists() => Some(root.join(name)),
        Resume::From(folder) => Some(folder.clone()),
    }
}

/// Refuses a run that would replace the files of another, or one of its own `inputs`.
pub(super) fn check_is_free(
    root: &Path,
    checkpoint: Option<&Path>,
    inputs: &[&Path],
    is_whole: bool,
) -> Result<(), PipelineError> {
    let latest = checkpoints(root).into_iter().rev().map(|(_, folder)| folder);
    let mut taken: Vec<_> = latest.chain(result_names(is_whole).map(|name| root.join(name))).collect();
    taken.retain(|path| path.exists());
    let goes_on_here = checkpoint.is_some_and(|checkpoint| is_within(checkpoint, root));
    if let Some(found) = taken.first().filter(|_| !goes_on_here) {
        let expected = "a folder without an earlier run, or --resume from one of its checkpoints";
        return refuse("output_dir", expected, found.display());
    }
    let (has_result, staging) = (taken.iter().any(|path| !is_checkpoint(path)), root.join(STAGING));
    for input in inputs {
        let is_the_result = has_result && is_within(root, input) && is_within(input, root);
        if is_the_result || taken.iter().chain([&staging]).any(|path| is_within(input, path)) {
            return refuse(
                "output_dir",
                "a folder in which the run replaces none of its inputs",
                input.display(),
            );
        }
    }
    Ok(())
}

fn is_checkpoint(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name.to_string_lossy().starts_with(CHECKPOINT))
}

/// Whether `path` is `folder` or lies in it, however either is spelt.
pub(super) fn is_within(path: &Path, folder: &Path) -> bool {
    let real = path.canonicalize().ok().zip(folder.canonicalize().ok());
    real.is_some_and(|(path, folder)| path.starts_with(folder))
}

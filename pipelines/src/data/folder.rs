//! The files of a data folder.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use gradzoo_ops::files::FileError;
use walkdir::{DirEntry, WalkDir};

use crate::Event;
use crate::media::Video;

const PICTURES: [&str; 7] = ["png", "jpg", "jpeg", "jfif", "webp", "bmp", "gif"];
const UNSUPPORTED: [&str; 10] = ["heic", "heif", "avif", "jxl", "tif", "tiff", "psd", "dng", "mp4", "mov"];
/// As in Hugging Face's `imagefolder`.
const TABLES: [&str; 3] = ["metadata.jsonl", "metadata.csv", "metadata.parquet"];

pub(super) struct Listing {
    /// In the order of their names, with numbers by value.
    pub(super) pictures: Vec<PathBuf>,
    /// Files that look like data and cannot be read.
    left_out: Vec<PathBuf>,
    /// Files that list captions.
    pub(super) tables: Vec<PathBuf>,
    /// By their path, with its ending in lower case.
    texts: HashMap<PathBuf, PathBuf>,
}

impl Listing {
    /// Goes `depth` levels down. It skips what is hidden, the validation pictures of any run, and the folders `except`.
    pub(super) fn of(
        root: &Path,
        depth: usize,
        except: &[&Path],
        tell: &dyn Fn(Event<'_>),
    ) -> Result<Self, FileError> {
        let listing = Self::of_any(root, depth, except)?;
        if listing.pictures.is_empty() {
            let found = listing
                .left_out
                .first()
                .map_or("none".to_owned(), |other| format!("only others, such as {}", other.display()));
            return Err(FileError::malformed(
                root,
                "a folder with PNG, JPEG, WebP, BMP or GIF pictures",
                found,
            ));
        }
        for path in &listing.left_out {
            tell(Event::Note(&format!("{} is left out, since its format is not supported", path.display())));
        }
        Ok(listing)
    }

    fn of_any(root: &Path, depth: usize, except: &[&Path]) -> Result<Self, FileError> {
        let except = Vec::from_iter(except.iter().filter_map(|folder| folder.canonicalize().ok()));
        let is_excepted = |folder: &Path| {
            let is_of_a_run = folder.ends_with("validation") && folder.with_file_name(".lock").exists();
            is_of_a_run || folder.canonicalize().is_ok_and(|folder| except.contains(&folder))
        };
        let is_wanted = |entry: &DirEntry| {
            let is_hidden =
                entry.file_name().as_encoded_bytes().starts_with(b".") || entry.file_name() == "__MACOSX";
            entry.depth() == 0 || !(is_hidden || (entry.file_type().is_dir() && is_excepted(entry.path())))
        };
        let mut listing =
            Self { pictures: Vec::new(), left_out: Vec::new(), tables: Vec::new(), texts: HashMap::new() };
        for entry in WalkDir::new(root)
            .follow_links(true)
            .max_depth(depth)
            .sort_by_file_name()
            .into_iter()
            .filter_entry(is_wanted)
        {
            let entry = entry.map_err(|error| {
                let path = error.path().unwrap_or(root).to_owned();
                FileError::read(&path, error.into())
            })?;
            match entry.path().extension().unwrap_or_default().to_string_lossy().to_lowercase().as_str() {
                _ if !entry.file_type().is_file() => {}
                _ if TABLES.iter().any(|name| entry.file_name() == *name) => {
                    listing.tables.push(entry.into_path())
                }
                ending @ ("txt" | "caption") => {
                    drop(listing.texts.insert(entry.path().with_extension(ending), entry.into_path()))
                }
                ending if PICTURES.contains(&ending) => listing.pictures.push(entry.into_path()),
                ending if UNSUPPORTED.contains(&ending) => listing.left_out.push(entry.into_path()),
                _ => {}
            }
        }
        listing.pictures.sort_by_cached_key(|path| by_value(&path.to_string_lossy().to_lowercase()));
        Ok(listing)
    }

    pub(super) fn has_captions(&self) -> bool {
        !self.tables.is_empty() || self.pictures.iter().any(|picture| self.caption_file(picture).is_some())
    }

    pub(super) fn caption_file(&self, picture: &Path) -> Option<&Path> {
        let names = [
            picture.with_extension("txt"),
            picture.with_added_extension("txt"),
            picture.with_extension("caption"),
        ];
        names.iter().find_map(|name| self.texts.get(name)).map(PathBuf::as_path)
    }
}

/// The video in a file, or the frames in a folder.
pub(super) fn video_at(path: &Path, except: &[&Path], tell: &dyn Fn(Event<'_>)) -> Result<Video, FileError> {
    if path.is_dir() {
        Ok(Video::of_folder(path, Listing::of(path, 1, except, tell)?.pictures))
    } else {
        Video::of_file(path)
    }
}

/// The pictures in a folder and below it, of which there may be none.
pub(crate) fn pictures_in(root: &Path, except: &[&Path]) -> Result<Vec<PathBuf>, FileError> {
    Ok(Listing::of_any(root, usize::MAX, except)?.pictures)
}

/// A key that puts `2` before `10`: each run of digits counts by its length first.
///
/// A checkpoint depends on this order, so it must not change with a library's.
fn by_value(name: &str) -> Vec<(usize, Vec<u8>)> {
    let runs = name.as_bytes().chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit());
    let key = |run: &[u8]| {
        if run[0].is_ascii_digit() {
            let digits = Vec::from_iter(run.iter().copied().skip_while(|&digit| digit == b'0'));
            (digits.len(), digits)
        } else {
            (usize::MAX, run.to_vec())
        }
    };
    runs.map(key).collect()
}

//! The pictures in a folder, and their captions.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use gradzoo_ops::files::{FileError, JsonFile, read_text};
use walkdir::{DirEntry, WalkDir};

const PICTURES: [&str; 7] = ["png", "jpg", "jpeg", "jfif", "webp", "bmp", "gif"];
const UNSUPPORTED: [&str; 10] = ["heic", "heif", "avif", "jxl", "tif", "tiff", "psd", "dng", "mp4", "mov"];
const MOST_CAPTION: u64 = 1 << 16;
const MOST_METADATA: u64 = 1 << 28;

pub(super) struct Listing {
    /// In the order of their names, with numbers by value.
    pub(super) pictures: Vec<PathBuf>,
    /// Files that look like data and cannot be read.
    pub(super) left_out: Vec<PathBuf>,
    /// By their path, with its ending in lower case.
    texts: HashMap<PathBuf, PathBuf>,
}

impl Listing {
    /// Goes `depth` levels down. It skips what is hidden, and the folder `except`.
    pub(super) fn of(root: &Path, depth: usize, except: &Path) -> Result<Self, FileError> {
        let except = except.canonicalize().ok();
        let is_wanted = |entry: &DirEntry| {
            let is_hidden =
                entry.file_name().as_encoded_bytes().starts_with(b".") || entry.file_name() == "__MACOSX";
            entry.depth() == 0
                || !(is_hidden || (entry.file_type().is_dir() && entry.path().canonicalize().ok() == except))
        };
        let mut listing = Self { pictures: Vec::new(), left_out: Vec::new(), texts: HashMap::new() };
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
                ending @ ("txt" | "caption") => {
                    drop(listing.texts.insert(entry.path().with_extension(ending), entry.into_path()))
                }
                ending if PICTURES.contains(&ending) => listing.pictures.push(entry.into_path()),
                ending if UNSUPPORTED.contains(&ending) => listing.left_out.push(entry.into_path()),
                _ => {}
            }
        }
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
        listing.pictures.sort_by_cached_key(|path| by_value(&path.to_string_lossy().to_lowercase()));
        Ok(listing)
    }

    pub(super) fn has_captions(&self) -> bool {
        self.pictures.iter().any(|picture| self.caption_file(picture).is_some())
    }

    /// Each picture's caption and the file that has it: one beside the picture, or the folder's `metadata.jsonl`.
    pub(super) fn captions(&self, root: &Path, column: &str) -> Result<Vec<(String, PathBuf)>, FileError> {
        let (table, mut listed) = (root.join("metadata.jsonl"), HashMap::new());
        let lines =
            if table.exists() { read_text(&table, "JSON lines", MOST_METADATA)? } else { String::new() };
        for (number, line) in (1..).zip(lines.lines()).filter(|(_, line)| !line.trim().is_empty()) {
            let row = serde_json::from_str(line)
                .map_err(|error| FileError::value(&table, &format!("line {number}"), "JSON", error))?;
            let row = JsonFile::from_value(format!("{}:{number}", table.display()).as_ref(), row)?;
            let picture = root.join(row.require::<String>("file_name", "a file's name")?.replace('\\', "/"));
            listed.insert(picture, row.require::<String>(column, "a caption")?);
        }
        if let Some(absent) = listed.keys().filter(|picture| !picture.exists()).min() {
            return Err(FileError::malformed(&table, "names of pictures that are there", absent.display()));
        }
        let caption = |picture: &PathBuf| match (self.caption_file(picture), listed.get(picture)) {
            (Some(file), _) => Ok((read_caption(file)?, file.to_owned())),
            (None, Some(text)) => Ok((text.clone(), picture.clone())),
            (None, None) => {
                let expected = format!(
                    "a caption in {}, or --instance_prompt for all pictures",
                    picture.with_extension("txt").display()
                );
                Err(FileError::malformed(picture, expected, "neither"))
            }
        };
        self.pictures.iter().map(caption).collect()
    }

    fn caption_file(&self, picture: &Path) -> Option<&Path> {
        let names = [
            picture.with_extension("txt"),
            picture.with_added_extension("txt"),
            picture.with_extension("caption"),
        ];
        names.iter().find_map(|name| self.texts.get(name)).map(PathBuf::as_path)
    }
}

/// Line ends and runs of spaces are all the same to the tokenizer.
fn read_caption(path: &Path) -> Result<String, FileError> {
    Ok(Vec::from_iter(read_text(path, "a caption", MOST_CAPTION)?.split_whitespace()).join(" "))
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

//! What each picture shows: a text beside it, its row in a table, or its folder's name.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use gradzoo_ops::files::{FileError, JsonFile, read_text};
use serde::Deserialize;
use serde_json::{Map, Value};

use super::folder::Listing;
use super::layout::counted_folder;

const MOST_CAPTION: u64 = 1 << 16;
const MOST_TABLE: u64 = 1 << 28;

/// A sample's captions, of which each use takes one.
#[derive(Clone)]
pub(crate) struct Caption {
    /// At least one.
    pub(crate) choices: Vec<String>,
    /// What a message calls it.
    pub(crate) source: PathBuf,
    pub(super) is_of_its_folder: bool,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Cell {
    One(String),
    Several(Vec<String>),
}

impl Caption {
    pub(super) fn new(mut choices: Vec<String>, source: &Path) -> Self {
        if choices.is_empty() {
            choices.push(String::new());
        }
        Self { choices, source: source.to_owned(), is_of_its_folder: false }
    }

    /// All choices in one text, for a hash.
    pub(crate) fn joined(&self) -> String {
        self.choices.join(" ")
    }
}

/// The pictures that the tables of the `listing` name. What is wrong with a table shows when its captions are [`read`].
pub(super) fn in_tables(listing: &Listing) -> HashSet<PathBuf> {
    let mut pictures = HashSet::new();
    for table in &listing.tables {
        pictures.extend(rows(table).iter().flatten().filter_map(|row| picture_of(table, row).ok()));
    }
    pictures
}

fn picture_of(table: &Path, row: &JsonFile) -> Result<PathBuf, FileError> {
    Ok(table.with_file_name(row.require::<String>("file_name", "a file's name")?.replace('\\', "/")))
}

/// One for each picture of the `listing` of `root`. In a table they are under this `column`.
pub(super) fn read(listing: &Listing, root: &Path, column: &str) -> Result<Vec<Caption>, FileError> {
    let mut listed = HashMap::new();
    // That of a split which is left out need not have captions.
    let is_used = |table: &&PathBuf| {
        let is_below = |picture: &PathBuf| table.parent().is_some_and(|folder| picture.starts_with(folder));
        listing.pictures.iter().any(|picture| is_below(picture) && listing.caption_file(picture).is_none())
    };
    for table in listing.tables.iter().filter(is_used) {
        for row in rows(table)? {
            let picture = picture_of(table, &row)?;
            if !picture.exists() {
                return Err(FileError::malformed(
                    table,
                    "names of pictures that are there",
                    picture.display(),
                ));
            }
            let choices: &mut Vec<String> = listed.entry(picture).or_default();
            match row.require(column, "a caption, or a list of them")? {
                Cell::One(text) => choices.push(text),
                Cell::Several(texts) => choices.extend(texts),
            }
        }
    }
    // In the folder that the user names, a picture without a caption among others that have one is a slip.
    let has_captions =
        !listed.is_empty() || listing.pictures.iter().any(|own| listing.caption_file(own).is_some());
    let may_take_its_folders_name = |picture: &Path| !has_captions || picture.parent() != Some(root);
    let mut captions = Vec::new();
    for picture in &listing.pictures {
        captions.push(if let Some(file) = listing.caption_file(picture) {
            Caption::new(lines_of(file)?, file)
        } else if let Some(choices) = listed.remove(picture) {
            Caption::new(choices, picture)
        } else if let Some((_, name)) =
            counted_folder(root, picture).filter(|_| may_take_its_folders_name(picture))
        {
            Caption { is_of_its_folder: true, ..Caption::new(vec![name.to_owned()], picture) }
        } else {
            let expected = format!(
                "a caption in {}, or --instance_prompt for all pictures",
                picture.with_extension("txt").display()
            );
            return Err(FileError::malformed(picture, expected, "neither"));
        });
    }
    Ok(captions)
}

/// Each line that is not blank is a caption. Runs of spaces are all the same to the tokenizer.
fn lines_of(path: &Path) -> Result<Vec<String>, FileError> {
    let text = read_text(path, "a caption", MOST_CAPTION)?;
    let lines = text.split(['\n', '\r']).map(|line| Vec::from_iter(line.split_whitespace()).join(" "));
    Ok(lines.filter(|line| !line.is_empty()).collect())
}

fn rows(table: &Path) -> Result<Vec<JsonFile>, FileError> {
    let row =
        |line: u64, value: Value| JsonFile::from_value(format!("{}:{line}", table.display()).as_ref(), value);
    let mut rows = Vec::new();
    match table.extension().and_then(|ending| ending.to_str()) {
        Some("jsonl") => {
            let text = read_text(table, "JSON lines", MOST_TABLE)?;
            for (number, line) in (1..).zip(text.lines()).filter(|(_, line)| !line.trim().is_empty()) {
                rows.push(JsonFile::from_text(format!("{}:{number}", table.display()).as_ref(), line)?);
            }
        }
        Some("csv") => {
            let text = read_text(table, "CSV", MOST_TABLE)?;
            let malformed =
                |error| FileError::malformed(table, "CSV with a header, and commas between its cells", error);
            let mut reader = csv::Reader::from_reader(text.as_bytes());
            let header = reader.headers().map_err(malformed)?.clone();
            for record in reader.records() {
                let record = record.map_err(malformed)?;
                let cells: Map<_, _> = header
                    .iter()
                    .zip(&record)
                    .map(|(key, cell)| (key.trim().to_owned(), cell.into()))
                    .collect();
                rows.push(row(record.position().map_or(0, csv::Position::line), cells.into())?);
            }
        }
        _ => {
            return Err(FileError::malformed(
                table,
                "`metadata.jsonl` or `metadata.csv`",
                "Parquet, which is not supported",
            ));
        }
    }
    Ok(rows)
}

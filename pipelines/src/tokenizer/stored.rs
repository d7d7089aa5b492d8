//! A tokenizer's files, as any version of transformers has saved them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use gradzoo_ops::files::{FileError, JsonFile, read_text};
use serde::Deserialize;
use serde::de::DeserializeOwned;

pub(super) const START: &str = "<|startoftext|>";
pub(super) const END: &str = "<|endoftext|>";
const LIMIT: u64 = 16 << 20;

type Ids = BTreeMap<String, u32>;

pub(super) struct Stored {
    pub(super) vocabulary: Ids,
    pub(super) merges: Vec<[String; 2]>,
    pub(super) pad: String,
    /// The tokens that are not in the vocabulary.
    pub(super) added: Ids,
}

/// What `vocab.json` and `merges.txt` hold, or `tokenizer.json` alone.
struct Words {
    vocabulary: Ids,
    vocabulary_file: PathBuf,
    merges: Vec<[String; 2]>,
    added: Ids,
}

/// `tokenizer.json`.
#[derive(Deserialize)]
struct Whole {
    model: Bpe,
    #[serde(default)]
    added_tokens: Vec<Added>,
}

#[derive(Deserialize)]
struct Bpe {
    vocab: Ids,
    merges: Vec<Merge>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "a list of pairs of tokens")]
enum Merge {
    Line(String),
    Pair([String; 2]),
}

#[derive(Deserialize)]
struct Added {
    id: u32,
    content: String,
}

/// `special_tokens_map.json` or `tokenizer_config.json`.
#[derive(Deserialize)]
struct Special {
    pad_token: Option<Token>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "a token, or an object with its `content`")]
enum Token {
    Text(String),
    Described { content: String },
}

impl Stored {
    pub(super) fn read(folder: &Path) -> Result<Self, FileError> {
        let whole = folder.join("tokenizer.json");
        let words = if whole.exists() && !folder.join("vocab.json").exists() {
            read_whole(whole)?
        } else {
            read_pair(folder)?
        };
        let pad = read_pad(folder)?;
        for token in [START, END, &pad] {
            if !words.vocabulary.contains_key(token) {
                return Err(FileError::value(
                    &words.vocabulary_file,
                    token,
                    "an id for this special token",
                    "none",
                ));
            }
        }
        let mut added: Ids = read_if_there(&folder.join("added_tokens.json"))?.unwrap_or_default();
        added.extend(words.added);
        added.retain(|token, _| !words.vocabulary.contains_key(token));
        Ok(Self { vocabulary: words.vocabulary, merges: words.merges, pad, added })
    }
}

fn read_pair(folder: &Path) -> Result<Words, FileError> {
    let (vocabulary_file, merges_file) = (folder.join("vocab.json"), folder.join("merges.txt"));
    let vocabulary = JsonFile::open(&vocabulary_file)?.parse()?;
    let lines = Vec::from_iter(read_text(&merges_file, "text", LIMIT)?.lines().map(String::from));
    let merges = parse_merges(&merges_file, &lines, &vocabulary)?;
    Ok(Words { vocabulary, vocabulary_file, merges, added: Ids::new() })
}

fn read_whole(path: PathBuf) -> Result<Words, FileError> {
    let Whole { model, added_tokens } = JsonFile::open(&path)?.parse()?;
    let line = |merge| match merge {
        Merge::Line(line) => line,
        Merge::Pair(pair) => pair.join(" "),
    };
    let merges = parse_merges(&path, &Vec::from_iter(model.merges.into_iter().map(line)), &model.vocab)?;
    let added = added_tokens.into_iter().map(|token| (token.content, token.id)).collect();
    Ok(Words { vocabulary: model.vocab, vocabulary_file: path, merges, added })
}

fn read_pad(folder: &Path) -> Result<String, FileError> {
    let mut pad = None;
    for name in ["special_tokens_map.json", "tokenizer_config.json"] {
        let special: Option<Special> = read_if_there(&folder.join(name))?;
        pad = pad.or(special.and_then(|special| special.pad_token));
    }
    Ok(match pad {
        Some(Token::Text(content) | Token::Described { content }) => content,
        None => END.to_owned(),
    })
}

fn read_if_there<T: DeserializeOwned>(path: &Path) -> Result<Option<T>, FileError> {
    if path.exists() { JsonFile::open(path)?.parse().map(Some) } else { Ok(None) }
}

/// The published vocabulary has a known number of merges, so a file of it that was cut short shows.
fn parse_merges(path: &Path, lines: &[String], vocabulary: &Ids) -> Result<Vec<[String; 2]>, FileError> {
    let is_rule = |(number, line): &(usize, &String)| {
        !(line.trim().is_empty() || (*number == 1 && line.starts_with("#version")))
    };
    let parse = |(number, line): (usize, &String)| {
        let is_known = |pair: &(&str, &str)| {
            [pair.0, pair.1, &format!("{}{}", pair.0, pair.1)]
                .iter()
                .all(|token| vocabulary.contains_key(*token))
        };
        let pair = line
            .trim_end_matches([' ', '\r'])
            .split_once(' ')
            .filter(is_known)
            .map(|(first, second)| [first, second].map(String::from));
        pair.ok_or_else(|| {
            FileError::value(
                path,
                &format!("line {number}"),
                "two tokens that merge into one of the vocabulary",
                format!("{:.60}", line.escape_debug().to_string()),
            )
        })
    };
    let merges: Vec<_> = (1..).zip(lines).filter(is_rule).map(parse).collect::<Result<_, _>>()?;
    match (vocabulary.len(), merges.len()) {
        (49_408, count) if count < 48_894 => {
            Err(FileError::malformed(path, "the 48894 merges of CLIP's vocabulary", count))
        }
        _ => Ok(merges),
    }
}

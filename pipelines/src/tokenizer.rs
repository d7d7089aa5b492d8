//! CLIP's tokenizer.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use gradzoo_ops::files::{FileError, JsonFile, read_text, write_atomically, write_json};
use serde_json::{Value, json};
use tokenizers::{AddedToken, NormalizedString, Tokenizer};

const START: &str = "<|startoftext|>";
const END: &str = "<|endoftext|>";
const WORDS: &str =
    r"<\|startoftext\|>|<\|endoftext\|>|'s|'t|'re|'ve|'m|'ll|'d|[\p{L}]+|[\p{N}]|[^\s\p{L}\p{N}]+";
const LIMIT: u64 = 16 << 20;

/// Turns prompts into the ids that transformers' `CLIPTokenizer` gives.
#[derive(Clone, Debug)]
pub struct ClipTokenizer {
    folder: PathBuf,
    vocabulary: BTreeMap<String, u32>,
    merges: Vec<[String; 2]>,
    pad: String,
    /// Tokens that are found in the text before it is split, each with the ids that it stands for.
    added: Vec<(String, Range<usize>)>,
    /// The ids of those and of the special tokens, by their text as the engine normalises it.
    whole: HashMap<String, Range<usize>>,
    engine: Tokenizer,
}

impl ClipTokenizer {
    /// Reads `vocab.json` and `merges.txt`, or else `tokenizer.json`, and the padding and added tokens beside them.
    pub fn open(folder: &Path) -> Result<Self, FileError> {
        let optional =
            |name: &str| folder.join(name).exists().then(|| JsonFile::open(&folder.join(name))).transpose();
        let whole = if folder.join("vocab.json").exists() { None } else { optional("tokenizer.json")? };
        let (paths, vocabulary, lines) = match &whole {
            Some(whole) => {
                let model = JsonFile::from_value(whole.path(), whole.require("model", "a model")?)?;
                let line = |merge: Value| {
                    merge
                        .as_str()
                        .map_or_else(|| format!("{} {}", text(&merge[0]), text(&merge[1])), Into::into)
                };
                let lines =
                    model.require::<Vec<Value>>("merges", "a list of pairs")?.into_iter().map(line).collect();
                (
                    ["tokenizer.json"; 2],
                    JsonFile::from_value(whole.path(), model.require("vocab", "an id for each token")?)?,
                    lines,
                )
            }
            None => {
                let (vocabulary, merges) = (
                    JsonFile::open(&folder.join("vocab.json"))?,
                    read_text(&folder.join("merges.txt"), "text", LIMIT)?,
                );
                (["vocab.json", "merges.txt"], vocabulary, Vec::from_iter(merges.lines().map(String::from)))
            }
        };
        let ids = |file: &JsonFile| {
            file.keys()
                .keys()
                .map(|token| Ok((token.clone(), file.require::<u32>(token, "an id")?)))
                .collect::<Result<BTreeMap<_, _>, FileError>>()
        };
        let vocabulary = ids(&vocabulary)?;
        let merges = parse_merges(&folder.join(paths[1]), &lines, &vocabulary)?;

        let settings = [optional("special_tokens_map.json")?, optional("tokenizer_config.json")?];
        let pad = settings
            .iter()
            .flatten()
            .find_map(|file| file.keys().get("pad_token").filter(|token| !token.is_null()));
        let pad = pad.map_or(END, |token| token.as_str().unwrap_or(text(&token["content"]))).to_owned();
        if let Some(missing) = [START, END, &pad].into_iter().find(|token| !vocabulary.contains_key(*token)) {
            return Err(FileError::value(
                &folder.join(paths[0]),
                missing,
                "an id for this special token",
                "none",
            ));
        }
        let mut added = optional("added_tokens.json")?.as_ref().map(ids).transpose()?.unwrap_or_default();
        let listed = whole.iter().filter_map(|whole| whole.keys().get("added_tokens")?.as_array()).flatten();
        added.extend(
            listed.filter_map(|token| {
                Some((token["content"].as_str()?.to_owned(), token["id"].as_u64()? as u32))
            }),
        );
        added.retain(|token, _| !vocabulary.contains_key(token));
        let added = added.into_iter().map(|(token, id)| (token, id as usize..id as usize + 1)).collect();
        Self::build(folder, vocabulary, merges, pad, added)
    }

    /// One with a token for each ASCII letter, sign and word's end, and no others.
    pub(crate) fn of_letters(folder: &Path) -> Result<Self, FileError> {
        let letters =
            ["", "</w>"].into_iter().flat_map(|end| ('!'..='~').map(move |letter| format!("{letter}{end}")));
        let vocabulary = letters.chain([START, END].map(String::from)).zip(0..).collect();
        Self::build(folder, vocabulary, Vec::new(), END.to_owned(), Vec::new())
    }

    /// The same, padding with `!`, as the tokenizers of OpenCLIP's encoders do.
    pub(crate) fn padding_with_zero(self) -> Result<Self, FileError> {
        let pad =
            self.vocabulary.iter().find(|(_, id)| **id == 0).map_or(self.pad, |(token, _)| token.clone());
        Self::build(&self.folder, self.vocabulary, self.merges, pad, self.added)
    }

    /// The same with a `token` that stands for these `ids`.
    pub(crate) fn with_token(mut self, token: &str, ids: Range<usize>) -> Result<Self, FileError> {
        let lower = token.to_lowercase();
        let is_known =
            [lower.clone(), format!("{lower}</w>")].iter().any(|own| self.vocabulary.contains_key(own))
                || self.added.iter().any(|(own, _)| own.to_lowercase() == lower);
        if is_known || token.is_empty() || token.contains(char::is_whitespace) {
            return Err(FileError::value(
                &self.folder,
                token,
                "a new token without spaces, such as `<my-cat>`",
                "a known or an invalid one",
            ));
        }
        self.added.push((token.to_owned(), ids));
        Self::build(&self.folder, self.vocabulary, self.merges, self.pad, self.added)
    }

    fn build(
        folder: &Path,
        vocabulary: BTreeMap<String, u32>,
        merges: Vec<[String; 2]>,
        pad: String,
        added: Vec<(String, Range<usize>)>,
    ) -> Result<Self, FileError> {
        let description = json!({
            "normalizer": {"type": "Sequence", "normalizers": [
                {"type": "NFC"}, {"type": "Replace", "pattern": {"Regex": r"\s+"}, "content": " "}, {"type": "Lowercase"},
            ]},
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [
                {"type": "Split", "pattern": {"Regex": WORDS}, "behavior": "Removed", "invert": true},
                {"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": true},
            ]},
            "model": {"type": "BPE", "unk_token": END, "end_of_word_suffix": "</w>", "vocab": vocabulary, "merges": merges},
        });
        let malformed = |error| FileError::malformed(folder, "a CLIP tokenizer", error);
        let mut engine = Tokenizer::from_str(&description.to_string()).map_err(malformed)?;
        let special = [START, END, &pad]
            .map(|token| (token.to_owned(), vocabulary[token] as usize..vocabulary[token] as usize + 1));
        let mut whole = HashMap::new();
        for (token, ids) in special.iter().chain(&added) {
            let mut text = NormalizedString::from(token.as_str());
            text.nfc().lowercase();
            whole.insert(text.get().to_owned(), ids.clone());
        }
        engine.add_tokens(whole.keys().map(|token| AddedToken::from(token, false))).map_err(malformed)?;
        Ok(Self { folder: folder.to_owned(), vocabulary, merges, pad, added, whole, engine })
    }

    /// The ids of `text`, without those of its start and end.
    pub fn words(&self, text: &str) -> Result<Vec<usize>, FileError> {
        let pieces = self.engine.encode(text, false);
        let pieces = pieces
            .map_err(|error| FileError::malformed(&self.folder, "a tokenizer that reads any text", error))?;
        let mut ids = Vec::new();
        for (piece, &id) in pieces.get_tokens().iter().zip(pieces.get_ids()) {
            match self.whole.get(piece) {
                Some(own) => ids.extend(own.clone()),
                None => ids.push(id as usize),
            }
        }
        Ok(ids)
    }

    /// The ids of `text` between those of a start and an end, cut or padded to `length`, which is at least 2.
    pub fn encode(&self, text: &str, length: usize) -> Result<Vec<usize>, FileError> {
        let words = self.words(text)?.into_iter().take(length.saturating_sub(2));
        let ids = [self.id(START)].into_iter().chain(words).chain([self.id(END)]);
        Ok(ids.chain(std::iter::repeat(self.id(&self.pad))).take(length).collect())
    }

    /// One more than its largest id.
    pub(crate) fn size(&self) -> usize {
        let own = self.vocabulary.values().map(|&id| id as usize + 1);
        own.chain(self.added.iter().map(|(_, ids)| ids.end)).max().unwrap_or(0)
    }

    pub(crate) fn folder(&self) -> &Path {
        &self.folder
    }

    /// Writes a folder that [`open`](Self::open) and transformers read.
    pub(crate) fn save(&self, folder: &Path, length: usize) -> Result<(), FileError> {
        write_json(&folder.join("vocab.json"), &json!(self.vocabulary))?;
        let merges = String::from_iter(self.merges.iter().map(|pair| pair.join(" ") + "\n"));
        write_atomically(&folder.join("merges.txt"), format!("#version: 0.2\n{merges}").as_bytes())?;
        if !self.added.is_empty() {
            write_json(
                &folder.join("added_tokens.json"),
                &self.added.iter().map(|(token, ids)| (token.clone(), ids.start)).collect(),
            )?;
        }
        let settings = json!({
            "tokenizer_class": "CLIPTokenizer", "model_max_length": length, "bos_token": START, "eos_token": END,
            "unk_token": END, "pad_token": self.pad,
        });
        write_json(&folder.join("tokenizer_config.json"), &settings)
    }

    fn id(&self, special: &str) -> usize {
        self.vocabulary[special] as usize
    }
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// The published vocabulary has a known number of merges, so a file of it that was cut short shows.
fn parse_merges(
    path: &Path,
    lines: &[String],
    vocabulary: &BTreeMap<String, u32>,
) -> Result<Vec<[String; 2]>, FileError> {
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

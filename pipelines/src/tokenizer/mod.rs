//! CLIP's tokenizer.

mod stored;

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use gradzoo_ops::files::{FileError, write_atomically, write_json};
use serde_json::json;
use stored::{END, START, Stored};
use tokenizers::{AddedToken, NormalizedString, Tokenizer};

const WORDS: &str =
    r"<\|startoftext\|>|<\|endoftext\|>|'s|'t|'re|'ve|'m|'ll|'d|[\p{L}]+|[\p{N}]|[^\s\p{L}\p{N}]+";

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
        let Stored { vocabulary, merges, pad, added } = Stored::read(folder)?;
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

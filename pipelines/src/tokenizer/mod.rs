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

/// Far more than any token of CLIP's has, added ones included.
const LETTERS_A_TOKEN: usize = 64;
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
    added: Vec<Added>,
    /// The ids of those and of the special tokens, by their text as the engine normalises it.
    whole: HashMap<String, Range<usize>>,
    engine: Tokenizer,
}

#[derive(Clone, Debug)]
struct Added {
    text: String,
    ids: Range<usize>,
    spelling: Spelling,
}

/// Where in a prompt an added token counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Spelling {
    /// Also inside a word, as in transformers. It must be new to the vocabulary.
    Anywhere,
    /// Only as whole words, as in the web UIs, where it may take the place of known ones.
    Words,
}

impl ClipTokenizer {
    /// Reads `vocab.json` and `merges.txt`, or else `tokenizer.json`, and the padding and added tokens beside them.
    pub fn open(folder: &Path) -> Result<Self, FileError> {
        let Stored { vocabulary, merges, pad, added } = Stored::read(folder)?;
        let with_its_rows = |(text, &id): (&String, &u32)| {
            let further =
                (1..).take_while(|row| added.get(&further_row(text, *row as usize)) == Some(&(id + row)));
            let ids = id as usize..id as usize + 1 + further.count();
            Added { text: text.clone(), ids, spelling: Spelling::Anywhere }
        };
        let added = added.iter().map(with_its_rows).collect();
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
    pub(crate) fn with_token(
        mut self,
        token: &str,
        ids: Range<usize>,
        spelling: Spelling,
    ) -> Result<Self, FileError> {
        let is_unfit =
            spelling == Spelling::Anywhere && (self.has_word(token) || token.contains(char::is_whitespace));
        if is_unfit || token.trim().is_empty() || self.has_added(token) {
            let expected = "a new token without spaces, such as `<my-cat>`";
            return Err(FileError::value(&self.folder, token, expected, "a known or an invalid one"));
        }
        self.added.push(Added { text: token.to_owned(), ids, spelling });
        Self::build(&self.folder, self.vocabulary, self.merges, self.pad, self.added)
    }

    /// Whether it is in the vocabulary.
    pub(crate) fn has_word(&self, token: &str) -> bool {
        let lower = token.to_lowercase();
        self.vocabulary.contains_key(&lower) || self.vocabulary.contains_key(&format!("{lower}</w>"))
    }

    pub(crate) fn ids_of_web_uis(&self) -> Vec<usize> {
        let tokens = self.added.iter().filter(|added| added.spelling == Spelling::Words);
        tokens.flat_map(|added| added.ids.clone()).collect()
    }

    pub(crate) fn has_added(&self, token: &str) -> bool {
        self.added.iter().any(|added| added.text.to_lowercase() == token.to_lowercase())
    }

    fn build(
        folder: &Path,
        vocabulary: BTreeMap<String, u32>,
        merges: Vec<[String; 2]>,
        pad: String,
        added: Vec<Added>,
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
        let special = [START, END, &pad].map(|token| {
            let id = vocabulary[token] as usize;
            Added { text: token.to_owned(), ids: id..id + 1, spelling: Spelling::Anywhere }
        });
        let (mut whole, mut tokens) = (HashMap::new(), Vec::new());
        for token in special.iter().chain(&added) {
            let mut text = NormalizedString::from(token.text.as_str());
            text.nfc().lowercase();
            whole.insert(text.get().to_owned(), token.ids.clone());
            tokens.push(AddedToken::from(text.get(), false).single_word(token.spelling == Spelling::Words));
        }
        engine.add_tokens(tokens).map_err(malformed)?;
        Ok(Self { folder: folder.to_owned(), vocabulary, merges, pad, added, whole, engine })
    }

    /// The ids of `text`, without those of its start and end.
    pub fn words(&self, text: &str) -> Result<Vec<usize>, FileError> {
        let pieces = self.engine.encode(text, false);
        let pieces = pieces
            .map_err(|error| FileError::malformed(&self.folder, "a tokenizer that reads any text", error))?;
        let mut ids = Vec::new();
        for (number, (piece, &id)) in pieces.get_tokens().iter().zip(pieces.get_ids()).enumerate() {
            // The first part of a longer word may be spelt like a token that counts only as a whole one.
            let word = pieces.get_word_ids()[number];
            let is_part = pieces.get_word_ids().get(number + 1) == Some(&word);
            match self.whole.get(piece).filter(|_| !is_part) {
                Some(own) => ids.extend(own.clone()),
                None => ids.push(id as usize),
            }
        }
        Ok(ids)
    }

    /// The ids of `text` between those of a start and an end, cut or padded to `length`, which is at least 2.
    pub fn encode(&self, text: &str, length: usize) -> Result<Vec<usize>, FileError> {
        let words = self.first_words(text, length.saturating_sub(2))?;
        let ids = [self.id(START)].into_iter().chain(words).chain([self.id(END)]);
        Ok(ids.chain(std::iter::repeat(self.id(&self.pad))).take(length).collect())
    }

    /// The first `count` of the [`words`](Self::words). Only so much of the text is read as can matter to those.
    pub(crate) fn first_words(&self, text: &str, count: usize) -> Result<Vec<usize>, FileError> {
        let longest = self.added.iter().map(|added| added.text.len()).fold(LETTERS_A_TOKEN, usize::max);
        let letters = text.split_whitespace().flat_map(|word| word.chars().chain([' ']));
        let mut ids = self.words(&String::from_iter(letters.take((count + 2).saturating_mul(longest))))?;
        ids.truncate(count);
        Ok(ids)
    }

    /// One more than its largest id.
    pub(crate) fn size(&self) -> usize {
        let own = self.vocabulary.values().map(|&id| id as usize + 1);
        own.chain(self.added.iter().map(|added| added.ids.end)).max().unwrap_or(0)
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
            let mut ids = BTreeMap::new();
            for Added { text, ids: rows, .. } in &self.added {
                ids.insert(text.clone(), rows.start);
                ids.extend((1..rows.len()).map(|row| (further_row(text, row), rows.start + row)));
            }
            write_json(&folder.join("added_tokens.json"), &json!(ids))?;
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

/// diffusers gives each further row of a token a name of its own, and puts those after the token in a prompt.
fn further_row(token: &str, row: usize) -> String {
    format!("{token}_{row}")
}

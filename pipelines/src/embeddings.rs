//! New tokens, and the files that their embeddings are kept in.

use std::collections::BTreeMap;
use std::path::Path;

use burn::tensor::{DType, Tensor};
use gradzoo_models::StableDiffusion;
use gradzoo_ops::files::{FileError, TensorFile, TensorWriter};
use gradzoo_ops::{AnyTensor, stats};

use crate::error::refuse;
use crate::pipeline::Embedded;
use crate::tokenizer::Spelling;
use crate::{Pipeline, PipelineError};

/// For each text encoder, as diffusers' scripts name them.
pub(crate) const FILES: [&str; 2] = ["learned_embeds.safetensors", "learned_embeds_2.safetensors"];
const BUNDLED: &str = "bundle_emb.";
/// The keys of a web UI's embedding. The first two are for the two kinds of encoder, and the others for a lone one.
const WEB_UI: [&str; 4] = ["clip_l", "clip_g", "emb_params", "string_to_param."];

/// Where one encoder's rows of a token are.
struct Rows {
    file: TensorFile,
    key: String,
}

impl Pipeline {
    /// Adds the token of a textual inversion: a `learned_embeds` file or the folder that has it, or a web UI's file.
    ///
    /// A web UI's token is the file's name without its ending, and also the `name` that is stored in it.
    pub fn with_embedding(self, path: &Path) -> Result<Self, PipelineError> {
        let path = if path.is_dir() { path.join(FILES[0]) } else { path.to_owned() };
        let file = TensorFile::open_any(&path)?;
        let stem = path.file_stem().unwrap_or_default().to_string_lossy().into_owned();
        let keys: Vec<_> = file.names().collect();
        if keys.iter().any(|key| WEB_UI.contains(key) || key.starts_with(WEB_UI[3])) {
            let stored = file
                .metadata("name")
                .filter(|name| !name.trim().is_empty() && !name.eq_ignore_ascii_case(&stem));
            let tokenizer = &self.prompter.tokenizers[0];
            if tokenizer.has_added(&stem) {
                let found =
                    format!("`{stem}`, which an earlier embedding has as its name; give this one first");
                return Err(FileError::malformed(&path, "a file with the name of a new token", found).into());
            }
            let stored = stored.filter(|name| !(tokenizer.has_added(name) || tokenizer.has_word(name)));
            let names: Vec<_> = [stem.as_str()].into_iter().chain(stored).collect();
            let rows = self.web_ui_rows(&file, "", &keys)?;
            return self.with_stored_token(&names, Spelling::Words, rows, Some(&path));
        }
        let [key] = keys[..] else {
            let found = format!("{} tensors", keys.len());
            return Err(
                FileError::malformed(&path, "one token's embedding for each text encoder", found).into()
            );
        };
        let mut rows = vec![Rows { file: file.clone(), key: key.to_owned() }];
        let second =
            path.with_file_name(format!("{stem}_2.{}", path.extension().unwrap_or_default().display()));
        // A refiner has the base model's second encoder alone.
        if self.model.text_encoder().is_none() && second.exists() {
            rows.clear();
        }
        if rows.len() < self.prompter.tokenizers.len() {
            rows.push(Rows { file: TensorFile::open_any(&second)?, key: key.to_owned() });
        }
        self.with_stored_token(&[key], Spelling::Anywhere, rows, Some(&path))
    }

    /// Adds the tokens that a web UI has bundled with the adapters in this file.
    pub(crate) fn with_bundled_embeddings(mut self, path: &Path) -> Result<Self, PipelineError> {
        let file = TensorFile::open_any(path)?;
        let mut bundles: BTreeMap<&str, Vec<&str>> = BTreeMap::new();
        for key in file.names().filter_map(|key| key.strip_prefix(BUNDLED)) {
            let end = WEB_UI.iter().find_map(|own| key.rfind(&format!(".{own}")));
            let Some(end) = end else {
                return Err(FileError::value(
                    path,
                    &format!("{BUNDLED}{key}"),
                    "a web UI's embedding",
                    "another tensor",
                )
                .into());
            };
            bundles.entry(&key[..end]).or_default().push(&key[end + 1..]);
        }
        for (name, keys) in bundles {
            if self.prompter.tokenizers[0].has_added(name) {
                self.notes.push(format!(
                    "`{name}` is a token already, so the one in {} is not used",
                    path.display()
                ));
                continue;
            }
            let rows = self.web_ui_rows(&file, &format!("{BUNDLED}{name}."), &keys)?;
            self = self.with_stored_token(&[name], Spelling::Words, rows, None)?;
        }
        Ok(self)
    }

    /// Those of each encoder, among the `keys` that follow `prefix` in the file.
    fn web_ui_rows(&self, file: &TensorFile, prefix: &str, keys: &[&str]) -> Result<Vec<Rows>, FileError> {
        let (encoders, mut rows) = (self.model.text_encoders(), Vec::new());
        for encoder in &encoders {
            let own = if encoder.config().component() == "text_encoder" { WEB_UI[0] } else { WEB_UI[1] };
            let fits = |key: &&&str| {
                **key == own || (encoders.len() == 1 && WEB_UI[2..].iter().any(|lone| key.starts_with(lone)))
            };
            let [key] = Vec::from_iter(keys.iter().filter(fits))[..] else {
                let expected =
                    format!("one embedding for `{}`, such as `{prefix}{own}`", encoder.config().component());
                return Err(FileError::malformed(file.path(), expected, format!("`{}`", keys.join("`, `"))));
            };
            rows.push(Rows { file: file.clone(), key: format!("{prefix}{key}") });
        }
        Ok(rows)
    }

    /// Adds a token that has these `names`. If the user has asked for it by its `file`, a prompt should have one of them.
    fn with_stored_token(
        mut self,
        names: &[&str],
        spelling: Spelling,
        rows: Vec<Rows>,
        file: Option<&Path>,
    ) -> Result<Self, PipelineError> {
        if let Some(file) = file {
            self.embedded.push(Embedded {
                token: names[0].to_owned(),
                id: self.next_id(0),
                file: file.to_owned(),
            });
        }
        for (index, Rows { file, key }) in rows.into_iter().enumerate() {
            let (rows, width) =
                (file.floats(&key, &self.device)?, self.model.text_encoders()[index].config().width());
            let shape = rows.shape();
            if !matches!(shape[..], [own] | [_, own] if own == width) || !stats::norm(&rows).is_finite() {
                let expected = format!("finite rows of width {width}");
                return Err(
                    FileError::value(file.path(), &key, expected, format!("the shape {shape:?}")).into()
                );
            }
            let count = shape.iter().product::<usize>() / width;
            self = self.with_rows(index, names, spelling, rows.reshape(&[count, width]).into_ranked())?;
        }
        Ok(self)
    }

    /// Adds a `token` of this many `vectors`, each of which starts as the mean embedding of `words`.
    pub(crate) fn with_new_token(
        mut self,
        token: &str,
        words: &str,
        vectors: usize,
    ) -> Result<Self, PipelineError> {
        for index in 0..self.prompter.tokenizers.len() {
            let ids = self.prompter.tokenizers[index].words(words)?;
            if !(1..=self.prompter.positions).contains(&ids.len()) {
                return refuse("initializer_token", "a word or a few", format!("{} tokens", ids.len()));
            }
            let rows = self.model.text_encoders()[index].token_like(&ids, vectors)?;
            self = self.with_rows(index, &[token], Spelling::Anywhere, rows)?;
        }
        Ok(self)
    }

    /// The id that the next added row of this text encoder gets.
    fn next_id(&self, index: usize) -> usize {
        let encoder = self.model.text_encoders()[index];
        encoder.config().vocabulary() + encoder.added_tokens().map_or(0, |added| added.dims()[0])
    }

    fn with_rows(
        mut self,
        index: usize,
        names: &[&str],
        spelling: Spelling,
        rows: Tensor<2>,
    ) -> Result<Self, PipelineError> {
        let ids = self.next_id(index)..self.next_id(index) + rows.dims()[0];
        let tokenizer = &mut self.prompter.tokenizers[index];
        for name in names {
            *tokenizer = tokenizer.clone().with_token(name, ids.clone(), spelling)?;
        }
        self.model = self.model.add_tokens(index, rows)?;
        Ok(self)
    }
}

/// Writes each encoder's added rows, which are all those of `token`.
pub(crate) fn save(model: &StableDiffusion, token: &str, folder: &Path) -> Result<(), FileError> {
    for (name, rows) in
        FILES.iter().zip(model.text_encoders().iter().filter_map(|encoder| encoder.added_tokens()))
    {
        let (rows, mut writer) = (AnyTensor::from(rows), TensorWriter::default());
        writer.note("format", "pt");
        writer.note("gradzoo_version", 1);
        writer.add(token, DType::F32, &rows.shape(), || rows.to_data().convert_dtype(DType::F32));
        writer.write(&folder.join(name))?;
    }
    Ok(())
}

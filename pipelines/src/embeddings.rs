//! New tokens, and the files that their embeddings are kept in.

use std::path::Path;

use burn::tensor::{DType, Tensor};
use gradzoo_models::StableDiffusion;
use gradzoo_ops::files::{FileError, TensorFile, TensorWriter};
use gradzoo_ops::{AnyTensor, stats};

use crate::error::refuse;
use crate::{Pipeline, PipelineError};

/// For each text encoder, as diffusers' scripts name them.
pub(crate) const FILES: [&str; 2] = ["learned_embeds.safetensors", "learned_embeds_2.safetensors"];

impl Pipeline {
    /// Adds the token of a textual inversion: a `learned_embeds` file, or the folder that has it.
    ///
    /// A web UI's file does not name its token, which is then the file's name without its ending.
    pub fn with_embedding(mut self, path: &Path) -> Result<Self, PipelineError> {
        let path = if path.is_dir() { path.join(FILES[0]) } else { path.to_owned() };
        let file = TensorFile::open_any(&path)?;
        let stem = path.file_stem().unwrap_or_default().to_string_lossy().into_owned();
        let (token, places) = match (&Vec::from_iter(file.names())[..], self.prompter.tokenizers.len()) {
            (["clip_g", "clip_l"], 2) => (stem, vec![(file.clone(), "clip_l"), (file.clone(), "clip_g")]),
            (["clip_g", "clip_l"], 1) if self.model.text_encoder().is_none() => {
                (stem, vec![(file.clone(), "clip_g")])
            }
            (&[key @ ("emb_params" | "string_to_param.*")], 1) => (stem, vec![(file.clone(), key)]),
            (&[key], 1) => (key.to_owned(), vec![(file.clone(), key)]),
            (&[key], _) => {
                let second = path
                    .with_file_name(format!("{stem}_2.{}", path.extension().unwrap_or_default().display()));
                (key.to_owned(), vec![(file.clone(), key), (TensorFile::open_any(&second)?, key)])
            }
            (names, _) => {
                return Err(FileError::malformed(
                    &path,
                    "one token's embedding for each text encoder",
                    format!("{} tensors", names.len()),
                )
                .into());
            }
        };
        for (index, (file, key)) in places.into_iter().enumerate() {
            let (rows, width) =
                (file.floats(key, &self.device)?, self.model.text_encoders()[index].config().width());
            let shape = rows.shape();
            if !matches!(shape[..], [own] | [_, own] if own == width) || !stats::norm(&rows).is_finite() {
                return Err(FileError::value(
                    file.path(),
                    key,
                    format!("finite rows of width {width}"),
                    format!("the shape {shape:?}"),
                )
                .into());
            }
            let count = shape.iter().product::<usize>() / width;
            self = self.with_rows(index, &token, rows.reshape(&[count, width]).into_ranked())?;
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
            self = self.with_rows(index, token, rows)?;
        }
        Ok(self)
    }

    fn with_rows(mut self, index: usize, token: &str, rows: Tensor<2>) -> Result<Self, PipelineError> {
        let encoder = self.model.text_encoders()[index];
        let first = encoder.config().vocabulary() + encoder.added_tokens().map_or(0, |added| added.dims()[0]);
        self.prompter.tokenizers[index] =
            self.prompter.tokenizers[index].clone().with_token(token, first..first + rows.dims()[0])?;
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

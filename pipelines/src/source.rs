//! Where a model's files are.

use std::path::{Path, PathBuf};

use gradzoo_models::{ClipTextConfig, ModelFolder, StableDiffusionConfig};
use gradzoo_ops::files::FileError;

use crate::error::{refuse, refuse_given};
use crate::hub::{Progress, Repository};
use crate::{ClipTokenizer, Event, PipelineError};

/// Whose tokenizer a single file gets, as in diffusers. All published models have the same vocabulary.
const USUAL_TOKENIZER: &str = "stable-diffusion-v1-5/stable-diffusion-v1-5";

pub(crate) type Tell<'a> = &'a dyn Fn(Event<'_>);

/// A model to load. Each path may also be a Hugging Face name.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ModelSource {
    /// A diffusers folder, a single-file checkpoint, or Hallo's download folder.
    pub model: PathBuf,
    /// The branch, tag or commit of a Hugging Face name.
    pub revision: Option<String>,
    /// The variant of the weights, such as `fp16`.
    pub variant: Option<String>,
    /// For a single file, a diffusers folder that has its configs and tokenizers.
    pub config: Option<PathBuf>,
    /// Another tokenizer's folder, or a model folder that has one.
    pub tokenizer: Option<PathBuf>,
    /// Another VAE's folder or file, or a model folder that has one.
    pub vae: Option<PathBuf>,
    /// Whether the model predicts the velocity, whatever its files say.
    pub predicts_velocity: Option<bool>,
    /// Whether only the configs are read, and the weights are drawn. They are the same every time.
    pub random_weights: bool,
    /// For Hallo, another wav2vec2's folder.
    pub wav2vec: Option<PathBuf>,
    /// For Hallo, another `net.pth`, or its folder.
    pub hallo_weights: Option<PathBuf>,
    /// For Hallo, the folder with the result of stage 1, in the place of a `net.pth`.
    pub stage_1: Option<PathBuf>,
    /// The motion module that goes with that. The default is the one in the download folder.
    pub motion_module: Option<PathBuf>,
}

impl ModelSource {
    /// The model at this path or of this name, as its files describe it.
    pub fn new(model: impl Into<PathBuf>) -> Self {
        Self { model: model.into(), ..Self::default() }
    }

    /// The files and folders that it names.
    pub fn paths(&self) -> Vec<&Path> {
        let hallos = [&self.wav2vec, &self.hallo_weights, &self.stage_1, &self.motion_module];
        let others = [&self.config, &self.tokenizer, &self.vae].into_iter().chain(hallos).flatten();
        [&self.model].into_iter().chain(others).map(PathBuf::as_path).collect()
    }

    /// The folder, and the path of what has its configs.
    pub(crate) fn open(&self, tell: Tell<'_>) -> Result<(ModelFolder, PathBuf), PipelineError> {
        let hallos = [
            ("wav2vec", &self.wav2vec),
            ("audio_ckpt_dir", &self.hallo_weights),
            ("stage1_ckpt_dir", &self.stage_1),
            ("mm_path", &self.motion_module),
        ];
        refuse_given(
            hallos.map(|(option, path)| (option, path.is_some())),
            "Hallo as the model",
            self.model.display(),
        )?;
        let model = locate(&self.model, Some(self), !self.random_weights, tell)?;
        let root = self.config.as_ref().map(|config| locate(config, None, false, tell)).transpose()?;
        let mut folder = match &root {
            Some(_) if model.is_dir() => {
                return refuse(
                    "config",
                    "a single-file model beside it",
                    "a folder, which has its own configs",
                );
            }
            Some(root) => ModelFolder::open(root)?.with_single_file(&model)?,
            None => ModelFolder::open(&model)?,
        };
        if let Some(variant) = &self.variant {
            folder = folder.with_variant(variant);
        }
        Ok((self.with_own_vae(folder, tell)?, root.unwrap_or(model)))
    }

    /// The `folder` with the VAE that this names, if it names one.
    pub(crate) fn with_own_vae(
        &self,
        folder: ModelFolder,
        tell: Tell<'_>,
    ) -> Result<ModelFolder, PipelineError> {
        let Some(vae) = &self.vae else { return Ok(folder) };
        let vae = inside(locate(vae, None, !self.random_weights, tell)?, "vae");
        let vae = std::path::absolute(&vae).map_err(|source| FileError::read(&vae, source))?;
        Ok(if vae.is_file() { folder.with_vae_file(&vae)? } else { folder.with_component("vae", vae) })
    }

    /// One for each text encoder.
    pub(crate) fn tokenizers(
        &self,
        folder: &ModelFolder,
        config: &StableDiffusionConfig,
        tell: Tell<'_>,
    ) -> Result<Vec<ClipTokenizer>, PipelineError> {
        let mut tokenizers = Vec::new();
        for encoder in config.text_encoders() {
            let tokenizer = self.tokenizer_for(folder, encoder, tell)?;
            if tokenizer.size() > encoder.vocabulary() {
                let expected = format!("ids below the text encoder's `vocab_size`, {}", encoder.vocabulary());
                return Err(FileError::malformed(tokenizer.folder(), expected, tokenizer.size() - 1).into());
            }
            tokenizers.push(tokenizer);
        }
        Ok(tokenizers)
    }

    fn tokenizer_for(
        &self,
        folder: &ModelFolder,
        encoder: &ClipTextConfig,
        tell: Tell<'_>,
    ) -> Result<ClipTokenizer, PipelineError> {
        let name = tokenizer_of(encoder);
        let root = match (&self.tokenizer, folder.component(&name)) {
            (Some(other), _) => locate(other, None, false, tell)?,
            (None, Some(own)) => return Ok(ClipTokenizer::open(&own)?),
            (None, None) => self.usual_tokenizer(&name, tell)?,
        };
        let is_second = name != "tokenizer";
        if is_second && root.join(&name).is_dir() {
            return Ok(ClipTokenizer::open(&root.join(&name))?);
        }
        // A borrowed tokenizer has the right words, but OpenCLIP's encoders were trained with other padding.
        let is_open_clip = is_second || encoder.width() == 1024;
        let tokenizer = ClipTokenizer::open(&inside(root, "tokenizer"))?;
        Ok(if is_open_clip { tokenizer.padding_with_zero()? } else { tokenizer })
    }

    /// The folder of the tokenizer that a single file gets.
    fn usual_tokenizer(&self, name: &str, tell: Tell<'_>) -> Result<PathBuf, PipelineError> {
        let mut found = format!("none, and {} has no `{name}`", self.model.display());
        if self.model.is_file() {
            match locate(USUAL_TOKENIZER.as_ref(), None, false, tell) {
                Ok(usual) => return Ok(usual),
                Err(error) => found += &format!("; {error}"),
            }
        }
        refuse("tokenizer_name", "a folder with CLIP's `vocab.json` and `merges.txt`", found)
    }
}

/// The component that tokenizes for this encoder.
pub(crate) fn tokenizer_of(encoder: &ClipTextConfig) -> String {
    encoder.component().replace("text_encoder", "tokenizer")
}

fn inside(folder: PathBuf, component: &str) -> PathBuf {
    Some(folder.join(component)).filter(|own| own.is_dir()).unwrap_or(folder)
}

/// A path that exists, or else the folder of a Hugging Face name.
pub(crate) fn locate(
    path: &Path,
    source: Option<&ModelSource>,
    with_weights: bool,
    tell: Tell<'_>,
) -> Result<PathBuf, PipelineError> {
    let is_file_name = path.extension().is_some_and(|ending| ending == "safetensors" || ending == "ckpt");
    let repository = path
        .to_str()
        .filter(|_| !(path.exists() || is_file_name))
        .and_then(|name| Repository::new(name).ok());
    let Some(mut repository) = repository else {
        return Ok(path
            .metadata()
            .map(|_| path.to_owned())
            .map_err(|source| FileError::read(path, source))?);
    };
    if let Some(revision) = source.and_then(|source| source.revision.as_ref()) {
        repository = repository.revision(revision);
    }
    if let Some(variant) = source.and_then(|source| source.variant.as_ref()) {
        repository = repository.variant(variant);
    }
    Ok(repository.fetch(with_weights, &|progress| match progress {
        Progress::Note(note) => tell(Event::Note(note)),
        Progress::Bytes { file, done, of } => tell(Event::Downloading { file, done, of }),
    })?)
}

//! Finds a Hugging Face model in the usual cache, or downloads the files of it that gradzoo reads.
//!
//! It follows `HF_HOME`, `HF_HUB_CACHE`, `HF_HUB_OFFLINE`, `HF_ENDPOINT` and `HF_TOKEN`. Downloads need the cargo
//! feature `hub`.

#[cfg(any(feature = "hub", test))]
mod files;

use std::path::{Path, PathBuf};

/// A name that gives no model.
#[derive(Clone, Debug, thiserror::Error)]
#[error("`{name}`: expected {expected}, found {found}")]
pub struct HubError {
    name: String,
    expected: &'static str,
    found: String,
}

/// A model on Hugging Face.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Repository {
    name: String,
    revision: String,
    variant: Option<String>,
}

impl Repository {
    /// Takes a name such as `stabilityai/stable-diffusion-xl-base-1.0`.
    pub(crate) fn new(name: &str) -> Result<Self, HubError> {
        let repository = Self { name: name.to_owned(), revision: "main".to_owned(), variant: None };
        if name.split('/').count() != 2 || !is_plain(name) {
            let expected = "a file, a folder or a Hugging Face name of the form `owner/name`";
            return Err(repository.refuse(expected, "none of these"));
        }
        Ok(repository)
    }

    /// Sets the branch, tag or commit.
    pub(crate) fn revision(self, revision: &str) -> Self {
        Self { revision: revision.to_owned(), ..self }
    }

    /// Sets the variant of the weights, such as `fp16`.
    pub(crate) fn variant(self, variant: &str) -> Self {
        Self { variant: Some(variant.to_owned()), ..self }
    }

    /// Its folder in the cache, with the configs and tokenizers, and `with_weights` one version of the weights.
    ///
    /// If Hugging Face cannot be reached, it is whatever the cache has.
    #[cfg_attr(not(feature = "hub"), allow(unused_variables))]
    pub(crate) fn fetch(&self, with_weights: bool) -> Result<PathBuf, HubError> {
        if !is_plain(&self.revision) {
            return Err(
                self.refuse("a branch, a tag or a commit as the revision", format!("`{}`", self.revision))
            );
        }
        let is_offline = std::env::var("HF_HUB_OFFLINE")
            .is_ok_and(|value| ["1", "true", "yes", "on"].contains(&&*value.to_lowercase()));
        let reason = match is_offline {
            true => "HF_HUB_OFFLINE is set".to_owned(),
            #[cfg(feature = "hub")]
            false => match self.download(with_weights) {
                Ok(Some(folder)) => return Ok(folder),
                Ok(None) => "the repository has no files of a diffusers model".to_owned(),
                Err(error) => format!("the download failed: {error}"),
            },
            #[cfg(not(feature = "hub"))]
            false => "this build cannot download; install gradzoo with `--features hub`".to_owned(),
        };
        let expected = "a file, a folder or a model in the Hugging Face cache";
        self.cached(&cache()).ok_or_else(|| self.refuse(expected, format!("none, and {reason}")))
    }

    #[cfg(feature = "hub")]
    fn download(&self, with_weights: bool) -> hf_hub::HFResult<Option<PathBuf>> {
        let (owner, name) = hf_hub::split_id(&self.name);
        let repository = hf_hub::HFClientSync::new()?.model(owner, name);
        let listed = repository.info().revision(&self.revision).send()?.siblings.unwrap_or_default();
        let listed = Vec::from_iter(listed.iter().map(|file| file.rfilename.as_str()));
        let mut folder = None;
        for file in files::wanted(&listed, self.variant.as_deref(), with_weights) {
            let path = repository.download_file().filename(file).revision(&self.revision).send()?;
            folder = path.ancestors().nth(file.split('/').count()).map(Path::to_owned);
        }
        Ok(folder)
    }

    fn cached(&self, cache: &Path) -> Option<PathBuf> {
        let root = cache.join(format!("models--{}", self.name.replace('/', "--")));
        let commit = std::fs::read_to_string(root.join("refs").join(&self.revision))
            .unwrap_or_else(|_| self.revision.clone());
        Some(root.join("snapshots").join(commit.trim()))
            .filter(|folder| is_plain(commit.trim()) && folder.is_dir())
    }

    fn refuse(&self, expected: &'static str, found: impl ToString) -> HubError {
        HubError { name: self.name.clone(), expected, found: found.to_string() }
    }
}

/// Whether it is a relative path that cannot climb.
fn is_plain(path: &str) -> bool {
    let is_allowed = |letter: char| letter.is_ascii_alphanumeric() || "-_.".contains(letter);
    path.split('/').all(|part| !part.is_empty() && !part.starts_with('.') && part.chars().all(is_allowed))
}

fn cache() -> PathBuf {
    let places = [
        ("HF_HUB_CACHE", ""),
        ("HUGGINGFACE_HUB_CACHE", ""),
        ("HF_HOME", "hub"),
        ("XDG_CACHE_HOME", "huggingface/hub"),
    ];
    let named =
        places.iter().find_map(|(variable, below)| Some(Path::new(&std::env::var_os(variable)?).join(below)));
    named.unwrap_or_else(|| std::env::home_dir().unwrap_or_default().join(".cache/huggingface/hub"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_branch_or_a_commit_is_found_in_the_cache() {
        let cache = tempfile::tempdir().unwrap();
        let root = cache.path().join("models--owner--name");
        ["refs", "snapshots/abc"]
            .iter()
            .for_each(|folder| std::fs::create_dir_all(root.join(folder)).unwrap());
        std::fs::write(root.join("refs/main"), "abc\n").unwrap();
        let find = |revision| Repository::new("owner/name").unwrap().revision(revision).cached(cache.path());
        let snapshot = Some(root.join("snapshots/abc"));
        assert_eq!(["main", "abc", "other"].map(find), [snapshot.clone(), snapshot, None]);
    }

    #[test]
    fn a_path_is_not_taken_for_a_name() {
        for path in ["model", "./model", "../model", "/models/sd", "a/b/c", "my models/sd", ""] {
            assert!(Repository::new(path).is_err(), "{path}");
        }
    }
}

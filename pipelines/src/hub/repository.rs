//! From a name to a folder: the Hub if it answers, and otherwise the cache.

use std::path::PathBuf;

use super::cache::Cache;
#[cfg(feature = "hub")]
use super::download::Download;
use super::error::HubError;
use super::files::Wanted;
use super::names::{is_plain_name, is_plain_path, is_repository_name, some_of};
use super::progress::Progress;
use super::settings::Settings;
use super::snapshot::Snapshot;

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
        if !is_repository_name(name) {
            let expected = "a file, a folder or a Hugging Face name of the form `owner/name`";
            return Err(HubError::new(name, expected, "none of these"));
        }
        Ok(Self { name: name.to_owned(), revision: "main".to_owned(), variant: None })
    }

    /// Sets the branch, tag or commit.
    pub(crate) fn revision(self, revision: &str) -> Self {
        Self { revision: revision.to_owned(), ..self }
    }

    /// Sets the variant of the weights, such as `fp16`. A component that lacks it gets its plain weights.
    pub(crate) fn variant(self, variant: &str) -> Self {
        Self { variant: Some(variant.to_owned()), ..self }
    }

    /// Its folder in the cache, with the configs and tokenizers, and `with_weights` one version of the weights.
    ///
    /// If the download fails and the cache has all of these from before, it tells the reason and takes those.
    pub(crate) fn fetch(&self, with_weights: bool, tell: &dyn Fn(Progress<'_>)) -> Result<PathBuf, HubError> {
        self.fetch_with(&Settings::from_environment(), with_weights, tell)
    }

    pub(super) fn fetch_with(
        &self,
        settings: &Settings,
        with_weights: bool,
        tell: &dyn Fn(Progress<'_>),
    ) -> Result<PathBuf, HubError> {
        self.check_names()?;
        let wanted = Wanted { with_weights, variant: self.variant.as_deref() };
        let cache = Cache::new(&settings.cache, &self.name);
        let snapshot = match settings.offline_by {
            Some(variable) => self.cached(&cache, wanted, &format!("{variable} is set"))?,
            None => self.download_or_cached(settings, &cache, wanted, tell)?,
        };
        for weights in &snapshot.selection.weights {
            if weights.variant != self.variant {
                let asked = wanted.variant.unwrap_or("plain");
                let note = format!("`{}`: found no {asked} weights, using `{}`", self.name, weights.path);
                tell(Progress::Note(&note));
            }
        }
        Ok(snapshot.folder)
    }

    fn check_names(&self) -> Result<(), HubError> {
        if !is_plain_path(&self.revision) {
            let expected = "a branch, a tag or a commit as the revision";
            return Err(HubError::new(&self.name, expected, some_of(&[&self.revision])));
        }
        if let Some(variant) = &self.variant
            && !is_plain_name(variant)
        {
            return Err(HubError::new(&self.name, "a variant such as `fp16`", some_of(&[variant])));
        }
        Ok(())
    }

    #[cfg(feature = "hub")]
    fn download_or_cached(
        &self,
        settings: &Settings,
        cache: &Cache,
        wanted: Wanted<'_>,
        tell: &dyn Fn(Progress<'_>),
    ) -> Result<Snapshot, HubError> {
        let download = Download { name: &self.name, revision: &self.revision, wanted, settings, cache, tell };
        let reason = match download.run() {
            Ok(snapshot) => return Ok(snapshot),
            Err(reason) => reason,
        };
        let snapshot = self.cached(cache, wanted, &reason)?;
        let note = format!("`{}`: using the cached commit {}, since {reason}", self.name, snapshot.commit);
        tell(Progress::Note(&note));
        Ok(snapshot)
    }

    #[cfg(not(feature = "hub"))]
    fn download_or_cached(
        &self,
        _: &Settings,
        cache: &Cache,
        wanted: Wanted<'_>,
        _: &dyn Fn(Progress<'_>),
    ) -> Result<Snapshot, HubError> {
        let reason = "this build cannot download; install gradzoo with \
                      `cargo install --locked --path cli --features hub`";
        self.cached(cache, wanted, reason)
    }

    /// The revision's snapshot, if it is whole. If not, the error keeps the `reason` why nothing was downloaded.
    fn cached(&self, cache: &Cache, wanted: Wanted<'_>, reason: &str) -> Result<Snapshot, HubError> {
        let mut found = "none".to_owned();
        if let Some(commit) = cache.commit_of(&self.revision) {
            match Snapshot::open(cache, &commit, wanted) {
                Ok(snapshot) => return Ok(snapshot),
                Err(fault) => found = format!("a snapshot with {fault}"),
            }
        }
        found = format!("{found}, and {reason}");
        // huggingface_hub moves a branch first, so an update that it did not finish hides the snapshot before.
        let is_whole = |commit: &String| Snapshot::open(cache, commit, wanted).is_ok();
        if let Some(commit) = cache.commits().into_iter().find(is_whole) {
            found = format!("{found}. The cache has all of another commit: `--revision {commit}`");
        }
        Err(HubError::new(&self.name, "a file, a folder or a model in the Hugging Face cache", found))
    }
}

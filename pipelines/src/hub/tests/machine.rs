//! A user's machine with an empty cache, and a small model.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::Duration;

use tempfile::TempDir;

use crate::hub::settings::Settings;
use crate::hub::{Progress, Repository};

pub(super) const FIRST: &str = "1111111111111111111111111111111111111111";
pub(super) const SECOND: &str = "2222222222222222222222222222222222222222";
pub(super) const UNET: &str = "unet/diffusion_pytorch_model.safetensors";
pub(super) const UNET_FP16: &str = "unet/diffusion_pytorch_model.fp16.safetensors";
pub(super) const VAE: &str = "vae/diffusion_pytorch_model.safetensors";

/// Contents by path.
pub(super) type Files = BTreeMap<String, String>;

/// Files of which no two are alike.
pub(super) fn files(paths: &[&str]) -> Files {
    paths.iter().map(|path| (path.to_string(), format!("{path} ").repeat(100))).collect()
}

pub(super) fn model() -> Files {
    let tokenizer = ["tokenizer/vocab.json", "tokenizer/merges.txt"];
    let mut model =
        files(&["unet/config.json", UNET, "vae/config.json", VAE, "scheduler/scheduler_config.json"]);
    model.extend(files(&tokenizer));
    let index = r#"{"unet": ["a", "b"], "vae": ["a", "b"], "scheduler": ["a", "b"], "tokenizer": ["a", "b"],
                    "text_encoder_2": [null, null]}"#;
    model.insert("model_index.json".to_owned(), index.to_owned());
    model
}

pub(super) fn repository() -> Repository {
    Repository::new("owner/name").unwrap()
}

pub(super) fn settings(variables: &[(&str, &str)], home: &Path) -> Settings {
    let variables = BTreeMap::from_iter(variables.iter().copied());
    Settings::from_variables(&|name| variables.get(name).map(OsString::from), home)
}

pub(super) fn write(path: &Path, text: &str) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, text).unwrap();
}

#[track_caller]
pub(super) fn assert_mentions(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "no {part:?} in {text:?}");
    }
}

pub(super) struct Machine {
    pub(super) home: TempDir,
    pub(super) settings: Settings,
    /// All that fetches have told, a line each.
    told: Mutex<String>,
}

impl Machine {
    pub(super) fn new(variables: &[(&str, &str)]) -> Self {
        let home = tempfile::tempdir().unwrap();
        let mut settings = settings(variables, home.path());
        settings.first_pause = Duration::from_millis(1);
        Self { home, settings, told: Mutex::default() }
    }

    /// A path in the repository's part of the cache.
    pub(super) fn cached(&self, path: &str) -> PathBuf {
        self.home.path().join(".cache/huggingface/hub/models--owner--name").join(path)
    }

    pub(super) fn snapshot(&self, commit: &str) -> PathBuf {
        self.cached("snapshots").join(commit)
    }

    /// Leaves these files as another tool would, and points `main` at them.
    pub(super) fn plant(&self, commit: &str, files: &Files) {
        for (path, text) in files {
            write(&self.snapshot(commit).join(path), text);
        }
        write(&self.cached("refs/main"), commit);
    }

    pub(super) fn fetch(&self, repository: &Repository, with_weights: bool) -> Result<PathBuf, String> {
        let tell = |progress: Progress<'_>| {
            let line = match progress {
                Progress::Note(note) => format!("{note}\n"),
                Progress::Bytes { file, done, of } => format!("{file} {done}/{of}\n"),
            };
            self.told.lock().unwrap().push_str(&line);
        };
        repository.fetch_with(&self.settings, with_weights, &tell).map_err(|error| error.to_string())
    }

    pub(super) fn fetch_all(&self) -> Result<PathBuf, String> {
        self.fetch(&repository(), true)
    }

    pub(super) fn told(&self) -> String {
        self.told.lock().unwrap().clone()
    }
}

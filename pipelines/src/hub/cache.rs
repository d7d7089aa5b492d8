//! Where one repository's files are in the cache.
//!
//! ```text
//! models--OWNER--NAME/
//!     blobs/HASH               the contents of a file, shared by all commits that have it
//!     snapshots/COMMIT/PATH    a link to a blob
//!     refs/BRANCH              a commit
//!     trees/COMMIT.json        what the commit has on the Hub, as huggingface_hub notes it
//!     listings/COMMIT.json     the same, as gradzoo notes it: only the names
//! .locks/models--OWNER--NAME/
//! ```

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde::de::IgnoredAny;

use super::names::is_plain_name;

/// One repository's part of the cache.
pub(super) struct Cache {
    pub(super) root: PathBuf,
    #[cfg(feature = "hub")]
    pub(super) locks: PathBuf,
}

impl Cache {
    pub(super) fn new(cache: &Path, repository: &str) -> Self {
        let folder = format!("models--{}", repository.replace('/', "--"));
        Self {
            root: cache.join(&folder),
            #[cfg(feature = "hub")]
            locks: cache.join(".locks").join(&folder),
        }
    }

    pub(super) fn snapshot(&self, commit: &str) -> PathBuf {
        self.root.join("snapshots").join(commit)
    }

    pub(super) fn ref_file(&self, revision: &str) -> PathBuf {
        self.root.join("refs").join(revision)
    }

    pub(super) fn listing_file(&self, commit: &str) -> PathBuf {
        self.root.join("listings").join(format!("{commit}.json"))
    }

    /// The commit that a branch, a tag or a commit stands for, if it has a snapshot.
    pub(super) fn commit_of(&self, revision: &str) -> Option<String> {
        let noted = std::fs::read_to_string(self.ref_file(revision));
        let commit = noted.as_deref().unwrap_or(revision).trim();
        (is_plain_name(commit) && self.snapshot(commit).is_dir()).then(|| commit.to_owned())
    }

    /// The commits that have a snapshot.
    pub(super) fn commits(&self) -> BTreeSet<String> {
        plain_names_in(&self.root.join("snapshots"))
    }

    /// The files that a commit has on the Hub, if either tool has noted them.
    pub(super) fn listing(&self, commit: &str) -> Option<BTreeSet<String>> {
        #[derive(Deserialize)]
        struct Tree {
            files: BTreeMap<String, IgnoredAny>,
        }

        if let Ok(bytes) = std::fs::read(self.listing_file(commit))
            && let Ok(listing) = serde_json::from_slice(&bytes)
        {
            return Some(listing);
        }
        let bytes = std::fs::read(self.root.join("trees").join(format!("{commit}.json"))).ok()?;
        let tree: Tree = serde_json::from_slice(&bytes).ok()?;
        Some(tree.files.into_keys().collect())
    }

    /// The files at the top of a snapshot and in its folders. A link to nothing is no file.
    pub(super) fn files_in(&self, commit: &str) -> BTreeSet<String> {
        let snapshot = self.snapshot(commit);
        let mut paths = BTreeSet::new();
        for name in plain_names_in(&snapshot) {
            for inner in plain_names_in(&snapshot.join(&name)) {
                paths.insert(format!("{name}/{inner}"));
            }
            paths.insert(name);
        }
        paths.retain(|path| snapshot.join(path).is_file());
        paths
    }
}

fn plain_names_in(folder: &Path) -> BTreeSet<String> {
    let Ok(entries) = std::fs::read_dir(folder) else {
        return BTreeSet::new();
    };
    let names = entries.flatten().filter_map(|entry| entry.file_name().into_string().ok());
    names.filter(|name| is_plain_name(name)).collect()
}

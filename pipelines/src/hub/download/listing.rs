//! Which commit a revision stands for on the Hub, and which files it has.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;

use serde::Deserialize;

use super::blob::Blob;
use super::client::{Ask, Client, host_of};
use super::failure::Failure;
use crate::hub::names::{is_repository_name, some_of};

const LARGEST_LISTING: u64 = 64 << 20;

/// One commit of a repository.
pub(super) struct Listing {
    /// Its present name. An old one leads to it by a redirect, across which the token does not go.
    name: String,
    pub(super) commit: String,
    /// Each path, with its blob if the server describes it.
    pub(super) files: BTreeMap<String, Option<Blob>>,
}

#[derive(Deserialize)]
struct ModelInfo {
    id: Option<String>,
    sha: String,
    #[serde(default)]
    siblings: Vec<Sibling>,
}

#[derive(Deserialize)]
struct Sibling {
    rfilename: String,
    size: Option<u64>,
    #[serde(rename = "blobId")]
    blob_id: Option<String>,
    lfs: Option<LargeFile>,
}

#[derive(Deserialize)]
struct LargeFile {
    sha256: Option<String>,
    size: Option<u64>,
}

impl Listing {
    pub(super) fn request(client: &Client<'_>, name: &str, revision: &str) -> Result<Self, Failure> {
        let url = format!("api/models/{name}/revision/{}?blobs=true", revision.replace('/', "%2F"));
        let response = client.send(&url, Ask::Listing)?;
        let host = host_of(response.get_url());
        let mut bytes = Vec::new();
        let read = response.into_reader().take(LARGEST_LISTING).read_to_end(&mut bytes);
        read.map_err(|error| client.broken(&host, &error, Ask::Listing))?;
        let info: ModelInfo = serde_json::from_slice(&bytes)
            .map_err(|error| Failure::lasting(format!("the server's answer is no list of files: {error}")))?;

        let is_another_commit = is_commit(revision) && !info.sha.eq_ignore_ascii_case(revision);
        if !is_commit(&info.sha) || is_another_commit {
            let found = some_of(&[info.sha]);
            return Err(Failure::lasting(format!("the server gives {found} as the commit of `{revision}`")));
        }
        Ok(Self {
            name: info.id.filter(|id| is_repository_name(id)).unwrap_or_else(|| name.to_owned()),
            commit: info.sha,
            files: info.siblings.iter().map(|file| (file.rfilename.clone(), file.blob())).collect(),
        })
    }

    pub(super) fn paths(&self) -> BTreeSet<String> {
        self.files.keys().cloned().collect()
    }

    /// Where a file is, below the endpoint. It names the commit, so a push during the download changes nothing.
    pub(super) fn url_of(&self, path: &str) -> String {
        format!("{}/resolve/{}/{path}", self.name, self.commit)
    }
}

impl Sibling {
    fn blob(&self) -> Option<Blob> {
        match &self.lfs {
            Some(large) => Blob::new(large.sha256.as_ref()?, large.size.or(self.size)?),
            None => Blob::new(self.blob_id.as_ref()?, self.size?),
        }
    }
}

fn is_commit(revision: &str) -> bool {
    revision.len() == 40 && revision.bytes().all(|digit| digit.is_ascii_hexdigit())
}

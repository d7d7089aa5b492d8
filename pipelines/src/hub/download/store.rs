//! Puts one commit's files into the cache, each as a blob and a link to it.

use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, ErrorKind};
use std::path::Path;

use gradzoo_common::files::replace;

use super::blob::Blob;
use super::client::Client;
use super::failure::Failure;
use super::listing::Listing;
use super::lock::Lock;
use super::transfer::Transfer;
use crate::hub::cache::Cache;
use crate::hub::progress::Progress;

/// A snapshot that is being filled.
pub(super) struct Store<'a> {
    client: &'a Client<'a>,
    cache: &'a Cache,
    listing: &'a Listing,
    /// The repository's lock. It is taken at the first missing file, so a whole snapshot needs no right to write.
    lock: Option<Lock>,
}

impl<'a> Store<'a> {
    pub(super) fn new(client: &'a Client<'a>, cache: &'a Cache, listing: &'a Listing) -> Self {
        Self { client, cache, listing, lock: None }
    }

    /// Makes sure that the snapshot has the file at `path`, which must be plain.
    pub(super) fn add(&mut self, path: &str) -> Result<(), Failure> {
        let Some(listed) = self.listing.files.get(path) else {
            return Err(Failure::unusable(format!("no `{path}`")));
        };
        let link = self.cache.snapshot(&self.listing.commit).join(path);
        let listed_size = listed.as_ref().map(|blob| blob.size);
        if is_there(&link, listed_size) {
            return Ok(());
        }
        if self.lock.is_none() {
            self.lock = self.wait_for("gradzoo", path)?;
            if is_there(&link, listed_size) {
                return Ok(());
            }
        }

        let url = self.listing.url_of(path);
        let ask_for_blob = || Blob::from_headers(self.client, &url).map_err(|failure| failure.of_file(path));
        let blob = match listed {
            Some(blob) => blob.clone(),
            None => self.client.retry(ask_for_blob)?,
        };
        // This is the lock that huggingface_hub takes for the same file.
        let blob_lock = self.wait_for(&blob.etag, path)?;
        if is_there(&link, Some(blob.size)) {
            return Ok(());
        }
        let blob_file = self.cache.root.join("blobs").join(&blob.etag);
        if !is_there(&blob_file, Some(blob.size)) {
            self.download(path, &blob, &blob_file, blob_lock.is_some())?;
        }
        let to_root = "../".repeat(path.split('/').count() + 1);
        make_link(&link, Path::new(&format!("{to_root}blobs/{}", blob.etag)), &blob_file)
    }

    fn wait_for(&self, lock: &str, path: &str) -> Result<Option<Lock>, Failure> {
        let note = format!("waiting for `{path}`, since another process is downloading this model");
        Lock::acquire(&self.cache.locks, lock, || (self.client.tell)(Progress::Note(&note)))
    }

    fn download(&self, path: &str, blob: &Blob, blob_file: &Path, is_locked: bool) -> Result<(), Failure> {
        make_folder_of(blob_file)?;
        let mut name = blob.etag.clone();
        if !is_locked {
            // Others may be writing too, so this process needs a file of its own, which no later one resumes.
            name = format!("{name}.{:x}", RandomState::new().hash_one(std::process::id()));
        }
        let partial = blob_file.with_file_name(format!("{name}.incomplete"));
        let outcome = Transfer::open(self.client, path, blob, &partial)?.run(&self.listing.url_of(path));
        if let Err(failure) = outcome {
            if !is_locked || is_there(&partial, Some(0)) {
                // The failure that matters is the download's.
                let _ = fs::remove_file(&partial);
            }
            return Err(failure);
        }
        fs::rename(&partial, blob_file).map_err(|error| Failure::cannot_write(blob_file, error))
    }
}

pub(super) fn make_folder_of(file: &Path) -> Result<(), Failure> {
    let folder = file.parent().unwrap_or(file);
    fs::create_dir_all(folder).map_err(|error| Failure::cannot_write(folder, error))
}

/// Whether it is a file, and has the `size` if that is known.
fn is_there(file: &Path, size: Option<u64>) -> bool {
    fs::metadata(file).is_ok_and(|found| found.is_file() && size.is_none_or(|size| size == found.len()))
}

/// A symbolic link to `relative`, or where the file system has none, a hard link to `blob_file` or a copy of it.
fn make_link(link: &Path, relative: &Path, blob_file: &Path) -> Result<(), Failure> {
    make_folder_of(link)?;
    if let Err(error) = fs::remove_file(link)
        && error.kind() != ErrorKind::NotFound
    {
        return Err(Failure::cannot_write(link, error));
    }
    #[cfg(unix)]
    let symbolic = std::os::unix::fs::symlink(relative, link);
    #[cfg(windows)]
    let symbolic = std::os::windows::fs::symlink_file(std::path::PathBuf::from_iter(relative), link);
    // Without locks, another process may have just made it.
    if symbolic.is_ok() || link.is_file() || fs::hard_link(blob_file, link).is_ok() {
        return Ok(());
    }
    Ok(replace(link, |copy| io::copy(&mut File::open(blob_file)?, copy).map(drop))?)
}

//! The contents of a file as the Hub describes them, and the check that a download has them.

use std::io::{self, Write};

use ring::digest;

use super::client::{Ask, Client};
use super::failure::Failure;
use crate::hub::names::{is_plain_name, some_of};

/// What a file must turn out to be.
#[derive(Clone)]
pub(super) struct Blob {
    /// Its name in the cache: the SHA-256 of a large file, Git's SHA-1 of a small one, or a mirror's own ETag.
    pub(super) etag: String,
    pub(super) size: u64,
}

impl Blob {
    /// None if the `etag` is unfit to be a file's name.
    pub(super) fn new(etag: &str, size: u64) -> Option<Self> {
        is_plain_name(etag).then(|| Self { etag: etag.to_owned(), size })
    }

    /// Asks for the headers of the file at `url`, as huggingface_hub does. A mirror's listing may have only names.
    pub(super) fn from_headers(client: &Client<'_>, url: &str) -> Result<Self, Failure> {
        let response = client.send(url, Ask::Headers)?;
        let etag = response.header("x-linked-etag").or(response.header("etag"));
        let size = response.header("x-linked-size").or(response.header("content-length"));
        let (Some(etag), Some(Ok(size))) = (etag, size.map(str::parse)) else {
            return Err(Failure::lasting("the server does not give its ETag and its size"));
        };
        let etag = etag.trim_start_matches("W/").trim_matches('"');
        Self::new(etag, size)
            .ok_or_else(|| Failure::lasting(format!("its ETag {} is no plain name", some_of(&[etag]))))
    }
}

/// Hashes what is written to it, in the way that a blob's ETag calls for.
pub(super) struct Checksum<'a> {
    expected: &'a str,
    /// None if the ETag is no hash, which leaves only the size to check.
    context: Option<digest::Context>,
}

impl<'a> Checksum<'a> {
    pub(super) fn new(blob: &'a Blob) -> Self {
        let is_hex = blob.etag.bytes().all(|digit| digit.is_ascii_hexdigit());
        let context = match blob.etag.len() {
            64 if is_hex => Some(digest::Context::new(&digest::SHA256)),
            40 if is_hex => {
                let mut context = digest::Context::new(&digest::SHA1_FOR_LEGACY_USE_ONLY);
                context.update(format!("blob {}\0", blob.size).as_bytes());
                Some(context)
            }
            _ => None,
        };
        Self { expected: &blob.etag, context }
    }

    pub(super) fn update(&mut self, bytes: &[u8]) {
        if let Some(context) = &mut self.context {
            context.update(bytes);
        }
    }

    /// The error gives both hashes.
    pub(super) fn verify(self) -> Result<(), String> {
        let Some(context) = self.context else {
            return Ok(());
        };
        let found = String::from_iter(context.finish().as_ref().iter().map(|byte| format!("{byte:02x}")));
        if found.eq_ignore_ascii_case(self.expected) {
            return Ok(());
        }
        Err(format!("its hash is {found}, not {}", self.expected))
    }
}

impl Write for Checksum<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.update(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

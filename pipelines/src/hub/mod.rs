//! Finds a Hugging Face model in the cache of `huggingface_hub`, or downloads the files of it that gradzoo reads.
//!
//! Three things always hold:
//! - A file is in a snapshot only once it is complete and verified.
//! - A branch moves to a snapshot only after the last file has arrived.
//! - A snapshot is returned only if it has every file that is wanted. Otherwise the error says why it does not.
//!
//! Only `download` writes to the cache or uses the network. It needs the cargo feature `hub`.

mod cache;
#[cfg(feature = "hub")]
mod download;
mod error;
mod files;
mod names;
mod progress;
mod repository;
mod settings;
mod snapshot;
#[cfg(test)]
mod tests;

pub use error::HubError;
pub(crate) use progress::Progress;
pub(crate) use repository::Repository;

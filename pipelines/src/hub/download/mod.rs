//! Brings one commit's files from the Hub into the cache.

mod blob;
mod client;
mod connection;
mod failure;
mod listing;
mod lock;
mod run;
mod store;
mod transfer;

pub(super) use run::Download;

//! What a fetch has to say while it runs.

/// One piece of news from a fetch.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Progress<'a> {
    /// A line for the user: a retry, a wait, or the reason for using the cache.
    Note(&'a str),
    /// How much of a file has arrived. `done` equals `of` at its end, and falls if the file starts over.
    #[cfg_attr(not(feature = "hub"), allow(dead_code, reason = "only a download uses all of it"))]
    Bytes { file: &'a str, done: u64, of: u64 },
}

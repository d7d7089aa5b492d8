//! The order of a download: find the commit, fetch its files, and only then move the branch.

use gradzoo_common::files::write_atomically;

use super::client::{Client, fit_to_show};
use super::failure::{Failure, Kind};
use super::listing::Listing;
use super::store::{Store, make_folder_of};
use crate::hub::cache::Cache;
use crate::hub::files::{Selection, Wanted};
use crate::hub::progress::Progress;
use crate::hub::settings::Settings;
use crate::hub::snapshot::Snapshot;

/// What to download, and where to.
pub(in crate::hub) struct Download<'a> {
    pub(in crate::hub) name: &'a str,
    pub(in crate::hub) revision: &'a str,
    pub(in crate::hub) wanted: Wanted<'a>,
    pub(in crate::hub) settings: &'a Settings,
    pub(in crate::hub) cache: &'a Cache,
    pub(in crate::hub) tell: &'a dyn Fn(Progress<'_>),
}

impl Download<'_> {
    /// The snapshot of the revision's present commit, or the reason why there is none.
    pub(in crate::hub) fn run(&self) -> Result<Snapshot, String> {
        self.update().map_err(|failure| fit_to_show(&failure.reason, self.settings))
    }

    fn update(&self) -> Result<Snapshot, Failure> {
        let cached_commit = self.cache.commit_of(self.revision);
        let cached = cached_commit.and_then(|commit| Snapshot::open(self.cache, &commit, self.wanted).ok());
        let can_fall_back = cached.is_some();
        // A commit never changes, so the Hub has nothing to add to what it once listed.
        if let Some(snapshot) = cached
            && snapshot.commit == self.revision
            && self.cache.listing(&snapshot.commit).is_some()
        {
            return Ok(snapshot);
        }

        let client = Client::new(self.settings, self.tell)?;
        let listing = self.list(&client, can_fall_back)?;
        let selection = Selection::new(&listing.paths(), self.wanted).map_err(Failure::unusable)?;
        // A cache that cannot be written may still be whole. If it is not, its first missing file says why.
        let _ = self.note_listing(&listing);

        let folder = self.cache.snapshot(&listing.commit);
        let mut store = Store::new(&client, self.cache, &listing);
        for path in selection.paths() {
            store.add(path)?;
        }
        for weights in &selection.weights {
            for shard in weights.shards(&folder).map_err(Failure::unusable)? {
                store.add(&shard)?;
            }
        }
        if let Err(Failure { reason, .. }) = self.move_ref(&listing.commit) {
            let note = format!("`{}`: this commit will not be found offline, since {reason}", self.name);
            (self.tell)(Progress::Note(&note));
        }
        Ok(Snapshot { commit: listing.commit, folder, selection })
    }

    fn list(&self, client: &Client<'_>, can_fall_back: bool) -> Result<Listing, Failure> {
        client.retry(|| match Listing::request(client, self.name, self.revision) {
            // A machine with no network should not sit through the retries at every start.
            Err(Failure { reason, kind: Kind::NoAnswer }) if can_fall_back => Err(Failure::lasting(reason)),
            outcome => outcome,
        })
    }

    /// Keeps the commit's paths, by which a snapshot is later known to be whole without the network.
    fn note_listing(&self, listing: &Listing) -> Result<(), Failure> {
        let paths = listing.paths();
        if self.cache.listing(&listing.commit).as_ref() == Some(&paths) {
            return Ok(());
        }
        let file = self.cache.listing_file(&listing.commit);
        make_folder_of(&file)?;
        Ok(write_atomically(&file, serde_json::Value::from_iter(paths).to_string().as_bytes())?)
    }

    fn move_ref(&self, commit: &str) -> Result<(), Failure> {
        if let Some(old) = self.cache.commit_of(self.revision) {
            // A commit of which only the configs were fetched must not hide one that has weights.
            let would_hide_weights = !self.wanted.with_weights && self.has_weights(&old);
            if old == commit || would_hide_weights {
                return Ok(());
            }
        }
        let file = self.cache.ref_file(self.revision);
        make_folder_of(&file)?;
        // huggingface_hub would take a newline for a part of the commit.
        Ok(write_atomically(&file, commit.as_bytes())?)
    }

    fn has_weights(&self, commit: &str) -> bool {
        let is_weights = |path: &String| path.ends_with(".safetensors") || path.ends_with(".bin");
        self.cache.files_in(commit).iter().any(is_weights)
    }
}

//! The files of some [`Data`], before any picture is read.

use std::path::{Path, PathBuf};

use super::folder::{Listing, video_at};
use super::order::choose;
use super::{Caption, Data, Property, captions, layout};
use crate::error::refuse;
use crate::media::Video;
use crate::{Event, PipelineError};

#[derive(Default)]
pub(crate) struct Catalogue {
    pub(super) pictures: Vec<PathBuf>,
    /// In the place of pictures, the one sample of Tune-A-Video.
    pub(super) video: Option<Video>,
    /// One for each sample.
    pub(crate) captions: Vec<Caption>,
    /// The samples of one pass. One that counts several times is there as often.
    pub(super) pass: Vec<usize>,
    /// The samples that are only for validation.
    pub(super) held_out: Vec<usize>,
}

/// What the rest of a fine-tune means for its data.
pub(crate) struct Scope<'a> {
    /// Folders whose pictures are not data.
    pub(crate) except: &'a [&'a Path],
    /// The new token, if there is one.
    pub(crate) token: Option<&'a str>,
    /// The share of the pictures that is held out.
    pub(crate) split: f64,
    pub(crate) seed: u64,
}

impl Catalogue {
    pub(crate) fn of(
        data: &Data,
        scope: &Scope<'_>,
        tell: &dyn Fn(Event<'_>),
    ) -> Result<Self, PipelineError> {
        if data.is_clip {
            let video = Some(video_at(&data.path, scope.except, tell)?);
            let Some(prompt) = &data.prompt else {
                return refuse("instance_prompt", "what the clip shows", "nothing");
            };
            let captions = vec![Caption::new(vec![prompt.clone()], "--instance_prompt".as_ref())];
            return Ok(Self { video, captions, pass: vec![0], ..Self::default() });
        }

        let mut listing = Listing::of(&data.path, usize::MAX, scope.except, tell)?;
        let in_a_table = captions::in_tables(&listing);
        for note in layout::keep_subjects(&data.path, &mut listing, &in_a_table) {
            tell(Event::Note(&note));
        }
        let chosen =
            choose((listing.pictures.len(), "pictures"), data.most_samples, scope.split, scope.seed)?;

        let all_captions = captions_of(data, &listing, scope.token, tell)?;
        let mut catalogue = Self::default();
        for (sample, (index, is_held)) in chosen.into_iter().enumerate() {
            let picture = &listing.pictures[index];
            let counted =
                layout::counted_folder(&data.path, picture).filter(|_| !in_a_table.contains(picture));
            if is_held {
                catalogue.held_out.push(sample);
            } else {
                catalogue
                    .pass
                    .extend(std::iter::repeat_n(sample, counted.map_or(1, |(repeats, _)| repeats.max(1))));
            }
            catalogue.pictures.push(picture.clone());
            catalogue.captions.push(all_captions[index].clone());
        }
        catalogue.summarise(&data.path, tell);
        Ok(catalogue)
    }

    /// These `pictures`, all with the one `prompt` that comes from this `option`.
    pub(crate) fn of_pictures(pictures: Vec<PathBuf>, prompt: &str, option: &str) -> Self {
        let captions = vec![Caption::new(vec![prompt.to_owned()], option.as_ref()); pictures.len()];
        Self { pass: (0..pictures.len()).collect(), pictures, captions, ..Self::default() }
    }

    fn summarise(&self, folder: &Path, tell: &dyn Fn(Event<'_>)) {
        let mut summary = format!("pictures in {}: {}", folder.display(), self.pictures.len());
        if self.pass.len() + self.held_out.len() != self.pictures.len() {
            summary += &format!(
                ", which the numbers before their folders' names make {} in a pass",
                self.pass.len()
            );
        }
        if !self.held_out.is_empty() {
            summary += &format!("; held out for validation: {}", self.held_out.len());
        }
        tell(Event::Note(&summary));
        let note = |what: &str, has_it: fn(&Caption) -> bool| {
            let found: Vec<_> = self.captions.iter().filter(|caption| has_it(caption)).collect();
            if let Some(first) = found.first() {
                tell(Event::Note(&format!("{what}: {}, first {}", found.len(), first.source.display())));
            }
        };
        note("captions that are empty", |caption| caption.joined().trim().is_empty());
        note("pictures without a caption, which take their folder's name", |caption| {
            caption.is_of_its_folder
        });
        note("pictures with several captions, of which each use takes one", |caption| {
            caption.choices.len() > 1
        });
    }
}

/// One for each picture of the `listing`: the prompt for all, the built-in prompts for a `token`, or its own.
fn captions_of(
    data: &Data,
    listing: &Listing,
    token: Option<&str>,
    tell: &dyn Fn(Event<'_>),
) -> Result<Vec<Caption>, PipelineError> {
    let has_named_folders =
        listing.pictures.iter().any(|picture| layout::counted_folder(&data.path, picture).is_some());
    let (choices, option) = match (&data.prompt, token, data.property) {
        (Some(prompt), ..) => (vec![prompt.clone()], "--instance_prompt"),
        (None, Some(token), Some(property)) => (property.prompts(token), "--learnable_property"),
        (None, Some(token), None) if !(listing.has_captions() || has_named_folders) => {
            (Property::Object.prompts(token), "--learnable_property")
        }
        (None, None, Some(_)) => {
            return refuse("learnable_property", "--placeholder_token beside it", "none");
        }
        (None, _, None) => return Ok(captions::read(listing, &data.path, &data.caption_column)?),
    };
    if listing.has_captions() {
        tell(Event::Note(&format!(
            "the captions are not used, since there is an option in their place: {option}"
        )));
    }
    Ok(vec![Caption::new(choices, option.as_ref()); listing.pictures.len()])
}

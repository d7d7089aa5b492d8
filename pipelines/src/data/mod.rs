//! What a model is fine-tuned on, and the order in which it is seen.

mod buckets;
mod captions;
mod catalogue;
mod dataset;
mod folder;
mod layout;
mod order;
mod talks;
mod wording;

use std::path::PathBuf;

pub use buckets::Buckets;
pub(crate) use captions::Caption;
pub(crate) use catalogue::{Catalogue, Scope};
pub(crate) use dataset::{Dataset, Sample};
pub(crate) use folder::pictures_in;
pub(crate) use order::{Turn, shuffled};
pub(crate) use talks::{Talk, TalkFiles, Talks};
pub use wording::Property;

use crate::error::{refuse, within};
use crate::{Interpolation, PipelineError, Size};

/// Pictures, one clip, or for Hallo a prepared training set.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Data {
    /// The folder of pictures, the clip, or the folder or the JSON list of the training set.
    pub path: PathBuf,
    /// Whether it is a clip, for Tune-A-Video.
    pub is_clip: bool,
    /// One prompt for all. Without it, each picture needs a caption.
    pub prompt: Option<String>,
    /// The key of the captions in a `metadata.jsonl` or `metadata.csv`. The default is `text`.
    pub caption_column: String,
    /// For a new token, built-in prompts of this kind in the place of captions. Pictures without any get those for an object.
    pub property: Option<Property>,
    /// The share of the samples whose caption is left empty.
    pub caption_dropout: f64,
    /// Whether the parts between a caption's commas are shuffled for each use.
    pub shuffle_caption: bool,
    /// How many of the first parts keep their places.
    pub keep_tokens: usize,
    /// How many passes over the pictures an epoch has.
    pub repeats: usize,
    /// The most pictures that are used. The seed chooses them.
    pub most_samples: Option<usize>,
    /// The default is what the model was made for.
    pub size: Option<Size>,
    /// Other sizes of about its area, of which each picture gets the one that is most like its own shape.
    pub buckets: Option<Buckets>,
    /// How pictures are scaled. The default is Lanczos.
    pub interpolation: Interpolation,
    /// Whether pictures are cut around their centre and not at random, and a clip is cut so and not stretched.
    pub center_crop: bool,
    /// Whether half of the pictures are mirrored.
    pub random_flip: bool,
    /// Whether each picture goes through the VAE only once, cut around its centre. A clip always does.
    pub cache_latents: bool,
    /// How many frames of a clip are used. The default is all, up to 24, and for Hallo 14 at a time.
    pub frames: Option<usize>,
    /// The first of them, from 0.
    pub first_frame: usize,
    /// The distance between them.
    pub frame_step: usize,
    /// For Hallo, the frames before a clip that it sees. The default is 2.
    pub motion_frames: usize,
    /// For Hallo, how often a condition is dropped.
    pub drops: Drops,
    /// Whether a clip is cut whatever `center_crop` says, as it was in the runs of `run.json` 1 and 2.
    pub(crate) is_never_stretched: bool,
}

/// The shares of Hallo's micro-batches that go without a condition. Each is drawn by itself, and is 0.05 by default.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Drops {
    /// Without the reference image.
    pub image: f64,
    /// Without the sound.
    pub audio: f64,
    /// With grey motion frames.
    pub motion: f64,
}

impl Default for Drops {
    fn default() -> Self {
        Self { image: 0.05, audio: 0.05, motion: 0.05 }
    }
}

impl Data {
    /// The pictures in a folder and below it.
    pub fn pictures(folder: impl Into<PathBuf>) -> Self {
        Self {
            path: folder.into(),
            is_clip: false,
            prompt: None,
            caption_column: "text".to_owned(),
            property: None,
            caption_dropout: 0.0,
            shuffle_caption: false,
            keep_tokens: 0,
            repeats: 1,
            most_samples: None,
            size: None,
            buckets: None,
            interpolation: Interpolation::default(),
            center_crop: false,
            random_flip: false,
            cache_latents: false,
            frames: None,
            first_frame: 0,
            frame_step: 1,
            motion_frames: 2,
            drops: Drops::default(),
            is_never_stretched: false,
        }
    }

    /// A video, a GIF or a folder of frames.
    pub fn clip(path: impl Into<PathBuf>, prompt: impl Into<String>) -> Self {
        Self { is_clip: true, prompt: Some(prompt.into()), ..Self::pictures(path) }
    }

    /// A training set that Hallo has prepared: its folder, or its JSON list. It is scaled bilinearly, as there.
    pub fn talking_clips(path: impl Into<PathBuf>) -> Self {
        Self { interpolation: Interpolation::Bilinear, ..Self::pictures(path) }
    }

    pub(crate) fn is_stretched(&self) -> bool {
        self.is_clip && !self.center_crop && !self.is_never_stretched
    }

    pub(crate) fn validate(&self) -> Result<(), PipelineError> {
        within("sample_frame_rate", self.frame_step, 1..=1_000_000)?;
        within("n_sample_frames", self.frames.unwrap_or(2), 2..=256)?;
        within("proportion_empty_prompts", self.caption_dropout, 0.0..=1.0)?;
        within("sample_start_idx", self.first_frame, 0..=1_000_000_000)?;
        within("n_motion_frames", self.motion_frames, 0..=256)?;
        within("uncond_img_ratio", self.drops.image, 0.0..=0.99)?;
        within("uncond_audio_ratio", self.drops.audio, 0.0..=0.99)?;
        within("start_ratio", self.drops.motion, 0.0..=1.0)?;
        within("repeats", self.repeats, 1..=1_000_000)?;
        within("max_train_samples", self.most_samples.unwrap_or(1), 1..=usize::MAX)?;
        if self.is_clip && self.buckets.is_some() {
            return refuse("use_aspect_ratio_buckets", "pictures", "a clip, whose size --resolution gives");
        }
        Ok(())
    }
}

//! One video of a training set, with its face and its sound.

use std::path::Path;

use burn::tensor::Tensor;
use gradzoo_models::HalloConfig;
use gradzoo_ops::files::FileError;
use xxhash_rust::xxh3::Xxh3;

use super::TalkFiles;
use super::features::{Features, Listener};
use crate::data::folder::video_at;
use crate::digest::hash_of;
use crate::fitting::Fitted;
use crate::hallo::{FaceInputs, Masks, read_embedding};
use crate::latents::Codec;
use crate::media::{Span, Video};
use crate::{Event, HalloPipeline, Interpolation, PipelineError, Size, picture};

/// The most by which the frames of a video and of its sound may differ, as in the original.
const MOST_APART: usize = 3;

/// How every clip of a run is read.
pub(super) struct Reader {
    pub(super) config: HalloConfig,
    pub(super) codec: Codec,
    pub(super) size: Size,
    pub(super) interpolation: Interpolation,
}

pub(super) struct Clip {
    files: TalkFiles,
    video: Video,
    pub(super) features: Features,
    /// The frames that have both a picture and a sound.
    pub(super) length: usize,
    pub(super) digest: u128,
}

impl Reader {
    /// Reads all of a clip. The inner error is why it is left out, as the original's preparation would leave it out.
    pub(super) fn check(
        &self,
        files: TalkFiles,
        least_frames: usize,
        listener: &mut Listener<'_>,
        tell: &dyn Fn(Event<'_>),
    ) -> Result<Result<Clip, FileError>, PipelineError> {
        let left_out =
            |path: &Path, expected: &str, found: &str| Ok(Err(FileError::malformed(path, expected, found)));
        if self.face(&files)?.is_none() {
            return left_out(&files.embedding, "a face's embedding", "None");
        }
        let video = video_at(&files.video, &[], tell)?.at_rate(HalloPipeline::FRAME_RATE as usize);
        let frames = video.length()?;
        let sound = files.features.as_ref().or(files.sound.as_ref()).unwrap_or(&files.video);
        let features = match &files.features {
            Some(path) => Features::open(path, &self.config)?,
            None if files.sound.is_none() && !video.may_have_sound() => {
                return left_out(sound, "its sound in `audios`, or its features in `audio_emb`", "neither");
            }
            None => match listener.features_of(sound) {
                Err(PipelineError::File(FileError::Malformed { path, expected, found, .. }))
                    if path == files.video =>
                {
                    return left_out(&path, &expected, &found);
                }
                computed => computed?,
            },
        };
        if frames.abs_diff(features.steps) > MOST_APART {
            let expected = format!("a sound as long as the {frames} frames of {}", files.video.display());
            return left_out(sound, &expected, &format!("one of {} frames", features.steps));
        }
        let length = frames.min(features.steps);
        if length < least_frames {
            return left_out(&files.video, &format!("at least {least_frames} frames"), &length.to_string());
        }

        let mut hash = Xxh3::new();
        let TalkFiles { region, background_mask, face_mask, lip_mask, embedding, .. } = &files;
        for path in video.files().iter().chain([region, background_mask, face_mask, lip_mask, embedding]) {
            hash.update(&hash_of(path)?.to_le_bytes());
        }
        hash.update(&features.digest.to_le_bytes());
        Ok(Ok(Clip { files, video, features, length, digest: hash.digest128() }))
    }

    /// There are none if no face was found.
    fn face(&self, files: &TalkFiles) -> Result<Option<FaceInputs>, FileError> {
        let Some(embedding) = read_embedding(&files.embedding)? else { return Ok(None) };
        let mask = |path: &Path| picture::open(path).map(|picture| picture.into_luma8());
        let parts = [mask(&files.background_mask)?, mask(&files.face_mask)?, mask(&files.lip_mask)?];
        let masks = Masks { region: mask(&files.region)?, parts };
        FaceInputs::new(&self.config, (&files.embedding, embedding), &masks, self.size, &self.codec.device)
            .map(Some)
    }

    pub(super) fn face_of(&self, clip: &Clip) -> Result<FaceInputs, FileError> {
        self.face(&clip.files)?.ok_or_else(|| changed(&clip.files.embedding))
    }

    /// Each is `[1, 3, h, w]`.
    pub(super) fn frames_of(&self, clip: &Clip, span: Span) -> Result<Vec<Tensor<4>>, FileError> {
        let mut frames = Vec::new();
        clip.video.read(span, &mut |frame| {
            frames
                .push(Fitted::stretched(frame, self.size, self.interpolation).to_tensor(&self.codec.device));
        })?;
        if frames.len() == span.count { Ok(frames) } else { Err(changed(&clip.files.video)) }
    }
}

fn changed(path: &Path) -> FileError {
    FileError::malformed(path, "what it held when the run began", "something else")
}

//! From a sound to one step of features for each frame.

use burn::tensor::Tensor;
use gradzoo_models::{Wav2Vec2, Wav2Vec2Config};
use gradzoo_ops::devices;
use gradzoo_ops::files::FileError;

use super::HalloPipeline;
use crate::error::refuse;
use crate::{PipelineError, Sound};

const SAMPLES_A_FRAME: usize = Wav2Vec2Config::SAMPLE_RATE / HalloPipeline::FRAME_RATE as usize;

impl Sound {
    /// The frames of a video that is as long, rounded up.
    pub(crate) fn frames(&self) -> usize {
        self.samples().len().div_ceil(SAMPLES_A_FRAME)
    }
}

impl HalloPipeline {
    pub(crate) fn wav2vec(&self) -> Result<&Wav2Vec2, PipelineError> {
        let Some(wav2vec) = &self.wav2vec else {
            let expected =
                "its folder, or a name such as facebook/wav2vec2-base-960h, to turn a sound into features";
            return refuse("wav2vec", expected, "none, and the model's folder has none");
        };
        Ok(wav2vec)
    }

    /// `[steps, layers, D]`. The sound is padded with silence until its frames fill whole clips of `clip_frames`.
    pub(crate) fn features(&self, sound: &Sound, clip_frames: usize) -> Result<Tensor<3>, PipelineError> {
        let (wav2vec, samples) = (self.wav2vec()?, sound.samples());
        let steps = sound.frames().next_multiple_of(clip_frames);
        let for_clips = (steps - sound.frames()) * SAMPLES_A_FRAME;
        let padding = for_clips.max(wav2vec.config().shortest_sound().saturating_sub(samples.len()));
        let needed = 4.0 * wav2vec.config().activations(samples.len().saturating_add(padding));
        let free = devices::memory(&self.device);
        if needed > free {
            let expected =
                format!("a sound whose features can be computed in {:.1} GB of free memory", free / 1e9);
            let found = format!("{} frames, which need about {:.1} GB", sound.frames(), needed / 1e9);
            return Err(FileError::malformed(sound.path(), expected, found).into());
        }
        Ok(wav2vec.forward_resampled(wav2vec.preprocess(samples, padding), steps)?.squeeze_dim(0))
    }
}

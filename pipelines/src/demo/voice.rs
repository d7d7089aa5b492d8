//! Sounds like speech for the portrait's demo, and a tiny wav2vec2 that has learnt how loud they are.

use std::f32::consts::TAU;
use std::path::Path;

use burn::tensor::{Device, Tensor, TensorData};
use gradzoo_models::{Wav2Vec2, Wav2Vec2Config};
use gradzoo_ops::files::{FileError, write_atomically};
use gradzoo_ops::{AnyTensor, Rng};
use gradzoo_training::{LossError, Objective};
use serde_json::{Value, json};

use super::tools::{Tell, trained};
use crate::data::shuffled;
use crate::{Event, HalloPipeline, PipelineError};

const RATE: usize = Wav2Vec2Config::SAMPLE_RATE;
const SAMPLES_A_FRAME: usize = RATE / HalloPipeline::FRAME_RATE as usize;

/// A hum whose loudness changes with each syllable.
pub(super) struct Utterance {
    /// In each frame, from 0 to 1.
    pub(super) loudness: Vec<f32>,
    samples: Vec<f32>,
}

impl Utterance {
    /// Its pitch and its rhythm come from `rng`. Each level comes about as often, since wav2vec2 normalises a sound.
    pub(super) fn new(frames: usize, rng: &mut Rng) -> Self {
        let mut loudness = Vec::new();
        while loudness.len() < frames {
            for level in shuffled(vec![0.0, 0.25, 0.5, 0.75, 1.0], Rng::new(rng.next_u64())) {
                loudness.extend(std::iter::repeat_n(level, 1 + rng.below(2)));
            }
        }
        loudness.truncate(frames);
        let pitch = 140.0 + rng.below(120) as f32;
        let sample = |index: usize| {
            let phase = TAU * (pitch * index as f32 / RATE as f32).fract();
            loudness[index / SAMPLES_A_FRAME]
                * (0.5 * phase.sin() + 0.2 * (2.0 * phase).sin() + 0.1 * (3.0 * phase).sin())
        };
        Self { samples: (0..frames * SAMPLES_A_FRAME).map(sample).collect(), loudness }
    }

    /// As a WAV of one channel and 16 bits.
    pub(super) fn save(&self, path: &Path) -> Result<(), FileError> {
        let data =
            Vec::from_iter(self.samples.iter().flat_map(|sample| ((32_767.0 * sample) as i16).to_le_bytes()));
        let chunk = |name: &[u8], body: &[u8]| [name, &(body.len() as u32).to_le_bytes(), body].concat();
        let format = [0x1_0001, RATE as u32, 2 * RATE as u32, 0x10_0002].map(u32::to_le_bytes).concat();
        let body = [b"WAVE".to_vec(), chunk(b"fmt ", &format), chunk(b"data", &data)].concat();
        write_atomically(path, &chunk(b"RIFF", &body))
    }
}

/// It has the base model's 50 steps a second.
pub(super) fn wav2vec_config() -> Value {
    json!({
        "model_type": "wav2vec2", "conv_dim": [8, 8, 8], "conv_kernel": [16, 8, 5], "conv_stride": [8, 8, 5],
        "hidden_size": 8, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1,
        "num_conv_pos_embeddings": 2, "num_conv_pos_embedding_groups": 1,
    })
}

/// Stands in for its training on speech.
pub(super) fn trained_wav2vec(
    model: &Wav2Vec2,
    steps: u64,
    device: &Device,
    tell: Tell<'_>,
) -> Result<Wav2Vec2, PipelineError> {
    tell(Event::Note("training a wav2vec2 to hear how loud a sound is"));
    let (device, mut rng) = (device.clone().autodiff(), Rng::new(0).fork("wav2vec2"));
    trained(model, &Loudness, || Utterance::new(48, &mut rng), steps, &device, tell)
}

/// The first channel of the features must be the loudness, from -1 to 1.
struct Loudness;

impl Objective<Wav2Vec2> for Loudness {
    type Batch = Utterance;

    fn loss(&self, model: &Wav2Vec2, utterance: &Utterance, _: &mut Rng) -> Result<Tensor<1>, LossError> {
        let frames = utterance.loudness.len();
        let features = model.forward_resampled(model.preprocess(&utterance.samples, 0), frames)?;
        let loudness =
            AnyTensor::from_data(TensorData::new(utterance.loudness.clone(), [frames]), &features.device());
        Ok((features.narrow(3, 0, 1).reshape([frames]) - (loudness.flatten() * 2.0 - 1.0)).square().mean())
    }

    fn draws_from_burn(&self) -> bool {
        false
    }
}

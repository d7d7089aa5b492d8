//! A tiny Hallo whose drawn mouth opens with the loudness of a sound.

use std::fmt;
use std::path::Path;

use burn::tensor::Device;
use gradzoo_ops::Rng;
use gradzoo_ops::files::{FileError, write_json};
use image::{GrayImage, RgbImage};
use serde_json::{Value, json};

use super::tools::{
    PAPER, Tell, check_is_empty, distance, finish, make_folder, painted, save_frames, sheet, trained_vae,
    vae_config, write_configs,
};
use super::voice::{Utterance, trained_wav2vec, wav2vec_config};
use crate::error::within;
use crate::hallo::Masks;
use crate::{
    Animation, Data, Decay, Event, Face, FineTune, Frames, HalloPipeline, ModelSource, PipelineError,
    Portrait, Rectangle, Size, Sound, VideoWriter,
};

const SIDE: usize = 32;
const SKIN: [u8; 3] = [235, 180, 110];
const DARK: [u8; 3] = [90, 20, 30];
/// Left, top, right and bottom.
const FACE: [f64; 4] = [3.0, 2.0, 29.0, 30.0];
const LIPS: [f64; 4] = [9.0, 16.0, 23.0, 28.0];
const VIDEOS: usize = 32;
const VIDEO_FRAMES: usize = 48;
const CLIP_FRAMES: usize = 4;
/// The frames of the sound that it has not heard, and how many of them the sheet shows.
const NEW_FRAMES: usize = 48;
const SHOWN_FRAMES: usize = 12;
const LEAST_CORRELATION: f64 = 0.8;

/// Trains a tiny Hallo from nothing on videos of a drawn face, and animates that face with a new sound.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PortraitDemo {
    /// The steps of the fine-tune. The VAE and wav2vec2 get as many.
    pub steps: u64,
}

/// How well the mouth follows the sound. It displays as two lines.
#[derive(Clone, Debug)]
pub struct PortraitScore {
    /// Of the mouth's area and the loudness, over all frames.
    correlation: f64,
    /// Of 255, the mean distance of a frame from the face as it is drawn for its loudness.
    from_drawn: f64,
    /// The same of the best face that stands still.
    of_a_still: f64,
}

impl Default for PortraitDemo {
    fn default() -> Self {
        Self { steps: 800 }
    }
}

impl PortraitDemo {
    /// Fills `folder` with the training `set/`, the models, `portrait.png`, `face.json`, the new `speech.wav`, `talking.gif`
    /// and `talking.png`, in which the rows are that sound's loudness and the frames that were made for it.
    pub fn run(
        &self,
        folder: &Path,
        device: &Device,
        tell: &(dyn Fn(Event<'_>) + Sync),
    ) -> Result<PortraitScore, PipelineError> {
        within("max_train_steps", self.steps, 1..=1_000_000)?;
        check_is_empty(folder)?;
        let ([set, base, tuned], mut rng) =
            (["set", "base", "tuned"].map(|name| folder.join(name)), Rng::new(0));
        for number in 0..VIDEOS {
            add_video(&set, &number.to_string(), &Utterance::new(VIDEO_FRAMES, &mut rng))?;
        }
        self.make_base(&base, device, tell)?;

        tell(Event::Note("training Hallo's denoiser on the videos"));
        let mut tune = FineTune::new(ModelSource::new(base), Data::talking_clips(set), &tuned);
        (tune.selection.full, tune.data.frames, tune.batch_size) = (true, Some(CLIP_FRAMES), 2);
        (tune.steps, tune.warm_up) = (Some(self.steps), self.steps / 20);
        (tune.learning_rate, tune.decay) = (Some(4e-3), Decay::Cosine);
        finish(tune, device, tell)?;

        let utterance = Utterance::new(NEW_FRAMES, &mut rng);
        let frames = animate(folder, &HalloPipeline::load(&ModelSource::new(tuned), device)?, &utterance)?;
        let bar = |&loudness: &f32| {
            painted(SIDE, |x, y| if x.abs() < 0.4 && 1.0 - y < 0.1 + 1.7 * loudness { DARK } else { PAPER })
        };
        let rows =
            [utterance.loudness[..SHOWN_FRAMES].iter().map(bar).collect(), frames[..SHOWN_FRAMES].to_vec()];
        sheet(&rows).save(&folder.join("talking.png"))?;
        Ok(PortraitScore::of(&utterance.loudness, &frames))
    }

    /// Writes a Hallo with random weights, but for its VAE and its wav2vec2.
    fn make_base(&self, base: &Path, device: &Device, tell: Tell<'_>) -> Result<(), PipelineError> {
        write_configs(base, &configs())?;
        let mut pipeline =
            HalloPipeline::load(&ModelSource { random_weights: true, ..ModelSource::new(base) }, device)?;
        let (faces, steps) = ([0.0, 0.25, 0.5, 0.75, 1.0].map(face), self.steps);
        pipeline.codec.vae = trained_vae(&pipeline.codec.vae, &faces, steps, device, tell)?;
        pipeline.wav2vec = Some(trained_wav2vec(pipeline.wav2vec()?, steps, device, tell)?);
        Ok(pipeline.save(base)?)
    }
}

fn configs() -> Value {
    let unet = |kind: &str| {
        json!({
            "_class_name": format!("UNet{kind}ConditionModel"), "sample_size": SIDE / 4, "block_out_channels": [24, 24],
            "down_block_types": [format!("CrossAttnDownBlock{kind}"), format!("DownBlock{kind}")],
            "up_block_types": [format!("UpBlock{kind}"), format!("CrossAttnUpBlock{kind}")],
            "layers_per_block": 1, "norm_num_groups": 4, "attention_head_dim": 1, "cross_attention_dim": 8,
        })
    };
    let mut denoiser = json!({
        "use_inflated_groupnorm": true, "use_audio_module": true, "audio_attention_dim": 16,
        "stack_enable_blocks_name": ["up", "down", "mid"], "stack_enable_blocks_depth": [0, 1],
        "use_motion_module": true, "motion_module_mid_block": true, "motion_module_resolutions": [1, 2],
        "motion_module_kwargs": {
            "attention_block_types": ["Temporal_Self"], "num_attention_heads": 1, "num_transformer_block": 1,
            "temporal_position_encoding": true, "temporal_position_encoding_max_len": 8, "norm_num_groups": 4,
        },
    });
    for (key, value) in unet("3D").as_object().into_iter().flatten() {
        denoiser[key] = value.clone();
    }
    json!({
        "reference_unet/config.json": unet("2D"),
        "denoising_unet/config.json": denoiser,
        "face_locator/config.json": {"block_out_channels": [2, 2, 2], "conditioning_embedding_channels": 24},
        "imageproj/config.json": {"clip_embeddings_dim": 4, "clip_extra_context_tokens": 2, "cross_attention_dim": 8},
        "audioproj/config.json": {
            "seq_len": 5, "blocks": 1, "channels": 8, "intermediate_dim": 32, "output_dim": 16, "context_tokens": 2,
        },
        // Hallo samples with linear betas. A model this small does not make up for having trained on others.
        "scheduler/scheduler_config.json": {
            "beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "linear", "prediction_type": "v_prediction",
            "rescale_betas_zero_snr": true,
        },
        "vae/config.json": vae_config(),
        "wav2vec2/config.json": wav2vec_config(),
    })
}

/// With its mouth from shut, at 0, to wide open, at 1.
fn face(opening: f32) -> RgbImage {
    painted(SIDE, |x, y| {
        let is_eye = (x.abs() - 0.33).hypot(y + 0.3) < 0.13;
        let is_mouth = (x / 0.42).hypot((y - 0.375) / (0.05 + 0.3 * opening)) < 1.0;
        if is_eye || is_mouth {
            DARK
        } else if (x / 0.82).hypot(y / 0.9) < 1.0 {
            SKIN
        } else {
            PAPER
        }
    })
}

fn face_file() -> Value {
    json!({"embedding": [1.0, -0.5, 0.25, 0.75], "face": FACE, "lips": LIPS})
}

/// In the layout of the original's training sets, but without the sound's features, which `train` then computes.
fn add_video(set: &Path, name: &str, utterance: &Utterance) -> Result<(), FileError> {
    save_frames(
        &set.join("videos").join(name),
        &Vec::from_iter(utterance.loudness.iter().copied().map(face)),
    )?;
    make_folder(&set.join("audios"))?;
    utterance.save(&set.join(format!("audios/{name}.wav")))?;
    write_json(&set.join(format!("face_emb/{name}.json")), &face_file())?;

    let [face, lips] =
        [FACE, LIPS].map(|[left, top, right, bottom]| (Rectangle::new(left, top, right, bottom), 1.0));
    let Masks { region, parts: [background, face, lips] } =
        Masks::around(Size::square(SIDE), face, lips).expect("the drawn face is large enough");
    let save = |(folder, mask): (&str, GrayImage)| {
        make_folder(&set.join(folder))?;
        Frames::of(image::DynamicImage::from(mask).into_rgb8())
            .save(&set.join(format!("{folder}/{name}.png")))
    };
    let masks = [
        ("face_mask", region),
        ("sep_pose_mask", background),
        ("sep_face_mask", face),
        ("sep_lip_mask", lips),
    ];
    masks.into_iter().try_for_each(save)
}

/// Goes through the files that `sample` would take, and leaves them in the `folder`.
fn animate(
    folder: &Path,
    pipeline: &HalloPipeline,
    utterance: &Utterance,
) -> Result<Vec<RgbImage>, PipelineError> {
    let [picture, face_json, speech] =
        ["portrait.png", "face.json", "speech.wav"].map(|name| folder.join(name));
    Frames::of(face(0.0)).save(&picture)?;
    write_json(&face_json, &face_file())?;
    utterance.save(&speech)?;
    let mut animation =
        Animation::new(Portrait::open(&picture, &Face::from_file(face_json))?, Sound::open(&speech)?);
    (animation.clip_frames, animation.steps, animation.guidance) = (Some(CLIP_FRAMES), 10, 1.0);

    let (mut video, mut frames) =
        (VideoWriter::create(&folder.join("talking.gif"), HalloPipeline::FRAME_RATE, None)?, Vec::new());
    pipeline.animate(
        &animation,
        |_, _| {},
        |clip| {
            frames.extend(clip.rounded());
            video.add(&clip)
        },
    )?;
    video.finish()?;
    Ok(frames)
}

/// The dark pixels in the rectangle of the lips.
fn mouth_area(frame: &RgbImage) -> f64 {
    let [left, top, right, bottom] = LIPS.map(|edge| edge as u32);
    let pixels = (top..bottom).flat_map(|y| (left..right).map(move |x| frame[(x, y)]));
    pixels.filter(|pixel| pixel[1] < DARK[1].midpoint(SKIN[1])).count() as f64
}

fn centred(values: impl Iterator<Item = f64>) -> Vec<f64> {
    let values = Vec::from_iter(values);
    let mean = values.iter().sum::<f64>() / values.len() as f64;
    values.iter().map(|value| value - mean).collect()
}

impl PortraitScore {
    fn of(loudness: &[f32], frames: &[RgbImage]) -> Self {
        let drawn = Vec::from_iter(loudness.iter().copied().map(face));
        let from_drawn = |frames: &mut dyn Iterator<Item = &RgbImage>| {
            drawn.iter().zip(frames).map(|(drawn, frame)| distance(drawn, frame)).sum::<f64>()
                / drawn.len() as f64
        };
        let of_a_still =
            drawn.iter().map(|still| from_drawn(&mut std::iter::repeat(still))).fold(f64::INFINITY, f64::min);
        let (made, loudness) =
            (centred(frames.iter().map(mouth_area)), centred(loudness.iter().map(|&level| level.into())));
        let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
        let lengths = (dot(&made, &made) * dot(&loudness, &loudness)).sqrt().max(f64::MIN_POSITIVE);
        Self {
            correlation: dot(&made, &loudness) / lengths,
            from_drawn: from_drawn(&mut frames.iter()),
            of_a_still,
        }
    }

    /// Whether the mouth's area has a correlation of 0.8 with the loudness, and the frames are nearer to the drawn ones than any still face is.
    pub fn passed(&self) -> bool {
        self.correlation >= LEAST_CORRELATION && self.from_drawn < self.of_a_still
    }
}

impl fmt::Display for PortraitScore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { correlation, from_drawn, of_a_still } = self;
        writeln!(
            f,
            "the mouth's area has a correlation of {correlation:.2} with the loudness of a new sound"
        )?;
        writeln!(
            f,
            "the frames are {from_drawn:.1} of 255 from the drawn ones, and the best still face {of_a_still:.1}"
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_mouth_that_follows_the_sound_passes() {
        let [loudness, other] = [0, 1].map(|seed| Utterance::new(NEW_FRAMES, &mut Rng::new(seed)).loudness);
        let passes = |(levels, factor): (&[f32], f32)| {
            PortraitScore::of(&loudness, &Vec::from_iter(levels.iter().map(|level| face(factor * level))))
                .passed()
        };
        assert!(passes((&loudness, 1.0)));
        assert_eq!(
            [(&other[..], 1.0), (&loudness, 0.0), (&loudness, 0.3), (&loudness, 3.0)].map(passes),
            [false; 4]
        );
    }
}

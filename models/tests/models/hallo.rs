//! Hallo's inputs and its loss.

use burn::prelude::*;
use gradzoo_models::{AudioProjection, Hallo, HalloConditions, ModelFolder};
use gradzoo_ops::Rng;
use gradzoo_ops::files::TensorFile;
use rstest::rstest;

use crate::{distance, fixture, normal};

fn model() -> Hallo {
    Hallo::load(&ModelFolder::open(&fixture("hallo")).unwrap(), &crate::device()).unwrap()
}

/// Inputs for the case's model, on a latent of 9×12.
#[derive(Clone)]
struct Inputs {
    latents: Tensor<5>,
    timesteps: Vec<f32>,
    references: Tensor<4>,
    face_emb: Tensor<2>,
    face_region: Tensor<4>,
    audio_emb: Tensor<5>,
    masks: Vec<[Tensor<2>; 3]>,
}

impl Inputs {
    fn new(clips: usize, frames: usize, motion_frames: usize) -> Self {
        Self {
            latents: normal([clips, 4, frames, 9, 12], 1),
            timesteps: (0..clips).map(|clip| 50.0 + 300.0 * clip as f32).collect(),
            references: normal([clips * (1 + motion_frames), 4, 9, 12], 2),
            face_emb: normal([clips, 9], 3),
            face_region: normal([clips, 3, 72, 96], 4),
            audio_emb: normal([clips, frames, 5, 3, 4], 5),
            masks: Vec::from(
                [108, 30, 9, 4].map(|pixels| [6, 7, 8].map(|seed| normal([clips * frames, pixels], seed))),
            ),
        }
    }

    fn clip(&self, index: usize) -> Self {
        fn part<const D: usize>(x: &Tensor<D>, index: usize, clips: usize) -> Tensor<D> {
            x.clone().chunk(clips, 0).swap_remove(index)
        }
        let clips = self.timesteps.len();
        Self {
            latents: part(&self.latents, index, clips),
            timesteps: vec![self.timesteps[index]],
            references: part(&self.references, index, clips),
            face_emb: part(&self.face_emb, index, clips),
            face_region: part(&self.face_region, index, clips),
            audio_emb: part(&self.audio_emb, index, clips),
            masks: self
                .masks
                .iter()
                .map(|masks| masks.each_ref().map(|mask| part(mask, index, clips)))
                .collect(),
        }
    }

    fn conditions(&self) -> HalloConditions {
        let Self { references, face_emb, face_region, audio_emb, masks, .. } = self.clone();
        HalloConditions::new(references, face_emb, face_region, audio_emb, masks)
    }

    fn run(&self, model: &Hallo, change: fn(HalloConditions) -> HalloConditions) -> Tensor<5> {
        model.forward(self.latents.clone(), &self.timesteps, &change(self.conditions())).unwrap()
    }
}

#[rstest]
#[case(3, 2, 1)]
#[case(2, 1, 3)]
#[case(2, 5, 0)]
fn a_clip_is_what_the_original_gives_for_it_alone(
    #[case] clips: usize,
    #[case] frames: usize,
    #[case] motion: usize,
) {
    let (model, inputs) = (model(), Inputs::new(clips, frames, motion));
    let alone = (0..clips).map(|index| inputs.clip(index).run(&model, HalloConditions::with_original_tiling));
    let alone = Tensor::cat(alone.collect(), 0);
    assert!(distance(&inputs.run(&model, |plain| plain), &alone) < 1e-5);
    assert!(distance(&inputs.run(&model, HalloConditions::with_original_tiling), &alone) > 0.01);
}

#[test]
fn each_clip_has_its_own_weight_in_the_loss() {
    let (model, inputs, timesteps) = (model(), Inputs::new(3, 2, 2), [20, 150, 999]);
    let file = TensorFile::open(&fixture("schedulers.safetensors")).unwrap();
    let signal = file.floats("ddpm_zero_snr.alphas_cumprod", &crate::device()).unwrap().to_data();
    let signal: Vec<f64> = signal.iter().collect();
    let mut rng = Rng::new(9);
    let noise = rng.normal(&inputs.latents.dims(), 1.0, &crate::device()).into_ranked::<5>()
        + rng.normal(&[3, 4, 1, 1, 1], 1.0, &crate::device()).into_ranked::<5>() * 0.05;

    let term = |(index, timestep): (usize, usize)| {
        let (clip, noise, left) = (inputs.clip(index), noise.clone().narrow(0, index, 1), signal[timestep]);
        let noisy = clip.latents.clone() * left.sqrt() + noise.clone() * (1.0 - left).sqrt();
        let velocity = noise * left.sqrt() - clip.latents.clone() * (1.0 - left).sqrt();
        let prediction = model.forward(noisy, &[timestep as f32], &clip.conditions()).unwrap();
        let ratio = left / (1.0 - left) + 1.0;
        (prediction - velocity).square().mean() * (ratio.min(5.0) / ratio)
    };
    let expected = Tensor::cat(timesteps.into_iter().enumerate().map(term).collect(), 0).mean();
    let loss =
        model.loss_at(inputs.latents.clone(), &timesteps, &inputs.conditions(), &mut Rng::new(9)).unwrap();
    assert!(distance(&loss, &expected) < 1e-5);
}

#[test]
fn the_image_and_the_audio_are_dropped_apart_once_in_twenty() {
    let (conditions, mut rng) = (Inputs::new(1, 1, 0).conditions(), Rng::new(0));
    let mut counts = [[0; 2]; 2];
    for _ in 0..20_000 {
        let dropped = conditions.clone().with_random_drops(&mut rng);
        counts[usize::from(dropped.has_image())][usize::from(dropped.has_audio())] += 1;
    }
    let [[both, image], [audio, _]] = counts;
    assert!(
        (25..80).contains(&both) && (850..1050).contains(&image) && (850..1050).contains(&audio),
        "{counts:?}"
    );
    assert!(!conditions.without_audio().with_random_drops(&mut rng).has_audio());
}

#[rstest]
#[case("noisy_latents", |inputs: &mut Inputs| inputs.latents = normal([2, 3, 4, 9, 12], 0))]
#[case("noisy_latents", |inputs: &mut Inputs| *inputs = Inputs::new(1, 11, 2))]
#[case("audio_emb", |inputs: &mut Inputs| inputs.latents = normal([2, 4, 4, 9, 12], 0))]
#[case("audio_emb", |inputs: &mut Inputs| inputs.audio_emb = normal([2, 3, 5, 4, 3], 0))]
#[case("audio_emb", |inputs: &mut Inputs| inputs.audio_emb = normal([3, 2, 5, 3, 4], 0))]
#[case("timesteps", |inputs: &mut Inputs| inputs.timesteps.clear())]
#[case("ref_image_latents", |inputs: &mut Inputs| inputs.references = normal([5, 4, 9, 12], 0))]
#[case("ref_image_latents", |inputs: &mut Inputs| inputs.references = normal([6, 4, 12, 9], 0))]
#[case("face_emb", |inputs: &mut Inputs| inputs.face_emb = normal([1, 9], 0))]
#[case("face_region", |inputs: &mut Inputs| inputs.face_region = normal([2, 3, 9, 12], 0))]
#[case("masks", |inputs: &mut Inputs| inputs.masks.truncate(3))]
#[case("full_mask.0", |inputs: &mut Inputs| inputs.masks.reverse())]
#[case("face_mask.3", |inputs: &mut Inputs| inputs.masks[3][1] = normal([6, 1], 0))]
#[case("lip_mask.1", |inputs: &mut Inputs| inputs.masks[1][2] = normal([2, 30], 0))]
fn an_input_that_does_not_fit_is_named(#[case] name: &str, #[case] spoil: fn(&mut Inputs)) {
    let mut inputs = Inputs::new(2, 3, 2);
    spoil(&mut inputs);
    let error = model().forward(inputs.latents.clone(), &inputs.timesteps, &inputs.conditions()).unwrap_err();
    assert_eq!(error.input(), name, "{error}");
}

#[test]
fn the_blank_motion_frames_count_towards_the_limit() {
    let (model, inputs) = (model(), Inputs::new(1, 10, 2));
    assert_eq!(inputs.run(&model, |plain| plain).dims(), inputs.latents.dims());
    let error = model.loss(inputs.latents.clone(), &inputs.conditions().without_image(), &mut Rng::new(0));
    let message = "input `latents`: expected at most 12 frames, the motion frames included, found 10 and 4 motion frames";
    assert_eq!(error.unwrap_err().to_string(), message);
}

#[test]
fn the_audio_projection_refuses_a_misshapen_input() {
    let projection = AudioProjection::load(&fixture("hallo/audioproj"), &crate::device()).unwrap();
    assert_eq!(projection.forward(normal([1, 2, 3, 5, 4], 0)).unwrap_err().input(), "audio_emb");
}

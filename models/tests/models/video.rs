//! Inflation, and temporal attention alone.

use burn::prelude::*;
use gradzoo_lora::Lora;
use gradzoo_models::{NoiseSchedule, StableDiffusionConfig, TemporalAttention, Unet, UnetConfig};
use gradzoo_ops::{Rng, params, stats};
use rstest::rstest;
use serde_json::{Map, Value};

use crate::{copy_of, distance, fingerprints, fixture, normal};

/// The keys that Stable Diffusion 1.4 was published with.
const OLD_KEYS: &str = "_class_name act_fn attention_head_dim block_out_channels center_input_sample \
    cross_attention_dim down_block_types downsample_padding flip_sin_to_cos freq_shift in_channels \
    layers_per_block mid_block_scale_factor norm_eps norm_num_groups out_channels sample_size up_block_types";

fn flat() -> Unet {
    Unet::load(&fixture("sd15/unet"), &crate::device()).unwrap()
}

#[rstest]
fn inflation_keeps_the_2d_weights_and_adds_seven_a_block(#[values(false, true)] old_config: bool) {
    let folder = copy_of("sd15");
    let path = folder.path().join("unet/config.json");
    let mut keys: Map<String, Value> = serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap();
    keys.retain(|key, _| !old_config || OLD_KEYS.split(' ').any(|old| old == key));
    assert_eq!(keys.contains_key("mid_block_type"), !old_config);
    std::fs::write(&path, Value::from(keys).to_string()).unwrap();

    let flat = Unet::load(&folder.path().join("unet"), &crate::device().autodiff()).unwrap();
    let inflated = flat.inflate(&Rng::new(0)).unwrap();
    let (before, mut after) = (fingerprints(&flat), fingerprints(&inflated));
    assert!(before.iter().all(|(name, print)| after.remove(name) == Some(*print)));
    assert_eq!(after.len(), 7 * 10);
    for (name, value) in params::values(&inflated) {
        let starts_at_zero = name.ends_with("attn_temp.to_out.0.weight") || name.ends_with("norm_temp.bias");
        assert_eq!((stats::norm(&value) == 0.0, value.is_trainable()), (starts_at_zero, true), "{name}");
    }
}

#[test]
fn on_one_frame_only_the_new_bias_sets_it_apart_from_the_2d_unet() {
    let run =
        |unet: &Unet| unet.forward(normal([2, 4, 9, 10], 1), &[3.0, 700.0], normal([2, 5, 12], 2)).unwrap();
    let inflated = flat().inflate(&Rng::new(0)).unwrap();
    assert!(distance(&run(&inflated), &run(&flat())) > 0.01);
    let unbiased = params::map(inflated, |name, value| {
        name.ends_with("attn_temp.to_out.0.bias").then(|| value.zeros_like())
    });
    assert!(distance(&run(&unbiased), &run(&flat())) < 1e-5);
}

#[rstest]
fn a_clip_does_not_depend_on_the_rest_of_its_batch(#[values(1, 2, 5)] frames: usize) {
    let unet = Unet::load(&fixture("tune-a-video/unet"), &crate::device()).unwrap();
    let (clips, timesteps, context) =
        (normal([3, 4, frames, 9, 11], 1), [5.0, 400.0, 990.0], normal([3, 2, 10], 2));
    let together = unet.forward_video(clips.clone(), &timesteps, context.clone()).unwrap();
    let alone = unet.forward_video(clips.narrow(0, 1, 1), &timesteps[1..2], context.narrow(0, 1, 1)).unwrap();
    assert!(distance(&together.narrow(0, 1, 1), &alone) < 1e-5);
}

#[test]
fn the_loss_has_one_timestep_a_clip() {
    let (device, mut rng) = (crate::device(), Rng::new(2));
    let model = StableDiffusionConfig::tune_a_video_tiny().init(&Rng::new(0), &device);
    let (clips, context) = (normal([2, 4, 3, 9, 9], 1), normal([2, 2, 12], 3));
    let timesteps = [rng.below(1000), rng.below(1000)];
    let noise: Tensor<5> = rng.normal(&clips.dims(), 1.0, &device).into_ranked();
    let noisy = NoiseSchedule::epsilon().add_noise(clips.clone(), noise.clone(), &timesteps).unwrap();
    let prediction = model.unet().forward_video(noisy, &timesteps.map(|step| step as f32), context.clone());
    let loss = model.video_loss(clips, &context.into(), &mut Rng::new(2)).unwrap();
    assert!(distance(&loss, &(prediction.unwrap() - noise).square().mean()) < 1e-6);
}

#[test]
fn a_unet_for_images_takes_a_clip_of_one_frame_as_an_image() {
    let (unet, clips, context) = (flat(), normal([2, 4, 1, 9, 11], 1), normal([2, 2, 12], 2));
    let images = unet.forward(clips.clone().squeeze_dim(2), &[5.0, 400.0], context.clone()).unwrap();
    assert_eq!(
        distance(&unet.forward_video(clips, &[5.0, 400.0], context).unwrap(), &images.unsqueeze_dim(2)),
        0.0
    );
}

#[test]
fn what_does_not_fit_is_named() {
    let inflated = flat().inflate(&Rng::new(0)).unwrap();
    let refused = |unet: &Unet, shape, timesteps: &[f32], rows| {
        let sample = Tensor::zeros::<[usize; 5]>(shape, &crate::device());
        unet.forward_video(sample, timesteps, normal([rows, 2, 12], 0)).unwrap_err().input().to_owned()
    };
    assert_eq!(refused(&flat(), [1, 4, 3, 8, 8], &[0.0], 1), "sample");
    assert_eq!(refused(&inflated, [1, 4, 0, 8, 8], &[0.0], 1), "sample");
    assert_eq!(refused(&inflated, [1, 3, 4, 8, 8], &[0.0], 1), "sample");
    assert_eq!(refused(&inflated, [1, 4, 3, 8, 8], &[0.0; 3], 1), "timestep");
    assert_eq!(refused(&inflated, [1, 4, 3, 8, 8], &[0.0], 3), "encoder_hidden_states");

    assert!(UnetConfig::sdxl().inflated().unwrap_err().to_string().contains("`addition_embed_type`"));
    let (adapted, _) = Lora::new(2, 2.0).targets(["to_q"]).attach(flat(), &Rng::new(0)).unwrap();
    assert!(adapted.inflate(&Rng::new(0)).unwrap_err().to_string().contains("merge or remove"));
}

#[test]
fn temporal_attention_mixes_frames_and_nothing_else() {
    let attention = TemporalAttention::new(6, 3, &Rng::new(0), &crate::device()).unwrap();
    let video = normal([2, 6, 4, 3, 5], 1);
    let pixel = |video: Tensor<5>| video.slice(s![1..2, .., .., 2..3, 1..2]);
    let whole = attention.forward(video.clone()).unwrap();
    assert!(distance(&pixel(whole.clone()), &attention.forward(pixel(video.clone())).unwrap()) < 1e-6);
    let shorter = attention.forward(video.clone().narrow(2, 0, 3)).unwrap();
    assert!(distance(&shorter, &whole.narrow(2, 0, 3)) > 0.01);

    let backwards = |attention: &TemporalAttention| {
        let reversed = attention.forward(video.clone().flip([2])).unwrap().flip([2]);
        distance(&reversed, &attention.forward(video.clone()).unwrap())
    };
    assert!(backwards(&attention) < 1e-6);
    assert!(backwards(&attention.clone().with_position_encoding()) > 0.01);

    assert_eq!(attention.forward(normal([2, 4, 6, 3, 5], 1)).unwrap_err().input(), "video");
    for (channels, heads, input) in [(6, 4, "heads"), (6, 0, "heads"), (0, 1, "channels")] {
        assert_eq!(
            TemporalAttention::new(channels, heads, &Rng::new(0), &crate::device()).unwrap_err().input(),
            input
        );
    }
}

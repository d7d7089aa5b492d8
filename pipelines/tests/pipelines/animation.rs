//! From a portrait and a sound to a video.

use std::path::{Path, PathBuf};

use gradzoo_ops::files::TensorFile;
use gradzoo_pipelines::{
    Animation, Face, HalloPipeline, ModelSource, PipelineError, Portrait, Sound, VideoWriter,
};
use rstest::rstest;

use crate::{Scratch, assert_refused, device, fixture, hallo, plain_wav};

fn input(name: &str) -> PathBuf {
    fixture("../videos").join(name)
}

fn animation_of(face: &Face, sound: &Path) -> Result<Animation, PipelineError> {
    let mut animation = Animation::new(Portrait::open(&input("portrait.png"), face)?, Sound::open(sound)?);
    (animation.clip_frames, animation.steps) = (Some(4), 1);
    Ok(animation)
}

fn usual_animation() -> Animation {
    animation_of(&Face::from_file(input("face.json")), &input("speech.wav")).unwrap()
}

fn values(path: &Path) -> Vec<f32> {
    TensorFile::open(path).unwrap().data("pixels").unwrap().iter().collect()
}

fn write(source: &ModelSource, animation: &Animation, path: &Path) -> Result<(), PipelineError> {
    let mut video = VideoWriter::create(path, HalloPipeline::FRAME_RATE, Some(animation.sound.path()))?;
    HalloPipeline::load(source, &device())?.animate(animation, |_, _| {}, |clip| video.add(&clip))?;
    Ok(video.finish()?)
}

fn pixels(source: &ModelSource, animation: &Animation) -> Result<Vec<f32>, PipelineError> {
    let scratch = Scratch::new();
    write(source, animation, &scratch.path("a.safetensors")).map(|()| values(&scratch.path("a.safetensors")))
}

#[test]
fn two_guided_clips_are_those_of_the_original() {
    let (mut animation, expected) = (usual_animation(), values(&input("animated.safetensors")));
    (animation.steps, animation.weights, animation.latents) =
        (4, [0.5, 1.25, 2.0], Some(input("noise.safetensors")));
    let [tiled, untiled] = [true, false].map(|original_tiling| {
        animation.original_tiling = original_tiling;
        let found = pixels(&hallo(), &animation).unwrap();
        assert_eq!(found.len(), expected.len());
        found.iter().zip(&expected).map(|(a, b)| (a - b).abs()).fold(0.0, f32::max)
    });
    assert!(tiled < 1e-4 && untiled > 1e-3, "{tiled} {untiled}");
}

#[test]
fn the_download_folder_and_a_saved_one_give_the_same_video() {
    let (scratch, animation) = (Scratch::new(), usual_animation());
    HalloPipeline::load(&hallo(), &device()).unwrap().save(&scratch.path("saved")).unwrap();
    let networks = scratch.copy(&scratch.path("saved"), "download/hallo");
    std::fs::create_dir(scratch.path("download/wav2vec")).unwrap();
    std::fs::rename(networks.join("vae"), scratch.path("download/sd-vae-ft-mse")).unwrap();
    std::fs::rename(networks.join("wav2vec2"), scratch.path("download/wav2vec/wav2vec2-base-960h")).unwrap();
    scratch.copy(&fixture("../hallo-checkpoint/net.pth"), "download/hallo/net.pth");

    let expected = pixels(&hallo(), &animation).unwrap();
    for model in ["saved", "download", "download/hallo", "download/hallo/net.pth"] {
        let source = ModelSource::new(scratch.path(model));
        assert!(source.is_hallo() && pixels(&source, &animation).unwrap() == expected, "{model}");
    }
    assert!(!ModelSource::new(fixture("sd")).is_hallo());
}

#[test]
fn a_part_that_is_missing_or_does_not_fit_is_named() {
    let refused = |change: fn(&mut ModelSource), words: &[&str]| {
        let mut source = hallo();
        change(&mut source);
        assert_refused(pixels(&source, &usual_animation()), words);
    };
    refused(|source| source.vae = None, &["--vae", "sd-vae-ft-mse"]);
    refused(
        |source| source.vae = Some(fixture("sd/vae")),
        &["1/8 of the picture's side", "found 4 channels at 1/2"],
    );
    refused(|source| source.wav2vec = None, &["--wav2vec", "facebook/wav2vec2-base-960h"]);
    refused(|source| source.hallo_weights = Some(fixture("sd")), &["sd/net.pth"]);
    refused(|source| source.motion_module = Some(fixture("sd")), &["--mm_path", "--stage1_ckpt_dir"]);
}

#[rstest]
#[case(1, 1)]
#[case(640, 1)]
#[case(2560, 4)]
#[case(2561, 5)]
fn the_video_is_as_long_as_any_sound_even_a_silent_one(#[case] samples: usize, #[case] frames: usize) {
    let scratch = Scratch::new();
    let sound = scratch.write("quiet.wav", plain_wav(std::iter::repeat_n(0.0, samples)));
    let mut animation = animation_of(&Face::from_file(input("face.json")), &sound).unwrap();
    assert!(animation.notes()[0].ends_with("quiet.wav is silent"));
    for (clip_frames, motion_frames) in [(4, 2), (1, 3), (3, 0)] {
        (animation.clip_frames, animation.motion_frames) = (Some(clip_frames), motion_frames);
        let found = pixels(&hallo(), &animation).unwrap();
        assert!(found.len() == frames * 64 * 64 * 3 && found.iter().all(|value| value.is_finite()));
    }
}

#[test]
fn the_face_may_come_from_options_and_from_numpy() {
    let scratch = Scratch::new();
    let with = |face: &Face| pixels(&hallo(), &animation_of(face, &input("speech.wav"))?);
    let json = |embedding: &str| {
        let text =
            format!(r#"{{"embedding": {embedding}, "face": [14, 10, 49, 55], "lips": [25, 40, 38, 47]}}"#);
        with(&Face::from_file(scratch.write("face.json", text)))
    };
    let options = |embedding: &str| {
        let mut face = Face::default();
        (face.face, face.lips) = ("14, 10, 49, 55".parse().ok(), "[25,40,38,47]".parse().ok());
        face.embedding = Some(fixture("../pickles").join(embedding));
        with(&face)
    };
    let zeros = json("[0, 0, 0, 0, 0, 0, 0, 0, 0]").unwrap();
    let ramp = json("[-1, -0.75, -0.5, -0.25, 0, 0.25, 0.5, 0.75, 1]").unwrap();
    assert!(options("numpy.pt").unwrap() == ramp && ramp != zeros);
    assert!(options("none.pt").unwrap() == zeros && json("null").unwrap() == zeros);
    assert_refused(json("[1, 2]"), &["face.json", "9 numbers, found 2"]);
    assert_refused(json("[NaN]"), &["face.json", "`embedding`"]);
    assert_refused(options("bare.pt"), &["bare.pt", "[3, 2]"]);
}

#[rstest]
#[case("70,10,120,55", "80,40,100,47", "face rectangle within its 64x64 pixels")]
#[case("14,10,49,55", "25,70,38,80", "lip rectangle within its 64x64 pixels")]
#[case("14,10,49,55", "25,40,13,7", "LEFT,TOP,RIGHT,BOTTOM")]
#[case("0.2,0.1,0.8,0.9", "0.4,0.6,0.6,0.7", "at least a pixel")]
#[case("14,10,49,55", "1,1,9,5", "within the face's")]
#[case("25,25,38,40", "14,10,49,55", "smaller than the face's")]
#[case("14,10,nan,55", "25,40,38,47", "NaN")]
fn a_rectangle_that_cannot_be_meant_is_refused_with_the_picture(
    #[case] outline: &str,
    #[case] lips: &str,
    #[case] cause: &str,
) {
    let mut face = Face::from_file(input("face.json"));
    (face.face, face.lips) = (outline.parse().ok(), lips.parse().ok());
    assert_refused(animation_of(&face, &input("speech.wav")), &["portrait.png", cause]);
}

#[test]
#[ignore = "needs ffmpeg"]
fn with_ffmpeg_the_video_has_its_frames_and_its_sound() {
    let (scratch, animation) = (Scratch::new(), usual_animation());
    let (video, frames) = (scratch.path("-a b.mp4"), scratch.write("frames/keep", ""));
    write(&hallo(), &animation, &video).unwrap();
    crate::ffmpeg(&["-i", video.to_str().unwrap()], &frames.with_file_name("%d.png"));
    assert_eq!(std::fs::read_dir(scratch.path("frames")).unwrap().count(), 1 + 7);

    let heard = Sound::open(&video).unwrap();
    let errors = heard.samples().iter().zip(animation.sound.samples()).map(|(a, b)| (a - b).abs());
    assert!(heard.samples().len() >= 4300 && errors.sum::<f32>() / 4300.0 < 0.02);
}

#[test]
#[ignore = "needs ffmpeg"]
fn with_ffmpeg_a_wav_from_a_pipe_is_taken_and_one_that_no_mp4_holds_is_refused_at_once() {
    let (scratch, mut bytes) = (Scratch::new(), std::fs::read(input("speech.wav")).unwrap());
    bytes[4..8].fill(0xff);
    bytes[40..44].fill(0xff);
    let animation =
        animation_of(&Face::from_file(input("face.json")), &scratch.write("piped.wav", bytes)).unwrap();
    write(&hallo(), &animation, &scratch.path("a.mp4")).unwrap();
    assert!(Sound::open(&scratch.path("a.mp4")).unwrap().samples().len() >= 4300);

    let wide = scratch.write("wide.wav", crate::wav(1, 10, 16_000, 16, &[0; 40_000]));
    let refusal = VideoWriter::create(&scratch.path("b.mp4"), 25, Some(&wide));
    assert_refused(refusal.map_err(Into::into), &["wide.wav", "an mp4 can hold"]);
}

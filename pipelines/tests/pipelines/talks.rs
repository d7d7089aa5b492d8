//! Hallo's second stage, on training sets as the original prepares them.

use std::fs;
use std::path::Path;

use burn::tensor::TensorData;
use gradzoo_ops::files::{TensorFile, write_state_dict, write_tensors};
use gradzoo_ops::{Precision, stats};
use gradzoo_pipelines::{Data, Ending, FineTune, HalloPipeline, ModelSource, Resume, Size, Validation};
use image::codecs::gif::GifEncoder;
use image::{Delay, Frame, GrayImage, Luma, Rgba, RgbaImage};
use rstest::rstest;
use serde_json::json;

use crate::{Scratch, assert_refused, device, ffmpeg, finish, fixture, hallo, plain_wav};

const FRAMES: u32 = 8;
const MASKS: [&str; 4] = ["face_mask", "sep_pose_mask", "sep_face_mask", "sep_lip_mask"];

/// It has so few colours that a GIF keeps them.
fn frame(clip: u32, number: u32) -> RgbaImage {
    RgbaImage::from_fn(40, 24, |x, y| {
        Rgba([30 * number, 60 * (x / 10), 70 * (y / 8) + 20 * clip, 255].map(|value| value as u8))
    })
}

fn add_sound(scratch: &Scratch, clip: u32, frames: u32) {
    let samples = (0..640 * frames)
        .map(|index| (index as f32 / (5 + clip) as f32).sin() * (index as f32 / 700.0).cos());
    scratch.write(&format!("set/audios/{clip}.wav"), plain_wav(samples));
}

fn add_clip(scratch: &Scratch, clip: u32, frames: u32) {
    for number in 0..frames {
        frame(clip, number).save(scratch.write(&format!("set/videos/{clip}/{number}.png"), "")).unwrap();
    }
    for (index, folder) in (1..).zip(MASKS) {
        let mask = GrayImage::from_fn(64, 64, |x, y| Luma([(index * x + 2 * y) as u8]));
        mask.save(scratch.write(&format!("set/{folder}/{clip}.png"), "")).unwrap();
    }
    scratch.copy(&fixture("../pickles/numpy.pt"), &format!("set/face_emb/{clip}.pt"));
    add_sound(scratch, clip, frames);
}

/// With a `set` of two clips, which has no features.
fn with_set() -> Scratch {
    let scratch = Scratch::new();
    (0..2).for_each(|clip| add_clip(&scratch, clip, FRAMES));
    scratch
}

fn tune(scratch: &Scratch, data: &str, output: &str) -> FineTune {
    let mut tune = FineTune::new(hallo(), Data::talking_clips(scratch.path(data)), scratch.path(output));
    (tune.data.frames, tune.data.size) = (Some(3), Some(Size::square(72)));
    (tune.steps, tune.learning_rate) = (Some(4), Some(1e-3));
    tune
}

/// The bytes of the result.
#[track_caller]
fn result(tune: &FineTune) -> Vec<u8> {
    finish(tune);
    fs::read(tune.output.join("net.pth")).unwrap()
}

/// Whether each weight differs from the fixture's.
fn changes(output: &Path) -> Vec<(String, bool)> {
    let paths = [output.join("net.pth"), fixture("../hallo-checkpoint/net.pth")];
    let files = paths.map(|path| TensorFile::open_any(&path).unwrap());
    let hash = |file: &TensorFile, name| stats::fingerprint(&file.floats(name, &device()).unwrap());
    let weights = files[0].names().filter(|name| !name.ends_with(".pe"));
    weights.map(|name| (name.to_owned(), hash(&files[0], name) != hash(&files[1], name))).collect()
}

#[rstest]
fn exactly_the_set_of_stage_2_or_the_adapted_layers_change(
    #[values(None, Some(2))] rank: Option<usize>,
    #[values(Precision::F32, Precision::Bf16)] precision: Precision,
) {
    let scratch = with_set();
    let mut tune = tune(&scratch, "set", "out");
    (tune.selection.rank, tune.precision, tune.recompute, tune.ranks) = (rank, precision, true, Some(2));
    finish(&tune);
    for (name, has_changed) in changes(&tune.output) {
        let is_uncalled = name.contains("down_blocks.3.") || name.contains("up_blocks.0.");
        let is_projection =
            ["to_q", "to_k", "to_v", "to_out.0"].iter().any(|own| name.ends_with(&format!("{own}.weight")));
        let is_chosen = if rank.is_some() { is_projection } else { name.contains("_modules") };
        let trains = name.starts_with("audioproj")
            || (name.starts_with("denoising_unet") && is_chosen && !is_uncalled);
        assert_eq!(has_changed, trains, "{name}");
    }
    for folder in [tune.output.join("checkpoint-4"), tune.output] {
        HalloPipeline::load(&ModelSource::new(folder), &device()).unwrap();
    }
}

#[test]
fn a_set_that_has_moved_resumes_to_the_same_bytes_from_its_folder_or_its_stale_list() {
    let scratch = with_set();
    let expected = result(&tune(&scratch, "set", "straight"));
    let mut broken = tune(&scratch, "set", "broken");
    broken.steps = Some(3);
    finish(&broken);

    fs::rename(scratch.path("set"), scratch.path("moved")).unwrap();
    let entry = |root: &str, clip: u32| {
        let file = |folder: &str, ending: &str| format!("{root}/{folder}/{clip}{ending}");
        json!({
            "video_path": file("videos", ""), "mask_path": file(MASKS[0], ".png"), "sep_mask_border": file(MASKS[1], ".png"),
            "sep_mask_face": file(MASKS[2], ".png"), "sep_mask_lip": file(MASKS[3], ".png"),
            "face_emb_path": file("face_emb", ".pt"), "audio_path": file("audios", ".wav"),
            "vocals_emb_base_all": file("audio_emb", ".pt"),
        })
    };
    scratch.write("moved/list.json", json!([entry("/gone/hdtf", 0), entry("D:\\data\\hdtf", 1)]).to_string());
    scratch.write("lists/list.json", json!([0, 1].map(|clip| entry("/gone/moved", clip))).to_string());
    for (number, data) in ["moved", "moved/list.json", "lists/list.json"].into_iter().enumerate() {
        let mut resumed = tune(&scratch, data, &format!("resumed {number}"));
        resumed.resume = Resume::From(scratch.path("broken/checkpoint-3"));
        assert!(result(&resumed) == expected, "{data}");
    }

    scratch.write("moved/two.json", json!([entry("/gone/a", 0), entry("/gone/b", 0)]).to_string());
    assert_refused(
        tune(&scratch, "moved/two.json", "a").run(&|_| {}),
        &["two.json", "/gone/a/videos/0", "/gone/b/"],
    );
    scratch.write("far.json", json!([entry("/gone/hdtf", 0)]).to_string());
    assert_refused(
        tune(&scratch, "far.json", "b").run(&|_| {}),
        &["far.json", "no /gone/hdtf/videos/0", "its folder"],
    );
}

#[test]
fn stored_features_give_the_run_of_computed_ones_and_need_no_wav2vec() {
    let scratch = Scratch::new();
    add_clip(&scratch, 0, FRAMES);
    let expected = result(&tune(&scratch, "set", "computed"));
    let computed =
        fs::read_dir(scratch.path("computed/.sound-features-1")).unwrap().next().unwrap().unwrap().path();
    let features = TensorFile::open(&computed).unwrap().data("features").unwrap();
    let shape = [(String::new(), vec![FRAMES as usize, 3, 4])];
    write_state_dict(&scratch.write("set/audio_emb/0.pt", ""), &shape, |_| features.iter().collect())
        .unwrap();
    fs::remove_dir_all(scratch.path("set/audios")).unwrap();

    let mut stored = tune(&scratch, "set", "stored");
    stored.model.wav2vec = None;
    assert!(result(&stored) == expected);
    scratch.copy(&fixture("../pickles/bare.pt"), "set/audio_emb/0.pt");
    assert_refused(
        tune(&scratch, "set", "other").run(&|_| {}),
        &["audio_emb/0.pt", "[steps, 3, 4]", "[3, 2]"],
    );
}

#[rstest]
#[case(|scratch: &Scratch| add_sound(scratch, 1, FRAMES + 4), &["audios/1.wav", "8 frames of", "videos/1", "one of 12"])]
#[case(|scratch: &Scratch| drop(scratch.copy(&fixture("../pickles/none.pt"), "set/face_emb/1.pt")), &["face_emb/1.pt", "None"])]
#[case(|scratch: &Scratch| fs::remove_file(scratch.path("set/sep_lip_mask/1.png")).unwrap(), &["sep_lip_mask/1.png"])]
#[case(|scratch: &Scratch| fs::remove_file(scratch.path("set/audios/1.wav")).unwrap(), &["videos/1", "its sound"])]
#[case(|scratch: &Scratch| {
    fs::remove_dir_all(scratch.path("set/videos/1")).unwrap();
    add_clip(scratch, 1, 4)
}, &["videos/1", "at least 5 frames, found 4"])]
fn a_clip_that_cannot_be_used_is_named_and_left_out(#[case] spoil: fn(&Scratch), #[case] words: &[&str]) {
    let scratch = with_set();
    spoil(&scratch);
    let events = finish(&tune(&scratch, "set", "out"));
    let is_its_note =
        |event: &String| event.contains("left out") && words.iter().all(|word| event.contains(word));
    assert!(events.iter().any(is_its_note), "{events:?}");
    fs::remove_dir_all(scratch.path("set/videos/0")).unwrap();
    assert_refused(tune(&scratch, "set", "alone").run(&|_| {}), words);
}

#[test]
fn a_sound_that_is_up_to_three_frames_off_is_used() {
    let scratch = with_set();
    add_sound(&scratch, 0, FRAMES - 3);
    add_sound(&scratch, 1, FRAMES + 3);
    assert!(finish(&tune(&scratch, "set", "out")).iter().any(|event| event.contains(": 2 of 2")));
}

#[test]
fn a_gif_of_another_rate_gives_the_frames_that_it_shows() {
    let scratch = with_set();
    for number in 0..FRAMES {
        frame(0, number / 2 * 2).save(scratch.path(&format!("set/videos/0/{number}.png"))).unwrap();
    }
    let expected = result(&tune(&scratch, "set", "frames"));
    fs::remove_dir_all(scratch.path("set/videos/0")).unwrap();
    for (delay, frames) in [(80, 4), (20, 16)] {
        let mut gif = GifEncoder::new(fs::File::create(scratch.path("set/videos/0.gif")).unwrap());
        let shown = |number: u32| {
            Frame::from_parts(frame(0, number * delay / 80 * 2), 0, 0, Delay::from_numer_denom_ms(delay, 1))
        };
        gif.encode_frames((0..frames).map(shown)).unwrap();
        drop(gif);
        assert!(result(&tune(&scratch, "set", &format!("gif {delay}"))) == expected, "{delay}");
    }
}

#[test]
#[ignore = "needs ffmpeg"]
fn with_ffmpeg_a_video_of_another_rate_gives_its_frames_and_its_own_sound() {
    let scratch = with_set();
    let expected = result(&tune(&scratch, "set", "frames"));
    let [frames, sound] =
        ["set/videos/0/%d.png", "set/audios/0.wav"].map(|name| scratch.path(name).display().to_string());
    let lossless = ["-vf", "fps=60", "-c:v", "libx264rgb", "-qp", "0", "-c:a", "copy"];
    ffmpeg(&[&["-i", &frames, "-i", &sound][..], &lossless].concat(), &scratch.path("set/videos/0.mov"));
    fs::remove_dir_all(scratch.path("set/videos/0")).unwrap();
    fs::remove_file(sound).unwrap();
    assert!(result(&tune(&scratch, "set", "video")) == expected);
}

#[test]
fn each_drop_changes_the_run_and_frequent_ones_raise_no_alarm() {
    let (scratch, mut results) = (with_set(), Vec::new());
    for shares in [[0.0; 3], [0.7, 0.0, 0.0], [0.0, 0.7, 0.0], [0.0, 0.0, 0.7]] {
        let mut tune = tune(&scratch, "set", &format!("{shares:?}"));
        (tune.steps, tune.data.drops.image, tune.data.drops.audio) = (Some(24), shares[0], shares[1]);
        tune.data.drops.motion = shares[2];
        let own = result(&tune);
        assert!(!results.contains(&own), "{shares:?}");
        results.push(own);
    }
    let mut alone = tune(&scratch, "set", "alone");
    (alone.selection.patterns, alone.data.drops.audio) = (vec!["audioproj".to_owned()], 0.9);
    assert!(finish(&alone).iter().any(|event| event.contains("the sound is never dropped")));
}

#[test]
fn a_short_run_or_a_short_rest_of_one_raises_no_alarm_when_the_sound_is_nearly_always_dropped() {
    let scratch = with_set();
    let mut tune = tune(&scratch, "set", "out");
    (tune.data.drops.audio, tune.resume) = (0.99, Resume::Latest);
    for steps in [1, 4, 5, 9] {
        tune.steps = Some(steps);
        finish(&tune);
    }
}

#[test]
fn from_stage_1_the_new_audio_modules_train_beside_adapters() {
    let (scratch, whole) =
        (with_set(), TensorFile::open_any(&fixture("../hallo-checkpoint/net.pth")).unwrap());
    let write = |file: &str, component: &str, is_motion: bool| {
        let is_taken =
            |name: &&str| !name.contains("audio_modules") && name.contains("motion_modules") == is_motion;
        let own = |name: &str| name.strip_prefix(&format!("{component}.")).filter(is_taken).map(String::from);
        let part = whole.clone().renamed(own).unwrap();
        let shapes = Vec::from_iter(part.names().map(|name| (name.to_owned(), part.shape(name).unwrap())));
        let values = |index: usize| part.data(&shapes[index].0).unwrap().iter().collect();
        write_state_dict(&scratch.write(file, ""), &shapes, values).unwrap();
    };
    for component in ["reference_unet", "denoising_unet", "face_locator", "imageproj"] {
        write(&format!("stage1/{component}.pth"), component, false);
    }
    write("mm.ckpt", "denoising_unet", true);
    let mut tune = tune(&scratch, "set", "out");
    (tune.model.stage_1, tune.model.motion_module) =
        (Some(scratch.path("stage1")), Some(scratch.path("mm.ckpt")));
    (tune.selection.rank, tune.steps) = (Some(2), Some(20));
    assert!(finish(&tune).iter().any(|event| event.contains("the audio modules are new")));
}

/// Random weights have the zero convolutions at zero, as stage 2 starts with them.
#[test]
fn the_start_of_stage_2_trains_but_adapters_behind_its_zeros_stop_the_run() {
    let scratch = with_set();
    let mut whole = tune(&scratch, "set", "whole");
    (whole.model.random_weights, whole.steps) = (true, Some(30));
    finish(&whole);

    let mut adapted = whole.clone();
    (adapted.output, adapted.selection.rank) = (scratch.path("adapted"), Some(2));
    let Ok(Ending::NotTraining(Some(report))) = adapted.run(&|_| {}) else { panic!("it has passed") };
    let findings = report.cells()[0].findings();
    assert!(
        findings.iter().any(|finding| finding.params().iter().any(|name| name.starts_with("audioproj"))),
        "{report}"
    );
    assert!(!scratch.path("adapted/net.pth").exists());
}

#[test]
fn validation_makes_clips_and_changes_no_bit() {
    let (scratch, mut validation) = (with_set(), Validation::default());
    let mut validated = tune(&scratch, "set", "validated");
    validation.pictures = 1;
    validated.validation = Some(validation);
    assert!(result(&validated) == result(&tune(&scratch, "set", "plain")));
    assert!(scratch.path("validated/validation/step-000004-clip-1.gif").exists());
}

#[test]
fn what_hallo_cannot_follow_is_refused() {
    let scratch = with_set();
    let refused = |change: &dyn Fn(&mut FineTune), words: &[&str]| {
        let mut tune = tune(&scratch, "set", "out");
        change(&mut tune);
        assert_refused(tune.run(&|_| {}), words);
    };
    refused(&|tune| tune.data.prompt = Some("a cat".to_owned()), &["--instance_prompt", "Hallo"]);
    refused(&|tune| tune.data.frames = Some(9), &["--n_sample_frames", "1 to 8"]);
    refused(&|tune| tune.selection.unet = false, &["--freeze_unet"]);
    refused(
        &|tune| tune.model.model = scratch.copy(&fixture("../hallo"), "out"),
        &["another folder than the model's"],
    );
    fs::remove_dir_all(scratch.path("out")).unwrap();
    refused(&|tune| tune.data.drops.audio = 1.0, &["--uncond_audio_ratio"]);
    refused(&|tune| tune.loss.snr_gamma = Some(3.0), &["--snr_gamma", "5"]);
    refused(&|tune| tune.data.path = scratch.path("data"), &["data", "no `videos`"]);
    refused(&|tune| tune.output = scratch.write("own/net.pth", "").with_file_name(""), &["net.pth"]);

    let broken = TensorData::new(vec![f32::NAN; FRAMES as usize * 12], [FRAMES as usize, 3, 4]);
    write_tensors(&scratch.write("set/audio_emb/1.safetensors", ""), &[("a".to_owned(), broken)]).unwrap();
    refused(&|_| {}, &["audio_emb/1.safetensors", "finite"]);
}

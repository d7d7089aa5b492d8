//! `train`, `sample` and `demo` with Tune-A-Video and Hallo.

use std::fs;
use std::process::Command;

use crate::{BINARY, Run, Scratch, assert_refused, fixtures, gradzoo, run};

const HALLO: &str = "--model hallo --vae videos/vae --wav2vec wav2vec2/wav2vec2";
const PORTRAIT: &str =
    "--source_image videos/portrait.png --driving_audio videos/speech.wav --face videos/face.json --steps 1";

/// Runs a command line on a machine without `ffmpeg`.
fn line(text: &str) -> Run {
    run(Command::new(BINARY).args(text.split_whitespace()).env("PATH", ""))
}

#[track_caller]
fn succeed(text: &str) -> Run {
    let run = line(text);
    assert_eq!(run.code, 0, "{}{}", run.stdout, run.stderr);
    run
}

/// Its `set` has one clip, which `sample` has made.
fn with_set() -> Scratch {
    let scratch = Scratch::new();
    let masks = ["face_mask", "sep_pose_mask", "sep_face_mask", "sep_lip_mask"]
        .map(|name| (name, "videos/portrait.png"));
    for (folder, file) in
        [("audios", "videos/speech.wav"), ("face_emb", "pickles/numpy.pt")].into_iter().chain(masks)
    {
        let ending = file.rsplit('.').next().unwrap();
        fs::create_dir_all(scratch.path(&format!("set/{folder}"))).unwrap();
        fs::copy(fixtures().join(file), scratch.path(&format!("set/{folder}/a.{ending}"))).unwrap();
    }
    fs::create_dir(scratch.path("set/videos")).unwrap();
    succeed(&format!("sample {HALLO} {PORTRAIT} -o {}", scratch.path("set/videos/a/")));
    scratch
}

fn train_hallo(scratch: &Scratch, output: &str) -> String {
    let (data, output) = (scratch.path("set"), scratch.path(output));
    format!("train --device cpu {HALLO} --data {data} --output {output} --n_sample_frames 3 --resolution 72")
}

#[test]
fn hallo_trains_and_its_result_animates_a_portrait() {
    let scratch = with_set();
    succeed(&format!("{} --max_train_steps 4", train_hallo(&scratch, "out")));
    let [model, video] = ["out", "a.gif"].map(|name| scratch.path(name));
    let run = succeed(&format!(
        "sample --model {model} {PORTRAIT} --lip_weight 2 --lip_box 25,40,38,46 -o {video}"
    ));
    assert!(
        run.stdout == format!("wrote {video}\n") && run.stderr.contains("has no sound"),
        "{}",
        run.stderr
    );
}

/// The founding report: with checkpointing, a rank whose audio is dropped lost gradients that the other had.
#[cfg(feature = "mpi")]
#[test]
fn processes_train_hallo_with_checkpointing_and_dropped_audio_and_resume_to_the_same_bytes() {
    let scratch = with_set();
    let train = |output: &str, options: &str| {
        let usual = "--gradient_checkpointing --uncond_audio_ratio 0.3 --learning_rate 1e-3";
        let run = crate::mpi::mpirun(&[&*format!("{} {usual} {options}", train_hallo(&scratch, output)); 2]);
        let moved =
            run.stderr.lines().find_map(|line| line.strip_prefix("monitor: ")?.split_once(" trainable"));
        let counts = moved.and_then(|(counts, _)| counts.split_once(" of "));
        assert!(
            run.code == 0 && counts.is_some_and(|(moved, all)| moved == all),
            "{}{}",
            run.stdout,
            run.stderr
        );
        fs::read(scratch.path(&format!("{output}/net.pth"))).unwrap()
    };
    let straight = train("out", "--max_train_steps 100 --checkpointing_steps 70");
    let options = format!("--max_train_steps 100 --resume {}", scratch.path("out/checkpoint-70"));
    assert!(train("resumed", &options) == straight);
}

#[test]
fn a_tuned_model_edits_a_clip_once_for_each_prompt() {
    let scratch = with_set();
    let [clip, model, edit] = ["set/videos/a", "out", "edit/"].map(|name| scratch.path(name));
    let frames = format!("--video {clip} --n_sample_frames 3 --sample_frame_rate 2");
    succeed(&format!(
        "train --model pipelines/sd {frames} --prompt cat --max_train_steps 4 --output {model}"
    ));
    succeed(&format!("sample --model {model} {frames} --prompt dog --prompt hat --steps 2 -o {edit}"));
    let last =
        ["edit-1", "edit-2"].map(|folder| fs::read(scratch.path(&format!("{folder}/00002.png"))).unwrap());
    assert!(last[0] != last[1] && fs::read_dir(scratch.path("edit-1")).unwrap().count() == 3);
    assert_refused(
        &line(&format!("sample --model {model} {frames} --prompt dog --sampler euler")),
        &["ddim"],
    );
}

#[test]
fn without_ffmpeg_an_mp4_says_what_to_install_before_any_work() {
    let scratch = Scratch::new();
    let (video, output) = (scratch.path("in.mp4"), scratch.path("out"));
    fs::write(&video, "stands in").unwrap();
    assert_refused(&line(&format!("sample {HALLO} {PORTRAIT}")), &["sample.mp4", "install", "ffmpeg"]);
    let train = format!("train --model pipelines/sd --video {video} --prompt cat --output {output}");
    assert_refused(&line(&train), &["in.mp4", "install", "ffmpeg"]);
}

#[test]
fn a_model_gets_only_its_own_kind_of_input_and_no_input_is_replaced() {
    assert_refused(&line(&format!("sample {HALLO} --prompt cat")), &["Hallo", "--source_image"]);
    assert_refused(
        &line(&format!("sample --model pipelines/sd {PORTRAIT}")),
        &["--source_image", "pipelines/sd"],
    );
    assert_eq!(line(&format!("sample {HALLO} {PORTRAIT} --prompt cat")).code, 2);
    assert_eq!(line("sample --model pipelines/sd --prompt cat --lip_weight 2").code, 2);
    let scratch = Scratch::new();
    let portrait = scratch.path("me.png");
    fs::copy(fixtures().join("videos/portrait.png"), &portrait).unwrap();
    let own = PORTRAIT.replace("videos/portrait.png", &portrait);
    assert_refused(&line(&format!("sample {HALLO} {own} -o {portrait}")), &["me.png", "inputs"]);
}

#[test]
fn a_demo_that_has_not_learnt_exits_with_1() {
    let scratch = Scratch::new();
    for (part, sheet) in [("edit", "edit/edit.png"), ("portrait", "portrait/talking.png")] {
        let run = gradzoo(&["demo", &scratch.path("demo"), "--part", part, "--steps", "8"]);
        assert!(run.code == 1 && run.stdout.contains(sheet), "{}{}", run.stdout, run.stderr);
    }
}

//! Tune-A-Video's clips: how they are read, edited and written.

use std::path::Path;
use std::time::Duration;

use gradzoo_pipelines::{Data, Frames, Inverted, Pipeline, PipelineError, Sampling, Validation};
use image::codecs::gif::GifDecoder;
use image::{AnimationDecoder, Rgb, RgbImage, imageops};

use crate::{Scratch, assert_refused, ffmpeg, finish, fixture, load, sample};

/// A model that has been tuned on the scratch folder's pictures.
fn tuned(scratch: &Scratch) -> Pipeline {
    let mut tune = scratch.tune("sd", "tuned");
    tune.data = Data::clip(scratch.path("data"), "a cat");
    finish(&tune);
    load(&scratch.path("tuned"))
}

/// Frames whose colours all differ, with a white stripe at the left edge.
fn write_frames(scratch: &Scratch, folder: &str, numbers: impl Iterator<Item = u32>, width: u32) {
    for number in numbers {
        let colour =
            |x| if x < width / 8 { [255; 3] } else { [20 * number as u8, 200 - 15 * number as u8, 90] };
        let frame = RgbImage::from_fn(width, 16, |x, _| Rgb(colour(x)));
        frame.save(scratch.write(&format!("{folder}/{number}.png"), "")).unwrap();
    }
}

fn invert(pipeline: &Pipeline, clip: &Data, steps: usize) -> Result<Inverted, PipelineError> {
    pipeline.invert(clip, steps, 0, &|_| {}, |_| {})
}

fn edit(pipeline: &Pipeline, clip: &Data) -> Result<Frames, PipelineError> {
    pipeline.sample(&Sampling::edit("a dog", &invert(pipeline, clip, 2)?), |_| {})
}

fn clip(path: &Path) -> Data {
    Data::clip(path, "")
}

#[test]
fn the_count_and_the_stride_choose_the_frames_and_those_are_stretched() {
    let scratch = Scratch::new();
    let pipeline = tuned(&scratch);
    write_frames(&scratch, "all", 0..10, 48);
    write_frames(&scratch, "some", [1, 4, 7].into_iter(), 48);
    let (mut strided, expected) =
        (clip(&scratch.path("all")), edit(&pipeline, &clip(&scratch.path("some"))).unwrap());
    (strided.frames, strided.first_frame, strided.frame_step) = (Some(3), 1, 3);
    assert!(expected.count() == 3 && edit(&pipeline, &strided).unwrap() == expected);

    // Cutting the middle out loses the stripe, and stretching does not.
    for number in [1, 4, 7] {
        let path = scratch.path(&format!("some/{number}.png"));
        imageops::crop_imm(&image::open(&path).unwrap(), 16, 0, 16, 16).to_image().save(path).unwrap();
    }
    let cut = edit(&pipeline, &clip(&scratch.path("some"))).unwrap();
    strided.center_crop = true;
    assert!(cut != expected && edit(&pipeline, &strided).unwrap() == cut);

    strided.frames = Some(4);
    assert_refused(edit(&pipeline, &strided), &["all", "at least 4 frames", "found 3"]);
    assert_refused(edit(&load(&fixture("sd")), &strided), &["--video", "a model of pictures"]);
}

#[test]
fn a_run_writes_an_edit_of_each_validation_prompt() {
    let (scratch, mut validation) = (Scratch::new(), Validation::default());
    let mut tune = scratch.tune("sd", "out");
    validation.prompts = vec!["a dog".to_owned(), "a hat".to_owned()];
    (tune.data, tune.validation) = (Data::clip(scratch.path("data"), "a cat"), Some(validation));
    finish(&tune);
    let edits =
        [1, 2].map(|prompt| scratch.path(&format!("out/validation/step-000004-prompt-{prompt}-1.gif")));
    assert_eq!(std::fs::read_dir(scratch.path("out/validation")).unwrap().count(), 2);
    assert_ne!(std::fs::read(&edits[0]).unwrap(), std::fs::read(&edits[1]).unwrap());
    assert_eq!(edit(&load(&scratch.path("out")), &clip(&edits[0])).unwrap().count(), 3);
}

#[test]
fn frames_go_to_a_new_folder_and_never_into_a_full_one() {
    let scratch = Scratch::new();
    let frames = sample(&tuned(&scratch));
    frames.save(&scratch.path("frames/")).unwrap();
    let last = image::open(scratch.path("frames/00007.png")).unwrap().into_rgb8().into_raw();
    assert_eq!(last, frames.pixels()[7]);
    for taken in ["data/", "data/1.png/", "frames/../"] {
        assert_refused(
            Frames::check_path(&scratch.path(taken)).map_err(Into::into),
            &[taken, "a new or an empty folder"],
        );
    }
}

#[test]
fn a_gif_keeps_a_rate_that_its_delays_cannot_spell() {
    let scratch = Scratch::new();
    sample(&tuned(&scratch)).save_at(&scratch.path("a.gif"), 30).unwrap();
    let gif = GifDecoder::new(std::io::Cursor::new(std::fs::read(scratch.path("a.gif")).unwrap())).unwrap();
    let delays = gif.into_frames().map(|frame| Duration::from(frame.unwrap().delay()).as_millis());
    assert_eq!(delays.sum::<u128>(), 270);
}

#[test]
#[ignore = "needs ffmpeg"]
fn with_ffmpeg_a_video_gives_exactly_its_frames() {
    let scratch = Scratch::new();
    let pipeline = tuned(&scratch);
    write_frames(&scratch, "all", 0..10, 48);
    let with_stride = |name: &str| {
        let mut strided = clip(&scratch.path(name));
        (strided.first_frame, strided.frame_step) = (1, 2);
        edit(&pipeline, &strided)
    };
    let (frames, expected) = (scratch.path("all/%d.png"), with_stride("all").unwrap());
    // Without loss, at rates that are high, low and uneven.
    for (name, timing) in [("-a:b %d.mp4", "N/60/TB"), ("slow.mkv", "N*2/TB"), ("uneven.mp4", "N*N/10/TB")] {
        let (input, filter) = (frames.to_str().unwrap(), format!("settb=1/600,setpts={timing}"));
        let lossless =
            ["-fps_mode", "passthrough", "-enc_time_base", "1/600", "-c:v", "libx264rgb", "-qp", "0"];
        ffmpeg(&[&["-i", input, "-vf", &filter][..], &lossless].concat(), &scratch.path(name));
        assert!(with_stride(name).unwrap() == expected, "{name}");
    }
    let pieces = ["48x16", "64x32"].map(|size| {
        ffmpeg(
            &["-i", frames.to_str().unwrap(), "-s", size, "-bf", "0", "-f", "h264"],
            &scratch.path("piece"),
        );
        std::fs::read(scratch.path("piece")).unwrap()
    });
    ffmpeg(
        &["-i", scratch.write("both.h264", pieces.concat()).to_str().unwrap(), "-c", "copy"],
        &scratch.path("growing.mp4"),
    );
    assert_eq!(with_stride("growing.mp4").unwrap().count(), 10);
    expected.save(&scratch.path("edit.mp4")).unwrap();
    assert_eq!(edit(&pipeline, &clip(&scratch.path("edit.mp4"))).unwrap().count(), 5);

    ffmpeg(&["-f", "lavfi", "-i", "testsrc=d=0.4", "-movflags", "faststart"], &scratch.path("whole.mp4"));
    let whole = std::fs::read(scratch.path("whole.mp4")).unwrap();
    for (name, bytes) in [("cut.mp4", &whole[..whole.len() - 400]), ("text.mp4", b"no video")] {
        scratch.write(name, bytes);
        assert_refused(with_stride(name), &[name, "a whole video", "ffmpeg: "]);
    }
}

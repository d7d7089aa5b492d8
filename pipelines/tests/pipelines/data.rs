//! Pictures and captions as people have them. Each must train to the bytes that the clean ones give.

use std::fs;

use gradzoo_pipelines::{Data, FineTune};
use image::codecs::png::PngEncoder;
use image::{
    DynamicImage, GrayImage, ImageEncoder, ImageFormat, Luma, Rgb, RgbImage, Rgba, RgbaImage, imageops,
};
use rstest::rstest;

use crate::{Scratch, assert_refused, finish, picture};

fn result(scratch: &Scratch, change: impl FnOnce(&mut FineTune)) -> Vec<u8> {
    let mut tune = scratch.tune("sd", "data/out");
    (tune.steps, tune.batch_size, tune.devices) = (Some(1), 3, vec![burn::tensor::Device::flex()]);
    change(&mut tune);
    finish(&tune);
    let state = fs::read(scratch.path("data/out/checkpoint-1/state.safetensors")).unwrap();
    fs::remove_dir_all(scratch.path("data/out")).unwrap();
    state
}

fn replace(scratch: &Scratch, name: &str, picture: impl Into<DynamicImage>, format: ImageFormat) {
    fs::remove_file(scratch.path("data/2.png")).unwrap();
    picture.into().save_with_format(scratch.path("data").join(name), format).unwrap();
}

/// Stores it on its side, with the EXIF tag that says so.
fn turned(scratch: &Scratch) {
    let mut encoder = PngEncoder::new(fs::File::create(scratch.path("data/2.png")).unwrap());
    encoder
        .set_exif_metadata(b"II*\0\x08\0\0\0\x01\0\x12\x01\x03\0\x01\0\0\0\x06\0\0\0\0\0\0\0".to_vec())
        .unwrap();
    imageops::rotate270(&picture(2)).write_with_encoder(encoder).unwrap();
}

fn in_a_table(scratch: &Scratch) {
    let line = |number| {
        fs::remove_file(scratch.path(&format!("data/{number}.txt"))).unwrap();
        format!(r#"{{"file_name": "{number}.png", "text": "a <new> cat {number}"}}"#)
    };
    scratch.write("data/metadata.jsonl", format!("\u{feff}{}", [3, 1, 2].map(line).join("\r\n")));
}

fn in_a_csv(scratch: &Scratch) {
    let row = |number| {
        fs::remove_file(scratch.path(&format!("data/{number}.txt"))).unwrap();
        format!("\"a <new>\ncat {number}\",{number}.png,\"x, \"\"y\"\"\"\r\n")
    };
    scratch.write(
        "data/metadata.csv",
        format!("\u{feff}text,file_name,other\r\n{}", [3, 1, 2].map(row).concat()),
    );
}

fn in_a_split(scratch: &Scratch) {
    in_a_table(scratch);
    fs::rename(scratch.path("data"), scratch.path("train")).unwrap();
    add_pictures(scratch, &["test/1.png"]);
    fs::rename(scratch.path("train"), scratch.path("data/train")).unwrap();
}

fn add_pictures(scratch: &Scratch, names: &[&str]) {
    for name in names {
        picture(7).save(scratch.write(&format!("data/{name}"), "")).unwrap();
    }
}

#[test]
fn a_folder_of_kohyas_says_how_often_its_pictures_count_and_what_they_show() {
    let scratch = Scratch::new();
    add_pictures(&scratch, &["more/5_the cat/1.png", "more/2024_holiday/1.png"]);
    scratch.write("data/more/2024_holiday/1.txt", "");
    let mut tune = scratch.tune("sd", "out");
    (tune.steps, tune.epochs, tune.data.path) = (None, Some(1), scratch.path("data/more"));
    let events = finish(&tune);
    assert_eq!(events.iter().filter(|event| event.starts_with("Step")).count(), 6);
    for words in [
        "more: 2, which the numbers before their folders' names make 6",
        "captions that are empty: 1",
        "take their folder's name: 1",
    ] {
        assert!(events.iter().any(|event| event.contains(words)), "{events:#?}");
    }
}

#[rstest]
#[case::splits(&["training/1.png", "testing/1.png", "validation/1.png"], "", 1)]
#[case::nested_splits(&["set/train_images/1.png", "set/test_images/1.png", "other/test/1.png"], "", 2)]
#[case::listed(&["0_cat/1.png", "25_fox/1.png", "masks/1.png"], "0_cat/1.png,a\n25_fox/1.png,a\nmasks/1.png,a", 3)]
fn a_pass_has_the_pictures_that_imagefolder_would_take(
    #[case] names: &[&str],
    #[case] rows: &str,
    #[case] steps: usize,
) {
    let scratch = Scratch::new();
    for name in names {
        add_pictures(&scratch, &[&format!("more/{name}")]);
    }
    let mut tune = scratch.tune("sd", "out");
    if rows.is_empty() {
        tune.data.prompt = Some("a cat".to_owned());
    } else {
        scratch.write("data/more/metadata.csv", format!("file_name,text\n{rows}"));
    }
    (tune.steps, tune.epochs, tune.data.path) = (None, Some(1), scratch.path("data/more"));
    assert_eq!(finish(&tune).iter().filter(|event| event.starts_with("Step")).count(), steps);
}

#[rstest]
#[case::lines("2.txt", "a cat\n\na hat\n")]
#[case::list("metadata.jsonl", r#"{"file_name": "2.png", "text": ["a cat", "a hat"]}"#)]
fn each_use_of_a_picture_takes_one_of_its_captions(#[case] file: &str, #[case] text: &str) {
    let scratch = Scratch::new();
    let each_seed = || Vec::from_iter((0..8).map(|seed| result(&scratch, |tune| tune.seed = seed)));
    let results = |caption: &str| {
        scratch.write("data/2.txt", caption);
        each_seed()
    };
    let (cats, hats) = (results("a cat"), results("a hat"));
    fs::remove_file(scratch.path("data/2.txt")).unwrap();
    scratch.write(&format!("data/{file}"), text);
    let found = each_seed();
    assert!((0..8).all(|seed| found[seed] == cats[seed] || found[seed] == hats[seed]));
    assert!(found != cats && found != hats);
}

#[test]
fn a_huge_picture_is_made_small_before_it_is_widened() {
    let scratch = Scratch::new();
    replace(&scratch, "2.png", image::GrayImage::from_pixel(16, 16, [0].into()), ImageFormat::Png);
    let small = result(&scratch, |_| {});
    replace(&scratch, "2.png", image::GrayImage::from_pixel(7700, 7700, [0].into()), ImageFormat::Png);
    assert!(result(&scratch, |_| {}) == small);
}

#[rstest]
#[case::webp(|scratch: &Scratch| replace(scratch, "2.WEBP", picture(2), ImageFormat::WebP))]
#[case::misnamed(|scratch: &Scratch| replace(scratch, "2.JPG", picture(2), ImageFormat::Bmp))]
#[case::opaque_rgba(|scratch: &Scratch| replace(scratch, "2.png", DynamicImage::from(picture(2)).into_rgba8(), ImageFormat::Png))]
#[case::sixteen_bits(|scratch: &Scratch| replace(scratch, "2.png", DynamicImage::from(picture(2)).into_rgb16(), ImageFormat::Png))]
#[case::turned(turned)]
#[case::windows_caption(|scratch: &Scratch| drop(scratch.write("data/2.txt", "\u{feff}A <new>  cat 2\r\n\r\n")))]
#[case::no_newline(|scratch: &Scratch| drop(scratch.write("data/2.txt", "a <new> cat 2")))]
#[case::caption_in_capitals(|scratch: &Scratch| fs::rename(scratch.path("data/2.txt"), scratch.path("data/2.png.TXT")).unwrap())]
#[case::table(in_a_table)]
#[case::csv(in_a_csv)]
#[case::split(in_a_split)]
#[case::masks(|scratch: &Scratch| add_pictures(scratch, &["2-masklabel.png", "1_mask.png", "masks/1.png"]))]
#[case::regularisation(|scratch: &Scratch| add_pictures(scratch, &["reg/1_cat/1.png", "0_unused/1.png"]))]
#[case::strays(|scratch: &Scratch| drop(["._2.png", "Thumbs.db", "notes.txt", ".cache/4.png", "__MACOSX/5.jpg", "6.heic"].map(|name| scratch.write(&format!("data/{name}"), "x"))))]
fn a_variant_gives_the_clean_result(#[case] vary: fn(&Scratch)) {
    let scratch = Scratch::new();
    let clean = result(&scratch, |_| {});
    vary(&scratch);
    assert!(result(&scratch, |_| {}) == clean);
    scratch
        .write(if scratch.path("data/train").exists() { "data/train/2.txt" } else { "data/2.txt" }, "a dog");
    assert!(result(&scratch, |_| {}) != clean);
}

#[rstest]
#[case::grey(GrayImage::from_pixel(5, 900, Luma([255])).into())]
#[case::transparent(RgbaImage::from_pixel(1, 1, Rgba([9, 99, 0, 0])).into())]
fn these_are_white_at_any_size(#[case] picture: DynamicImage) {
    let scratch = Scratch::new();
    replace(&scratch, "2.png", RgbImage::from_pixel(16, 16, Rgb([255; 3])), ImageFormat::Png);
    let white = result(&scratch, |_| {});
    replace(&scratch, "2.png", picture, ImageFormat::Png);
    assert!(result(&scratch, |_| {}) == white);
}

#[test]
fn frames_are_in_the_order_of_their_numbers() {
    let (scratch, as_clip) =
        (Scratch::new(), |tune: &mut FineTune| tune.data = Data::clip(&tune.data.path, "a cat"));
    let clean = result(&scratch, as_clip);
    fs::rename(scratch.path("data/3.png"), scratch.path("data/10.png")).unwrap();
    assert!(result(&scratch, as_clip) == clean);
    fs::rename(scratch.path("data/10.png"), scratch.path("data/00.png")).unwrap();
    assert!(result(&scratch, as_clip) != clean);
}

fn cut_jpeg(scratch: &Scratch) {
    replace(scratch, "2.JPG", picture(2), ImageFormat::Jpeg);
    result(scratch, |_| {});
    let bytes = fs::read(scratch.path("data/2.JPG")).unwrap();
    scratch.write("data/2.JPG", &bytes[..bytes.len() - 20]);
}

#[rstest]
#[case(cut_jpeg, &["2.JPG", "ends early"])]
#[case(|scratch: &Scratch| drop(scratch.write("data/2.png", "")), &["2.png", "a whole PNG"])]
#[case(|scratch: &Scratch| drop(scratch.write("data/2.png", "version https://git-lfs.github.com/spec/v1")), &["2.png", "Git LFS"])]
#[case(|scratch: &Scratch| drop(scratch.write("data/2.txt", b"caf\xe9")), &["2.txt", "UTF-8"])]
#[case(|scratch: &Scratch| drop(scratch.write("data/2.txt", b"a\0 \0")), &["2.txt", "UTF-16"])]
#[case(|scratch: &Scratch| fs::remove_file(scratch.path("data/2.txt")).unwrap(), &["2.png", "2.txt", "--instance_prompt"])]
#[case(|scratch: &Scratch| fs::remove_dir_all(scratch.path("data")).unwrap(), &["cannot read", "data"])]
fn a_file_that_cannot_be_used_is_named_before_any_step(#[case] spoil: fn(&Scratch), #[case] words: &[&str]) {
    let scratch = Scratch::new();
    spoil(&scratch);
    assert_refused(
        scratch.tune("sd", "out").run(&|event| assert!(!format!("{event:?}").starts_with("Step"))),
        words,
    );
}

//! `gradzoo bench`.

use rstest::rstest;
use serde_json::Value;

use crate::{assert_refused, gradzoo};

#[rstest]
#[case("sd15", "unet", "off", "f32")]
#[case("sdxl-refiner", "unet", "off", "f32")]
#[case("sd21", "off", "ops", "f32")]
#[case("sdxl", "unet", "block", "f16")]
#[case("tune-a-video", "off", "block", "f16")]
#[case("hallo", "unet", "block", "f32")]
fn it_prints_one_line_of_json(
    #[case] family: &str,
    #[case] lora: &str,
    #[case] ckpt: &str,
    #[case] precision: &str,
) {
    let options = format!(
        "bench --tiny --latent 9 --steps 1 --family {family} --lora {lora} --ckpt {ckpt} --precision {precision}"
    );
    let run = gradzoo(&Vec::from_iter(options.split(' ')));
    assert_eq!((run.code, run.stdout.lines().count(), run.stderr.as_str()), (0, 1, ""));
    let line: Value = serde_json::from_str(&run.stdout).unwrap();
    assert_eq!(
        [&line["family"], &line["lora"], &line["ckpt"], &line["precision"]],
        [family, lora, ckpt, precision]
    );
    assert!(["step_s", "warm_up_s", "loss"].iter().all(|key| line[key].as_f64().unwrap() > 0.0), "{line}");
}

#[rstest]
#[case("family", "sd3")]
#[case("lora", "text")]
#[case("ckpt", "all")]
#[case("latent", "0")]
#[case("steps", "0")]
fn a_bad_option_is_named(#[case] option: &str, #[case] value: &str) {
    assert_refused(&gradzoo(&["bench", "--tiny", &format!("--{option}"), value]), &[option, value]);
}

#[test]
fn what_cannot_fit_in_memory_is_refused() {
    let run = gradzoo(&["bench", "--family", "tune-a-video", "--latent", "256", "--frames", "256"]);
    assert_refused(&run, &["latent", "GB of free memory"]);
}

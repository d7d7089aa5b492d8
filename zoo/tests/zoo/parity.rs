//! Every case agrees with PyTorch. That a wrong value is noticed is tested through the binary.

use gradzoo_zoo::parity;
use rstest::rstest;

use crate::fixture;

#[rstest]
#[case("sd15", 498)]
#[case("sd21", 458)]
#[case("sd21-text", 497)]
#[case("sdxl-refiner", 565)]
#[case("sd15-lora", 551)]
#[case("sdxl", 699)]
#[case("tune-a-video", 530)]
#[case("hallo-audio", 13)]
#[case("hallo", 1563)]
#[case("vae", 12)]
#[case("wav2vec2", 65)]
fn the_case_agrees(#[case] case: &str, #[case] tensors: usize) {
    let result = parity(&fixture(case)).unwrap();
    assert!(result.passed(), "\n{result}");
    assert_eq!(result.compared(), tensors);
}

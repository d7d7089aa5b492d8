//! Sounds as people have them.

use std::f64::consts::TAU;

use gradzoo_pipelines::Sound;
use rstest::rstest;

use crate::{Scratch, assert_refused, ffmpeg, plain_wav, wav};

fn tones(seconds: f64) -> f64 {
    0.4 * (TAU * 220.0 * seconds).sin() + 0.2 * (TAU * 510.0 * seconds).sin()
}

/// The root of the mean squared difference from half a second of the tones, away from the ends.
fn error(sound: &Sound) -> f64 {
    let square = |index: usize| (f64::from(sound.samples()[index]) - tones(index as f64 / 16_000.0)).powi(2);
    ((500..7500).map(square).sum::<f64>() / 7000.0).sqrt()
}

#[rstest]
#[case(1, 16, 1, 16_000)]
#[case(1, 8, 1, 8000)]
#[case(1, 16, 2, 44_100)]
#[case(1, 24, 2, 48_000)]
#[case(1, 32, 6, 96_000)]
#[case(3, 32, 1, 22_050)]
#[case(3, 64, 2, 32_000)]
fn any_wav_gives_the_same_sound(
    #[case] format: u16,
    #[case] bits: u16,
    #[case] channels: u16,
    #[case] rate: u32,
) {
    let encode = |value: f64| match (format, bits) {
        (3, 32) => (value as f32).to_le_bytes().to_vec(),
        (3, _) => value.to_le_bytes().to_vec(),
        (_, 8) => vec![(128.0 + 128.0 * value).round() as u8],
        _ => ((value * 2f64.powi(31)) as i32).to_le_bytes()[4 - usize::from(bits / 8)..].to_vec(),
    };
    let mut data = Vec::new();
    for seconds in (0..rate / 2).map(|index| f64::from(index) / f64::from(rate)) {
        // A tone that 16 kHz cannot hold must vanish, and so must what the channels have with opposite signs.
        let too_high = if rate > 22_000 { 0.1 * (TAU * 10_000.0 * seconds).sin() } else { 0.0 };
        for channel in 0..channels {
            let side = if channels == 1 { 0.0 } else { 0.2 * (-1f64).powi(channel.into()) };
            data.extend(encode(tones(seconds) + too_high + side));
        }
    }
    let sound =
        Sound::open(&Scratch::new().write("a.WAV", wav(format, channels, rate, bits, &data))).unwrap();
    assert!(sound.samples().len() == 8000 && error(&sound) < 0.04, "{}", error(&sound));
}

#[test]
fn a_wav_from_a_pipe_is_read_to_its_end() {
    for claimed in [u32::MAX, 0x7fff_f000] {
        let mut bytes = plain_wav((0..5001).map(|index| index as f32 / 6000.0));
        bytes[4..8].copy_from_slice(&claimed.saturating_add(36).to_le_bytes());
        bytes[40..44].copy_from_slice(&claimed.to_le_bytes());
        assert_eq!(Sound::open(&Scratch::new().write("a.wav", bytes)).unwrap().samples().len(), 5001);
    }
}

#[rstest]
#[case(plain_wav([].into_iter()), "no samples")]
#[case(plain_wav([0.0, f32::NAN].into_iter()), "a NaN")]
#[case(plain_wav([0.5; 9000].into_iter())[..20_000].to_vec(), "ends early")]
#[case(wav(1, 1, 1, 16, &[0; 8]), "sample rate is 1")]
#[case(wav(1, 0, 16_000, 16, &[0; 8]), "cannot be read")]
#[case(b"RIFF and then junk".to_vec(), "a whole WAV")]
#[case(Vec::new(), "an empty file")]
fn a_broken_wav_is_refused_by_its_name(#[case] bytes: Vec<u8>, #[case] cause: &str) {
    assert_refused(
        Sound::open(&Scratch::new().write("talk.wav", bytes)).map_err(Into::into),
        &["talk.wav", cause],
    );
}

#[test]
#[ignore = "needs ffmpeg"]
fn with_ffmpeg_other_formats_give_the_same_sound_and_a_playlist_is_refused() {
    let scratch = Scratch::new();
    let source =
        scratch.write("a.wav", plain_wav((0..8000).map(|index| tones(index as f64 / 16_000.0) as f32)));
    for name in ["-a: b.flac", "$(a).mp3", "a.m4a"] {
        ffmpeg(
            &["-i", source.to_str().unwrap(), "-ar", "44100", "-af", "pan=stereo|c0=c0|c1=c0"],
            &scratch.path(name),
        );
        let error = error(&Sound::open(&scratch.path(name)).unwrap());
        assert!(error < 0.04, "{name}: {error}");
    }
    assert!(error(&Sound::open(&scratch.copy(&scratch.path("$(a).mp3"), "misnamed.wav")).unwrap()) < 0.04);
    let playlist = scratch.write("list.mp3", "ffconcat version 1.0\nfile a.wav\n");
    assert_refused(Sound::open(&playlist).map_err(Into::into), &["list.mp3", "cannot be read"]);
}

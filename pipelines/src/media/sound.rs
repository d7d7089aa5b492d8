//! A sound as wav2vec2 takes it: one channel at 16 kHz.

use std::error::Error;
use std::fs::File;
use std::io::{ErrorKind, Read};
use std::path::{Path, PathBuf};

use gradzoo_models::Wav2Vec2Config;
use gradzoo_ops::files::FileError;
use rubato::audioadapter_buffers::direct::InterleavedSlice;
use rubato::{Async, FixedAsync, Resampler, SincInterpolationParameters, WindowFunction};
use symphonia::core::errors::Error as WavError;
use symphonia::core::formats::{FormatReader, TrackType};
use symphonia::core::io::MediaSourceStream;
use symphonia::default::formats::WavReader;

use super::ffmpeg::Ffmpeg;
use super::start::first_bytes;

const RATE: usize = Wav2Vec2Config::SAMPLE_RATE;
const MOST_MINUTES: usize = 30;
/// A program that writes a WAV to a pipe cannot know its length, and claims more samples than this.
const UNKNOWN_LENGTH: u64 = 1 << 28;

/// A sound, mixed to one channel and resampled to 16 kHz.
#[derive(Clone)]
pub struct Sound {
    path: PathBuf,
    samples: Vec<f32>,
}

impl Sound {
    /// Reads a WAV, or through `ffmpeg` the first sound in a file of another kind. It may last 30 minutes.
    pub fn open(path: &Path) -> Result<Self, FileError> {
        let start = first_bytes(path, "a sound")?;
        let samples = if start.starts_with(b"RIFF") && start.get(8..12) != Some(b"AVI ") {
            read_wav(path).map_err(|error| unreadable(path, "a whole WAV", error))?
        } else {
            read_other(path)?
        };
        let found = if samples.is_empty() {
            "no samples"
        } else if samples.len() > MOST_MINUTES * 60 * RATE {
            "a longer one"
        } else if samples.iter().any(|sample| !sample.is_finite()) {
            "a sample that is a NaN or an infinity"
        } else {
            return Ok(Self { path: path.to_owned(), samples });
        };
        Err(FileError::malformed(path, format!("a sound of up to {MOST_MINUTES} minutes"), found))
    }

    /// The file that it came from.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// From -1 to 1.
    pub fn samples(&self) -> &[f32] {
        &self.samples
    }
}

impl std::fmt::Debug for Sound {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Sound").field("path", &self.path).finish_non_exhaustive()
    }
}

fn unreadable(path: &Path, expected: &str, error: impl std::fmt::Display) -> FileError {
    FileError::malformed(path, expected, format!("one that cannot be read ({error})"))
}

fn read_wav(path: &Path) -> Result<Vec<f32>, Box<dyn Error>> {
    let stream = MediaSourceStream::new(Box::new(File::open(path)?), Default::default());
    let mut reader = WavReader::try_new(stream, Default::default())?;
    let track = reader.default_track(TrackType::Audio).ok_or("it has no sound")?;
    let format = track.codec_params.as_ref().and_then(|all| all.audio()).ok_or("it has no sound")?;
    let (rate, claimed) = (format.sample_rate.unwrap_or(0) as usize, track.num_frames);
    if !(1000..=768_000).contains(&rate) {
        return Err(format!("its sample rate is {rate}, and not from 1000 to 768000").into());
    }
    let channels = format.channels.as_ref().map_or(1, |channels| channels.count()).max(1);
    let mut decoder = symphonia::default::get_codecs().make_audio_decoder(format, &Default::default())?;

    let (mut mixed, mut interleaved) = (Vec::new(), Vec::<f32>::new());
    loop {
        let packet = match reader.next_packet() {
            Ok(Some(packet)) => packet,
            Ok(None) => break,
            Err(WavError::IoError(error)) if error.kind() == ErrorKind::UnexpectedEof => break,
            Err(error) => return Err(error.into()),
        };
        decoder.decode(&packet)?.copy_to_vec_interleaved(&mut interleaved);
        mixed.extend(interleaved.chunks(channels).map(|all| all.iter().sum::<f32>() / channels as f32));
        if mixed.len() > MOST_MINUTES * 60 * rate {
            return Err(format!("it is longer than {MOST_MINUTES} minutes").into());
        }
    }
    if claimed.is_some_and(|claimed| (mixed.len() as u64 + 1..UNKNOWN_LENGTH).contains(&claimed)) {
        return Err("it ends early".into());
    }
    resampled(mixed, rate)
}

fn resampled(samples: Vec<f32>, rate: usize) -> Result<Vec<f32>, Box<dyn Error>> {
    if rate == RATE || samples.is_empty() {
        return Ok(samples);
    }
    // The filter is as long in time at any rate, so that it keeps as much of the highest tones.
    let filter = SincInterpolationParameters::new(128 * rate.div_ceil(RATE), WindowFunction::BlackmanHarris2);
    let mut resampler =
        Async::<f32>::new_sinc(RATE as f64 / rate as f64, 1.0, &filter, 8192, 1, FixedAsync::Input)?;
    let input = InterleavedSlice::new(&samples, 1, samples.len())?;
    let mut output = resampler.process_all(&input, samples.len(), None)?.take_data();
    output.resize((samples.len() * RATE).div_ceil(rate), 0.0);
    Ok(output)
}

/// It stops a second past the limit. A sound that begins after its video gets silence before it.
fn read_other(path: &Path) -> Result<Vec<f32>, FileError> {
    let (filter, seconds) =
        (format!("aresample={RATE}:first_pts=0:rematrix_maxval=1"), (MOST_MINUTES * 60 + 1).to_string());
    let options = ["-map", "0:a:0", "-af", &filter, "-ac", "1", "-t", &seconds, "-f", "f32le", "pipe:"];
    let (running, _, mut output) = Ffmpeg::new().input(path)?.options(&options).start(path)?;
    let mut bytes = Vec::new();
    let read = output.read_to_end(&mut bytes).and_then(|_| running.finish());
    read.map_err(|error| unreadable(path, "a whole file with a sound", error))?;
    Ok(bytes.as_chunks().0.iter().map(|sample| f32::from_le_bytes(*sample)).collect())
}

//! Fine-tuning and sampling on the tiny pipelines in `fixtures/pipelines`.

mod animation;
mod clips;
mod corruption;
mod data;
mod endings;
mod files;
mod foreign;
mod logs;
mod sounds;
mod talks;
mod techniques;
mod training;

use std::path::{Path, PathBuf};
use std::sync::Mutex;

use burn::tensor::Device;
use gradzoo_ops::files::TensorFile;
use gradzoo_ops::{devices, stats};
use gradzoo_pipelines::{
    Data, Ending, Event, FineTune, Frames, ModelSource, Pipeline, PipelineError, Sampling,
};
use image::{Rgb, RgbImage};
use tempfile::TempDir;

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../fixtures/pipelines").join(name)
}

/// The tiny Hallo, with a VAE and a wav2vec2 that fit it.
fn hallo() -> ModelSource {
    let mut source = ModelSource::new(fixture("../hallo"));
    (source.vae, source.wav2vec) = (Some(fixture("../videos/vae")), Some(fixture("../wav2vec2/wav2vec2")));
    source
}

/// A WAV whose `format` is 1 for integers or 3 for floats, with these samples already encoded.
fn wav(format: u16, channels: u16, rate: u32, bits: u16, data: &[u8]) -> Vec<u8> {
    let chunk = |name: &[u8], body: &[u8]| [name, &(body.len() as u32).to_le_bytes(), body].concat();
    let (shorts, block) = (|a: u16, b: u16| u32::from(a) | u32::from(b) << 16, channels * bits / 8);
    let header =
        [shorts(format, channels), rate, rate * u32::from(block), shorts(block, bits)].map(u32::to_le_bytes);
    chunk(b"RIFF", &[b"WAVE".to_vec(), chunk(b"fmt ", &header.concat()), chunk(b"data", data)].concat())
}

/// One channel of floats at 16 kHz.
fn plain_wav(samples: impl Iterator<Item = f32>) -> Vec<u8> {
    wav(3, 1, 16_000, 32, &Vec::from_iter(samples.flat_map(f32::to_le_bytes)))
}

/// Runs the program with these arguments, and then the `output`. The tests that need it are ignored, and CI runs them.
fn ffmpeg(arguments: &[&str], output: &Path) {
    let mut command = std::process::Command::new("ffmpeg");
    assert!(command.args(["-v", "error", "-y"]).args(arguments).arg(output).status().unwrap().success());
}

fn device() -> Device {
    devices::from_env().unwrap().remove(0)
}

fn picture(number: u32) -> RgbImage {
    RgbImage::from_fn(24, 16, |x, y| Rgb([10 * x, 15 * y, 70 * number].map(|value| value as u8)))
}

/// A folder whose `data` has three pictures with captions.
struct Scratch(TempDir);

impl Scratch {
    fn new() -> Self {
        let scratch = Self(TempDir::with_prefix("mes données ").unwrap());
        for number in 1..=3 {
            picture(number).save(scratch.write(&format!("data/{number}.png"), "")).unwrap();
            scratch.write(&format!("data/{number}.txt"), format!("a <new> cat {number}\n"));
        }
        scratch
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn write(&self, name: &str, bytes: impl AsRef<[u8]>) -> PathBuf {
        std::fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        std::fs::write(self.path(name), bytes).unwrap();
        self.path(name)
    }

    fn copy(&self, from: &Path, name: &str) -> PathBuf {
        for file in walkdir::WalkDir::new(from)
            .into_iter()
            .map(Result::unwrap)
            .filter(|entry| entry.file_type().is_file())
        {
            let below = file.path().strip_prefix(from).unwrap().display();
            self.write(format!("{name}/{below}").trim_end_matches('/'), std::fs::read(file.path()).unwrap());
        }
        self.path(name)
    }

    /// Four steps on the data, into `output`.
    fn tune(&self, model: &str, output: &str) -> FineTune {
        let mut tune = FineTune::new(
            ModelSource::new(fixture(model)),
            Data::pictures(self.path("data")),
            self.path(output),
        );
        (tune.steps, tune.learning_rate) = (Some(4), Some(1e-2));
        tune
    }
}

/// Runs it to its end, and returns what it had to say.
#[track_caller]
fn finish(tune: &FineTune) -> Vec<String> {
    let events = Mutex::new(Vec::new());
    let ending = tune.run(&|event| {
        if let Event::Checked(report) = event {
            assert!(report.cells()[0].updated() > 0 || tune.steps < Some(3));
        }
        events.lock().unwrap().push(format!("{event:?}"));
    });
    match ending {
        Ok(Ending::Finished) => events.into_inner().unwrap(),
        Ok(Ending::NotTraining(Some(report))) => panic!("{report}"),
        other => panic!("{other:?}"),
    }
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(result: Result<T, PipelineError>, words: &[&str]) {
    let error = result.map(drop).unwrap_err().to_string();
    assert!(words.iter().all(|word| error.contains(word)), "{error}");
}

fn load(folder: &Path) -> Pipeline {
    Pipeline::load(&ModelSource::new(folder), &device()).unwrap()
}

fn sample(pipeline: &Pipeline) -> Frames {
    let mut sampling = Sampling::new("a <new> cat");
    sampling.steps = 2;
    pipeline.sample(&sampling, |_| {}).unwrap()
}

/// The names of the tensors whose values differ.
fn differing(first: &Path, second: &Path) -> Vec<String> {
    let files = [first, second].map(|path| TensorFile::open(path).unwrap());
    let hash = |file: &TensorFile, name| stats::fingerprint(&file.floats(name, &Device::flex()).unwrap());
    files[0].names().filter(|name| hash(&files[0], name) != hash(&files[1], name)).map(String::from).collect()
}

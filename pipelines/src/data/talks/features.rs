//! A clip's sound features: those of its set, or else ones that are computed once and kept in a file.

use std::path::{Path, PathBuf};

use burn::tensor::{Device, Tensor, TensorData};
use gradzoo_models::HalloConfig;
use gradzoo_ops::files::{FileError, LoneArray, write_tensors};
use gradzoo_ops::{params, stats};
use xxhash_rust::xxh3::Xxh3;

use crate::digest::hash_of;
use crate::once::make_once;
use crate::{HalloPipeline, PipelineError, Sound};

/// In the output folder. Its number is the version of the files, which can always be made again.
const FOLDER: &str = ".sound-features-1";

/// A file with one tensor, `[steps, layers, D]`.
pub(super) struct Features {
    path: PathBuf,
    pub(super) steps: usize,
    /// Of what they were made from. Computed ones may differ from machine to machine in their last bits.
    pub(super) digest: u128,
}

/// Computes the features that a set lacks.
pub(super) struct Listener<'a> {
    pipeline: &'a HalloPipeline,
    output: &'a Path,
    /// Of wav2vec2, once it has been needed.
    hash: Option<Xxh3>,
}

impl<'a> Listener<'a> {
    pub(super) fn new(pipeline: &'a HalloPipeline, output: &'a Path) -> Self {
        Self { pipeline, output, hash: None }
    }

    pub(super) fn features_of(&mut self, sound: &Path) -> Result<Features, PipelineError> {
        let wav2vec = self.pipeline.wav2vec()?;
        let of_weights = self.hash.get_or_insert_with(|| {
            let mut hash = Xxh3::new();
            params::values(wav2vec)
                .iter()
                .for_each(|(_, value)| hash.update(&stats::fingerprint(value).to_le_bytes()));
            hash.update(wav2vec.config().describe().as_bytes());
            hash
        });
        let mut hash = of_weights.clone();
        hash.update(&hash_of(sound)?.to_le_bytes());
        let (digest, folder) = (hash.digest128(), self.output.join(FOLDER));
        let path = folder.join(format!("{digest:032x}.safetensors"));
        make_once(&path, self.output, || {
            let features = self.pipeline.features(&Sound::open(sound)?, 1)?.into_data();
            std::fs::create_dir_all(&folder).map_err(|source| FileError::write(&folder, source))?;
            Ok(write_tensors(&path, &[("features".to_owned(), features)])?)
        })?;
        Ok(Features { digest, ..Features::open(&path, self.pipeline.model.config())? })
    }
}

impl Features {
    /// Reads all of the file once, so that it cannot spoil a run that has begun.
    pub(super) fn open(path: &Path, config: &HalloConfig) -> Result<Self, FileError> {
        let (array, steps) = open(path, config)?;
        let (step, mut is_finite) = (config.audio_features().iter().product::<usize>(), true);
        for index in 0..steps {
            is_finite &=
                array.floats(index * step..(index + 1) * step)?.iter().all(|value| value.is_finite());
        }
        if !is_finite {
            return Err(FileError::malformed(path, "finite features", "a NaN or an infinity"));
        }
        Ok(Self { path: path.to_owned(), steps, digest: hash_of(path)? })
    }

    /// What these `frames` hear, `[F * window, layers, D]`.
    pub(super) fn windows(
        &self,
        frames: std::ops::Range<usize>,
        config: &HalloConfig,
        device: &Device,
    ) -> Result<Tensor<3>, FileError> {
        let ((array, steps), [layers, width]) = (open(&self.path, config)?, config.audio_features());
        let wanted = Vec::from_iter(frames.flat_map(|frame| config.audio_window(frame, steps)));
        let (step, first, last) = (layers * width, wanted[0], wanted[wanted.len() - 1]);
        let stretch = array.floats(first * step..(last + 1) * step)?;
        let values = Vec::from_iter(
            wanted.iter().flat_map(|index| &stretch[(index - first) * step..][..step]).copied(),
        );
        Ok(Tensor::from_data(TensorData::new(values, [wanted.len(), layers, width]), device))
    }
}

/// With its number of steps.
fn open(path: &Path, config: &HalloConfig) -> Result<(LoneArray, usize), FileError> {
    let [layers, width] = config.audio_features();
    let refuse = |found: &str| {
        FileError::malformed(path, format!("features of the shape [steps, {layers}, {width}]"), found)
    };
    let array = LoneArray::open(path)?.ok_or_else(|| refuse("None"))?;
    match *array.shape() {
        [steps, own_layers, own_width] if steps > 0 && [own_layers, own_width] == [layers, width] => {
            Ok((array, steps))
        }
        ref shape => Err(refuse(&format!("{shape:?}"))),
    }
}

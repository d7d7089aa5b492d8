//! From the pictures of a catalogue to the samples of a run.

use std::collections::BTreeMap;

use burn::tensor::{Device, Tensor};
use gradzoo_families::Framing;
use gradzoo_models::Vae;
use gradzoo_ops::Rng;
use gradzoo_ops::files::FileError;
use image::DynamicImage;
use xxhash_rust::xxh3::{Xxh3, xxh3_64};

use super::buckets::Sizer;
use super::order::{Order, Turn};
use super::{Catalogue, Data};
use crate::fitting::Fitted;
use crate::{Event, Pipeline, PipelineError, Size, picture};

const CENTRE: f64 = 0.5;
const USUAL_FRAMES: usize = 24;

/// Data that has been read in full once, so no file can spoil a run that has begun.
pub(crate) struct Dataset {
    data: Data,
    catalogue: Catalogue,
    encoder: Encoder,
    /// Of each sample.
    sizes: Vec<Size>,
    order: Order,
    /// For each sample as it is, and then mirrored if that is asked for. Empty unless latents are cached.
    cache: Vec<Vec<Encoded>>,
    /// Of the pixels and the captions, in their order.
    pub(crate) digest: u64,
}

/// One use of a picture or a clip.
pub(crate) struct Sample {
    /// `[1, C, F, H, W]`, scaled for the UNet.
    pub(crate) latents: Tensor<5>,
    pub(crate) caption: String,
    pub(crate) framing: Framing,
}

struct Encoder {
    vae: Vae,
    device: Device,
}

/// The distribution of a sample's latents `[1, C, F, H, W]`.
#[derive(Clone)]
struct Encoded {
    mean: Tensor<5>,
    deviation: Tensor<5>,
    framing: Framing,
}

impl Dataset {
    /// Reads every picture, and encodes them if their latents are to be cached. `rng` gives their order.
    ///
    /// Each size must fit in memory, with the activations of this many `rows` for each frame.
    pub(crate) fn read(
        catalogue: Catalogue,
        data: &Data,
        pipeline: &Pipeline,
        rows: f64,
        rng: Rng,
        tell: &dyn Fn(Event<'_>),
    ) -> Result<Self, PipelineError> {
        let resolution = pipeline.size("resolution", data.size, rows)?;
        let sizer = Sizer::new(data.buckets.as_ref(), resolution, pipeline.vae.config().reduction())?;
        let encoder =
            Encoder { vae: pipeline.vae.clone(), device: pipeline.device.clone().without_autodiff() };
        let (mut sizes, mut cache, mut hash) = (Vec::new(), Vec::new(), Xxh3::new());
        let mut fitting = vec![resolution];
        for (index, caption) in catalogue.captions.iter().enumerate() {
            tell(Event::Reading { done: index, of: catalogue.captions.len() });
            let (mut size, mut frames) = (resolution, Vec::new());
            if data.is_clip {
                frames = catalogue.clip(data, &mut |frame| {
                    hash.update(frame.as_bytes());
                    Fitted::new(&frame, size, CENTRE, data.interpolation)
                })?;
                pipeline.size("resolution", Some(size), rows * frames.len() as f64)?;
            } else {
                let picture = picture::open(&catalogue.pictures[index])?;
                hash.update(picture.as_bytes());
                size = sizer.size_for(size_of(&picture));
                if !fitting.contains(&size) {
                    fitting.push(pipeline.size("aspect_ratio_buckets", Some(size), rows)?);
                }
                if data.cache_latents {
                    frames.push(Fitted::new(&picture, size, CENTRE, data.interpolation));
                }
            }
            hash.update(caption.joined().as_bytes());
            sizes.push(size);
            if !frames.is_empty() {
                let mut versions = vec![encoder.encode(&frames)?];
                if data.random_flip {
                    versions.push(encoder.encode(&Vec::from_iter(frames.into_iter().map(Fitted::mirrored)))?);
                }
                cache.push(versions);
            }
        }

        let mut buckets: BTreeMap<Size, Vec<usize>> = BTreeMap::new();
        for &sample in &catalogue.pass {
            buckets.entry(sizes[sample]).or_default().push(sample);
        }
        if data.buckets.is_some() {
            let counts =
                Vec::from_iter(buckets.iter().map(|(size, samples)| format!("{} of {size}", samples.len())));
            tell(Event::Note(&format!("buckets: {}", counts.join(", "))));
        }
        let order = Order::new(rng, buckets.into_values().collect());
        Ok(Self { data: data.clone(), catalogue, encoder, sizes, order, cache, digest: hash.digest() })
    }

    /// The samples in one pass.
    pub(crate) fn len(&self) -> usize {
        self.order.len()
    }

    /// Of the bucket that each sample is in.
    pub(crate) fn hash_of_sizes(&self) -> u64 {
        xxh3_64(String::from_iter(self.sizes.iter().map(|size| format!("{size} "))).as_bytes())
    }

    /// The sample whose `turn` it is. It depends on nothing else.
    pub(crate) fn sample(&self, turn: Turn) -> Result<Sample, PipelineError> {
        let (index, mut rng) = self.order.at(turn);
        let caption = self.catalogue.captions[index].for_one_use(&self.data, &rng);
        let (is_mirrored, place) =
            (rng.below(2) == 1 && self.data.random_flip, rng.below(1025) as f64 / 1024.0);
        let place = if self.data.center_crop { CENTRE } else { place };
        let Encoded { mean, deviation, framing } = self.encoded(index, place, is_mirrored)?;
        let noise = rng.normal(&mean.dims(), 1.0, &self.encoder.device).into_ranked::<5>();
        Ok(Sample { latents: self.encoder.scaled(mean + deviation * noise), caption, framing })
    }

    /// The samples that are held out, or without any, all. They are cut around their centre and have no noise.
    ///
    /// If there are more than `most`, they are taken at even distances.
    pub(crate) fn fixed_samples(&self, most: usize) -> impl Iterator<Item = Result<Sample, PipelineError>> {
        let held_out = &self.catalogue.held_out;
        let all = if held_out.is_empty() { self.sizes.len() } else { held_out.len() };
        let count = all.min(most);
        (0..count).map(move |number| {
            let place = number * all / count;
            let index = held_out.get(place).copied().unwrap_or(place);
            let Encoded { mean, framing, .. } = self.encoded(index, CENTRE, false)?;
            let caption = self.catalogue.captions[index].choices[0].clone();
            Ok(Sample { latents: self.encoder.scaled(mean), caption, framing })
        })
    }

    fn encoded(&self, index: usize, place: f64, is_mirrored: bool) -> Result<Encoded, PipelineError> {
        if let Some(versions) = self.cache.get(index) {
            return Ok(versions[usize::from(is_mirrored)].clone());
        }
        let picture = picture::open(&self.catalogue.pictures[index])?;
        let fitted = Fitted::new(&picture, self.sizes[index], place, self.data.interpolation);
        self.encoder.encode(&[if is_mirrored { fitted.mirrored() } else { fitted }])
    }
}

impl Encoder {
    fn encode(&self, frames: &[Fitted]) -> Result<Encoded, PipelineError> {
        let encoded: Vec<_> = frames
            .iter()
            .map(|frame| self.vae.encode(frame.to_tensor(&self.device)))
            .collect::<Result<_, _>>()?;
        let (means, log_variances): (Vec<_>, Vec<_>) = encoded.into_iter().unzip();
        let deviation = (Tensor::stack::<5>(log_variances, 2) * 0.5).exp();
        Ok(Encoded { mean: Tensor::stack(means, 2), deviation, framing: frames[0].framing })
    }

    fn scaled(&self, latents: Tensor<5>) -> Tensor<5> {
        latents * self.vae.config().scaling_factor()
    }
}

fn size_of(picture: &DynamicImage) -> Size {
    Size::new(picture.width() as usize, picture.height() as usize)
}

impl Catalogue {
    fn clip(
        &self,
        data: &Data,
        fit: &mut dyn FnMut(DynamicImage) -> Fitted,
    ) -> Result<Vec<Fitted>, FileError> {
        let Data { path, frames: wanted, first_frame, frame_step, .. } = data;
        let all: Box<dyn Iterator<Item = _>> = if self.pictures.is_empty() {
            Box::new(picture::gif_frames(path)?)
        } else {
            Box::new(self.pictures.iter().map(|frame| picture::open(frame)))
        };
        let (mut frames, mut first_size) = (Vec::new(), None);
        for (index, frame) in all.enumerate() {
            let frame = frame?;
            let size = size_of(&frame);
            if let Some(first) = Some(*first_size.get_or_insert(size)).filter(|first| *first != size) {
                return Err(FileError::malformed(
                    self.pictures.get(index).unwrap_or(path),
                    format!("the size of the first frame, {first}"),
                    size,
                ));
            }
            if index.checked_sub(*first_frame).is_some_and(|later| later.is_multiple_of(*frame_step)) {
                frames.push(fit(frame));
            }
            if frames.len() == wanted.unwrap_or(USUAL_FRAMES) {
                break;
            }
        }
        match wanted.unwrap_or(2) {
            least if frames.len() < least => {
                Err(FileError::malformed(path, format!("at least {least} frames to use"), frames.len()))
            }
            _ => Ok(frames),
        }
    }
}

//! From the pictures of a catalogue to the samples of a run.

use std::collections::BTreeMap;

use burn::tensor::Tensor;
use gradzoo_families::Framing;
use gradzoo_ops::Rng;
use gradzoo_ops::files::FileError;
use xxhash_rust::xxh3::{Xxh3, xxh3_64};

use super::buckets::Sizer;
use super::order::{Order, Turn, for_validation};
use super::{Catalogue, Data};
use crate::fitting::Fitted;
use crate::latents::{Codec, Posterior};
use crate::media::{Span, Video};
use crate::{Event, Pipeline, PipelineError, Size, picture};

const CENTRE: f64 = 0.5;
const USUAL_FRAMES: usize = 24;

/// Data that has been read in full once, so no file can spoil a run that has begun.
pub(crate) struct Dataset {
    data: Data,
    catalogue: Catalogue,
    codec: Codec,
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

#[derive(Clone)]
struct Encoded {
    posterior: Posterior,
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
        let codec = pipeline.codec();
        let (mut sizes, mut cache, mut hash) = (Vec::new(), Vec::new(), Xxh3::new());
        let mut fitting = vec![resolution];
        for (index, caption) in catalogue.captions.iter().enumerate() {
            tell(Event::Reading { done: index, of: catalogue.captions.len() });
            let (mut size, mut frames) = (resolution, Vec::new());
            if let Some(video) = &catalogue.video {
                frames = read_clip(video, data, size, &mut hash)?;
                pipeline.size("resolution", Some(size), rows * frames.len() as f64)?;
            } else {
                let picture = picture::open(&catalogue.pictures[index])?;
                hash.update(picture.as_bytes());
                size = sizer.size_for(Size::of(&picture));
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
                let mut versions = vec![Encoded::of(&codec, &frames)?];
                if data.random_flip {
                    versions.push(Encoded::of(
                        &codec,
                        &Vec::from_iter(frames.into_iter().map(Fitted::mirrored)),
                    )?);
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
        Ok(Self { data: data.clone(), catalogue, codec, sizes, order, cache, digest: hash.digest() })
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
        let Encoded { posterior, framing } = self.encoded(index, place, is_mirrored)?;
        Ok(Sample { latents: posterior.sample(&mut rng), caption, framing })
    }

    /// The samples that are held out, or without any, all. They are cut around their centre and have no noise.
    ///
    /// If there are more than `most`, they are taken at even distances.
    pub(crate) fn fixed_samples(&self, most: usize) -> impl Iterator<Item = Result<Sample, PipelineError>> {
        for_validation(&self.catalogue.held_out, self.sizes.len(), most).map(move |index| {
            let Encoded { posterior, framing } = self.encoded(index, CENTRE, false)?;
            let caption = self.catalogue.captions[index].choices[0].clone();
            Ok(Sample { latents: posterior.mean(), caption, framing })
        })
    }

    fn encoded(&self, index: usize, place: f64, is_mirrored: bool) -> Result<Encoded, PipelineError> {
        if let Some(versions) = self.cache.get(index) {
            return Ok(versions[usize::from(is_mirrored)].clone());
        }
        let picture = picture::open(&self.catalogue.pictures[index])?;
        let fitted = Fitted::new(&picture, self.sizes[index], place, self.data.interpolation);
        Encoded::of(&self.codec, &[if is_mirrored { fitted.mirrored() } else { fitted }])
    }
}

impl Encoded {
    fn of(codec: &Codec, frames: &[Fitted]) -> Result<Self, PipelineError> {
        let posterior = codec.encode(frames.iter().map(|frame| frame.to_tensor(&codec.device)))?;
        Ok(Self { posterior, framing: frames[0].framing })
    }
}

/// The frames of the `video` that `data` asks for, at this `size`. Each goes into the `hash`.
fn read_clip(video: &Video, data: &Data, size: Size, hash: &mut Xxh3) -> Result<Vec<Fitted>, FileError> {
    let span =
        Span { first: data.first_frame, step: data.frame_step, count: data.frames.unwrap_or(USUAL_FRAMES) };
    let mut frames = Vec::new();
    video.read(span, &mut |frame| {
        hash.update(frame.as_bytes());
        frames.push(if data.is_stretched() {
            Fitted::stretched(frame, size, data.interpolation)
        } else {
            Fitted::new(frame, size, CENTRE, data.interpolation)
        });
    })?;
    let least = data.frames.unwrap_or(2);
    if frames.len() < least {
        return Err(FileError::malformed(
            &data.path,
            format!("at least {least} frames to use"),
            frames.len(),
        ));
    }
    Ok(frames)
}

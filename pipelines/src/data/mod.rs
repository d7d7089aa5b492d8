//! What a model is fine-tuned on, and the order in which it is seen.

mod captions;
mod folder;
mod layout;

use std::path::{Path, PathBuf};

use burn::tensor::{Device, Tensor};
use gradzoo_families::Framing;
use gradzoo_models::Vae;
use gradzoo_ops::Rng;
use gradzoo_ops::files::FileError;
use xxhash_rust::xxh3::Xxh3;

use crate::error::{refuse, within};
use crate::picture::{self, Fitted};
use crate::{Event, PipelineError, Size};
pub(crate) use captions::Caption;
use folder::Listing;

const CENTRE: f64 = 0.5;
const USUAL_FRAMES: usize = 24;

/// Pictures, or one clip.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Data {
    /// The folder of pictures or of frames, or a GIF.
    pub path: PathBuf,
    /// Whether it is a clip, for Tune-A-Video.
    pub is_clip: bool,
    /// One prompt for all. Without it, each picture needs a caption.
    pub prompt: Option<String>,
    /// The key of the captions in a `metadata.jsonl` or `metadata.csv`. The default is `text`.
    pub caption_column: String,
    /// The default is what the model was made for.
    pub size: Option<Size>,
    /// Whether pictures are cut around their centre, and not at random.
    pub center_crop: bool,
    /// Whether half of the pictures are mirrored.
    pub random_flip: bool,
    /// Whether each picture goes through the VAE only once, cut around its centre. A clip always does.
    pub cache_latents: bool,
    /// How many frames of a clip are used. The default is all, up to 24.
    pub frames: Option<usize>,
    /// The first of them, from 0.
    pub first_frame: usize,
    /// The distance between them.
    pub frame_step: usize,
}

impl Data {
    /// The pictures in a folder and below it.
    pub fn pictures(folder: impl Into<PathBuf>) -> Self {
        Self {
            path: folder.into(),
            is_clip: false,
            prompt: None,
            caption_column: "text".to_owned(),
            size: None,
            center_crop: false,
            random_flip: false,
            cache_latents: false,
            frames: None,
            first_frame: 0,
            frame_step: 1,
        }
    }

    /// A folder of frames, or a GIF.
    pub fn clip(path: impl Into<PathBuf>, prompt: impl Into<String>) -> Self {
        Self { is_clip: true, prompt: Some(prompt.into()), ..Self::pictures(path) }
    }
}

/// The files of some [`Data`], before any picture is read.
pub(crate) struct Catalogue {
    data: Data,
    /// None for a GIF.
    pictures: Vec<PathBuf>,
    /// One for each sample.
    pub(crate) captions: Vec<Caption>,
    /// The samples of one pass. One that counts several times is there as often.
    pass: Vec<usize>,
}

/// Data that has been read in full once, so no file can spoil a run that has begun.
pub(crate) struct Dataset {
    catalogue: Catalogue,
    vae: Vae,
    device: Device,
    size: Size,
    /// For each sample as it is, and then mirrored if that is asked for. Empty unless latents are cached.
    cache: Vec<Vec<Encoded>>,
    /// Of the pixels and the captions, in their order.
    pub(crate) digest: u64,
    pub(crate) frames: usize,
}

/// The distribution of a sample's latents `[1, C, F, H, W]`.
#[derive(Clone)]
struct Encoded {
    mean: Tensor<5>,
    deviation: Tensor<5>,
    framing: Framing,
}

impl Catalogue {
    /// What lies in the folder `output` is not data.
    pub(crate) fn of(data: &Data, output: &Path, tell: &dyn Fn(Event<'_>)) -> Result<Self, PipelineError> {
        within("sample_frame_rate", data.frame_step, 1..=1_000_000)?;
        within("n_sample_frames", data.frames.unwrap_or(2), 2..=256)?;
        let prompt = data
            .prompt
            .as_ref()
            .map(|prompt| Caption::new(vec![prompt.clone()], "--instance_prompt".as_ref()));
        let list = |depth| {
            let listing = Listing::of(&data.path, depth, output)?;
            for path in &listing.left_out {
                tell(Event::Note(&format!(
                    "{} is left out, since its format is not supported",
                    path.display()
                )));
            }
            Ok::<_, FileError>(listing)
        };
        if data.is_clip {
            let pictures = if data.path.is_file() { Vec::new() } else { list(1)?.pictures };
            let Some(prompt) = prompt else {
                return refuse("instance_prompt", "what the clip shows", "nothing");
            };
            return Ok(Self { data: data.clone(), pictures, captions: vec![prompt], pass: vec![0] });
        }

        let mut listing = list(usize::MAX)?;
        let in_a_table = captions::in_tables(&listing);
        for note in layout::keep_subjects(&data.path, &mut listing, &in_a_table) {
            tell(Event::Note(&note));
        }
        let captions = match prompt {
            None => captions::read(&listing, &data.path, &data.caption_column)?,
            Some(prompt) => {
                if !listing.tables.is_empty()
                    || listing.pictures.iter().any(|picture| listing.caption_file(picture).is_some())
                {
                    tell(Event::Note("the captions are not used, since there is an --instance_prompt"));
                }
                vec![prompt; listing.pictures.len()]
            }
        };
        let mut pass = Vec::new();
        for (index, picture) in listing.pictures.iter().enumerate() {
            let counted =
                layout::counted_folder(&data.path, picture).filter(|_| !in_a_table.contains(picture));
            let repeats = counted.map_or(1, |(repeats, _)| repeats.max(1));
            pass.extend(std::iter::repeat_n(index, repeats));
        }
        let catalogue = Self { data: data.clone(), pictures: listing.pictures, captions, pass };
        catalogue.summarise(tell);
        Ok(catalogue)
    }

    fn summarise(&self, tell: &dyn Fn(Event<'_>)) {
        let mut summary = format!("pictures in {}: {}", self.data.path.display(), self.pictures.len());
        if self.pass.len() != self.pictures.len() {
            summary += &format!(
                ", which the numbers before their folders' names make {} in a pass",
                self.pass.len()
            );
        }
        tell(Event::Note(&summary));
        let note = |what: &str, has_it: fn(&Caption) -> bool| {
            let found: Vec<_> = self.captions.iter().filter(|caption| has_it(caption)).collect();
            if let Some(first) = found.first() {
                tell(Event::Note(&format!("{what}: {}, first {}", found.len(), first.source.display())));
            }
        };
        note("captions that are empty", |caption| caption.joined().trim().is_empty());
        note("pictures without a caption, which take their folder's name", |caption| {
            caption.is_of_its_folder
        });
        note("pictures with several captions, of which each use takes one", |caption| {
            caption.choices.len() > 1
        });
    }

    /// Reads every picture, and encodes them if their latents are to be cached.
    pub(crate) fn read(
        self,
        vae: &Vae,
        size: Size,
        device: &Device,
        tell: &dyn Fn(Event<'_>),
    ) -> Result<Dataset, PipelineError> {
        let (vae, device) = (vae.clone(), device.clone().without_autodiff());
        let mut set = Dataset { catalogue: self, vae, device, size, cache: Vec::new(), digest: 0, frames: 1 };
        let (Catalogue { data, pictures, captions, .. }, mut hash) = (&set.catalogue, Xxh3::new());
        for (index, caption) in captions.iter().enumerate() {
            tell(Event::Reading { done: index, of: captions.len() });
            let mut fit = |picture: image::DynamicImage| {
                hash.update(picture.as_bytes());
                Fitted::new(&picture, size, CENTRE)
            };
            let frames = if data.is_clip {
                set.catalogue.clip(&mut fit)?
            } else {
                vec![fit(picture::open(&pictures[index])?)]
            };
            hash.update(caption.joined().as_bytes());
            set.frames = frames.len();
            if data.cache_latents || data.is_clip {
                let mirrored =
                    data.random_flip.then(|| Vec::from_iter(frames.iter().cloned().map(Fitted::mirrored)));
                let versions = [frames]
                    .into_iter()
                    .chain(mirrored)
                    .map(|frames| set.encode(&frames))
                    .collect::<Result<_, _>>()?;
                set.cache.push(versions);
            }
        }
        Ok(Dataset { digest: hash.digest(), ..set })
    }

    fn clip(&self, fit: &mut dyn FnMut(image::DynamicImage) -> Fitted) -> Result<Vec<Fitted>, FileError> {
        let Data { path, frames: wanted, first_frame, frame_step, .. } = &self.data;
        let all: Box<dyn Iterator<Item = _>> = if self.pictures.is_empty() {
            Box::new(picture::gif_frames(path)?)
        } else {
            Box::new(self.pictures.iter().map(|frame| picture::open(frame)))
        };
        let (mut frames, mut first_size) = (Vec::new(), None);
        for (index, frame) in all.enumerate() {
            let frame = frame?;
            let size = Size::new(frame.width() as usize, frame.height() as usize);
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

impl Dataset {
    /// The samples in one pass.
    pub(crate) fn len(&self) -> usize {
        self.catalogue.pass.len()
    }

    /// The sample at this `position` of a run, which shuffles them anew for each pass: its latents
    /// `[1, C, F, H, W]`, scaled for the UNet, its caption and its framing. It depends on nothing else.
    pub(crate) fn sample(
        &self,
        rng: &Rng,
        position: usize,
    ) -> Result<(Tensor<5>, &str, Framing), PipelineError> {
        let (mut order, mut shuffle) =
            (self.catalogue.pass.clone(), rng.fork(&format!("pass {}", position / self.len())));
        (1..order.len()).for_each(|index| order.swap(index, shuffle.below(index + 1)));
        let (index, mut rng) = (order[position % self.len()], rng.fork(&format!("sample {position}")));
        let Catalogue { data, pictures, captions, .. } = &self.catalogue;
        let choices = &captions[index].choices;
        let caption = &choices[rng.fork("caption").below(choices.len())];
        let (is_mirrored, place) = (rng.below(2) == 1 && data.random_flip, rng.below(1025) as f64 / 1024.0);
        let Encoded { mean, deviation, framing } = match self.cache.get(index) {
            Some(versions) => versions[usize::from(is_mirrored)].clone(),
            None => {
                let fitted = Fitted::new(
                    &picture::open(&pictures[index])?,
                    self.size,
                    if data.center_crop { CENTRE } else { place },
                );
                self.encode(&[if is_mirrored { fitted.mirrored() } else { fitted }])?
            }
        };
        let noise = rng.normal(&mean.dims(), 1.0, &self.device).into_ranked::<5>();
        Ok(((mean + deviation * noise) * self.vae.config().scaling_factor(), caption, framing))
    }

    fn encode(&self, frames: &[Fitted]) -> Result<Encoded, PipelineError> {
        let encoded: Vec<_> = frames
            .iter()
            .map(|frame| self.vae.encode(frame.to_tensor(&self.device)))
            .collect::<Result<_, _>>()?;
        let (means, log_variances): (Vec<_>, Vec<_>) = encoded.into_iter().unzip();
        let deviation = (Tensor::stack::<5>(log_variances, 2) * 0.5).exp();
        Ok(Encoded { mean: Tensor::stack(means, 2), deviation, framing: frames[0].framing })
    }
}

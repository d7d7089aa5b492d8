//! Hallo's training set: videos of people who talk, each with its masks, its face's embedding and its sound.

mod clip;
mod features;
mod list;

use burn::tensor::Tensor;
use gradzoo_ops::Rng;
use xxhash_rust::xxh3::Xxh3;

use clip::{Clip, Reader};
use features::Listener;
pub(crate) use list::TalkFiles;

use super::order::{Order, Turn, choose, for_validation};
use crate::hallo::ClipInputs;
use crate::latents::Posterior;
use crate::media::Span;
use crate::{Event, FineTune, HalloPipeline, PipelineError, Size};

/// A set that has been read in full once, so no file can spoil a run that has begun. It keeps no frame in memory.
pub(crate) struct Talks {
    reader: Reader,
    clips: Vec<Clip>,
    held_out: Vec<usize>,
    order: Order,
    frames: usize,
    motion_frames: usize,
    /// Of the files' contents, wherever those are.
    pub(crate) digest: u64,
}

/// One use of a clip.
pub(crate) struct Talk {
    /// `[1, C, F, H, W]`, scaled for the UNet.
    pub(crate) latents: Tensor<5>,
    pub(crate) inputs: ClipInputs,
}

/// Which frames of a clip a sample has.
struct Cut {
    reference: usize,
    /// The first motion frame. The frames to denoise follow those.
    start: usize,
    has_grey_motion: bool,
}

impl Talks {
    /// For samples of this many `frames` and this `size`.
    pub(crate) fn read(
        files: Vec<TalkFiles>,
        tune: &FineTune,
        pipeline: &HalloPipeline,
        (frames, size): (usize, Size),
        tell: &dyn Fn(Event<'_>),
    ) -> Result<Self, PipelineError> {
        let (data, config) = (&tune.data, pipeline.model.config().clone());
        let reader =
            Reader { config, codec: pipeline.codec.clone(), size, interpolation: data.interpolation };
        let (mut listener, count) = (Listener::new(pipeline, &tune.output), files.len());
        let (mut usable, mut reasons) = (Vec::new(), Vec::new());
        for (index, files) in files.into_iter().enumerate() {
            tell(Event::Reading { done: index, of: count });
            match reader.check(files, data.motion_frames + frames, &mut listener, tell)? {
                Ok(clip) => usable.push(Some(clip)),
                Err(reason) => reasons.push(reason),
            }
        }
        let refusal = usable.is_empty().then(|| reasons.remove(0));
        reasons.iter().for_each(|reason| tell(Event::Note(&format!("a clip is left out: {reason}"))));
        if let Some(refusal) = refusal {
            return Err(refusal.into());
        }

        let split = tune.validation.as_ref().map_or(0.0, |validation| validation.split);
        let (mut clips, mut pass, mut held_out, mut hash) = (Vec::new(), Vec::new(), Vec::new(), Xxh3::new());
        for (index, is_held) in choose((usable.len(), "clips"), data.most_samples, split, tune.seed)? {
            if is_held { &mut held_out } else { &mut pass }.push(clips.len());
            clips.extend(usable[index].take());
        }
        clips.iter().for_each(|clip| hash.update(&clip.digest.to_le_bytes()));
        tell(Event::Note(&format!("clips in {}: {} of {count}", data.path.display(), clips.len())));
        let order = Order::new(Rng::new(tune.seed).fork("data"), vec![pass]);
        Ok(Self {
            reader,
            clips,
            held_out,
            order,
            frames,
            motion_frames: data.motion_frames,
            digest: hash.digest(),
        })
    }

    /// The samples in one pass.
    pub(crate) fn len(&self) -> usize {
        self.order.len()
    }

    /// The sample whose `turn` it is: frames in a row from anywhere in a clip, and any of its frames as the reference.
    pub(crate) fn sample(&self, turn: Turn, has_grey_motion: bool) -> Result<Talk, PipelineError> {
        let (index, mut rng) = self.order.at(turn);
        let clip = &self.clips[index];
        let start = rng.below(clip.length - self.motion_frames - self.frames + 1);
        let cut = Cut { reference: rng.below(clip.length), start, has_grey_motion };
        self.cut(clip, &cut, |posterior| posterior.sample(&mut rng))
    }

    /// The middle of each clip that is held out, or without any, of each clip. There are at most `most`.
    pub(crate) fn fixed_samples(&self, most: usize) -> impl Iterator<Item = Result<Talk, PipelineError>> {
        for_validation(&self.held_out, self.clips.len(), most).map(|index| {
            let clip = &self.clips[index];
            let start = (clip.length - self.motion_frames - self.frames) / 2;
            self.cut(clip, &Cut { reference: 0, start, has_grey_motion: false }, Posterior::mean)
        })
    }

    fn cut(
        &self,
        clip: &Clip,
        cut: &Cut,
        draw: impl FnOnce(Posterior) -> Tensor<5>,
    ) -> Result<Talk, PipelineError> {
        let (reader, frames, images) = (&self.reader, self.frames, 1 + self.motion_frames);
        let mut pictures = reader.frames_of(clip, Span::of(cut.reference, 1))?;
        pictures.extend(reader.frames_of(clip, Span::of(cut.start, self.motion_frames + frames))?);
        if cut.has_grey_motion {
            pictures[1..images].iter_mut().for_each(|picture| *picture = picture.zeros_like());
        }
        let latents = draw(reader.codec.encode(pictures)?);
        let first = cut.start + self.motion_frames;
        let inputs = ClipInputs {
            face: reader.face_of(clip)?,
            images: latents.clone().narrow(2, 0, images),
            audio: clip.features.windows(first..first + frames, &reader.config, &reader.codec.device)?,
            frames,
        };
        Ok(Talk { latents: latents.narrow(2, images, frames), inputs })
    }
}

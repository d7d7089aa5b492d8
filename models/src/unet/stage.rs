//! The down, mid and up blocks, which are one kind of thing.

use burn::module::Module;
use burn::tensor::Tensor;
use gradzoo_checkpointing::Block;

use super::UnetConfig;
use super::audio::Audio;
use super::flow::{Conditioning, Flow, with_motion_frames};
use super::motion::Motion;
use super::resnet::Resnet;
use super::spatial::Spatial;
use super::transformer::Sizes;
use crate::layers::{Conv, Init, enlarge, fold, unfold};

/// Layers of a resnet and perhaps transformers, then perhaps a change of resolution.
#[derive(Module, Debug)]
pub(super) struct Stage {
    attentions: Vec<Block<Spatial>>,
    resnets: Vec<Block<Resnet>>,
    audio_modules: Vec<Block<Audio>>,
    motion_modules: Vec<Block<Motion>>,
    downsamplers: Vec<Sampler>,
    upsamplers: Vec<Sampler>,
    level: usize,
}

#[derive(Module, Debug)]
struct Sampler {
    conv: Conv,
}

/// Where in the UNet a stage is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Place {
    Down,
    Mid,
    Up,
}

impl Stage {
    /// The stage at the level `index`, with one resnet for each of the widths in `inputs`.
    pub(super) fn new(
        init: &mut Init,
        config: &UnetConfig,
        place: Place,
        index: usize,
        inputs: &[usize],
    ) -> Self {
        let (level, finer) = (config.levels[index], config.levels[index.saturating_sub(1)]);
        // The mid block's second resnet stands alone.
        let (layers, attends) = match place {
            Place::Down => (inputs.len(), level.attends_down),
            Place::Mid => (1, true),
            Place::Up => (inputs.len(), level.attends_up),
        };
        let attending = 0..if attends { layers } else { 0 };
        let attentions =
            attending.clone().map(|_| Block::deterministic(Spatial::spatial(init, config, level))).collect();
        let resnet = |&width| Block::deterministic(Resnet::new(init, config, width, level.width));
        let resnets = inputs.iter().map(resnet).collect();

        let (mut audio_modules, mut motion_modules) = (Vec::new(), Vec::new());
        if let Some(hallo) = config.hallo_layers() {
            audio_modules.extend(attending.map(|layer| {
                // The published weights are this narrow inside.
                let is_narrow = place == Place::Up || (place == Place::Down && layer == 0);
                let width = if is_narrow { finer.width } else { level.width };
                let sizes = Sizes { width, ..config.transformer_sizes(level) };
                Block::deterministic(Audio::audio(init, sizes, hallo.audio_width))
            }));
            motion_modules
                .extend((0..layers).map(|_| Block::deterministic(Motion::new(init, hallo, level.width))));
        }

        let mut sampler = |is_there: bool, stride| {
            let conv = is_there.then(|| Conv::new(init, level.width, level.width, 3).with_stride(stride));
            Vec::from_iter(conv.map(|conv| Sampler { conv }))
        };
        Self {
            attentions,
            resnets,
            audio_modules,
            motion_modules,
            downsamplers: sampler(place == Place::Down && index + 1 < config.levels.len(), 2),
            upsamplers: sampler(place == Place::Up && index > 0, 1),
            level: index,
        }
    }

    /// Whether it has motion modules that never run. They follow a spatial transformer, and it has none.
    pub(super) fn skips_motion(&self) -> bool {
        self.attentions.is_empty() && !self.motion_modules.is_empty()
    }

    /// Pushes a skip after every layer and after the downsampler.
    pub(super) fn down(&self, (mut flow, conditioning): (Flow, Conditioning)) -> Flow {
        for index in 0..self.resnets.len() {
            flow = self.layer(index, flow, &conditioning);
            flow.skips.push(flow.x.clone());
        }
        for sampler in &self.downsamplers {
            flow.x = sampler.conv.forward(flow.x);
            flow.skips.push(flow.x.clone());
        }
        flow
    }

    pub(super) fn mid(&self, (flow, conditioning): (Flow, Conditioning)) -> Flow {
        (0..self.resnets.len()).fold(flow, |flow, index| self.layer(index, flow, &conditioning))
    }

    /// Pops a skip before every layer, and ends at the size of the next one.
    pub(super) fn up(&self, (mut flow, conditioning): (Flow, Conditioning)) -> Flow {
        for index in 0..self.resnets.len() {
            flow.x = Tensor::cat([flow.x].into_iter().chain(flow.skips.pop()).collect(), 1);
            flow = self.layer(index, flow, &conditioning);
        }
        if let (Some(sampler), Some(next)) = (self.upsamplers.first(), flow.skips.last()) {
            flow.x = sampler.conv.forward(enlarge(flow.x, next.dims()[2], next.dims()[3]));
        }
        flow
    }

    fn layer(&self, index: usize, Flow { x, skips, mut bank }: Flow, conditioning: &Conditioning) -> Flow {
        let Conditioning { time, context, frames, norm_frames, animation } = conditioning;
        let x = self.resnets[index].call((x, time.clone(), *norm_frames), Resnet::forward);
        let Some(spatial) = self.attentions.get(index) else {
            return Flow { x, skips, bank };
        };
        let Some(animation) = animation else {
            let (x, entries) = spatial.call((x, (context.clone(), None, *frames)), Spatial::forward);
            bank.extend(entries);
            return Flow { x, skips, bank };
        };

        // The bank is empty from the start if the reference image is dropped.
        let entry = (!bank.is_empty()).then(|| bank.remove(0));
        let reference = entry.as_ref().map(|entry| animation.reference(entry, *frames));
        let (x, _) = spatial.call((x, (context.clone(), reference, *frames)), Spatial::forward);
        let audio = (animation.audio.clone(), animation.masks[self.level].clone(), animation.scales);
        let x = self.audio_modules[index].call((x, audio), Audio::forward);
        let (x, earlier) = with_motion_frames(x, *frames, entry);
        let x = self.motion_modules[index].call((x, earlier + frames), Motion::forward);
        Flow { x: fold(unfold(x, earlier + frames).narrow(2, earlier, *frames)), skips, bank }
    }
}

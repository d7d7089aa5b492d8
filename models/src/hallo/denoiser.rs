//! Hallo's denoiser: a UNet whose layers also attend to the reference image, to the audio and along time.

use burn::module::Module;
use burn::tensor::Tensor;
use gradzoo_checkpointing::{Block, Tensors};
use gradzoo_ops::AnyTensor;

use super::audio::{Audio, AudioInput};
use super::denoiser_config::HalloLayers;
use super::motion::Motion;
use super::reference::Bank;
use crate::layers::{Init, fold, pixels, take_rows, unfold};
use crate::unet::{
    Blueprint, Cargo, Conditioning, Place, Resnet, Sampler, Sizes, Spatial, SpatialInput, Stage,
};

/// How many all-zero motion frames the original gives a clip whose reference image is dropped.
pub(super) const BLANK_MOTION_FRAMES: usize = 4;

#[derive(Module, Debug)]
pub(super) struct HalloStage {
    attentions: Vec<Block<Spatial>>,
    resnets: Vec<Block<Resnet>>,
    audio_modules: Vec<Block<Audio>>,
    motion_modules: Vec<Block<Motion>>,
    downsamplers: Vec<Sampler>,
    upsamplers: Vec<Sampler>,
    level: usize,
}

impl HalloStage {
    pub(super) fn new(init: &mut Init, blueprint: &Blueprint<'_>, layers: &HalloLayers) -> Self {
        let (level, finer) = (blueprint.level(), blueprint.config.levels[blueprint.index.saturating_sub(1)]);
        let (attentions, resnets) = (blueprint.attentions(init), blueprint.resnets(init));
        let mut audio_modules = Vec::new();
        for layer in 0..attentions.len() {
            // The published weights are this narrow inside.
            let is_narrow = blueprint.place == Place::Up || (blueprint.place == Place::Down && layer == 0);
            let width = if is_narrow { finer.width } else { level.width };
            let sizes = Sizes { width, ..blueprint.config.transformer_sizes(level) };
            audio_modules.push(Block::deterministic(Audio::audio(init, sizes, layers.audio_width)));
        }
        let motion = |_| Block::deterministic(Motion::new(init, layers, level.width));
        Self {
            attentions,
            resnets,
            audio_modules,
            motion_modules: (0..blueprint.followed_resnets()).map(motion).collect(),
            downsamplers: blueprint.downsamplers(init),
            upsamplers: blueprint.upsamplers(init),
            level: blueprint.index,
        }
    }

    /// Whether its motion modules never run. They follow a spatial transformer, and it has none.
    pub(super) fn skips_motion(&self) -> bool {
        self.attentions.is_empty()
    }
}

impl Stage for HalloStage {
    fn layers(&self) -> usize {
        self.resnets.len()
    }

    fn sampler(&self) -> Option<&Sampler> {
        self.downsamplers.first().or(self.upsamplers.first())
    }
}

/// What drives the denoiser.
#[derive(Clone)]
pub(super) struct Animation {
    /// Each spatial transformer takes the first entry. It is empty from the start if the reference image is dropped.
    pub(super) bank: Bank,
    /// `[B * F, L, D]`.
    pub(super) audio: Tensor<3>,
    /// For each level, those of the background, the face and the lips, `[B * F, H * W]`.
    pub(super) masks: Vec<[Tensor<2>; 3]>,
    pub(super) scales: [f64; 3],
    /// For each folded row, the bank's row that it sees as its reference image. It is empty if none sees one.
    pub(super) reference_rows: Vec<usize>,
    /// The bank's rows that are the motion frames, clip after clip.
    pub(super) motion_rows: Vec<usize>,
}

impl Cargo<HalloStage> for Animation {
    /// `[B * F, C, H, W]` to `[B * F, C', H, W]`.
    fn layer(
        &mut self,
        stage: &HalloStage,
        index: usize,
        x: Tensor<4>,
        conditioning: &Conditioning,
    ) -> Tensor<4> {
        let x = Resnet::call(&stage.resnets[index], x, conditioning);
        let Some(spatial) = stage.attentions.get(index) else {
            return x;
        };
        let frames = conditioning.frames;
        let entry = if self.bank.0.is_empty() { None } else { Some(self.bank.0.remove(0)) };
        let also_visible = entry.as_ref().and_then(|entry| rows_of(entry, &self.reference_rows));
        let x = spatial
            .call(SpatialInput { also_visible, ..SpatialInput::new(x, conditioning) }, Spatial::forward);

        let (audio, masks) = (self.audio.clone(), self.masks[stage.level].clone());
        let x = stage.audio_modules[index]
            .call(AudioInput { x, audio, masks, scales: self.scales }, Audio::forward);

        let (x, earlier) = self.with_motion_frames(x, frames, entry);
        let x = stage.motion_modules[index].call((x, earlier + frames), Motion::forward);
        fold(unfold(x, earlier + frames).narrow(2, earlier, frames))
    }
}

impl Animation {
    /// Puts each clip's `M` motion frames in front of its `frames`: `[B * F, C, H, W]` to `[B * (M + F), C, H, W]`, and `M`.
    fn with_motion_frames(
        &self,
        x: Tensor<4>,
        frames: usize,
        entry: Option<Tensor<3>>,
    ) -> (Tensor<4>, usize) {
        let [rows, channels, height, width] = x.dims();
        let clips = rows / frames;
        let earlier = match entry.map(|entry| rows_of(&entry, &self.motion_rows)) {
            Some(Some(tokens)) => unfold(pixels(tokens, height, width), self.motion_rows.len() / clips),
            Some(None) => return (x, 0),
            None => {
                Tensor::zeros([clips, channels, BLANK_MOTION_FRAMES, height, width], (&x.device(), x.dtype()))
            }
        };
        let count = earlier.dims()[2];
        (fold(Tensor::cat(vec![earlier, unfold(x, frames)], 2)), count)
    }
}

/// Some rows of an entry of the bank, `[N, H * W, C]`, unless they are none.
fn rows_of(entry: &Tensor<3>, rows: &[usize]) -> Option<Tensor<3>> {
    (!rows.is_empty()).then(|| take_rows(entry.clone(), rows.iter().copied()))
}

impl Tensors for Animation {
    fn map_floats(self, replace: &mut dyn FnMut(AnyTensor) -> AnyTensor) -> Self {
        let (bank, audio, masks) = (self.bank, self.audio, self.masks).map_floats(replace);
        Self { bank, audio, masks, ..self }
    }
}

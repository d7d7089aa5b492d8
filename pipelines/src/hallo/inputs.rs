//! The conditions of one clip, and of a batch of them.

use std::path::Path;

use burn::tensor::{Device, Tensor, TensorData};
use gradzoo_models::{HalloConditions, HalloConfig};
use gradzoo_ops::AnyTensor;
use gradzoo_ops::files::FileError;
use image::GrayImage;

use super::masks::{Masks, scaled};
use crate::Size;

/// What is the same in all frames of a video.
#[derive(Clone)]
pub(crate) struct FaceInputs {
    /// `[1, E]`.
    embedding: Tensor<2>,
    /// `[1, 3, h, w]`.
    region: Tensor<4>,
    /// For each level, `[1, H * W]` of the background, the face and the lips.
    masks: Vec<[Tensor<2>; 3]>,
}

#[derive(Clone)]
pub(crate) struct ClipInputs {
    pub(crate) face: FaceInputs,
    /// The latents `[1, C, 1 + M, H, W]` of the reference image, and then of the motion frames.
    pub(crate) images: Tensor<5>,
    /// `[F * window, layers, D]`.
    pub(crate) audio: Tensor<3>,
    pub(crate) frames: usize,
}

impl FaceInputs {
    /// For frames of this `size`. The `embedding` comes from the file `source`.
    pub(crate) fn new(
        config: &HalloConfig,
        (source, embedding): (&Path, Vec<f32>),
        masks: &Masks,
        size: Size,
        device: &Device,
    ) -> Result<Self, FileError> {
        let (width, [channels, scale]) = (config.face_width(), config.region_form());
        if embedding.len() != width {
            return Err(FileError::malformed(
                source,
                format!("an embedding of {width} numbers"),
                embedding.len(),
            ));
        }
        let row = |mask: &GrayImage, size: Size| {
            let shares = Vec::from_iter(scaled(mask, size).iter().map(|&value| f32::from(value) / 255.0));
            Tensor::<2>::from_data(TensorData::new(shares, [1, size.height * size.width]), device)
        };
        let level = |level: usize| {
            let size = Size::new(size.width.div_ceil(scale << level), size.height.div_ceil(scale << level));
            masks.parts.each_ref().map(|mask| row(mask, size))
        };
        Ok(Self {
            embedding: Tensor::from_data(TensorData::new(embedding, [1, width]), device),
            region: row(&masks.region, size).reshape([1, 1, size.height, size.width]).repeat_dim(1, channels),
            masks: (0..config.denoiser().levels()).map(level).collect(),
        })
    }
}

impl ClipInputs {
    /// At least one of these `clips`, all of one size, as constants on `device`.
    pub(crate) fn stack(clips: &[Self], device: &Device) -> HalloConditions {
        fn joined<const D: usize>(parts: impl Iterator<Item = Tensor<D>>, device: &Device) -> Tensor<D> {
            AnyTensor::from(Tensor::cat(parts.collect(), 0)).constant_on(device).into_ranked()
        }
        let windows = |clip: &Self| {
            let [rows, layers, width] = clip.audio.dims();
            clip.audio.clone().reshape([1, clip.frames, rows / clip.frames, layers, width])
        };
        let mask = |level: usize, part: usize| {
            joined(
                clips.iter().map(|clip| clip.face.masks[level][part].clone().repeat_dim(0, clip.frames)),
                device,
            )
        };
        HalloConditions::new(
            joined(clips.iter().map(|clip| clip.images.clone().squeeze_dim::<4>(0).swap_dims(0, 1)), device),
            joined(clips.iter().map(|clip| clip.face.embedding.clone()), device),
            joined(clips.iter().map(|clip| clip.face.region.clone()), device),
            joined(clips.iter().map(windows), device),
            (0..clips[0].face.masks.len()).map(|level| [0, 1, 2].map(|part| mask(level, part))).collect(),
        )
    }
}

//! Scaling and cutting a picture to the size that a model takes.

use burn::tensor::{Device, Tensor, TensorData};
use gradzoo_families::Framing;
use image::imageops::{self, FilterType};
use image::{DynamicImage, Rgb, Rgb32FImage};

use crate::Size;

/// A picture with far more pixels than this is first made smaller in its own type, since as floats it takes 20 bytes a pixel.
const MOST_WIDENED: f64 = 3.2e7;

/// The filter with which pictures are scaled.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "they are Pillow's filters of these names")]
pub enum Interpolation {
    #[default]
    Lanczos,
    Bicubic,
    Bilinear,
    Nearest,
}

impl Interpolation {
    fn filter(self) -> FilterType {
        match self {
            Self::Lanczos => FilterType::Lanczos3,
            Self::Bicubic => FilterType::CatmullRom,
            Self::Bilinear => FilterType::Triangle,
            Self::Nearest => FilterType::Nearest,
        }
    }
}

/// A picture that has been cut to a size.
pub(crate) struct Fitted {
    pixels: Rgb32FImage,
    pub(crate) framing: Framing,
    /// The columns of the scaled picture that were cut off after it.
    cut_after: f32,
}

impl Fitted {
    /// Scales `picture` to cover `size`, and cuts off what is over. `place` is the share of that which goes before.
    /// What is transparent becomes white.
    pub(crate) fn new(picture: &DynamicImage, size: Size, place: f64, interpolation: Interpolation) -> Self {
        let (own, wanted) = (
            [picture.height(), picture.width()].map(f64::from),
            [size.height, size.width].map(|side| side as f64),
        );
        let scale = f64::max(wanted[0] / own[0], wanted[1] / own[1]);
        let kept = [0, 1].map(|axis| (wanted[axis] / scale).round().clamp(1.0, own[axis]));
        let start = [0, 1].map(|axis| ((own[axis] - kept[axis]) * place).round());
        let cut = picture.crop_imm(start[1] as u32, start[0] as u32, kept[1] as u32, kept[0] as u32);
        let pixels = scaled(cut, size, scale, interpolation);
        let [original, crop, target] = [own, start.map(|start| (start * scale).round()), wanted]
            .map(|pair| pair.map(|value| value as f32));
        let cut_after = ((own[1] - kept[1] - start[1]) * scale).round() as f32;
        Self { pixels, framing: Framing { original, crop, target }, cut_after }
    }

    /// Scales all of `picture` to `size`, whatever that does to its shape.
    pub(crate) fn stretched(picture: &DynamicImage, size: Size, interpolation: Interpolation) -> Self {
        let [original, target] =
            [Size::of(picture), size].map(|size| [size.height as f32, size.width as f32]);
        let scale = f32::max(target[0] / original[0], target[1] / original[1]);
        let pixels = scaled(picture.clone(), size, scale.into(), interpolation);
        Self { pixels, framing: Framing { original, crop: [0.0; 2], target }, cut_after: 0.0 }
    }

    /// The same part of the mirrored picture.
    pub(crate) fn mirrored(mut self) -> Self {
        std::mem::swap(&mut self.framing.crop[1], &mut self.cut_after);
        Self { pixels: imageops::flip_horizontal(&self.pixels), ..self }
    }

    /// `[1, 3, h, w]`, from -1 to 1.
    pub(crate) fn to_tensor(&self, device: &Device) -> Tensor<4> {
        let planes =
            (0..3).flat_map(|channel| self.pixels.pixels().map(move |pixel| 2.0 * pixel[channel] - 1.0));
        let shape = [1, 3, self.pixels.height() as usize, self.pixels.width() as usize];
        Tensor::from_data(TensorData::new(planes.collect::<Vec<f32>>(), shape), device)
    }
}

/// Neither side grows by more than `scale`.
fn scaled(mut picture: DynamicImage, size: Size, scale: f64, interpolation: Interpolation) -> Rgb32FImage {
    let [width, height] = [picture.width(), picture.height()].map(f64::from);
    let share = f64::max((MOST_WIDENED / (height * width)).sqrt(), 2.0 * scale);
    if share < 0.75 {
        picture = picture.thumbnail_exact((width * share).ceil() as u32, (height * share).ceil() as u32);
    }
    let picture = picture.into_rgba16();
    let opaque = Rgb32FImage::from_fn(picture.width(), picture.height(), |x, y| {
        let [red, green, blue, alpha] = picture[(x, y)].0.map(|value| f32::from(value) / 65_535.0);
        Rgb([red, green, blue].map(|value| value * alpha + (1.0 - alpha)))
    });
    let mut pixels = imageops::resize(&opaque, size.width as u32, size.height as u32, interpolation.filter());
    // Pillow's result is in bytes too.
    pixels.iter_mut().for_each(|value| *value = (255.0 * *value).round() / 255.0);
    pixels
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mirrored_picture_has_the_crop_of_its_mirror_image() {
        let picture = DynamicImage::from(image::RgbImage::from_fn(48, 16, |x, _| Rgb([5 * x as u8; 3])));
        let fit = |picture: &DynamicImage, place| {
            Fitted::new(picture, Size::square(8), place, Interpolation::Lanczos)
        };
        let (mirrored, expected) = (fit(&picture, 0.25).mirrored(), fit(&picture.fliph(), 0.75));
        assert_eq!((mirrored.framing.crop, expected.framing.crop), ([0.0, 12.0], [0.0, 12.0]));
        assert!(mirrored.pixels.iter().zip(expected.pixels.iter()).all(|(a, b)| (a - b).abs() < 0.005));
    }
}

//! Hallo's masks, from the rectangles around a face and its lips.
//!
//! The original stretches blurred bytes to their full range, which multiplies any rounding. So the scaling and the blur
//! here round where OpenCV's and Pillow's do.

use std::fmt;
use std::str::FromStr;

use image::{GrayImage, Luma};

use crate::Size;

/// The side at which the masks are blurred, and the widths of the blurs.
const SIDE: u32 = 64;
const FACE_BLUR: usize = 51;
const LIP_BLUR: usize = 31;

/// Part of a picture, in its pixels. It parses from `LEFT,TOP,RIGHT,BOTTOM`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rectangle {
    /// From and to, across and then down.
    pub(super) spans: [[f64; 2]; 2],
}

impl Rectangle {
    /// With these edges.
    pub fn new(left: f64, top: f64, right: f64, bottom: f64) -> Self {
        Self { spans: [[left, right], [top, bottom]] }
    }

    pub(super) fn has_area(&self) -> bool {
        self.spans.iter().all(|[from, to]| from.is_finite() && to.is_finite() && to - from >= 1.0)
    }

    pub(super) fn holds_centre_of(&self, other: &Self) -> bool {
        let holds = |([from, to], [a, b]): (&[f64; 2], &[f64; 2])| (*from..=*to).contains(&a.midpoint(*b));
        self.spans.iter().zip(&other.spans).all(holds)
    }

    /// White within it, after it has grown by `factor` around its centre and slid inward from the borders.
    fn painted(&self, picture: Size, factor: f64) -> GrayImage {
        let [across, down] = [0, 1].map(|axis| {
            let [from, to] = self.spans[axis].map(f64::round_ties_even);
            let (centre, half) = (from.midpoint(to).floor(), ((to - from) * factor / 2.0).floor());
            let side = [picture.width, picture.height][axis] as f64;
            let start = (centre - half).min(side - 2.0 * half).max(0.0);
            start..start + 2.0 * half
        });
        GrayImage::from_fn(picture.width as u32, picture.height as u32, |x, y| {
            Luma([if across.contains(&f64::from(x)) && down.contains(&f64::from(y)) { 255 } else { 0 }])
        })
    }
}

impl fmt::Display for Rectangle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [[left, right], [top, bottom]] = self.spans;
        write!(f, "{left},{top},{right},{bottom}")
    }
}

impl FromStr for Rectangle {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let edges: Result<Vec<f64>, _> =
            text.trim_matches(['[', ']', '(', ')', ' ']).split(',').map(|edge| edge.trim().parse()).collect();
        match edges.as_deref() {
            Ok(&[left, top, right, bottom]) => Ok(Self::new(left, top, right, bottom)),
            _ => Err("expected LEFT,TOP,RIGHT,BOTTOM in pixels, such as 150,120,370,400"),
        }
    }
}

/// As the original stores them. Each may have any size, and is stretched over the picture.
pub(crate) struct Masks {
    /// Where the face may be.
    pub(crate) region: GrayImage,
    /// Where the sound moves the background, the face and the lips.
    pub(crate) parts: [GrayImage; 3],
}

impl Masks {
    /// Each rectangle grows by its factor first. There are none if one of them is too small to leave a trace.
    pub(crate) fn around(picture: Size, face: (Rectangle, f64), lips: (Rectangle, f64)) -> Option<Self> {
        let region = face.0.painted(picture, face.1);
        let face = at_full_range(blurred(&shrunk(&region), FACE_BLUR))?;
        let lips = at_full_range(blurred(&shrunk(&lips.0.painted(picture, lips.1)), LIP_BLUR))?;
        let background = |x, y| Luma([((1.0 - f64::from(face[(x, y)][0]) / 255.0) * 255.0) as u8]);
        let without_lips = |x, y| Luma([face[(x, y)][0].saturating_sub(lips[(x, y)][0])]);
        let parts =
            [GrayImage::from_fn(SIDE, SIDE, background), GrayImage::from_fn(SIDE, SIDE, without_lips), lips];
        Some(Self { region, parts })
    }
}

/// Pillow's bilinear scaling. It rounds after each of its two passes, so any other would be up to two levels off.
pub(super) fn scaled(mask: &GrayImage, size: Size) -> GrayImage {
    let mix = |taps: &[(u32, u32)], value: &dyn Fn(u32) -> u8| {
        let sum: u32 = taps.iter().map(|&(place, weight)| weight * u32::from(value(place))).sum();
        Luma([((sum + (1 << 21)) >> 22).min(255) as u8])
    };
    let (across, down) = (triangles(mask.width(), size.width), triangles(mask.height(), size.height));
    let half = GrayImage::from_fn(size.width as u32, mask.height(), |x, y| {
        mix(&across[x as usize], &|x| mask[(x, y)][0])
    });
    GrayImage::from_fn(size.width as u32, size.height as u32, |x, y| {
        mix(&down[y as usize], &|y| half[(x, y)][0])
    })
}

/// For each of `new` pixels in a row, those of the `old` that it is made of, with weights of 22 bits.
fn triangles(old: u32, new: usize) -> Vec<Vec<(u32, u32)>> {
    let scale = f64::from(old) / new as f64;
    let triangle = |pixel: usize| {
        let (centre, reach) = ((pixel as f64 + 0.5) * scale, scale.max(1.0));
        let places = (centre - reach + 0.5) as u32..old.min((centre + reach + 0.5) as u32);
        let height = |place: u32| (1.0 - (f64::from(place) + 0.5 - centre).abs() / reach).max(0.0);
        let total: f64 = places.clone().map(height).sum();
        places.map(|place| (place, (height(place) / total * f64::from(1 << 22)).round() as u32)).collect()
    };
    (0..new).map(triangle).collect()
}

/// Each pixel is of the nearest four alone, with weights of 11 bits.
fn shrunk(mask: &GrayImage) -> GrayImage {
    let taps = |pixel: u32, side: u32| {
        let place = ((f64::from(pixel) + 0.5) * f64::from(side) / f64::from(SIDE) - 0.5).max(0.0);
        let (first, weight) = (place as u32, (2048.0 * place.fract()).round_ties_even() as u32);
        [(first, 2048 - weight), ((first + 1).min(side - 1), weight)]
    };
    GrayImage::from_fn(SIDE, SIDE, |x, y| {
        let row = |y| {
            taps(x, mask.width()).map(|(x, weight)| weight * u32::from(mask[(x, y)][0])).iter().sum::<u32>()
        };
        let quarters: u32 =
            taps(y, mask.height()).map(|(y, weight)| (weight * (row(y) >> 4)) >> 16).iter().sum();
        Luma([((quarters + 2) / 4) as u8])
    })
}

/// The edges are mirrored without repeating the last pixel.
fn blurred(mask: &GrayImage, width: usize) -> GrayImage {
    let (kernel, last) = (gaussian(width), SIDE - 1);
    let along = |centre: u32, value: &dyn Fn(u32) -> u32| {
        let place = |tap: u32| last - (centre + tap).abs_diff(width as u32 / 2).abs_diff(last);
        (0..).zip(&kernel).map(|(tap, weight)| weight * value(place(tap))).sum::<u32>()
    };
    GrayImage::from_fn(SIDE, SIDE, |x, y| {
        let sum = along(y, &|y| along(x, &|x| mask[(x, y)][0].into()));
        Luma([((sum + (1 << 15)) >> 16) as u8])
    })
}

/// Whole weights that add up to 256. Each passes its rounding on toward the centre.
fn gaussian(width: usize) -> Vec<u32> {
    let (half, deviation) = (width / 2, 0.15 * width as f64 + 0.35);
    let bell = |tap: usize| (-0.5 * (tap.abs_diff(half) as f64 / deviation).powi(2)).exp();
    let (total, mut carried, mut side) = ((0..width).map(bell).sum::<f64>(), 0.0, Vec::new());
    for tap in 0..half {
        let exact = 256.0 * bell(tap) / total + carried;
        side.push(exact.round() as u32);
        carried = exact - exact.round();
    }
    let centre = 256 - 2 * side.iter().sum::<u32>();
    side.iter().chain([&centre]).chain(side.iter().rev()).copied().collect()
}

/// From 0 to 255. One that is white all over stays so, and one that is black gives none.
fn at_full_range(mut mask: GrayImage) -> Option<GrayImage> {
    let (least, most) = (*mask.iter().min()?, *mask.iter().max().filter(|&&most| most > 0)?);
    if least < most {
        let scale = 255.0 / f64::from(most - least);
        let (scale, shift) = (scale as f32, (-f64::from(least) * scale) as f32);
        mask.iter_mut()
            .for_each(|value| *value = f32::from(*value).mul_add(scale, shift).round_ties_even() as u8);
    }
    Some(mask)
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use gradzoo_ops::files::TensorFile;
    use serde::Deserialize;

    use super::*;

    #[derive(Deserialize)]
    struct Case {
        picture: [usize; 2],
        face: [f64; 4],
        lips: [f64; 4],
        size: usize,
    }

    fn masks([width, height]: [usize; 2], face: [f64; 4], lips: [f64; 4]) -> Option<Masks> {
        let rectangle = |[left, top, right, bottom]: [f64; 4]| Rectangle::new(left, top, right, bottom);
        Masks::around(Size::new(width, height), (rectangle(face), 1.2), (rectangle(lips), 2.0))
    }

    #[test]
    fn they_are_within_one_grey_level_of_the_originals() {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../fixtures/videos");
        let cases: Vec<Case> =
            serde_json::from_slice(&std::fs::read(folder.join("masks.json")).unwrap()).unwrap();
        let (file, mut compared) = (TensorFile::open(&folder.join("masks.safetensors")).unwrap(), 0);
        for (index, case) in cases.iter().enumerate() {
            let Masks { region, parts } = masks(case.picture, case.face, case.lips).unwrap();
            let mut found =
                vec![(format!("{index}.region"), scaled(&region, Size::square(case.size)).into_raw())];
            for level in 0..4 {
                let size = Size::square(case.size >> (3 + level));
                found.push((
                    format!("{index}.{level}"),
                    parts.each_ref().map(|part| scaled(part, size).into_raw()).concat(),
                ));
            }
            for (name, found) in found.into_iter().filter(|(name, _)| file.shape(name).is_some()) {
                let expected = file.data(&name).unwrap();
                let worst = expected.as_bytes().iter().zip(&found).map(|(a, b)| a.abs_diff(*b)).max();
                assert!(expected.as_bytes().len() == found.len() && worst <= Some(1), "{name}: {worst:?}");
                compared += 1;
            }
        }
        assert_eq!(compared, file.names().count());
    }

    #[test]
    fn a_face_that_outgrows_the_picture_fills_it() {
        let Masks { region, parts } =
            masks([100, 80], [2.0, 1.0, 99.0, 78.0], [40.0, 50.0, 60.0, 60.0]).unwrap();
        assert!(region.iter().all(|&value| value == 255) && parts[0].iter().all(|&value| value == 0));
    }

    #[test]
    fn lips_that_leave_no_trace_give_no_masks() {
        assert!(
            masks([4000, 4000], [1000.0, 1000.0, 2000.0, 2000.0], [1498.0, 1498.0, 1502.0, 1502.0]).is_none()
        );
    }
}

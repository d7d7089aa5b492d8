//! Pictures, between files and tensors.

use std::fmt;
use std::io::{BufReader, Cursor};
use std::path::Path;
use std::str::FromStr;

use burn::tensor::{Device, Tensor, TensorData};
use gradzoo_families::Framing;
use gradzoo_ops::files::{FileError, write_atomically, write_tensors};
use image::codecs::gif::{GifDecoder, GifEncoder, Repeat};
use image::imageops::{self, FilterType};
use image::metadata::Orientation;
use image::{
    AnimationDecoder, Delay, DynamicImage, Frame, ImageDecoder, ImageFormat, ImageReader, Limits, Rgb,
    Rgb32FImage, RgbImage,
};

/// The most memory that one decoded picture may take.
const MOST_BYTES: u64 = 1 << 30;
/// A picture with far more pixels than this is first made smaller in its own type, since as floats it takes 20 bytes a pixel.
const MOST_WIDENED: f64 = 3.2e7;
const FRAMES_PER_SECOND: u32 = 8;

/// A size in pixels. It parses from `512` or `768x512`, the width first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Size {
    pub(crate) width: usize,
    pub(crate) height: usize,
}

impl Size {
    pub(crate) const MOST: usize = 4096;

    /// This wide and this high.
    pub fn new(width: usize, height: usize) -> Self {
        Self { width, height }
    }

    /// This wide and as high.
    pub fn square(side: usize) -> Self {
        Self::new(side, side)
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}x{}", self.width, self.height)
    }
}

impl FromStr for Size {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (width, height) = text.split_once(['x', ',']).unwrap_or((text, text));
        let sides = width.parse().ok().zip(height.parse().ok());
        sides
            .map(|(width, height)| Self::new(width, height))
            .ok_or("expected a side or WIDTHxHEIGHT, such as 512 or 768x512")
    }
}

/// A picture, or the frames of a clip.
#[derive(Clone, Debug, PartialEq)]
pub struct Frames(Vec<Rgb32FImage>);

impl Frames {
    /// Takes `[F, 3, h, w]`, from -1 to 1.
    pub(crate) fn from_tensor(pixels: Tensor<4>) -> Self {
        let [_, _, height, width] = pixels.dims();
        let values = pixels.permute([0, 2, 3, 1]).into_data();
        let values = Vec::from_iter(values.iter::<f32>().map(|value| (0.5 * value + 0.5).clamp(0.0, 1.0)));
        let frame = |values: &[f32]| Rgb32FImage::from_raw(width as u32, height as u32, values.to_vec());
        Self(values.chunks(3 * width * height).flat_map(frame).collect())
    }

    pub(crate) fn of(picture: RgbImage) -> Self {
        Self(vec![DynamicImage::from(picture).into_rgb32f()])
    }

    pub(crate) fn rounded(&self) -> Vec<RgbImage> {
        self.0.iter().map(|frame| DynamicImage::from(frame.clone()).into_rgb8()).collect()
    }

    /// The red, green and blue bytes of each frame, row by row.
    pub fn pixels(&self) -> Vec<Vec<u8>> {
        self.rounded().into_iter().map(RgbImage::into_raw).collect()
    }

    /// Writes, atomically, what the name's ending says: `.png`, in which frames lie side by side, or `.gif`.
    ///
    /// A `.safetensors` file gets the values before they are rounded: `pixels`, `[frames, height, width, 3]` from 0 to 1.
    pub fn save(&self, path: &Path) -> Result<(), FileError> {
        let (ending, (width, height)) = (Self::ending_of(path)?, self.0[0].dimensions());
        if ending == "safetensors" {
            let values = Vec::from_iter(self.0.iter().flat_map(|frame| frame.iter().copied()));
            let shape = [self.0.len(), height as usize, width as usize, 3];
            return write_tensors(path, &[("pixels".to_owned(), TensorData::new(values, shape))]);
        }
        let (mut bytes, frames) = (Cursor::new(Vec::new()), self.rounded());
        let encoded = if ending == "gif" {
            let (mut encoder, delay) = (
                GifEncoder::new_with_speed(&mut bytes, 10),
                Delay::from_numer_denom_ms(1000, FRAMES_PER_SECOND),
            );
            let frames = frames
                .into_iter()
                .map(|frame| Frame::from_parts(DynamicImage::from(frame).into_rgba8(), 0, 0, delay));
            encoder.set_repeat(Repeat::Infinite).and_then(|()| encoder.encode_frames(frames))
        } else {
            let pixel = |x: u32, y| frames[(x / width) as usize][(x % width, y)];
            RgbImage::from_fn(width * self.0.len() as u32, height, pixel)
                .write_to(&mut bytes, ImageFormat::Png)
        };
        encoded.map_err(|error| FileError::write(path, std::io::Error::other(error)))?;
        write_atomically(path, bytes.get_ref())
    }

    /// Refuses a path that [`save`](Self::save) would, so that no sample is made in vain.
    pub fn check_path(path: &Path) -> Result<(), FileError> {
        let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
        Self::ending_of(path)
            .and(folder.metadata().map(drop).map_err(|source| FileError::write(path, source)))
    }

    fn ending_of(path: &Path) -> Result<&'static str, FileError> {
        let known = ["png", "gif", "safetensors"]
            .into_iter()
            .find(|known| path.extension().is_some_and(|own| own.eq_ignore_ascii_case(known)));
        known.ok_or_else(|| {
            FileError::malformed(path, "a name that ends in `.png`, `.gif` or `.safetensors`", "another")
        })
    }
}

fn limits() -> Limits {
    let mut limits = Limits::default();
    limits.max_alloc = Some(MOST_BYTES);
    limits
}

fn unreadable(path: &Path, error: impl fmt::Display) -> FileError {
    FileError::malformed(
        path,
        "a whole PNG, JPEG, WebP, BMP or GIF picture",
        format!("one that cannot be read ({error})"),
    )
}

/// Reads a picture by its contents, whatever its name says, and turns it upright.
pub(crate) fn open(path: &Path) -> Result<DynamicImage, FileError> {
    let size = path.metadata().map_err(|source| FileError::read(path, source))?.len();
    if size > MOST_BYTES {
        return Err(FileError::malformed(path, format!("a picture of at most {MOST_BYTES} bytes"), size));
    }
    let bytes = std::fs::read(path).map_err(|source| FileError::read(path, source))?;
    if let Some(found) = gradzoo_ops::files::lfs_pointer(&bytes) {
        return Err(FileError::malformed(path, "a picture", found));
    }
    // The decoder fills in grey for what a JPEG lacks.
    if bytes.starts_with(b"\xff\xd8") && !is_whole_jpeg(&bytes) {
        return Err(unreadable(path, "it ends early"));
    }
    let decode = || {
        let mut reader = ImageReader::new(Cursor::new(&bytes)).with_guessed_format()?;
        reader.limits(limits());
        let mut decoder = reader.into_decoder()?;
        limits().reserve(decoder.total_bytes())?;
        let orientation = decoder.orientation().unwrap_or(Orientation::NoTransforms);
        let mut picture = DynamicImage::from_decoder(decoder)?;
        picture.apply_orientation(orientation);
        Ok::<_, image::ImageError>(picture)
    };
    match decode().map_err(|error| unreadable(path, error))? {
        picture if picture.width() == 0 || picture.height() == 0 => Err(unreadable(path, "it has no pixels")),
        picture => Ok(picture),
    }
}

/// Whether the picture's own scans end, whatever a phone has appended to them. A thumbnail's are skipped.
fn is_whole_jpeg(jpeg: &[u8]) -> bool {
    let mut at = 2;
    while let Some(&[0xff, marker, high, low]) = jpeg.get(at..at + 4) {
        if marker == 0xda {
            return jpeg[at..].windows(2).any(|pair| pair == [0xff, 0xd9]);
        }
        at += if marker == 0xff { 1 } else { 2 + usize::from(u16::from_be_bytes([high, low])) };
    }
    false
}

/// The frames of a GIF, as they are shown.
pub(crate) fn gif_frames(
    path: &Path,
) -> Result<impl Iterator<Item = Result<DynamicImage, FileError>>, FileError> {
    let file = std::fs::File::open(path).map_err(|source| FileError::read(path, source))?;
    let refuse = move |error| {
        FileError::malformed(
            path,
            "a whole GIF, or a folder of frames",
            format!("a file that cannot be read ({error})"),
        )
    };
    let mut decoder = GifDecoder::new(BufReader::new(file)).map_err(refuse)?;
    decoder.set_limits(limits()).map_err(refuse)?;
    Ok(decoder.into_frames().map(move |frame| frame.map(|frame| frame.into_buffer().into()).map_err(refuse)))
}

/// A picture that has been cut to a size.
#[derive(Clone)]
pub(crate) struct Fitted {
    pixels: Rgb32FImage,
    pub(crate) framing: Framing,
}

impl Fitted {
    /// Scales `picture` to cover `size`, and cuts off what is over. `place` is the share of that which goes before.
    /// What is transparent becomes white.
    pub(crate) fn new(picture: &DynamicImage, size: Size, place: f64) -> Self {
        let (own, wanted) = (
            [picture.height(), picture.width()].map(f64::from),
            [size.height, size.width].map(|side| side as f64),
        );
        let scale = f64::max(wanted[0] / own[0], wanted[1] / own[1]);
        let kept = [0, 1].map(|axis| (wanted[axis] / scale).round().clamp(1.0, own[axis]));
        let start = [0, 1].map(|axis| ((own[axis] - kept[axis]) * place).round());
        let mut cut = picture.crop_imm(start[1] as u32, start[0] as u32, kept[1] as u32, kept[0] as u32);
        let share = f64::max((MOST_WIDENED / (kept[0] * kept[1])).sqrt(), 2.0 * scale);
        if share < 0.75 {
            cut = cut.thumbnail_exact((kept[1] * share).ceil() as u32, (kept[0] * share).ceil() as u32);
        }
        let cut = cut.into_rgba16();
        let opaque = Rgb32FImage::from_fn(cut.width(), cut.height(), |x, y| {
            let [red, green, blue, alpha] = cut[(x, y)].0.map(|value| f32::from(value) / 65_535.0);
            Rgb([red, green, blue].map(|value| value * alpha + (1.0 - alpha)))
        });
        let pixels = imageops::resize(&opaque, size.width as u32, size.height as u32, FilterType::Triangle);
        let [original, crop, target] = [own, start.map(|start| (start * scale).round()), wanted]
            .map(|pair| pair.map(|value| value as f32));
        Self { pixels, framing: Framing { original, crop, target } }
    }

    pub(crate) fn mirrored(self) -> Self {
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

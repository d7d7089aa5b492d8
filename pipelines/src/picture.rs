//! Pictures, between files and tensors.

use std::fmt;
use std::io::{self, BufReader, Cursor};
use std::ops::Range;
use std::path::Path;
use std::str::FromStr;

use burn::tensor::{Tensor, TensorData};
use gradzoo_ops::files::FileError;
use image::codecs::gif::GifDecoder;
use image::metadata::Orientation;
use image::{
    AnimationDecoder, DynamicImage, Frame, ImageDecoder, ImageReader, Limits, Rgb32FImage, RgbImage,
};

/// The most memory that one decoded picture may take.
const MOST_BYTES: u64 = 1 << 30;

/// A size in pixels. It parses from `512` or `768x512`, the width first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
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

    pub(crate) fn of(picture: &DynamicImage) -> Self {
        Self::new(picture.width() as usize, picture.height() as usize)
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

/// A picture, or the frames of a clip. Two are equal if their pixels are.
#[derive(Clone, Debug)]
pub struct Frames {
    frames: Vec<Rgb32FImage>,
    /// How they were drawn, in the form that the web UIs read.
    parameters: Option<String>,
}

impl PartialEq for Frames {
    fn eq(&self, other: &Self) -> bool {
        self.frames == other.frames
    }
}

impl Frames {
    /// Takes `[F, 3, h, w]`, from -1 to 1.
    pub(crate) fn from_tensor(pixels: Tensor<4>, parameters: Option<String>) -> Self {
        let [_, _, height, width] = pixels.dims();
        let values = pixels.permute([0, 2, 3, 1]).into_data();
        let values = Vec::from_iter(values.iter::<f32>().map(|value| (0.5 * value + 0.5).clamp(0.0, 1.0)));
        let frame = |values: &[f32]| Rgb32FImage::from_raw(width as u32, height as u32, values.to_vec());
        Self { frames: values.chunks(3 * width * height).flat_map(frame).collect(), parameters }
    }

    pub(crate) fn of(picture: RgbImage) -> Self {
        Self { frames: vec![DynamicImage::from(picture).into_rgb32f()], parameters: None }
    }

    pub(crate) fn rounded(&self) -> Vec<RgbImage> {
        self.frames.iter().map(|frame| DynamicImage::from(frame.clone()).into_rgb8()).collect()
    }

    /// The red, green and blue bytes of each frame, row by row.
    pub fn pixels(&self) -> Vec<Vec<u8>> {
        self.rounded().into_iter().map(RgbImage::into_raw).collect()
    }

    /// How many there are.
    pub fn count(&self) -> usize {
        self.frames.len()
    }

    pub(crate) fn size(&self) -> Size {
        Size::new(self.frames[0].width() as usize, self.frames[0].height() as usize)
    }

    pub(crate) fn part(&self, range: Range<usize>) -> Self {
        Self { frames: self.frames[range].to_vec(), parameters: self.parameters.clone() }
    }

    pub(crate) fn extend(&mut self, later: &Self) {
        self.frames.extend_from_slice(&later.frames);
    }

    /// `[frames, height, width, 3]`, from 0 to 1.
    pub(crate) fn to_data(&self) -> TensorData {
        let (values, size) =
            (Vec::from_iter(self.frames.iter().flat_map(|frame| frame.iter().copied())), self.size());
        TensorData::new(values, [self.frames.len(), size.height, size.width, 3])
    }

    /// That of all frames side by side.
    pub(crate) fn sheet_size(&self) -> (u32, u32) {
        (self.frames[0].width() * self.frames.len() as u32, self.frames[0].height())
    }

    pub(crate) fn png(&self) -> io::Result<Vec<u8>> {
        let (frames, (width, height)) = (self.rounded(), self.sheet_size());
        let each = frames[0].width();
        let sheet = RgbImage::from_fn(width, height, |x, y| frames[(x / each) as usize][(x % each, y)]);
        let mut bytes = Vec::new();
        let mut encoder = png::Encoder::new(&mut bytes, width, height);
        encoder.set_color(png::ColorType::Rgb);
        if let Some(parameters) = &self.parameters {
            encoder.add_itxt_chunk("parameters".to_owned(), parameters.clone())?;
        }
        let mut writer = encoder.write_header()?;
        writer.write_image_data(&sheet)?;
        writer.finish()?;
        Ok(bytes)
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
pub(crate) fn gif_frames(path: &Path) -> Result<impl Iterator<Item = Result<Frame, FileError>>, FileError> {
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
    Ok(decoder.into_frames().map(move |frame| frame.map_err(refuse)))
}

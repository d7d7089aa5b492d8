//! The frames of a folder, of a GIF, or of a file that `ffmpeg` reads.

use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};
use std::time::Duration;

use gradzoo_ops::files::{FileError, ends_in};
use image::{DynamicImage, ImageFormat};

use super::ffmpeg::Ffmpeg;
use super::start::first_bytes;
use crate::{Size, picture};

/// Players show a GIF's frame for a tenth of a second if its own delay is below this.
const SHORTEST_DELAY: Duration = Duration::from_millis(20);

pub(crate) struct Video {
    path: PathBuf,
    kind: Kind,
    /// The frames a second that it is brought to. A folder is taken to have that rate already.
    rate: Option<usize>,
}

enum Kind {
    Folder(Vec<PathBuf>),
    Gif,
    Other,
}

/// Up to `count` frames, which are `step` apart.
#[derive(Clone, Copy)]
pub(crate) struct Span {
    pub(crate) first: usize,
    pub(crate) step: usize,
    pub(crate) count: usize,
}

impl Span {
    const ALL: Self = Self::of(0, usize::MAX);

    pub(crate) const fn of(first: usize, count: usize) -> Self {
        Self { first, step: 1, count }
    }

    fn pick<T>(self, all: impl Iterator<Item = T>) -> impl Iterator<Item = T> {
        all.skip(self.first).step_by(self.step).take(self.count)
    }
}

type Take<'a> = &'a mut dyn FnMut(&DynamicImage);

impl Video {
    pub(crate) fn of_folder(path: &Path, frames: Vec<PathBuf>) -> Self {
        Self { path: path.to_owned(), kind: Kind::Folder(frames), rate: None }
    }

    pub(crate) fn of_file(path: &Path) -> Result<Self, FileError> {
        let start = first_bytes(path, "a video")?;
        let is_gif = start.starts_with(b"GIF8") || ends_in(path, &["gif"]);
        Ok(Self { path: path.to_owned(), kind: if is_gif { Kind::Gif } else { Kind::Other }, rate: None })
    }

    /// Drops or repeats frames, so that this many make a second.
    pub(crate) fn at_rate(self, rate: usize) -> Self {
        Self { rate: Some(rate), ..self }
    }

    pub(crate) fn may_have_sound(&self) -> bool {
        matches!(self.kind, Kind::Other)
    }

    /// The files that it is made of.
    pub(crate) fn files(&self) -> &[PathBuf] {
        match &self.kind {
            Kind::Folder(frames) => frames,
            Kind::Gif | Kind::Other => std::slice::from_ref(&self.path),
        }
    }

    /// Gives `take` those frames of the `span` that it has, in their order.
    pub(crate) fn read(&self, span: Span, take: Take<'_>) -> Result<(), FileError> {
        match &self.kind {
            Kind::Folder(frames) => read_folder(span.pick(frames.iter()), take),
            Kind::Gif => self.read_gif(span, take),
            Kind::Other => {
                let Span { first, step, count } = span;
                let select = format!("select='gte(n,{first})*not(mod(n-{first},{step}))'");
                self.read_other(&select, &["-frames:v", &count.to_string()], take)
            }
        }
    }

    /// Its number of frames. All are decoded, so that a broken one is found.
    pub(crate) fn length(&self) -> Result<usize, FileError> {
        let mut length = 0;
        match self.kind {
            Kind::Other => self.read_other("scale=2:2:flags=neighbor", &[], &mut |_| length += 1)?,
            Kind::Folder(_) | Kind::Gif => self.read(Span::ALL, &mut |_| length += 1)?,
        }
        Ok(length)
    }

    fn read_gif(&self, span: Span, take: Take<'_>) -> Result<(), FileError> {
        let (mut wanted, mut end) = (span.pick(0usize..).peekable(), Duration::ZERO);
        for (index, frame) in picture::gif_frames(&self.path)?.enumerate() {
            let frame = frame?;
            let delay = Duration::from(frame.delay());
            end += if delay < SHORTEST_DELAY { Duration::from_millis(100) } else { delay };
            // At a given rate, a frame is what the GIF shows in the middle of its time.
            let shown = self.rate.map_or(index + 1, |rate| (end.as_millis() as usize * rate + 500) / 1000);
            let picture = frame.into_buffer().into();
            while wanted.next_if(|&number| number < shown).is_some() {
                take(&picture);
            }
            if wanted.peek().is_none() {
                break;
            }
        }
        Ok(())
    }

    fn read_other(&self, filter: &str, options: &[&str], take: Take<'_>) -> Result<(), FileError> {
        let resample = self.rate.map(|rate| format!("fps={rate}:start_time=0,")).unwrap_or_default();
        // Numbering the frames as seconds, at one a second, keeps ffmpeg from dropping or repeating any.
        let filters = format!("scale=iw:ih:eval=init,{resample}{filter},settb=1,setpts=N");
        // A frame of another size would start the filters and their counts anew. It is scaled to the first one's.
        let strict = Ffmpeg::new().options(&["-xerror", "-reinit_filter", "0"]);
        let command = strict.input(&self.path)?.options(&["-map", "0:V:0", "-vf", &filters, "-r", "1"]);
        let bitmaps = ["-c:v", "bmp", "-pix_fmt", "bgr24", "-f", "image2pipe", "pipe:"];
        let (running, _, output) = command.options(options).options(&bitmaps).start(&self.path)?;
        let read = read_bitmaps(BufReader::new(output), take).and_then(|()| running.finish());
        read.map_err(|error| {
            FileError::malformed(&self.path, "a whole video", format!("one that cannot be read ({error})"))
        })
    }
}

fn read_folder<'a>(frames: impl Iterator<Item = &'a PathBuf>, take: Take<'_>) -> Result<(), FileError> {
    let mut first_size = None;
    for path in frames {
        let frame = picture::open(path)?;
        let (size, first) = (Size::of(&frame), *first_size.get_or_insert(Size::of(&frame)));
        if size != first {
            return Err(FileError::malformed(path, format!("the size of the first frame, {first}"), size));
        }
        take(&frame);
    }
    Ok(())
}

/// Each begins with two letters and its length.
fn read_bitmaps(mut stream: impl BufRead, take: Take<'_>) -> io::Result<()> {
    while !stream.fill_buf()?.is_empty() {
        let mut start = [0; 6];
        stream.read_exact(&mut start)?;
        let ([_, _, length @ ..], mut bitmap) = (start, start.to_vec());
        (&mut stream)
            .take(u64::from(u32::from_le_bytes(length)).saturating_sub(6))
            .read_to_end(&mut bitmap)?;
        take(&image::load_from_memory_with_format(&bitmap, ImageFormat::Bmp).map_err(io::Error::other)?);
    }
    Ok(())
}

//! Writing pictures and clips. A file appears only once it is whole.

use std::cell::RefCell;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ChildStdin;
use std::rc::Rc;

use gradzoo_ops::files::{FileError, ends_in, write_atomically, write_tensors};
use image::codecs::gif::{GifEncoder, Repeat};
use image::{Delay, DynamicImage, Frame};
use tempfile::TempDir;

use super::ffmpeg::{Ffmpeg, Running};
use crate::Frames;

#[derive(Clone, Copy, PartialEq)]
enum Format {
    Png,
    Safetensors,
    Gif,
    Mp4,
    Folder,
}

/// Writes a video clip after clip, as the name's ending says.
///
/// An `.mp4` needs `ffmpeg`. A name that ends in a slash is a new folder of numbered PNGs. Those and a `.gif` keep no
/// frame in memory, but a `.png` or a `.safetensors` file, [as for a picture](Frames::save), needs all at once.
pub struct VideoWriter {
    path: PathBuf,
    format: Format,
    rate: u32,
    sound: Option<PathBuf>,
    /// Where the result grows, beside its place.
    scratch: TempDir,
    /// From the first frame on, since that gives the size.
    sink: Option<Sink>,
}

enum Sink {
    Memory(Frames),
    Gif { encoder: Box<GifEncoder<Encoded>>, encoded: Encoded, file: File, written: u32 },
    Mp4 { running: Running, input: ChildStdin },
    Folder { written: usize },
}

/// What the GIF encoder has made. It writes its last byte when it is dropped, where a full disk would go unseen.
#[derive(Clone, Default)]
struct Encoded(Rc<RefCell<Vec<u8>>>);

impl Write for Encoded {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.borrow_mut().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Frames {
    /// The frames a second of Tune-A-Video's clips.
    pub const USUAL_RATE: u32 = 8;

    /// Writes, atomically, what the name's ending says: `.png`, in which frames lie side by side, or a [video](VideoWriter).
    ///
    /// A PNG of a sample has its prompt, seed and other settings in the text `parameters`.
    /// A `.safetensors` file gets the values before they are rounded: `pixels`, `[frames, height, width, 3]` from 0 to 1.
    pub fn save(&self, path: &Path) -> Result<(), FileError> {
        self.save_at(path, Self::USUAL_RATE)
    }

    /// The same with this many frames a second.
    pub fn save_at(&self, path: &Path, rate: u32) -> Result<(), FileError> {
        match Format::of(path)? {
            Format::Png => {
                write_atomically(path, &self.png().map_err(|error| FileError::write(path, error))?)
            }
            Format::Safetensors => write_tensors(path, &[("pixels".to_owned(), self.to_data())]),
            Format::Gif | Format::Mp4 | Format::Folder => {
                let mut writer = VideoWriter::create(path, rate, None)?;
                writer.add(self)?;
                writer.finish()
            }
        }
    }

    /// Refuses a path that [`save`](Self::save) would, so that no sample is made in vain.
    pub fn check_path(path: &Path) -> Result<(), FileError> {
        let format = Format::of(path)?;
        if format == Format::Mp4 {
            let (running, ..) = Ffmpeg::new().options(&["-version"]).start(path)?;
            drop(running);
        }
        if format == Format::Folder && !is_free_for_a_folder(path) {
            return Err(FileError::malformed(
                path,
                "the name of a new or an empty folder",
                "something else there",
            ));
        }
        folder_of(path).metadata().map(drop).map_err(|source| FileError::write(path, source))
    }
}

impl Format {
    fn of(path: &Path) -> Result<Self, FileError> {
        if path.to_string_lossy().ends_with(std::path::is_separator) {
            return Ok(Self::Folder);
        }
        let known =
            [("png", Self::Png), ("safetensors", Self::Safetensors), ("gif", Self::Gif), ("mp4", Self::Mp4)];
        let found = known.into_iter().find(|(ending, _)| ends_in(path, &[ending]));
        let expected =
            "a name that ends in `.png`, `.gif`, `.mp4` or `.safetensors`, or for a folder of frames in `/`";
        found.map(|(_, format)| format).ok_or_else(|| FileError::malformed(path, expected, "another"))
    }
}

impl VideoWriter {
    /// For `rate` frames a second. Of the formats only an mp4 has a place for the `sound`, which is a file.
    pub fn create(path: &Path, rate: u32, sound: Option<&Path>) -> Result<Self, FileError> {
        Frames::check_path(path)?;
        let format = Format::of(path)?;
        if let Some(sound) = sound.filter(|_| format == Format::Mp4) {
            check_fits_an_mp4(sound)?;
        }
        // Through a link, it is the file at the end that is replaced.
        let real = path.canonicalize().ok().filter(|_| path.is_symlink());
        let path = real.unwrap_or_else(|| path.components().collect());
        let scratch = TempDir::new_in(folder_of(&path)).map_err(|source| FileError::write(&path, source))?;
        Ok(Self { path, format, rate: rate.max(1), sound: sound.map(Path::to_owned), scratch, sink: None })
    }

    /// The hidden folder in which the video grows. A process that exits without dropping the writer should remove it.
    pub fn scratch(&self) -> &Path {
        self.scratch.path()
    }

    /// Whether the video will have a sound.
    pub fn has_sound(&self) -> bool {
        self.sound.is_some() && self.format == Format::Mp4
    }

    /// Appends `frames`, which must be of the size of those before.
    pub fn add(&mut self, frames: &Frames) -> Result<(), FileError> {
        let sink = match self.sink.take() {
            Some(sink) => sink,
            None => self.begin(frames)?,
        };
        self.sink = Some(self.append(sink, frames).map_err(|error| FileError::write(&self.path, error))?);
        Ok(())
    }

    /// Puts the video in its place. Without this call, or without a frame, nothing is left.
    pub fn finish(mut self) -> Result<(), FileError> {
        let ended = match self.sink.take() {
            None => return Ok(()),
            Some(Sink::Memory(frames)) => return frames.save(&self.path),
            Some(Sink::Gif { encoder, encoded, mut file, .. }) => {
                drop(encoder);
                file.write_all(&encoded.0.take()).and_then(|()| file.sync_all())
            }
            Some(Sink::Mp4 { running, input }) => {
                drop(input);
                running.finish()
            }
            Some(Sink::Folder { .. }) => Ok(()),
        };
        ended
            .and_then(|()| fs::rename(self.growing(), &self.path))
            .map_err(|error| FileError::write(&self.path, error))
    }

    fn growing(&self) -> PathBuf {
        self.scratch.path().join("video")
    }

    fn begin(&self, first: &Frames) -> Result<Sink, FileError> {
        let unwritable = |source| FileError::write(&self.path, source);
        match self.format {
            Format::Png | Format::Safetensors => Ok(Sink::Memory(first.part(0..0))),
            Format::Folder => {
                fs::create_dir(self.growing()).map(|()| Sink::Folder { written: 0 }).map_err(unwritable)
            }
            Format::Gif => {
                let (file, encoded) = (File::create(self.growing()).map_err(unwritable)?, Encoded::default());
                let mut encoder = Box::new(GifEncoder::new_with_speed(encoded.clone(), 10));
                encoder.set_repeat(Repeat::Infinite).map_err(|error| unwritable(io::Error::other(error)))?;
                Ok(Sink::Gif { encoder, encoded, file, written: 0 })
            }
            Format::Mp4 => {
                let (size, rate) = (first.size().to_string(), self.rate.to_string());
                let raw = ["-f", "rawvideo", "-pix_fmt", "rgb24", "-video_size", &size, "-framerate", &rate];
                let mut command = Ffmpeg::new().options(&raw).options(&["-i", "pipe:"]);
                if let Some(sound) = &self.sound {
                    command = command.input(sound)?.options(&["-map", "0:v", "-map", "1:a:0"]);
                }
                // The form that every player takes, whose sides must be even.
                let playable = [
                    "-vf",
                    "pad=ceil(iw/2)*2:ceil(ih/2)*2",
                    "-pix_fmt",
                    "yuv420p",
                    "-colorspace",
                    "smpte170m",
                ];
                let command = command.options(&playable).options(&["-crf", "18", "-f", "mp4"]);
                let (running, input, _) = command.file(&self.growing()).start(&self.path)?;
                Ok(Sink::Mp4 { running, input })
            }
        }
    }

    fn append(&self, mut sink: Sink, frames: &Frames) -> io::Result<Sink> {
        match sink {
            Sink::Memory(ref mut all) => all.extend(frames),
            Sink::Gif { ref mut encoder, ref encoded, ref mut file, ref mut written } => {
                // A delay is in hundredths of a second, so each makes up for the rounding of those before.
                let start = |frame: u32| (100 * frame + self.rate / 2) / self.rate;
                for pixels in frames.rounded() {
                    let delay = Delay::from_numer_denom_ms(10 * (start(*written + 1) - start(*written)), 1);
                    let frame = Frame::from_parts(DynamicImage::from(pixels).into_rgba8(), 0, 0, delay);
                    encoder.encode_frame(frame).map_err(io::Error::other)?;
                    *written += 1;
                }
                file.write_all(&encoded.0.take())?;
            }
            Sink::Mp4 { running, mut input } => {
                if let Err(error) = input.write_all(&frames.pixels().concat()) {
                    drop(input);
                    return running.finish().and(Err(error));
                }
                return Ok(Sink::Mp4 { running, input });
            }
            Sink::Folder { ref mut written } => {
                for frame in frames.rounded() {
                    fs::write(self.growing().join(format!("{written:05}.png")), Frames::of(frame).png()?)?;
                    *written += 1;
                }
            }
        }
        Ok(sink)
    }
}

impl std::fmt::Debug for VideoWriter {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("VideoWriter").field("path", &self.path).finish_non_exhaustive()
    }
}

/// Whether a folder can be renamed to it.
fn is_free_for_a_folder(path: &Path) -> bool {
    let bare = PathBuf::from_iter(path.components());
    let is_empty = || bare.read_dir().is_ok_and(|mut entries| entries.next().is_none());
    bare.file_name().is_some() && bare.symlink_metadata().map_or(true, |found| found.is_dir() && is_empty())
}

/// Tries the start of the `sound`, so that a video is not made in vain.
fn check_fits_an_mp4(sound: &Path) -> Result<(), FileError> {
    let trial = ["-map", "0:a:0", "-t", "0.1", "-c:a", "aac", "-f", "null", "-"];
    let (running, ..) = Ffmpeg::new().input(sound)?.options(&trial).start(sound)?;
    running.finish().map_err(|error| {
        FileError::malformed(sound, "a sound that an mp4 can hold", format!("another ({error})"))
    })
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

//! Video and sound, between files and memory. GIFs, folders of frames and WAVs need nothing else, and the rest `ffmpeg`.

mod ffmpeg;
mod sound;
mod start;
mod video;
mod writer;

pub use sound::Sound;
pub(crate) use video::{Span, Video};
pub use writer::VideoWriter;

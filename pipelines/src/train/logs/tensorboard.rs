//! An event file of TensorBoard's. The messages have the field numbers of its `event.proto` and `summary.proto`.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use gradzoo_ops::files::FileError;
use prost::Message;

use crate::Frames;

/// A `SessionLog` with this status makes TensorBoard forget what earlier files have from its step on.
const START: i32 = 1;
const RGB: i32 = 3;

pub(super) struct Board {
    path: PathBuf,
    file: File,
}

#[derive(Message)]
struct Event {
    #[prost(double, tag = "1")]
    wall_time: f64,
    #[prost(uint64, tag = "2")]
    step: u64,
    #[prost(string, optional, tag = "3")]
    file_version: Option<String>,
    #[prost(message, optional, tag = "5")]
    summary: Option<Summary>,
    #[prost(message, optional, tag = "7")]
    session_log: Option<SessionLog>,
}

#[derive(Message)]
struct SessionLog {
    #[prost(int32, tag = "1")]
    status: i32,
}

#[derive(Message)]
struct Summary {
    #[prost(message, repeated, tag = "1")]
    values: Vec<Value>,
}

#[derive(Message)]
struct Value {
    #[prost(string, tag = "1")]
    tag: String,
    #[prost(float, optional, tag = "2")]
    simple_value: Option<f32>,
    #[prost(message, optional, tag = "4")]
    image: Option<Image>,
}

#[derive(Message)]
struct Image {
    #[prost(uint32, tag = "1")]
    height: u32,
    #[prost(uint32, tag = "2")]
    width: u32,
    #[prost(int32, tag = "3")]
    colorspace: i32,
    #[prost(bytes = "vec", tag = "4")]
    encoded: Vec<u8>,
}

impl Board {
    /// Begins a new file in `folder`, for the steps after the `taken` ones.
    pub(super) fn open(folder: &Path, taken: u64) -> Result<Self, FileError> {
        // TensorBoard reads a folder's files in the order of their names.
        let path = folder.join(format!(
            "events.out.tfevents.{}.{:09}.gradzoo",
            now().as_secs(),
            now().subsec_nanos()
        ));
        let file = fs::create_dir_all(folder).and_then(|()| File::create_new(&path));
        let mut board = Self { file: file.map_err(|source| FileError::write(&path, source))?, path };
        board.write(Event { file_version: Some("brain.Event:2".to_owned()), ..Event::default() })?;
        let step = if taken == 0 { 0 } else { taken + 1 };
        board.write(Event { step, session_log: Some(SessionLog { status: START }), ..Event::default() })?;
        Ok(board)
    }

    pub(super) fn scalars(&mut self, step: u64, scalars: Vec<(String, f64)>) -> Result<(), FileError> {
        let value =
            |(tag, value): (String, f64)| Value { tag, simple_value: Some(value as f32), image: None };
        self.summary(step, scalars.into_iter().map(value).collect())
    }

    pub(super) fn picture(&mut self, step: u64, tag: String, frames: &Frames) -> Result<(), FileError> {
        let encoded = frames.png().map_err(|source| FileError::write(&self.path, source))?;
        let (width, height) = frames.sheet_size();
        let image = Some(Image { height, width, colorspace: RGB, encoded });
        self.summary(step, vec![Value { tag, simple_value: None, image }])
    }

    fn summary(&mut self, step: u64, values: Vec<Value>) -> Result<(), FileError> {
        self.write(Event { step, summary: Some(Summary { values }), ..Event::default() })
    }

    /// A record is its length and its bytes, each followed by a checksum.
    fn write(&mut self, event: Event) -> Result<(), FileError> {
        let bytes = Event { wall_time: now().as_secs_f64(), ..event }.encode_to_vec();
        let length = (bytes.len() as u64).to_le_bytes();
        let record = [&length[..], &checksum(&length), &bytes, &checksum(&bytes)].concat();
        self.file.write_all(&record).map_err(|source| FileError::write(&self.path, source))
    }
}

/// TensorFlow's masked CRC-32C.
fn checksum(bytes: &[u8]) -> [u8; 4] {
    crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes()
}

fn now() -> Duration {
    UNIX_EPOCH.elapsed().unwrap_or_default()
}

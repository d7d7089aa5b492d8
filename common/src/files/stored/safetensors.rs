//! The header of a safetensors file, and what a file is that does not open.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::io::{BufReader, Read, Seek, SeekFrom};
use std::path::Path;
use std::sync::Arc;

use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};
use serde::de::{Error, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};

use super::element::Element;
use super::source::{Source, placeholder};
use super::tensor::{MAX_RANK, Storage, StoredTensor, View};
use crate::files::error::FileError;

/// The format's own limit.
const MAX_HEADER: u64 = 100_000_000;

pub(super) fn open(path: &Path) -> Result<(Vec<StoredTensor>, BTreeMap<String, String>), FileError> {
    let source = Arc::new(Source::new(path)?);
    let size = source.size();
    let broken = |found: &str| FileError::malformed(path, "a whole safetensors file", found);
    let unreadable = |error: &dyn fmt::Display| broken(&format!("one that cannot be read ({error})"));
    let truncated = |needed: u64| broken(&format!("a truncated one: {size} bytes of at least {needed}"));

    let start = source.first_bytes()?;
    if let Some(found) = placeholder(&start) {
        return Err(broken(found));
    }
    let Some((length, [opening, ..])) = start.split_first_chunk() else { return Err(truncated(10)) };
    let length = u64::from_le_bytes(*length);
    if length > MAX_HEADER && *opening == b'{' {
        return Err(broken(&format!("a header of more than the {MAX_HEADER} bytes that it may have")));
    }
    if length > MAX_HEADER || (*opening != b'{' && !opening.is_ascii_whitespace()) {
        return Err(broken("a file of another format"));
    }
    let data = 8 + length;
    if size < data {
        return Err(truncated(data));
    }

    let header = source.with(|mut file| {
        file.seek(SeekFrom::Start(8))?;
        Ok(serde_json::from_reader(BufReader::new(file.take(length))))
    })?;
    let Header { mut tensors, metadata } = header.map_err(|error| unreadable(&error))?;
    tensors.sort_by_key(|(_, info)| info.data_offsets);
    let checked = Metadata::new(None, tensors.clone()).map_err(|error| unreadable(&error))?;
    let needed = data.saturating_add(checked.data_len() as u64);
    if size < needed {
        return Err(truncated(needed));
    }
    if size > needed {
        return Err(unreadable(&format!("its header describes {needed} of its {size} bytes")));
    }

    let mut stored = Vec::new();
    for (name, TensorInfo { dtype, shape, data_offsets }) in tensors {
        let Some(element) = element(dtype) else {
            return Err(FileError::value(path, &name, "real numbers of at least 8 bits", dtype));
        };
        let storage = Storage::Plain(data + data_offsets.0 as u64);
        stored.push(StoredTensor::new(
            name,
            &source,
            storage,
            View { element, shape, offset: 0, strides: None },
        ));
    }
    Ok((stored, metadata))
}

fn element(dtype: Dtype) -> Option<Element> {
    Some(match dtype {
        Dtype::F64 => Element::F64,
        Dtype::F32 => Element::F32,
        Dtype::F16 => Element::F16,
        Dtype::BF16 => Element::BF16,
        Dtype::F8_E4M3 => Element::F8E4M3,
        Dtype::F8_E5M2 => Element::F8E5M2,
        Dtype::F8_E4M3FNUZ => Element::F8E4M3Fnuz,
        Dtype::F8_E5M2FNUZ => Element::F8E5M2Fnuz,
        Dtype::F8_E8M0 => Element::F8E8M0,
        Dtype::I64 => Element::I64,
        Dtype::I32 => Element::I32,
        Dtype::I16 => Element::I16,
        Dtype::I8 => Element::I8,
        Dtype::U64 => Element::U64,
        Dtype::U32 => Element::U32,
        Dtype::U16 => Element::U16,
        Dtype::U8 => Element::U8,
        Dtype::BOOL => Element::Bool,
        _ => return None,
    })
}

/// [`Metadata`] would parse this too, but it first buffers every value, at 16 times the size of the text.
#[derive(Default)]
struct Header {
    tensors: Vec<(String, TensorInfo)>,
    metadata: BTreeMap<String, String>,
}

#[derive(Deserialize)]
struct Described {
    dtype: Dtype,
    shape: Shape,
    data_offsets: (usize, usize),
}

#[derive(Default)]
struct Shape(Vec<usize>);

impl<'de> Deserialize<'de> for Header {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for Header {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object of tensors")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut entries: A) -> Result<Self, A::Error> {
        let mut seen = BTreeSet::new();
        while let Some(name) = entries.next_key::<String>()? {
            if !seen.insert(name.clone()) {
                return Err(A::Error::custom(format!("it has `{name}` twice")));
            }
            if name == "__metadata__" {
                self.metadata = entries.next_value::<Option<_>>()?.unwrap_or_default();
            } else {
                let Described { dtype, shape: Shape(shape), data_offsets } = entries.next_value()?;
                self.tensors.push((name, TensorInfo { dtype, shape, data_offsets }));
            }
        }
        Ok(self)
    }
}

impl<'de> Deserialize<'de> for Shape {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_seq(Self::default())
    }
}

impl<'de> Visitor<'de> for Shape {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a shape")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut sizes: A) -> Result<Self, A::Error> {
        while let Some(size) = sizes.next_element()? {
            if self.0.len() == MAX_RANK {
                return Err(A::Error::custom(format!("a shape has more than {MAX_RANK} dimensions")));
            }
            self.0.push(size);
        }
        Ok(self)
    }
}

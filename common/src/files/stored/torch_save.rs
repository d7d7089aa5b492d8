//! Writing a dictionary of tensors as `torch.save` does, for programs that read nothing else.

use std::io::Write;
use std::path::Path;

use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipWriter};

use crate::files::{FileError, replace};

/// Writes tensors of f32 with these names and shapes, atomically, so that `torch.load` takes them with `weights_only`.
///
/// `values` is asked for one tensor at a time, by its place in the list. The same contents give the same bytes.
pub fn write_state_dict(
    path: &Path,
    tensors: &[(String, Vec<usize>)],
    mut values: impl FnMut(usize) -> Vec<f32>,
) -> Result<(), FileError> {
    replace(path, |file| {
        let mut archive = ZipWriter::new_stream(file);
        let mut add = |name: &str, bytes: &[u8]| {
            // PyTorch aligns its entries so, and can then map them into memory.
            let options = SimpleFileOptions::DEFAULT
                .compression_method(CompressionMethod::Stored)
                .with_alignment(64)
                .large_file(u32::try_from(bytes.len()).is_err());
            archive.start_file(format!("archive/{name}"), options)?;
            archive.write_all(bytes)
        };
        add("data.pkl", &pickled(tensors))?;
        add("byteorder", if cfg!(target_endian = "little") { b"little" } else { b"big" })?;
        for index in 0..tensors.len() {
            add(&format!("data/{index}"), bytemuck::cast_slice(&values(index)))?;
        }
        add("version", b"3\n")?;
        archive.finish()?;
        Ok(())
    })
}

/// A dict in protocol 2. Each tensor is all of the storage whose key is its place in the list.
fn pickled(tensors: &[(String, Vec<usize>)]) -> Vec<u8> {
    // PROTO 2, EMPTY_DICT, MARK
    let mut pickle = b"\x80\x02}(".to_vec();
    for (index, (name, shape)) in tensors.iter().enumerate() {
        let strides = (1..=shape.len()).map(|later| shape[later..].iter().product());
        pickle.extend(text(name));
        pickle.extend(b"ctorch._utils\n_rebuild_tensor_v2\n((");
        pickle.extend([text("storage"), b"ctorch\nFloatStorage\n".to_vec()].concat());
        pickle.extend([text(&index.to_string()), text("cpu"), number(shape.iter().product())].concat());
        // TUPLE, BINPERSID
        pickle.extend(b"tQ");
        pickle.extend([number(0), tuple(shape.iter().copied()), tuple(strides)].concat());
        // It needs no gradient, and has no hooks. Then TUPLE, REDUCE.
        pickle.extend(b"\x89ccollections\nOrderedDict\n)RtR");
    }
    // SETITEMS, STOP
    pickle.extend(b"u.");
    pickle
}

/// BINUNICODE
fn text(text: &str) -> Vec<u8> {
    [b"X", &(text.len() as u32).to_le_bytes()[..], text.as_bytes()].concat()
}

/// LONG1
fn number(number: usize) -> Vec<u8> {
    [b"\x8a\x08", &(number as u64).to_le_bytes()[..]].concat()
}

fn tuple(numbers: impl Iterator<Item = usize>) -> Vec<u8> {
    [b"(".to_vec(), numbers.flat_map(number).collect(), b"t".to_vec()].concat()
}

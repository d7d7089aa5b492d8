//! Writing so that a reader, or a crash, finds either the old file or the whole new one.

use std::fs::File;
use std::io;
use std::path::Path;

use burn::tensor::{DType, TensorData};
use safetensors::Dtype;
use safetensors::tensor::TensorView;

use super::FileError;

/// Writes `bytes` to `path`, atomically.
pub fn write_atomically(path: &Path, bytes: &[u8]) -> Result<(), FileError> {
    replace(path, |scratch| std::fs::write(scratch, bytes))
}

/// Writes a safetensors file of floats and 64-bit integers, atomically.
pub fn write_tensors(path: &Path, tensors: &[(String, TensorData)]) -> Result<(), FileError> {
    let mut views = Vec::new();
    for (name, data) in tensors {
        let dtype = match data.dtype() {
            DType::F64 => Dtype::F64,
            DType::F32 => Dtype::F32,
            DType::F16 => Dtype::F16,
            DType::BF16 => Dtype::BF16,
            DType::I64 => Dtype::I64,
            DType::U64 => Dtype::U64,
            other => {
                return Err(FileError::value(path, name, "floats or 64-bit integers", format!("{other:?}")));
            }
        };
        let view = TensorView::new(dtype, data.shape().as_slice().to_vec(), data.as_bytes());
        views.push((name, view.map_err(|error| FileError::write(path, io::Error::other(error)))?));
    }
    replace(path, |scratch| safetensors::serialize_to_file(views, None, scratch).map_err(io::Error::other))
}

/// Lets `write` fill a scratch file, which then takes the place of `path`.
fn replace(path: &Path, write: impl FnOnce(&Path) -> io::Result<()>) -> Result<(), FileError> {
    let replace = || {
        // A rename would put a plain file in the place of a pipe or of /dev/stdout.
        if std::fs::metadata(path).is_ok_and(|found| !found.is_file()) {
            let scratch = tempfile::NamedTempFile::new()?;
            write(scratch.path())?;
            return io::copy(&mut File::open(scratch.path())?, &mut File::create(path)?).map(drop);
        }
        let path = path.canonicalize().unwrap_or_else(|_| path.to_owned());
        let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
        let scratch =
            tempfile::Builder::new().make_in(folder, |scratch| File::create_new(scratch))?.into_temp_path();
        write(&scratch)?;
        File::options().write(true).open(&scratch)?.sync_all()?;
        scratch.persist(&path).map_err(|failure| failure.error)
    };
    replace().map_err(|source| FileError::write(path, source))
}

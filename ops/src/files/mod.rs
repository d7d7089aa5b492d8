//! Strict reading and atomic writing of the files that models and adapters are kept in.

mod tensors;
mod write;

pub use gradzoo_common::files::{
    FileError, JsonFile, Mismatch, check_outputs, lfs_pointer, read_text, write_atomically, write_json,
};
pub use tensors::TensorFile;
pub use write::{TensorWriter, write_tensors};

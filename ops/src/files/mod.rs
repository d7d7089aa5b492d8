//! Strict reading and atomic writing of the files that models and adapters are kept in.

mod tensors;
mod write;

pub use gradzoo_common::files::{
    FileError, JsonFile, LoneArray, Mismatch, check_outputs, ends_in, lfs_pointer, read_text,
    write_atomically, write_json, write_state_dict,
};
pub use tensors::TensorFile;
pub use write::{TensorWriter, write_tensors};

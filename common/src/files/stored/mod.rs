//! Files of named tensors: safetensors, `torch.save` and shards of either. Only their tables of contents are kept.

mod element;
mod file;
mod lone;
mod numpy;
mod pickle;
mod pytorch;
mod safetensors;
mod shards;
mod source;
mod state_dict;
mod tensor;
mod torch_save;

pub use element::Element;
pub use file::StoredFile;
pub use lone::LoneArray;
pub use tensor::StoredTensor;
pub use torch_save::write_state_dict;

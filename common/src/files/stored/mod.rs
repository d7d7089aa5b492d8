//! Files of named tensors: safetensors, `torch.save` and shards of either. Only their tables of contents are kept.

mod element;
mod file;
mod pickle;
mod pytorch;
mod safetensors;
mod shards;
mod source;
mod state_dict;
mod tensor;

pub use element::Element;
pub use file::StoredFile;
pub use tensor::StoredTensor;

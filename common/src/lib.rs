//! Name patterns and strict file handling. It has no Burn, so the judge can use it as well as the tensor code.

pub mod files;
mod original_names;
mod pattern;
mod printable;
pub mod single_file;

pub use original_names::OriginalNames;
pub use pattern::{Pattern, PatternError};
pub use printable::printable;

//! Whole fine-tunes in small, with nothing downloaded. Each draws its own data, trains with the code of `train`, and
//! measures what the result has learnt.

mod edit;
mod portrait;
mod shapes;
mod tools;
mod voice;

pub use edit::{EditDemo, EditScore};
pub use portrait::{PortraitDemo, PortraitScore};
pub use shapes::{Demo, Likeness};

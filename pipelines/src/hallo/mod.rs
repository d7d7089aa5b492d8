//! Hallo with all that it needs to go from a portrait and a sound to a video.

mod animation;
mod face;
mod files;
mod inputs;
mod masks;
mod pipeline;
mod speech;

pub use animation::Animation;
pub(crate) use face::read_embedding;
pub use face::{Face, Portrait};
pub(crate) use inputs::{ClipInputs, FaceInputs};
pub(crate) use masks::Masks;
pub use masks::Rectangle;
pub use pipeline::HalloPipeline;

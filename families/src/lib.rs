//! Each family of models, described once: how its folders are recognised, what trains, what is exempt, and its loss.
//!
//! The matrix, parity, `train`, `sample` and `bench` all read these descriptions, so a cell checks the very loss and
//! recipe that a fine-tune runs.
//!
//! ```
//! use gradzoo_families::AnyFamily;
//! use gradzoo_models::ModelFolder;
//!
//! # let path = std::path::Path::new("../fixtures/sd15");
//! let families = AnyFamily::of_folder(&ModelFolder::open(path)?)?;
//! // Its own family comes first, and then those that it can be turned into.
//! assert_eq!(Vec::from_iter(families.iter().map(|family| family.name())), ["sd15", "tune-a-video"]);
//! # Ok::<(), gradzoo_ops::files::FileError>(())
//! ```

mod diffusion;
mod family;
mod hallo;
mod random_prompt;
mod registry;
mod sd15;
mod sd21;
mod sdxl;
mod sdxl_refiner;
mod trainable;
mod tune_a_video;

pub use diffusion::{Diffusion, Framing, Guidance, PromptedClips};
pub use family::{BatchShape, Family, Fit, Preset, Targets};
pub use hallo::{HalloClips, HalloFamily};
pub use registry::AnyFamily;
pub use trainable::Trainable;
pub use tune_a_video::TUNE_A_VIDEO;

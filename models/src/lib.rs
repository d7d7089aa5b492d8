//! Diffusion models for Burn, with their files and training objectives.
//!
//! Parameters have their published names and layouts, so `to_q.weight` is `[out, in]` here too. Every model is
//! built from a config, and each architecture has a tiny preset beside the real one.
//!
//! Shapes in the docs use one legend: `B` batch, `C` channels, `H` and `W` height and width of the latent,
//! `L` tokens of the prompt, `D` width of a token.
//!
//! ```
//! use burn::prelude::*;
//! use gradzoo_models::{Prompt, StableDiffusionConfig, Tokens};
//! use gradzoo_ops::Rng;
//!
//! let (device, mut rng) = (Device::flex().autodiff(), Rng::new(0));
//! let model = StableDiffusionConfig::sd15_tiny().init(&rng, &device);
//! let latents = rng.normal(&[1, 4, 9, 9], 1.0, &device).into_ranked();
//! let prompt = Prompt::from(Tokens::new([[98, 7, 21, 99]])?);
//! let loss = model.loss(latents, &prompt, &mut rng)?;
//! assert!(loss.is_tracked());
//! # Ok::<(), gradzoo_models::InputError>(())
//! ```

mod clip;
mod folder;
mod input;
mod layers;
mod schedule;
mod settings;
mod stable_diffusion;
mod unet;
mod weights;

pub use clip::{ClipText, ClipTextConfig};
pub use folder::ModelFolder;
pub use input::{InputError, Tokens};
pub use schedule::NoiseSchedule;
pub use stable_diffusion::{Prompt, StableDiffusion, StableDiffusionConfig};
pub use unet::{Unet, UnetConfig};
pub use weights::Precision;

//! Diffusion models for Burn, with their files and training objectives.
//!
//! [`StableDiffusion`] serves SD 1.5, SD 2.1, SDXL and Tune-A-Video, and [`Hallo`] is Hallo's second stage.
//! [`DualClip`], [`TemporalAttention`] and [`AudioProjection`] also work alone. A [`Vae`] turns pictures into latents
//! and back, [`Wav2Vec2`] turns speech into features, and a [`Sampler`] makes latents of noise.
//!
//! Parameters have their published names and layouts, so `to_q.weight` is `[out, in]` here too. Every model is
//! built from a config, and each architecture has a tiny preset beside the real one.
//!
//! Shapes in the docs use one legend: `B` batch, `C` channels, `F` frames, `H` and `W` height and width of the
//! latent, `L` tokens of the prompt, `D` width of a token.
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
mod hallo;
mod input;
mod layers;
mod sampler;
mod schedule;
mod settings;
mod single_file;
mod stable_diffusion;
mod unet;
mod vae;
mod wav2vec2;
mod weights;

pub use clip::{ClipText, ClipTextConfig, DualClip};
pub use folder::ModelFolder;
#[doc(inline)]
pub use gradzoo_ops::Precision;
pub use hallo::{AudioProjection, AudioProjectionConfig, GuidedHallo, Hallo, HalloConditions, HalloConfig};
pub use input::{InputError, Tokens};
pub use layers::TemporalAttention;
pub use sampler::{Method, Sampler};
pub use schedule::NoiseSchedule;
pub use stable_diffusion::{LossOptions, Prompt, StableDiffusion, StableDiffusionConfig};
pub use unet::{Context, PlainStage, Unet, UnetConfig};
pub use vae::{Vae, VaeConfig};
pub use wav2vec2::{Wav2Vec2, Wav2Vec2Config};

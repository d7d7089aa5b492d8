//! Fine-tuning and sampling, from the files that people have to the files that their tools load.
//!
//! A [`FineTune`] runs the same step as the conformance suite, under a monitor that stops a run which is not
//! training. A [`Pipeline`] draws pictures and edits clips, and a [`HalloPipeline`] animates a portrait.
//! Settings are structs that you make with `new` and then change.
//!
//! ```no_run
//! use burn::tensor::Device;
//! use gradzoo_pipelines::{Data, FineTune, ModelSource, Pipeline, Sampling};
//!
//! let source = ModelSource::new("stable-diffusion-v1-5");
//! let mut run = FineTune::new(source.clone(), Data::pictures("dog"), "dog-lora");
//! run.data.prompt = Some("a photo of sks dog".to_owned());
//! run.steps = Some(500);
//! run.run(&|event| eprintln!("{event:?}"))?;
//!
//! let pipeline = Pipeline::load(&source, &Device::flex())?.with_adapters("dog-lora".as_ref(), 1.0)?;
//! pipeline.sample(&Sampling::new("a photo of sks dog in a bucket"), |_| {})?.save("dog.png".as_ref())?;
//! # Ok::<(), gradzoo_pipelines::PipelineError>(())
//! ```

mod data;
mod demo;
mod digest;
mod embeddings;
mod error;
mod event;
mod fitting;
mod hallo;
mod hub;
mod inversion;
mod latents;
mod media;
mod memory;
mod once;
mod picture;
mod pipeline;
mod prompter;
mod sampling;
mod source;
mod tokenizer;
mod train;

pub use data::{Buckets, Data, Drops, Property};
pub use demo::{Demo, EditDemo, EditScore, Likeness, PortraitDemo, PortraitScore};
pub use error::PipelineError;
pub use event::{Ending, Event};
pub use fitting::Interpolation;
#[doc(no_inline)]
pub use gradzoo_lora::Dialect;
#[doc(no_inline)]
pub use gradzoo_models::{LossOptions, Method};
pub use hallo::{Animation, Face, HalloPipeline, Portrait, Rectangle};
pub use hub::HubError;
pub use media::{Sound, VideoWriter};
pub use picture::{Frames, Size};
pub use pipeline::Pipeline;
pub use sampling::{Inverted, Sampling};
pub use source::ModelSource;
pub use tokenizer::ClipTokenizer;
pub use train::{Decay, FineTune, Interval, Prior, Resume, Selection, Validation};

//! Fine-tuning and sampling, from the files that people have to the files that their tools load.
//!
//! A [`FineTune`] runs the same step as the conformance suite, under a monitor that stops a run which is not
//! training. A [`Pipeline`] draws pictures. Settings are structs that you make with `new` and then change.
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
mod embeddings;
mod error;
mod event;
mod fitting;
mod hub;
mod picture;
mod pipeline;
mod prompter;
mod sampling;
mod source;
mod tokenizer;
mod train;

pub use data::{Buckets, Data, Property};
pub use demo::{Demo, Likeness};
pub use error::PipelineError;
pub use event::{Ending, Event};
pub use fitting::Interpolation;
#[doc(no_inline)]
pub use gradzoo_lora::Dialect;
#[doc(no_inline)]
pub use gradzoo_models::{LossOptions, Method};
pub use hub::HubError;
pub use picture::{Frames, Size};
pub use pipeline::Pipeline;
pub use sampling::Sampling;
pub use source::ModelSource;
pub use tokenizer::ClipTokenizer;
pub use train::{Decay, FineTune, Interval, Prior, Resume, Selection, Validation};

//! The judge: it decides from plain numbers whether each parameter of a model trains, and reports it.
//!
//! An observer, such as the gate or the monitor, measures. It resolves a [`Declaration`] against its model, shows a
//! [`Judge`] what it has [observed](observation), asks what is still [pending](Judge::pending), and takes the report.
//! There are no tensors, threads or clocks here.
//!
//! ```
//! use gradzoo_verdicts::observation::{Observation, Signal, Stage, StepObservation};
//! use gradzoo_verdicts::{Declaration, Judge, Need, Param, Role, Verdict};
//!
//! let params = vec![Param::new("head.weight", &[4, 4], Role::Other)];
//! let mut judge = Judge::new(Declaration::expecting(["*"]).resolve(params)?);
//!
//! let mut step = StepObservation::new(Stage::Live);
//! step.params.push(("head.weight".to_owned(), Observation { signal: Signal::Absent, ..Default::default() }));
//! judge.observe(step);
//!
//! // Another batch may still reach it. If the observer has no more, it fails.
//! assert_eq!(judge.pending(Need::Gradient), ["head.weight"]);
//! assert_eq!(judge.report("mine").params_with(Verdict::NoGradient), ["head.weight"]);
//! # Ok::<(), gradzoo_verdicts::DeclarationError>(())
//! ```

pub mod audit;
mod axes;
mod declaration;
pub mod facts;
mod judge;
mod live;
pub mod measure;
pub mod names;
pub mod observation;
mod report;
mod rules;
mod scope;
mod verdict;

pub use axes::{Adapters, Axes, Checkpointing};
pub use declaration::{Declaration, DeclarationError, Exemption};
pub use judge::Judge;
pub use live::LiveJudge;
pub use report::{Cause, CellReport, DeadSlices, Finding, Report, Status};
pub use rules::{Failure, Need};
pub use scope::{Declared, Factor, Param, Role, Scope};
pub use verdict::Verdict;

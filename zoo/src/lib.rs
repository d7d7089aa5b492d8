//! The matrix and the parity cases of gradzoo's own models.
//!
//! ```
//! use gradzoo_conformance::Status;
//! use gradzoo_zoo::Suite;
//!
//! let report = Suite::new().cell("sd15/ckpt-block/lora-both/ddp-2").plan()?.run(|_| {})?;
//! assert_eq!(report.status(), Status::Pass);
//! # Ok::<(), gradzoo_zoo::ZooError>(())
//! ```

mod case;
mod engine;
mod error;
mod extra;
mod faults;
mod matrix;
mod member;
mod memory;
mod parity;
mod plan;
mod source;
mod subject;
mod suite;

pub use error::ZooError;
pub use extra::techniques;
pub use faults::{Fault, faults};
pub use matrix::cells;
pub use parity::{Parity, parity, parity_on};
pub use plan::Plan;
pub use suite::Suite;

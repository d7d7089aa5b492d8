//! Judging finished files. `gradzoo-audit` measures the [`facts`], and [`Audit::judge`] asks the rules.

mod amounts;
pub mod facts;
mod html;
mod json;
mod report;
mod rules;
mod state;
mod text;

pub use report::Audit;
pub use state::State;

//! The results of cells. The JSON form holds everything; the text forms are drawn from it.

mod attribution;
mod cell;
mod coverage;
mod finding;
mod fold;
mod html;
mod join;
mod json;
mod junit;
mod left_out;
mod matrix;
mod reach;
mod slices;
mod text;

pub use cell::{CellReport, Status};
pub(crate) use cell::{LeftOut, Measures, ParamReport};
pub use finding::{Cause, Finding};
pub(crate) use html::{STYLE, prose};
pub use matrix::Report;
pub use slices::DeadSlices;

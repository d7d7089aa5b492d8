//! The forms of a report.

mod coverage;
mod html;
mod json;
mod junit;
mod samples;
mod text;

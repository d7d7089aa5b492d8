//! The Rust half of the Python package. Python finds the tensors and the steps, and all that decides is here or in
//! the judge.

mod advice;
mod cell;
mod member;
mod options;
mod outside;
mod part;
mod report;
mod tensor;

use pyo3::prelude::*;

pyo3::create_exception!(gradzoo, Error, pyo3::exceptions::PyException, "A bad file, pattern or option.");

fn error(error: impl ToString) -> PyErr {
    Error::new_err(error.to_string())
}

#[pymodule]
mod _native {
    #[pymodule_export]
    use super::Error;
    #[pymodule_export]
    use super::cell::Cell;
    #[pymodule_export]
    use super::options::Options;
    #[pymodule_export]
    use super::outside::{
        broken_ties, drifted, idle_clips, is_abandoned, is_overdue, resting, unmoved, untracked,
    };
    #[pymodule_export]
    use super::part::Part;
    #[pymodule_export]
    use super::report::{Report, audit, check_outputs, printable};
}

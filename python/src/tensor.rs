//! A PyTorch tensor, as the judge's observers see it.

use std::cell::RefCell;

use gradzoo_verdicts::facts::Reach;
use gradzoo_verdicts::measure::{Float, Values};
use pyo3::call::PyCallArgs;
use pyo3::prelude::*;

/// Calls the functions of `gradzoo._measure`. After an error they give made-up values, so ask for it when done.
pub struct Meter<'py> {
    functions: Bound<'py, PyModule>,
    error: RefCell<Option<PyErr>>,
}

pub struct Tensor<'a, 'py> {
    meter: &'a Meter<'py>,
    object: Bound<'py, PyAny>,
    /// -1 for the gradient of what an optimizer maximises.
    sign: f64,
}

impl<'py> Meter<'py> {
    /// Runs `work`, and fails if any of its measurements has.
    pub fn with<T>(py: Python<'py>, work: impl FnOnce(&Self) -> T) -> PyResult<T> {
        let meter = Self { functions: py.import("gradzoo._measure")?, error: RefCell::default() };
        let result = work(&meter);
        meter.error.into_inner().map_or(Ok(result), Err)
    }

    pub fn tensor(&self, object: &Py<PyAny>) -> Tensor<'_, 'py> {
        Tensor { meter: self, object: object.bind(self.functions.py()).clone(), sign: 1.0 }
    }

    fn call<T: FromPyObjectOwned<'py> + Default>(
        &self,
        function: &str,
        arguments: impl PyCallArgs<'py>,
    ) -> T {
        let result = self.functions.call_method1(function, arguments);
        result.and_then(|value| value.extract().map_err(Into::into)).unwrap_or_else(|error: PyErr| {
            self.error.borrow_mut().get_or_insert(error);
            T::default()
        })
    }
}

impl<'py> Tensor<'_, 'py> {
    fn ask<T: FromPyObjectOwned<'py> + Default>(&self, function: &str) -> T {
        self.meter.call(function, (&self.object,))
    }

    pub fn gradient(&self) -> Option<Self> {
        let object: Option<Bound<'py, PyAny>> = self.ask("gradient");
        Some(Self { object: object?, ..*self })
    }

    pub fn negated_if(self, is_negated: bool) -> Self {
        Self { sign: if is_negated { -self.sign } else { self.sign }, ..self }
    }

    pub fn requires_grad(&self) -> bool {
        self.ask("requires_grad")
    }

    pub fn norm(&self) -> f64 {
        self.ask("norm")
    }

    /// It differs once a backward pass has added to this gradient.
    pub fn stamp(&self) -> (usize, usize) {
        self.ask("stamp")
    }
}

impl Values for Tensor<'_, '_> {
    fn float(&self) -> Float {
        match self.ask::<String>("float_type").as_str() {
            "torch.float16" => Float::F16,
            "torch.bfloat16" => Float::Bf16,
            "torch.float64" => Float::F64,
            _ => Float::F32,
        }
    }

    fn fingerprint(&self) -> u128 {
        self.ask::<i64>("fingerprint") as u128
    }

    fn is_finite(&self) -> bool {
        self.norm().is_finite()
    }

    fn pick(&self, places: &[usize]) -> Vec<f64> {
        let mut values: Vec<f64> = self.meter.call("pick", (&self.object, places));
        values.resize(places.len(), 0.0);
        values.into_iter().map(|value| self.sign * value).collect()
    }

    fn peaks(&self, stretches: usize) -> Vec<(usize, f64)> {
        let places: Vec<usize> = self.meter.call("peaks", (&self.object, stretches));
        places.iter().copied().zip(self.pick(&places)).collect()
    }

    fn reach(&self) -> Reach {
        self.ask::<Option<_>>("reach").map_or(Reach::Whole, Reach::Part)
    }
}

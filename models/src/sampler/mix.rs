//! A sampler's step as a weighted sum of what it has seen, so that its formula is worked out once, in f64.

use std::ops::{Add, Mul, Sub};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Term {
    /// The latent before the step with this number.
    State(usize),
    /// What the model returned in it.
    Output(usize),
    /// This step's [estimate of the clean latent](Step::clipped), after clipping.
    Clipped,
    /// New noise of deviation 1.
    Noise,
}

#[derive(Clone, Debug)]
pub(super) struct Mix(pub(super) Vec<(Term, f64)>);

/// One call of the model, and the latent after it.
#[derive(Clone, Debug)]
pub(super) struct Step {
    pub(super) timestep: f64,
    /// The model gets the latent times this.
    pub(super) input_scale: f64,
    /// An estimate, and the most that its values may be.
    pub(super) clipped: Option<(Mix, f64)>,
    pub(super) next: Mix,
}

impl Step {
    pub(super) fn new(timestep: f64, next: Mix) -> Self {
        Self { timestep, input_scale: 1.0, clipped: None, next }
    }
}

impl From<Term> for Mix {
    fn from(term: Term) -> Self {
        Self(vec![(term, 1.0)])
    }
}

pub(super) fn state(step: usize) -> Mix {
    Term::State(step).into()
}

pub(super) fn output(step: usize) -> Mix {
    Term::Output(step).into()
}

pub(super) fn noise() -> Mix {
    Term::Noise.into()
}

impl Add for Mix {
    type Output = Self;

    fn add(mut self, other: Self) -> Self {
        for (term, weight) in other.0 {
            match self.0.iter_mut().find(|(own, _)| *own == term) {
                Some((_, own)) => *own += weight,
                None => self.0.push((term, weight)),
            }
        }
        self
    }
}

impl Sub for Mix {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        self + other * -1.0
    }
}

impl Mul<f64> for Mix {
    type Output = Self;

    fn mul(self, factor: f64) -> Self {
        Self(self.0.into_iter().map(|(term, weight)| (term, weight * factor)).collect())
    }
}

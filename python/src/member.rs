//! What a script does to one parameter's gradient between the backward pass and the step.

use gradzoo_verdicts::facts::{Facts, Reach, Withheld};
use gradzoo_verdicts::measure::Values;
use pyo3::prelude::*;

use crate::tensor::{Meter, Tensor};

/// How many elements of an arriving gradient are looked for again at the step.
const SAMPLES: usize = 256;
/// A mask must hold for so many steps before what it hides counts as frozen.
pub const MASK_STEPS: usize = 8;
/// It must go on hiding this share of what it hid first. Otherwise it is drawn at random.
const STEADY_SHARE: f64 = 0.9;

pub struct Member {
    pub name: String,
    pub weight: Py<PyAny>,
    /// Whether the script has frozen it for this step.
    pub is_paused: bool,
    pub is_masked: bool,
    has_required_grad: bool,
    stamp: Option<(usize, usize)>,
    has_arrived: bool,
    /// Whether what the last pass left is more than zeros. It is asked only while no step has had a gradient.
    has_arrived_with_signal: bool,
    has_had_gradient: bool,
    has_had_rate: bool,
    /// A place in the last step's gradient and its value, for as long as that has not been cleared.
    carried: Option<(usize, f64)>,
    mask: Mask,
    hash_while_paused: Option<u128>,
}

/// The elements whose gradient the script sets to zero, which shows that they are meant to stay.
enum Mask {
    /// With where the last pass's gradient was large.
    Unknown(Vec<usize>),
    /// The places that every step has hidden, each with the weight's first value.
    Hides {
        places: Vec<(usize, f64)>,
        at_first: usize,
        steps: usize,
    },
    Absent,
}

impl Member {
    pub fn new(name: String, weight: Py<PyAny>) -> Self {
        Self {
            name,
            weight,
            is_paused: false,
            is_masked: false,
            has_required_grad: false,
            stamp: None,
            has_arrived: false,
            has_arrived_with_signal: false,
            has_had_gradient: false,
            has_had_rate: false,
            carried: None,
            mask: Mask::Unknown(Vec::new()),
            hash_while_paused: None,
        }
    }

    pub fn before_backward(&mut self, meter: &Meter<'_>) {
        let gradient = meter.tensor(&self.weight).gradient();
        self.stamp = gradient.as_ref().map(Tensor::stamp);
        self.carried =
            self.carried.filter(|&(place, value)| gradient.is_some_and(|own| own.pick(&[place]) == [value]));
    }

    /// `unhooked` is the gradient as it was before the script's own hooks got it.
    pub fn after_backward(&mut self, meter: &Meter<'_>, unhooked: Option<&Py<PyAny>>) {
        let Some(gradient) =
            meter.tensor(&self.weight).gradient().filter(|own| Some(own.stamp()) != self.stamp)
        else {
            return;
        };
        self.has_arrived = true;
        self.carried = self.carried.map(|(place, _)| (place, gradient.pick(&[place])[0]));
        let arrived = unhooked.map_or(gradient, |own| meter.tensor(own));
        self.has_arrived_with_signal = !self.has_had_gradient && arrived.norm() != 0.0;
        if let Mask::Unknown(places) = &mut self.mask {
            *places =
                arrived.peaks(SAMPLES).into_iter().filter(|peak| peak.1 != 0.0).map(|peak| peak.0).collect();
        }
    }

    /// Takes the `norm` of the gradient that the optimizer gets, and its learning `rate`.
    pub fn before_step(&mut self, weight: &Tensor<'_, '_>, norm: Option<f64>, rate: f64, facts: &mut Facts) {
        let requires_grad = weight.requires_grad();
        self.has_required_grad |= requires_grad;
        self.is_paused = self.has_required_grad && !requires_grad && !self.has_arrived;
        self.hash_while_paused = (self.is_paused && norm.is_some()).then(|| weight.fingerprint());
        if self.is_paused {
            return;
        }
        facts.uncleared_steps += usize::from(self.has_arrived && norm.is_some() && self.carried.is_some());
        self.has_had_gradient |= norm.is_some_and(|norm| norm != 0.0);
        self.has_had_rate |= rate != 0.0;
        facts.withheld = if !self.has_had_gradient && self.has_arrived_with_signal {
            Some(Withheld::Cleared)
        } else {
            (!self.has_had_rate && norm.is_some()).then_some(Withheld::NoRate)
        };
    }

    /// Follows the elements that the script hides from the optimizer, and notes if they change all the same.
    pub fn follow_mask(&mut self, weight: &Tensor<'_, '_>, facts: &mut Facts) {
        if matches!(self.mask, Mask::Absent) {
            return;
        }
        let Some(gradient) = weight.gradient() else { return };
        match &mut self.mask {
            Mask::Unknown(arrived) if !arrived.is_empty() => {
                let pairs = arrived.iter().copied().zip(gradient.pick(arrived));
                let hidden: Vec<_> = pairs.filter(|pair| pair.1 == 0.0).map(|pair| pair.0).collect();
                self.is_masked = !hidden.is_empty() && gradient.norm() != 0.0;
                self.mask = Mask::Absent;
                if self.is_masked {
                    facts.reach = Some(Reach::Whole);
                    let places = hidden.iter().copied().zip(weight.pick(&hidden)).collect();
                    self.mask = Mask::Hides { places, at_first: hidden.len(), steps: 1 };
                }
            }
            Mask::Hides { places, at_first, steps } => {
                let all = Vec::from_iter(places.iter().map(|&(place, _)| place));
                let now = gradient.pick(&all).into_iter().zip(weight.pick(&all));
                let (kept, values): (Vec<_>, Vec<_>) = places
                    .iter()
                    .zip(now)
                    .filter_map(|(&first, (gradient, value))| (gradient == 0.0).then_some((first, value)))
                    .unzip();
                (*places, *steps) = (kept, *steps + 1);
                if (places.len() as f64) < STEADY_SHARE * *at_first as f64 {
                    self.mask = Mask::Absent;
                } else if *steps >= MASK_STEPS
                    && places.iter().zip(values).any(|(first, value)| first.1 != value)
                {
                    facts.has_changed = Some(true);
                }
            }
            _ => {}
        }
    }

    /// `place` is one where the step's gradient was large, if the next step is watched too.
    pub fn after_step(&mut self, weight: &Tensor<'_, '_>, place: Option<usize>, facts: &mut Facts) {
        let value = place.zip(weight.gradient()).map(|(place, gradient)| (place, gradient.pick(&[place])[0]));
        self.carried = value.filter(|&(_, value)| value != 0.0);
        facts.has_moved_while_frozen |=
            self.hash_while_paused.take().is_some_and(|hash| hash != weight.fingerprint());
        self.has_arrived = false;
    }

    pub fn forget_the_step(&mut self) {
        (self.carried, self.has_arrived) = (None, false);
    }
}

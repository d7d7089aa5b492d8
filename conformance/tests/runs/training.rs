//! A user's loop in which a test can replace each part.

use burn::module::Param;
use burn::nn::attention::MultiHeadAttention;
use burn::nn::{BatchNorm, Embedding, LayerNorm, LayerNormConfig, Linear, LinearConfig};
use burn::optim::{AdamWConfig, GradientsParams, ModuleOptimizer};
use burn::prelude::*;
use gradzoo_conformance::{CellReport, Monitor, Recipe, Report, Status, Verdict};
use gradzoo_ops::{AnyTensor, Rng, params};

pub(crate) const WIDTH: usize = 8;
pub(crate) const FIRST: &[&str] = &["layers.0.weight", "layers.0.bias"];
pub(crate) const ALL: &[&str] =
    &["layers.0.weight", "layers.0.bias", "layers.1.weight", "layers.1.bias", "norm.gamma", "norm.beta"];

#[derive(Module, Debug, Default)]
pub(crate) struct Net {
    pub(crate) layers: Vec<Linear>,
    pub(crate) norm: Option<LayerNorm>,
    pub(crate) table: Option<Embedding>,
    pub(crate) attention: Option<MultiHeadAttention>,
    pub(crate) batch_norm: Option<BatchNorm>,
    pub(crate) listed: Vec<Linear>,
    pub(crate) stack: Option<Param<Tensor<3>>>,
    pub(crate) other: Option<Linear>,
}

pub(crate) fn linear(inputs: usize, outputs: usize, device: &Device) -> Linear {
    LinearConfig::new(inputs, outputs).init(device)
}

impl Net {
    pub(crate) fn new(device: &Device) -> Self {
        Self {
            layers: vec![linear(WIDTH, WIDTH, device), linear(WIDTH, WIDTH, device)],
            norm: Some(LayerNormConfig::new(WIDTH).init(device)),
            ..Self::default()
        }
    }

    pub(crate) fn features(&self, x: Tensor<2>) -> Tensor<2> {
        self.layers[0].forward(x).tanh()
    }

    pub(crate) fn head(&self, features: Tensor<2>) -> Tensor<2> {
        self.layers[1].forward(self.norm.as_ref().unwrap().forward(features))
    }

    pub(crate) fn forward(&self, x: Tensor<2>) -> Tensor<2> {
        self.head(self.features(x))
    }
}

/// What a loss may use in one step.
pub(crate) struct Data {
    pub(crate) step: usize,
    pub(crate) rng: Rng,
    pub(crate) device: Device,
}

impl Data {
    pub(crate) fn rows(&mut self, rows: usize) -> Tensor<2> {
        self.rng.normal(&[rows, WIDTH], 1.0, &self.device).into_ranked()
    }

    /// The error of `forward` in learning the sine.
    pub(crate) fn error(&mut self, rows: usize, forward: impl FnOnce(Tensor<2>) -> Tensor<2>) -> Tensor<1> {
        let x = self.rows(rows);
        (forward(x.clone()) - x.sin()).square().mean()
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Loop {
    pub(crate) steps: usize,
    pub(crate) seed: u64,
    pub(crate) build: fn(&Device) -> Net,
    pub(crate) optimizer: fn() -> ModuleOptimizer,
    /// Of the step with this number, from 1.
    pub(crate) rate: fn(usize) -> f64,
    pub(crate) loss: fn(&Net, &mut Data) -> Tensor<1>,
    /// What happens to the gradients on their way to the optimizer. With none, the step is skipped.
    pub(crate) collect: fn(usize, &Net, GradientsParams) -> Option<GradientsParams>,
    /// The model that the next step starts from, given the old one and the new one, after the monitor has seen that.
    pub(crate) keep: fn(usize, Net, Net) -> Net,
}

impl Default for Loop {
    fn default() -> Self {
        Self {
            steps: 300,
            seed: 0,
            build: Net::new,
            optimizer: || AdamWConfig::new().with_weight_decay(0.01).init(),
            rate: |_| 1e-3,
            loss: |net, data| data.error(16, |x| net.forward(x)),
            collect: |_, _, gradients| Some(gradients),
            keep: |_, _, new| new,
        }
    }
}

/// What a monitor has said, each with its step. That of `finish` has the step after the last.
pub(crate) struct Said(pub(crate) Vec<(usize, Report)>);

impl Loop {
    pub(crate) fn start(&self) -> (Net, Data) {
        let device = Device::flex().autodiff();
        let net =
            gradzoo_ops::seeded(self.seed, &device, || params::replica(&(self.build)(&device), &device));
        (net, Data { step: 0, rng: Rng::new(self.seed), device })
    }

    pub(crate) fn watch(&self, recipe: Recipe) -> Said {
        self.under(Monitor::new(recipe))
    }

    pub(crate) fn under(&self, mut monitor: Monitor) -> Said {
        let ((mut net, mut data), mut optimizer, mut said) = (self.start(), (self.optimizer)(), Vec::new());
        for step in 1..=self.steps {
            data.step = step;
            let gradients = (self.loss)(&net, &mut data).backward();
            monitor.after_backward(&net, &gradients);
            let gradients = GradientsParams::from_grads(gradients, &net);
            let Some(gradients) = (self.collect)(step, &net, gradients) else { continue };
            let new = optimizer.step((self.rate)(step), net.clone(), gradients);
            said.extend(monitor.after_update(&new, (self.rate)(step)).map(|report| (step, report)));
            net = (self.keep)(step, net, new);
        }
        said.extend(monitor.finish(&net).map(|report| (self.steps + 1, report)));
        Said(said)
    }
}

impl Said {
    /// It has said something, and never anything but a pass. It returns the last.
    #[track_caller]
    pub(crate) fn assert_passes(&self) -> &CellReport {
        for (step, report) in &self.0 {
            assert_eq!(report.status(), Status::Pass, "in step {step}:\n{report}");
        }
        &self.0.last().unwrap().1.cells()[0]
    }

    /// The run ends with this finding and no other. It returns the step at which it first failed.
    #[track_caller]
    pub(crate) fn assert_fails(&self, verdict: Verdict, params: &[&str]) -> usize {
        let (_, last) = self.0.last().unwrap();
        let findings = last.cells()[0].findings().iter();
        let found = findings.map(|own| (own.kind(), Vec::from_iter(own.params().iter().map(String::as_str))));
        assert_eq!(Vec::from_iter(found), [(verdict, params.to_vec())], "{last}");
        self.0.iter().find(|(_, report)| report.status() == Status::Fail).unwrap().0
    }
}

pub(crate) fn everything() -> Recipe {
    Recipe::expecting(["*"])
}

/// `net` with `change` done to the tensor of this name.
pub(crate) fn changing(net: Net, name: &str, change: impl Fn(Tensor<1>) -> Tensor<1>) -> Net {
    params::map(net, |own, value| {
        let changed = || AnyTensor::from(change(value.without_autodiff().flatten())).reshape(&value.shape());
        (own == name).then(|| changed().in_place_of(value))
    })
}

/// The gradients without those of the first layer.
pub(crate) fn without_the_first(net: &Net, mut gradients: GradientsParams) -> GradientsParams {
    gradients.remove::<2>(net.layers[0].weight.id);
    gradients.remove::<1>(net.layers[0].bias.as_ref().unwrap().id);
    gradients
}

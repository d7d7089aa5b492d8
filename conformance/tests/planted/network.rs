//! A language model of random layers, and the plan that it is built from.

use burn::module::Param;
use burn::nn::{Embedding, EmbeddingConfig, Linear, LinearConfig};
use burn::optim::SgdState;
use burn::prelude::*;
use burn::tensor::activation::log_softmax;
use gradzoo_conformance::{AdamW, Block, Optimizer};
use gradzoo_ops::{Rng, params};

use crate::layers::{Flaw, Kind, Layer, Spec};

pub(crate) const POSITIONS: usize = 5;
pub(crate) const VOCABULARY: usize = 24;
/// No batch has the tokens of these last rows of the table.
const UNSEEN: usize = 4;

#[derive(Clone, Debug)]
pub(crate) struct Blueprint {
    pub(crate) width: usize,
    pub(crate) layers: Vec<Spec>,
    pub(crate) head: Head,
    pub(crate) descent: Option<Descent>,
    /// The layer that is left out of the declaration.
    pub(crate) undeclared: Option<usize>,
    pub(crate) has_nan_row: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Head {
    Own,
    /// It is in a field that the module skips.
    Unlisted,
    Tied,
    TiedAndDetached,
}

#[derive(Module, Debug)]
pub(crate) struct Network {
    table: Embedding,
    layers: Vec<Block<Layer>>,
    head: Option<Linear>,
    #[module(skip)]
    unlisted: Option<Linear>,
    detaches_table: bool,
}

impl Blueprint {
    pub(crate) fn random(rng: &mut Rng) -> Self {
        let width = [6, 8, 10, 12, 16][rng.below(5)];
        let head = [Head::Own, Head::Tied][rng.below(2)];
        let depth = 2 + rng.below(4);
        let mut spec = || Spec {
            kind: Kind::random(rng),
            experts: 2 + rng.below(5),
            groups: 1 + rng.below(2),
            has_residual: rng.below(3) > 0,
            flaw: None,
        };
        let layers = (0..depth).map(|_| spec()).collect();
        Self { width, layers, head, descent: None, undeclared: None, has_nan_row: false }
    }

    pub(crate) fn build(&self, device: &Device) -> Network {
        let mut table = EmbeddingConfig::new(VOCABULARY + UNSEEN, self.width).init(device);
        if self.has_nan_row {
            table.weight = Param::from_tensor(table.weight.val().slice_fill(s![-1, 0], f32::NAN).detach());
        }
        let layer = |spec: &Spec| {
            let layer = Layer::new(*spec, self.width, device);
            params::values(&layer);
            Block::new(match spec.flaw {
                Some(Flaw::NoGrad) => layer.no_grad(),
                Some(Flaw::Frozen) => layer.freeze(),
                _ => layer,
            })
        };
        let head = |kind| (self.head == kind).then(|| LinearConfig::new(self.width, VOCABULARY).init(device));
        Network {
            table,
            layers: self.layers.iter().map(layer).collect(),
            head: head(Head::Own),
            unlisted: head(Head::Unlisted),
            detaches_table: self.head == Head::TiedAndDetached,
        }
    }

    pub(crate) fn expected(&self) -> Vec<String> {
        let Some(undeclared) = self.undeclared else {
            return vec!["*".to_owned()];
        };
        let others = (0..self.layers.len()).filter(|&index| index != undeclared);
        others.map(|index| format!("layers.{index}")).chain(["{table,head}".to_owned()]).collect()
    }

    /// A group norm spans the positions.
    pub(crate) fn is_causal(&self) -> bool {
        self.layers.iter().all(|spec| spec.kind != Kind::GroupNorm)
    }

    pub(crate) fn optimizer(&self) -> Optimizer {
        self.descent.clone().map_or_else(|| AdamW::new().into(), Optimizer::from_burn)
    }
}

impl Network {
    /// `ids` is `[batch, positions + 1]`, and the result `[batch, positions, vocabulary]`.
    pub(crate) fn logits(&self, ids: &Tensor<2, Int>) -> Tensor<3> {
        let mut x = self.table.forward(ids.clone().narrow(1, 0, POSITIONS));
        for layer in &self.layers {
            x = run_layer(layer, x);
        }
        if let Some(head) = self.head.as_ref().or(self.unlisted.as_ref()) {
            return head.forward(x);
        }
        let table = self.table.weight.val().narrow(0, 0, VOCABULARY);
        let table = if self.detaches_table { table.detach() } else { table };
        x.matmul(table.transpose().unsqueeze())
    }

    pub(crate) fn loss(&self, ids: &Tensor<2, Int>) -> Tensor<1> {
        let targets = ids.clone().narrow(1, 1, POSITIONS).unsqueeze_dim(2);
        -log_softmax(self.logits(ids), 2).gather(2, targets).mean()
    }
}

fn run_layer(layer: &Block<Layer>, x: Tensor<3>) -> Tensor<3> {
    let Spec { flaw, has_residual, .. } = layer.inner().spec;
    let call = || layer.call(x.clone(), Layer::forward);
    let output = match flaw {
        Some(Flaw::NeverCalled) => return x,
        Some(Flaw::Bypassed) => layer.inner().forward(x.clone()),
        Some(Flaw::DetachedOutput) => call().detach(),
        Some(Flaw::TimesZero) => call() * 0.0,
        Some(Flaw::ScaledBackward(factor)) => {
            let output = call();
            output.clone().detach() + (output.clone() - output.detach()) * factor
        }
        Some(Flaw::MixesSamples) => call() + x.clone().mean_dim(0) * 0.1,
        Some(Flaw::SeesTheFuture) => call() + x.clone().mean_dim(1) * 0.1,
        _ => call(),
    };
    match flaw {
        Some(Flaw::DetachedResidual) => output + x.detach(),
        _ if has_residual => output + x,
        _ => output,
    }
}

/// Descent by the gradient's sign, which does something else to the tensors of one shape.
#[derive(Clone, Debug)]
pub(crate) struct Descent {
    pub(crate) shape: Vec<usize>,
    pub(crate) mistake: Option<Mistake>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Mistake {
    Climbs,
    /// Each element gets its neighbour's update.
    Shifts,
    Skips,
}

impl burn::optim::Optimizer for Descent {
    type State<const D: usize> = SgdState<D>;

    fn step<const D: usize>(
        &self,
        rate: f64,
        weight: Tensor<D>,
        gradient: Tensor<D>,
        _: Option<SgdState<D>>,
    ) -> (Tensor<D>, Option<SgdState<D>>) {
        let update = gradient.sign() * -rate;
        let update = match self.mistake.filter(|_| weight.dims()[..] == self.shape) {
            Some(Mistake::Climbs) => -update,
            Some(Mistake::Shifts) => update.roll(&[1], &[D - 1]),
            Some(Mistake::Skips) => update.zeros_like(),
            None => update,
        };
        (weight + update, None)
    }

    fn to_device<const D: usize>(state: SgdState<D>, _: &Device) -> SgdState<D> {
        state
    }
}

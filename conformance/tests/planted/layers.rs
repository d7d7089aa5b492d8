//! The layers that a random network is made of. Each maps `[batch, positions, width]` to the same shape.

use burn::module::Param;
use burn::nn::attention::{
    MhaInput, MultiHeadAttention, MultiHeadAttentionConfig, generate_autoregressive_mask,
};
use burn::nn::conv::{Conv1d, Conv1dConfig};
use burn::nn::gru::{Gru, GruConfig};
use burn::nn::{
    BatchNorm, BatchNormConfig, GroupNorm, GroupNormConfig, Initializer, LayerNorm, LayerNormConfig, Linear,
    LinearConfig, Lstm, LstmConfig, RmsNorm, RmsNormConfig,
};
use burn::prelude::*;
use burn::tensor::activation::{gelu, relu, silu, softmax};
use gradzoo_ops::Rng;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Kind {
    ReluMlp,
    /// One layer, which is applied twice.
    Shared,
    /// A fused projection in halves, of which one gates the other.
    Gated,
    /// Attention with a fused projection in thirds.
    Fused,
    Attention,
    /// Top-1 routing among experts in one tensor.
    Stacked,
    /// The same among experts that are layers of their own.
    Listed,
    Convolution,
    LayerNorm,
    RmsNorm,
    BatchNorm,
    GroupNorm,
    Lstm,
    Gru,
}

impl Kind {
    pub(crate) fn random(rng: &mut Rng) -> Self {
        use Kind::*;
        let all = [
            ReluMlp,
            Shared,
            Gated,
            Fused,
            Attention,
            Stacked,
            Listed,
            Convolution,
            LayerNorm,
            RmsNorm,
            BatchNorm,
            GroupNorm,
            Lstm,
            Gru,
        ];
        all[rng.below(all.len())]
    }
}

/// What a layer is, and what is wrong inside it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Spec {
    pub(crate) kind: Kind,
    pub(crate) experts: usize,
    pub(crate) groups: usize,
    pub(crate) has_residual: bool,
    pub(crate) flaw: Option<Flaw>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Flaw {
    /// This part of a fused projection is replaced by the next.
    UnusedPart(usize),
    DetachedPart(usize),
    ShutOutExpert(usize),
    /// Both of its linear layers start at zero.
    TwoZeros,
    /// Both of them are one.
    Cloned,
    DetachedOutput,
    DetachedResidual,
    /// The backward pass multiplies by this.
    ScaledBackward(f64),
    TimesZero,
    NeverCalled,
    Bypassed,
    MixesSamples,
    SeesTheFuture,
    /// Its weights need no gradient.
    NoGrad,
    /// The same, and it acts as in inference.
    Frozen,
}

#[derive(Module, Debug)]
pub(crate) struct Layer {
    first: Option<Linear>,
    second: Option<Linear>,
    attention: Option<MultiHeadAttention>,
    stack: Option<Param<Tensor<3>>>,
    experts: Vec<Linear>,
    convolution: Option<Conv1d>,
    layer_norm: Option<LayerNorm>,
    rms_norm: Option<RmsNorm>,
    batch_norm: Option<BatchNorm>,
    group_norm: Option<GroupNorm>,
    lstm: Option<Lstm>,
    gru: Option<Gru>,
    #[module(skip)]
    pub(crate) spec: Spec,
}

impl Layer {
    pub(crate) fn new(spec: Spec, width: usize, device: &Device) -> Self {
        let linear = |inputs, outputs| {
            let config = LinearConfig::new(inputs, outputs);
            let is_zero = spec.flaw == Some(Flaw::TwoZeros);
            if is_zero { config.with_initializer(Initializer::Zeros) } else { config }.init(device)
        };
        let first = match spec.kind {
            Kind::ReluMlp | Kind::Shared => Some(linear(width, width)),
            Kind::Gated => Some(linear(width, 2 * width)),
            Kind::Fused => Some(linear(width, 3 * width)),
            Kind::Stacked | Kind::Listed => Some(linear(width, spec.experts)),
            _ => None,
        };
        let second = match spec.kind {
            _ if spec.flaw == Some(Flaw::Cloned) => first.clone(),
            Kind::ReluMlp | Kind::Gated | Kind::Fused => Some(linear(width, width)),
            _ => None,
        };
        let is = |kind| spec.kind == kind;
        let stack = Initializer::Normal { mean: 0.0, std: 0.3 };
        let listed = if is(Kind::Listed) { spec.experts } else { 0 };
        Self {
            first,
            second,
            attention: is(Kind::Attention).then(|| MultiHeadAttentionConfig::new(width, 2).init(device)),
            stack: is(Kind::Stacked).then(|| stack.init([spec.experts, width, width], device)),
            experts: (0..listed).map(|_| linear(width, width)).collect(),
            convolution: is(Kind::Convolution)
                .then(|| Conv1dConfig::new(width, width, 3).with_groups(spec.groups).init(device)),
            layer_norm: is(Kind::LayerNorm).then(|| LayerNormConfig::new(width).init(device)),
            rms_norm: is(Kind::RmsNorm).then(|| RmsNormConfig::new(width).init(device)),
            batch_norm: is(Kind::BatchNorm).then(|| BatchNormConfig::new(width).init(device)),
            group_norm: is(Kind::GroupNorm).then(|| GroupNormConfig::new(spec.groups, width).init(device)),
            lstm: is(Kind::Lstm).then(|| LstmConfig::new(width, width, true).init(device)),
            gru: is(Kind::Gru).then(|| GruConfig::new(width, width, true).init(device)),
            spec,
        }
    }

    pub(crate) fn forward(&self, x: Tensor<3>) -> Tensor<3> {
        let first = |x| part(&self.first).forward(x);
        let second = |x| part(&self.second).forward(x);
        let [batch, positions, _] = x.dims();
        let mask = generate_autoregressive_mask(batch, positions, &x.device());
        match self.spec.kind {
            Kind::ReluMlp => second(relu(first(x))),
            Kind::Shared => first(gelu(first(x))),
            Kind::Gated => {
                let [value, gate] = self.split(first(x));
                second(value * silu(gate))
            }
            Kind::Fused => {
                let [query, key, value] = self.split(first(x));
                second(softmax(query.matmul(key.transpose()).mask_fill(mask, -1e4), 2).matmul(value))
            }
            Kind::Attention => part(&self.attention).forward(MhaInput::self_attn(x).mask_attn(mask)).context,
            Kind::Stacked | Kind::Listed => self.route(x),
            Kind::Convolution => {
                let padded = Tensor::cat(vec![x.clone().narrow(1, 0, 2).zeros_like(), x], 1);
                part(&self.convolution).forward(padded.transpose()).transpose()
            }
            Kind::LayerNorm => part(&self.layer_norm).forward(x),
            Kind::RmsNorm => part(&self.rms_norm).forward(x),
            Kind::BatchNorm => part(&self.batch_norm).forward(x.transpose()).transpose(),
            Kind::GroupNorm => part(&self.group_norm).forward(x.transpose()).transpose(),
            Kind::Lstm => part(&self.lstm).forward(x, None).0,
            Kind::Gru => part(&self.gru).forward(x, None),
        }
    }

    fn split<const PARTS: usize>(&self, fused: Tensor<3>) -> [Tensor<3>; PARTS] {
        let mut parts: [Tensor<3>; PARTS] = fused.chunk(PARTS, 2).try_into().unwrap();
        match self.spec.flaw {
            Some(Flaw::UnusedPart(index)) => parts[index] = parts[(index + 1) % PARTS].clone(),
            Some(Flaw::DetachedPart(index)) => parts[index] = parts[index].clone().detach(),
            _ => {}
        }
        parts
    }

    fn route(&self, x: Tensor<3>) -> Tensor<3> {
        let [batch, positions, width] = x.dims();
        let rows = x.reshape([batch * positions, width]);
        let odds = softmax(part(&self.first).forward(rows.clone()), 1);
        let choice = match self.spec.flaw {
            Some(Flaw::ShutOutExpert(index)) => {
                odds.clone().slice_fill(s![.., index..index + 1], -1.0).argmax(1)
            }
            _ => odds.clone().argmax(1),
        };
        let gate = odds.gather(1, choice.clone());
        let routed = match &self.stack {
            Some(stack) => {
                let chosen = stack.val().select(0, choice.squeeze_dim(1));
                rows.unsqueeze_dim::<3>(1).matmul(chosen).squeeze_dim(1)
            }
            None => self.call_chosen_experts(rows, choice),
        };
        (routed * gate).reshape([batch, positions, width])
    }

    /// An expert that no row has chosen is not called.
    fn call_chosen_experts(&self, rows: Tensor<2>, choice: Tensor<2, Int>) -> Tensor<2> {
        let mut routed = rows.zeros_like();
        for (index, expert) in self.experts.iter().enumerate() {
            let is_chosen = choice.clone().equal_elem(index as i64);
            if is_chosen.clone().any().into_scalar::<bool>() {
                routed = routed.mask_where(is_chosen.expand(rows.dims()), expert.forward(rows.clone()));
            }
        }
        routed
    }
}

fn part<T>(part: &Option<T>) -> &T {
    part.as_ref().expect("a layer has the parts of its kind")
}

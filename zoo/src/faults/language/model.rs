//! A small language model with fused attention, routed experts, a batch norm and a tied head.

use burn::module::{Module, Param};
use burn::nn::{BatchNorm, BatchNormConfig, Embedding, EmbeddingConfig, Initializer, Linear, LinearConfig};
use burn::tensor::activation::softmax;
use burn::tensor::{Bool, Device, Int, Tensor};
use gradzoo_checkpointing::Block;

pub(crate) const VOCABULARY: usize = 12;
pub(crate) const WIDTH: usize = 8;
pub(crate) const EXPERTS: usize = 4;
const BALANCE_WEIGHT: f64 = 64.0;

#[derive(Module, Debug)]
pub(crate) struct Lm {
    pub(crate) tokens: Embedding,
    pub(crate) attention: Block<Attention>,
    pub(crate) norm: BatchNorm,
    pub(crate) router: Linear,
    pub(crate) experts: Param<Tensor<3>>,
    /// The last layer is in one of these two.
    pub(crate) last: Option<Linear>,
    #[module(skip)]
    pub(crate) skipped: Option<Linear>,
    #[module(skip)]
    pub(crate) wiring: Wiring,
}

#[derive(Module, Debug)]
pub(crate) struct Attention {
    qkv: Linear,
    #[module(skip)]
    wiring: Wiring,
}

/// The steps of the forward pass that a fault replaces.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Wiring {
    pub(crate) attend: fn(&Block<Attention>, Tensor<3>) -> Tensor<3>,
    /// The query, the key and the value, from the thirds of the fused projection.
    pub(crate) split: fn([Tensor<3>; 3]) -> [Tensor<3>; 3],
    /// How many later positions a query sees.
    pub(crate) lookahead: i64,
    pub(crate) residual: fn(Tensor<3>) -> Tensor<3>,
    /// How many of the experts the router may choose from.
    pub(crate) choices: usize,
    pub(crate) tied_head: fn(Tensor<2>) -> Tensor<2>,
    pub(crate) balance_term: fn(Tensor<1>) -> Tensor<1>,
}

impl Wiring {
    pub(crate) const SOUND: Self = Self {
        attend: |block, x| block.call(x, Attention::forward),
        split: |thirds| thirds,
        lookahead: 0,
        residual: |x| x,
        choices: EXPERTS,
        tied_head: |table| table,
        balance_term: |term| term,
    };
}

pub(crate) struct Prediction {
    /// `[batch, positions, vocabulary]`
    pub(crate) logits: Tensor<3>,
    /// It is least when the experts are equally likely.
    pub(crate) balance: Tensor<1>,
}

impl Lm {
    pub(crate) fn new(wiring: Wiring, device: &Device) -> Self {
        let qkv = LinearConfig::new(WIDTH, 3 * WIDTH).init(device);
        Self {
            tokens: EmbeddingConfig::new(VOCABULARY, WIDTH).init(device),
            attention: Block::deterministic(Attention { qkv, wiring }),
            norm: BatchNormConfig::new(WIDTH).init(device),
            router: LinearConfig::new(WIDTH, EXPERTS).init(device),
            experts: Initializer::Normal { mean: 0.0, std: 0.3 }.init([EXPERTS, WIDTH, WIDTH], device),
            last: Some(LinearConfig::new(WIDTH, WIDTH).init(device)),
            skipped: None,
            wiring,
        }
    }

    /// `ids` is `[batch, positions]`.
    pub(crate) fn forward(&self, ids: Tensor<2, Int>) -> Prediction {
        let [batch, positions] = ids.dims();
        let x = self.tokens.forward(ids);
        let x = (self.wiring.attend)(&self.attention, x.clone()).tanh() + (self.wiring.residual)(x);
        let rows = self.norm.forward(x.reshape([batch * positions, WIDTH]));

        let odds = softmax(self.router.forward(rows.clone()), 1);
        let (gate, choice) = odds.clone().narrow(1, 0, self.wiring.choices).max_dim_with_indices(1);
        let chosen = self.experts.val().select(0, choice.squeeze_dim(1));
        let routed = rows.clone().unsqueeze_dim::<3>(1).matmul(chosen).squeeze_dim::<2>(1);
        let mut rows = rows + routed.tanh() * gate;

        for layer in self.last.iter().chain(&self.skipped) {
            rows = layer.forward(rows);
        }
        let head = (self.wiring.tied_head)(self.tokens.weight.val());
        Prediction {
            logits: rows.matmul(head.transpose()).reshape([batch, positions, VOCABULARY]),
            balance: (self.wiring.balance_term)(odds.mean_dim(0).square().sum() * BALANCE_WEIGHT),
        }
    }
}

impl Attention {
    /// `x` and the result are `[batch, positions, width]`.
    pub(crate) fn forward(&self, x: Tensor<3>) -> Tensor<3> {
        let ([batch, positions, _], device) = (x.dims(), x.device());
        let fused = self.qkv.forward(x);
        let thirds = [0, 1, 2].map(|third| fused.clone().narrow(2, third * WIDTH, WIDTH));
        let [query, key, value] = (self.wiring.split)(thirds);
        let later =
            Tensor::<3, Bool>::tril_mask([batch, positions, positions], self.wiring.lookahead, &device);
        let scores = query.matmul(key.transpose()) / (WIDTH as f64).sqrt();
        softmax(scores.mask_fill(later, -1e4), 2).matmul(value)
    }
}

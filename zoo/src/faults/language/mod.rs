//! A small language model and its training, in which any one part can be replaced.

pub(super) mod model;

use burn::tensor::activation::log_softmax;
use burn::tensor::{Int, Tensor};
use gradzoo_conformance::{Adapters, Cell, CellReport, Checker, Checkpointing, Gate, Recipe, TrainError};
use model::{Lm, Prediction, VOCABULARY, Wiring};

use super::toy::TOY;

const POSITIONS: usize = 5;

pub(crate) struct Language {
    pub(super) cell: Cell,
    pub(super) wiring: Wiring,
    pub(super) change: fn(Lm) -> Lm,
    pub(super) recipe: Recipe,
}

impl Language {
    pub(super) fn new(checkpointing: Checkpointing, ranks: usize) -> Self {
        Self {
            cell: Cell::new(TOY, checkpointing, Adapters::Off, ranks),
            wiring: Wiring::SOUND,
            change: |lm| lm,
            recipe: Recipe::expecting(["*"]),
        }
    }

    pub(super) fn wired(self, wiring: Wiring) -> Self {
        Self { wiring, ..self }
    }

    pub(crate) fn check(&self, checker: &Checker, cell: &Cell) -> Result<CellReport, TrainError> {
        let gate = Gate::new(
            TOY,
            |device| (self.change)(Lm::new(self.wiring, device)),
            |data| data.indices([4, POSITIONS + 1], VOCABULARY),
            |lm, ids| {
                let Prediction { logits, balance } = lm.forward(inputs(ids));
                next_token_loss(logits, ids) + balance
            },
        );
        let gate = gate
            .output(|lm, ids| lm.forward(inputs(ids)).logits)
            .term("next token", |lm, ids| next_token_loss(lm.forward(inputs(ids)).logits, ids))
            .term("balance", |lm, ids| lm.forward(inputs(ids)).balance)
            .recipe(self.recipe.clone());
        checker.clone().causal(1).check(&gate, cell)
    }
}

fn inputs(ids: &Tensor<2, Int>) -> Tensor<2, Int> {
    ids.clone().narrow(1, 0, POSITIONS)
}

fn next_token_loss(logits: Tensor<3>, ids: &Tensor<2, Int>) -> Tensor<1> {
    let targets = ids.clone().narrow(1, 1, POSITIONS).unsqueeze_dim(2);
    -log_softmax(logits, 2).gather(2, targets).mean()
}

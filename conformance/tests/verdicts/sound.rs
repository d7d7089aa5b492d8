//! Set-ups that look like faults and are none.

use burn::nn::conv::{Conv1d, Conv1dConfig};
use burn::nn::transformer::{TransformerEncoder, TransformerEncoderConfig, TransformerEncoderInput};
use burn::nn::{
    BatchNorm, BatchNormConfig, Dropout, DropoutConfig, Embedding, EmbeddingConfig, PositionalEncoding,
    PositionalEncodingConfig,
};
use burn::prelude::*;
use gradzoo_checkpointing::Block;
use gradzoo_conformance::{
    Adapters, BatchRequest, Cell, Checker, Checkpointing, Recipe, Status, Subject, Verdict,
};
use gradzoo_lora::Lora;
use gradzoo_ops::Rng;
use gradzoo_training::{LossError, Objective, Techniques};

use crate::toy::{ALL, BELOW_HEAD, Net, Toy, assert_findings, zeroed};

/// Burn's own layers, with dropout, batch norm, key biases, a constant tensor and embedding rows that go unused.
#[derive(Module, Debug)]
struct Text {
    table: Embedding,
    encoder: Block<(PositionalEncoding, TransformerEncoder)>,
    mixer: Block<(Conv1d, BatchNorm, Dropout)>,
}

struct Classifier;

impl Objective<Text> for Classifier {
    type Batch = (Tensor<2, Int>, Tensor<3>);

    fn loss(&self, model: &Text, (ids, target): &Self::Batch, _: &mut Rng) -> Result<Tensor<1>, LossError> {
        let x = model.encoder.call(model.table.forward(ids.clone()), |(positions, encoder), x| {
            encoder.forward(TransformerEncoderInput::new(positions.forward(x)))
        });
        let x = model.mixer.call(x.swap_dims(1, 2), |(conv, norm, dropout), x| {
            dropout.forward(norm.forward(conv.forward(x)))
        });
        Ok((x - target.clone()).square().mean())
    }
}

impl Subject for Classifier {
    type Model = Text;

    fn model(&self, device: &Device) -> Text {
        let positions = PositionalEncodingConfig::new(8).with_max_sequence_size(5).init(device);
        let mixer = (
            Conv1dConfig::new(8, 3, 2).init(device),
            BatchNormConfig::new(3).init(device),
            DropoutConfig::new(0.2).init(),
        );
        Text {
            table: EmbeddingConfig::new(50, 8).init(device),
            encoder: Block::new((
                positions,
                TransformerEncoderConfig::new(8, 16, 2, 2).with_norm_first(true).init(device),
            )),
            mixer: Block::new(mixer),
        }
    }

    fn recipe(&self, adapters: Adapters) -> Result<Recipe, String> {
        let lora = Lora::new(2, 2.0).targets(["query", "mixer.0"]);
        Ok(match adapters {
            Adapters::Off => Recipe::expecting(["*"]),
            _ => Recipe::expecting(["lora_?"]).techniques(Techniques::new().adapters(lora)),
        })
    }

    fn batch(&self, request: &mut BatchRequest) -> Self::Batch {
        let ids = [[(); 5]; 3].map(|row| row.map(|()| request.rng().below(10) as i32));
        (Tensor::from_ints(ids, request.device()), request.normal([3, 3, 4]))
    }
}

#[test]
fn burns_own_layers_pass_the_whole_matrix() {
    for (seed, cell) in (0..).zip(Cell::matrix("text", &[Adapters::Off, Adapters::Both])) {
        let report = Checker::new().seed(seed).check(&Classifier, &cell).unwrap();
        assert_findings(&report, &[]);
        let inert = report.params_with(Verdict::Inert);
        assert_eq!(report.updated() + inert.len(), report.trainable());
        if cell.to_string().contains("lora-off") {
            // Batch norm cancels the last, as softmax does the keys'.
            let keys = [0, 1].map(|layer| format!("encoder.1.layers.{layer}.mha.key.bias"));
            assert_eq!(inert, [&keys[0], &keys[1], "mixer.0.bias"]);
        }
    }
}

#[test]
fn a_layer_used_twice_and_dropout_pass_on_three_ranks() {
    let toy = Toy::computing(|net, x| net.head.forward(net.middle(net.dropout.forward(net.features(x)))));
    let report = toy.check_with(Checker::new(), Checkpointing::Block, 3);
    assert_eq!((report.status(), report.params_with(Verdict::Updated)), (Status::Pass, ALL.to_vec()));
}

#[test]
fn a_frozen_part_between_the_trainable_one_and_the_loss_passes() {
    let toy =
        Toy::default().recipe(Recipe::expecting(["stem"]).techniques(Techniques::new().train(["stem"])));
    let report = toy.check_with(Checker::new(), Checkpointing::Block, 2);
    assert_eq!((report.status(), report.params_with(Verdict::Frozen).len()), (Status::Pass, 4));
}

#[test]
fn each_zero_layer_delays_what_feeds_it_by_a_step() {
    let toy = Toy::built(|mut net| {
        let mut body = net.body.inner().clone();
        (body.weight, net.head.weight) = (zeroed(body.weight), zeroed(net.head.weight));
        Net { body: Block::new(body), ..net }
    });
    let report = toy.check();
    assert_findings(&report, &[]);
    assert_eq!(report.params_with(Verdict::Gated), BELOW_HEAD);
    assert_eq!(
        ["head.weight", "body.weight", "stem.weight"].map(|name| report.gated_until(name)),
        [None, Some(2), Some(3)]
    );
}

#[test]
fn a_real_gradient_as_small_as_noise_counts() {
    let toy = Toy::computing(|net, x| net.head.forward(net.middle(net.stem.forward(x.clone()) * 1e-7 + x)));
    assert_eq!(toy.check().params_with(Verdict::Updated), ALL);
}

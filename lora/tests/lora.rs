//! Adapters on Burn's own layers and on layers that compute thin products.

use std::path::Path;

use burn::module::Param;
use burn::nn::conv::{Conv1d, Conv1dConfig, Conv2d, Conv2dConfig};
use burn::nn::{
    BatchNorm, BatchNormConfig, DropoutConfig, Embedding, EmbeddingConfig, Linear, LinearConfig, LinearLayout,
};
use burn::prelude::*;
use burn::tensor::ops::ConvOptions;
use gradzoo_lora::{Lora, LoraError, adapter_names, is_up_matrix, merge, remove};
use gradzoo_ops::{AnyTensor, Rng, params, stats};
use rstest::rstest;

#[derive(Module, Debug)]
struct Net {
    table: Embedding,
    image: Conv2d,
    sound: Conv1d,
    heads: Vec<Linear>,
}

impl Net {
    fn new() -> Self {
        let device = plain_device().autodiff();
        Self {
            table: EmbeddingConfig::new(5, 3).init(&device),
            image: Conv2dConfig::new([2, 3], [3, 2]).with_stride([2, 1]).init(&device),
            sound: Conv1dConfig::new(3, 4, 2).init(&device),
            heads: vec![LinearConfig::new(7, 5).init(&device), LinearConfig::new(5, 2).init(&device)],
        }
    }

    fn output(&self) -> AnyTensor {
        let x = self.sound.forward(self.image.forward(normal([2, 2, 5, 5])).flatten(2, 3));
        self.heads.iter().fold(x, |x, head| head.forward(x)).into()
    }
}

fn normal<const D: usize>(shape: [usize; D]) -> Tensor<D> {
    Rng::new(1).normal(&shape, 1.0, &plain_device().autodiff()).into_ranked()
}

fn attach<M: Module>(model: M, targets: &[&str]) -> Result<M, LoraError> {
    Ok(Lora::new(2, 3.0).targets(targets.iter().copied()).attach(model, &Rng::new(0))?.0)
}

fn as_if_trained<M: Module>(model: M) -> M {
    params::map(model, |name, value| {
        is_up_matrix(name)
            .then(|| Rng::new(2).normal(&value.shape(), 0.5, &value.device()).in_place_of(value))
    })
}

fn fingerprints<M: Module>(model: &M) -> Vec<(String, u128)> {
    params::values(model).into_iter().map(|(name, value)| (name, stats::fingerprint(&value))).collect()
}

#[test]
fn new_adapters_change_nothing_and_are_all_that_trains() {
    let net = Net::new();
    let lora = Lora::new(2, 3.0).targets(["heads", "heads.1", "image", "sound"]);
    let (adapted, matches) = lora.attach(net.clone(), &Rng::new(0)).unwrap();
    assert_eq!(Vec::from_iter(matches.iter()), [("heads", 2), ("heads.1", 1), ("image", 1), ("sound", 1)]);
    assert_eq!(matches.layers(), 4);
    assert_eq!(stats::relative_error(&adapted.output(), &net.output()), 0.0);

    let trainable = params::values(&adapted).into_iter().filter(|(_, value)| value.is_trainable());
    let trainable: Vec<_> = trainable.map(|(name, value)| format!("{name} {:?}", value.shape())).collect();
    let expected = [
        "image.lora_A.weight [2, 2, 3, 2]",
        "image.lora_B.weight [3, 2, 1, 1]",
        "sound.lora_A.weight [2, 3, 2]",
        "sound.lora_B.weight [4, 2, 1]",
        "heads.0.lora_A.weight [2, 7]",
        "heads.0.lora_B.weight [5, 2]",
        "heads.1.lora_A.weight [2, 5]",
        "heads.1.lora_B.weight [2, 2]",
    ];
    assert_eq!(trainable, expected);
    assert!(net.image.weight.is_require_grad(), "the model that was cloned stays trainable");
}

#[test]
fn an_adapter_adds_alpha_over_rank_times_its_product() {
    let base = LinearConfig::new(3, 5).init(&plain_device().autodiff());
    let adapted = as_if_trained(attach(base.clone(), &["*"]).unwrap());
    let [down, up] = [1, 2].map(|index| params::values(&adapted).remove(index).1.into_ranked::<2>());
    let x = normal([4, 3]);
    let expected = base.forward(x.clone()) + x.clone().matmul(down.transpose()).matmul(up.transpose()) * 1.5;
    assert!(stats::relative_error(&adapted.forward(x).into(), &expected.into()) < 1e-6);
}

#[test]
fn merging_keeps_the_output_and_removing_restores_every_bit() {
    let net = Net::new();
    let adapted = as_if_trained(attach(net.clone(), &["*"]).unwrap());
    assert!(stats::relative_error(&adapted.output(), &net.output()) > 0.1);
    let merged = merge(adapted.clone()).unwrap();
    assert!(adapter_names(&merged).is_empty());
    assert!(stats::relative_error(&merged.output(), &adapted.output()) < 1e-6);
    assert_eq!(fingerprints(&remove(adapted).unwrap()), fingerprints(&net));
}

#[test]
fn running_statistics_are_frozen_and_dropout_is_not() {
    let device = plain_device().autodiff();
    let (linear, norm) = (LinearConfig::new(3, 5).init(&device), BatchNormConfig::new(5).init(&device));
    let base = (linear, norm, DropoutConfig::new(0.5).init());
    let before = fingerprints(&base.valid());
    let adapted = as_if_trained(attach(base, &["0"]).unwrap());
    assert!(adapted.2.training.is_enabled());

    let run =
        |linear: &Linear, norm: &BatchNorm| AnyTensor::from(norm.forward(linear.forward(normal([4, 3]))));
    let output = run(&adapted.0, &adapted.1);
    let merged = merge(adapted.clone()).unwrap();
    assert!(stats::relative_error(&run(&merged.0, &merged.1), &output) < 1e-6);
    assert_eq!(fingerprints(&remove(adapted).unwrap().valid()), before);
}

#[test]
fn a_lazy_layer_in_column_layout_gets_factors_that_fit() {
    let base = LinearConfig::new(3, 5).with_layout(LinearLayout::Col).init(&plain_device().autodiff());
    let adapted = attach(base, &["*"]).unwrap();
    let shapes: Vec<_> = params::values(&adapted).iter().map(|(_, value)| value.shape()).collect();
    assert_eq!(shapes, [vec![3, 5], vec![2, 3], vec![5, 2], vec![5]]);
}

#[test]
fn each_component_has_its_own_rank() {
    let attach =
        |model, rank, part| Lora::new(rank, 1.0).within(part).targets(["image"]).attach(model, &Rng::new(0));
    let (pair, _) = attach([Net::new(), Net::new()], 1, "0").unwrap();
    let (pair, _) = attach(pair, 3, "1").unwrap();
    let downs = params::values(&pair).into_iter().filter(|(name, _)| name.ends_with("lora_A.weight"));
    let ranks: Vec<_> = downs.map(|(name, value)| (name, value.shape()[0], value.is_trainable())).collect();
    assert_eq!(
        ranks,
        [("0.image.lora_A.weight".to_owned(), 1, true), ("1.image.lora_A.weight".to_owned(), 3, true)]
    );
}

#[rstest]
#[case(Lora::new(2, 1.0).targets(["heads", "haeds"]), "`haeds` matches none of the 4 linear and convolution layers")]
#[case(Lora::new(2, 1.0).targets(["table"]), "`table` matches none")]
#[case(Lora::new(2, 1.0).within("heads").targets(["image"]), "none of the 2 linear and convolution layers of `heads`")]
#[case(Lora::new(2, 1.0), "targets: expected at least one pattern")]
#[case(Lora::new(0, 1.0).targets(["*"]), "rank: expected 1 to 16384, found 0")]
#[case(Lora::new(2, f64::NAN).targets(["*"]), "alpha: expected a positive number, found NaN")]
fn a_senseless_request_is_refused(#[case] lora: Lora, #[case] message: &str) {
    let error = lora.attach(Net::new(), &Rng::new(0)).unwrap_err().to_string();
    assert!(error.contains(message), "{error}");
}

#[test]
fn other_reparameterizations_are_never_lost_in_silence() {
    let twice = attach(attach(Net::new(), &["image"]).unwrap(), &["*"]);
    assert!(matches!(twice, Err(LoraError::Occupied(name)) if name == "image.weight"));
    let burns = Net::new().apply_lora(burn::module::Lora::new(2, 2.0));
    assert!(matches!(remove(burns), Err(LoraError::Foreign(name)) if name == "table.weight"));
}

#[derive(Module, Debug)]
struct Thin<const D: usize> {
    weight: Param<Tensor<D>>,
}

fn thin<const D: usize>(shape: [usize; D]) -> Thin<D> {
    as_if_trained(attach(Thin { weight: Param::from_tensor(normal(shape)) }, &["*"]).unwrap())
}

fn assert_same_gradients<M: Module>(model: &M, thin: impl Into<AnyTensor>, dense: impl Into<AnyTensor>) {
    let results = [thin.into(), dense.into()].map(|output: AnyTensor| {
        let mut gradients = output.clone().flatten().square().sum().backward();
        let leaves = params::values(model).into_iter();
        leaves.filter_map(|(_, leaf)| leaf.take_gradient(&mut gradients)).chain([output]).collect::<Vec<_>>()
    });
    assert_eq!(results.each_ref().map(Vec::len), [3, 3]);
    results[0]
        .iter()
        .zip(&results[1])
        .for_each(|(thin, dense)| assert!(stats::relative_error(thin, dense) < 1e-5));
}

#[rstest]
fn thin_products_equal_the_dense_sum(#[values(1, 2)] groups: usize) {
    let (layer, x) = (thin([5, 3]), normal([2, 4, 3]));
    let dense = x.clone().matmul(layer.weight.val().transpose().unsqueeze());
    assert_same_gradients(&layer, gradzoo_lora::linear(x, &layer.weight, None), dense);

    let (layer, x) = (thin([6, 2, 3, 3]), normal([2, 2 * groups, 7, 6]));
    let options = ConvOptions::new([2, 2], [1, 1], [1, 1], groups);
    let dense = burn::tensor::module::conv2d(x.clone(), layer.weight.val(), None, options.clone());
    assert_same_gradients(&layer, gradzoo_lora::conv2d(x, &layer.weight, None, options), dense);
}

#[test]
fn a_peft_file_for_another_model_is_refused_tensor_by_tensor() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../fixtures/sd15-lora/peft/text_encoder");
    let error = Lora::from_peft(&folder).unwrap().attach(Net::new(), &Rng::new(0)).unwrap_err().to_string();
    assert_eq!(error.matches("unused: base_model.model.text_model").count(), 16, "{error}");

    let copy = tempfile::TempDir::new().unwrap();
    let config = std::fs::read_to_string(folder.join("adapter_config.json")).unwrap();
    std::fs::write(
        copy.path().join("adapter_config.json"),
        config.replace("\"use_dora\": false", "\"use_dora\": true"),
    )
    .unwrap();
    let weights = "adapter_model.safetensors";
    std::fs::copy(folder.join(weights), copy.path().join(weights)).unwrap();
    assert!(Lora::from_peft(copy.path()).unwrap_err().to_string().contains("`use_dora`"));
}

fn plain_device() -> Device {
    gradzoo_ops::devices::from_env().unwrap().remove(0)
}

//! DoRA, dropout and the Gaussian start.

use burn::module::Param;
use burn::nn::{Linear, LinearConfig};
use burn::prelude::*;
use burn::tensor::module::conv2d;
use burn::tensor::ops::ConvOptions;
use gradzoo_lora::{Dialect, Lora, merge, save, with_dropout};
use gradzoo_ops::files::{TensorFile, write_tensors};
use gradzoo_ops::{AnyTensor, Rng, params, stats};
use rstest::rstest;
use tempfile::TempDir;

#[derive(Module, Debug)]
struct Net {
    conv: Weighted<4>,
    dense: Weighted<2>,
    burn: Linear,
}

#[derive(Module, Debug)]
struct Weighted<const D: usize> {
    weight: Param<Tensor<D>>,
}

fn device() -> Device {
    Device::flex().autodiff()
}

fn draw<const D: usize>(label: &str, shape: [usize; D]) -> Tensor<D> {
    Rng::new(0).fork(label).normal(&shape, 1.0, &device()).into_ranked()
}

impl Net {
    fn new() -> Self {
        let burn = LinearConfig::new(3, 7).with_bias(false).init(&device());
        Self {
            conv: Weighted { weight: Param::from_tensor(draw("conv", [5, 2, 3, 3])) },
            dense: Weighted { weight: Param::from_tensor(draw("dense", [3, 4])) },
            burn: params::load(burn, |_| Some(draw("burn", [3, 7]).into())),
        }
    }

    /// With thin products, or through the merged weights.
    fn forward(&self, is_thin: bool) -> Tensor<4> {
        let (input, options) = (draw("input", [2, 2, 4, 4]), ConvOptions::new([1, 1], [1, 1], [1, 1], 1));
        let (first_bias, second_bias) = (Some(draw("first", [5])), draw("second", [3]));
        self.burn.forward(if is_thin {
            let hidden = gradzoo_lora::conv2d(input, &self.conv.weight, first_bias, options);
            gradzoo_lora::linear(hidden, &self.dense.weight, Some(second_bias))
        } else {
            let hidden = conv2d(input, self.conv.weight.val(), first_bias, options);
            hidden.matmul(self.dense.weight.val().transpose().unsqueeze()) + second_bias.unsqueeze()
        })
    }
}

fn attach(lora: Lora) -> Net {
    lora.attach(Net::new(), &Rng::new(1)).unwrap().0
}

fn lora() -> Lora {
    Lora::new(2, 3.0).targets(["conv", "dense", "burn"])
}

/// With noise on all that trains.
fn trained(lora: Lora) -> Net {
    params::map(attach(lora), |name, value| {
        let noise = Rng::new(2).fork(name).normal(&value.shape(), 0.3, &Device::flex());
        value.is_trainable().then(|| (value.without_autodiff() + noise).in_place_of(value))
    })
}

#[track_caller]
fn assert_close(found: impl Into<AnyTensor>, expected: impl Into<AnyTensor>) {
    let error = stats::relative_error(&found.into(), &expected.into());
    assert!(error < 1e-5, "{error}");
}

fn weights(net: Net) -> Tensor<1> {
    Tensor::cat(
        params::values(&merge(net).unwrap()).into_iter().map(|(_, value)| value.flatten()).collect(),
        0,
    )
}

#[test]
fn the_gaussian_start_has_a_deviation_of_one_over_the_rank() {
    let wide = LinearConfig::new(320, 8).init(&device());
    let (wide, _) = Lora::new(8, 8.0).gaussian().targets(["*"]).attach(wide, &Rng::new(0)).unwrap();
    let (_, down) = params::values(&wide).into_iter().find(|(name, _)| name.contains("lora_A")).unwrap();
    assert!((stats::norm(&down) / 2560f64.sqrt() * 8.0 - 1.0).abs() < 0.05);
}

#[test]
fn dora_starts_as_the_base_and_gives_each_row_its_magnitude() {
    assert_close(attach(lora().dora()).forward(true), Net::new().forward(true));
    let net = trained(lora().dora());
    let magnitudes =
        params::values(&net).into_iter().filter(|(name, _)| name.ends_with("lora_magnitude_vector"));
    let rows =
        [net.conv.weight.val().flatten(1, 3), net.dense.weight.val(), net.burn.weight.val().transpose()];
    for ((_, magnitude), rows) in Vec::from_iter(magnitudes).into_iter().zip(rows) {
        assert_close(rows.square().sum_dim(1).sqrt().flatten::<1>(0, 1), magnitude.flatten().abs());
    }
    assert_eq!(gradzoo_lora::adapter_names(&net).len(), 9);
}

#[test]
fn dora_in_thin_products_has_the_values_and_gradients_of_the_merged_weights() {
    let net = trained(lora().dora());
    assert_close(net.forward(true), merge(net.clone()).unwrap().forward(false));
    let [thin, dense] = [true, false].map(|is_thin| net.forward(is_thin).square().mean().backward());
    for (_, value) in params::values(&net).into_iter().filter(|(_, value)| value.is_trainable()) {
        assert_close(value.gradient(&thin).unwrap(), value.gradient(&dense).unwrap());
    }
}

#[rstest]
fn dora_comes_back_from_each_dialect_at_any_strength(
    #[values(Dialect::Diffusers, Dialect::Kohya, Dialect::Peft)] dialect: Dialect,
    #[values(1.0, 0.0, 0.4, -1.5)] strength: f64,
) {
    let (folder, net) = (TempDir::new().unwrap(), trained(lora().dora()));
    let path = folder.path().join(dialect.file_name());
    save(&net, &path, dialect).unwrap();
    let expected = weights(Net::new()) * (1.0 - strength) + weights(net) * strength;
    assert_close(weights(attach(Lora::from_path(&path).unwrap().strength(strength))), expected);
}

#[test]
fn a_magnitude_for_each_input_scales_the_columns_and_fits_only_kohyas_form() {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("lycoris.safetensors");
    save(&trained(Lora::new(2, 2.0).targets(["dense"])), &path, Dialect::Kohya).unwrap();
    let file = TensorFile::open(&path).unwrap();
    let mut tensors = Vec::from_iter(file.names().map(|name| (name.to_owned(), file.data(name).unwrap())));
    tensors.push(("lora_dense.dora_scale".to_owned(), TensorData::from([[1f32, 2.0, 3.0, 4.0]])));
    write_tensors(&path, &tensors).unwrap();

    let net = attach(Lora::from_path(&path).unwrap());
    let lengths = net.dense.weight.val().square().sum_dim(0).sqrt();
    assert_close(lengths, Tensor::<2>::from_data([[1.0, 2.0, 3.0, 4.0]], &device()));
    assert_close(net.forward(true), net.forward(false));
    let half = weights(attach(Lora::from_path(&path).unwrap().strength(0.5)));
    assert_close(half, (weights(Net::new()) + weights(net.clone())) * 0.5);
    let error = save(&net, &path, Dialect::Diffusers).unwrap_err().to_string();
    assert!(error.contains("a magnitude for each input"), "{error}");
}

#[rstest]
fn dropout_follows_its_seed_and_is_right_on_average(#[values(lora(), lora().dora())] lora: Lora) {
    let net = trained(lora);
    let dropped = |seed| with_dropout(&net, 0.3, Rng::new(seed)).forward(true);
    let error = |found: Tensor<4>| stats::relative_error(&found.into(), &net.forward(true).into());
    assert_eq!(dropped(0).into_data(), dropped(0).into_data());
    let mean = (1..400).fold(dropped(0).detach(), |sum, seed| sum + dropped(seed).detach()) / 400.0;
    assert!(error(dropped(0)) > 0.05 && error(mean) < 0.12 * error(dropped(0)));

    let gradients = dropped(0).square().mean().backward();
    let mut trainable = params::values(&net).into_iter().filter(|(_, value)| value.is_trainable());
    assert!(trainable.all(|(_, value)| stats::norm(&value.gradient(&gradients).unwrap()) > 0.0));
}

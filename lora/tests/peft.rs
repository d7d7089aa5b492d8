//! What PEFT's settings make of an adapter.

use burn::module::Param;
use burn::nn::Linear;
use burn::prelude::*;
use gradzoo_lora::{Lora, LoraError, merge};
use gradzoo_ops::files::write_tensors;
use gradzoo_ops::{Rng, stats};
use rstest::rstest;

#[derive(Module, Debug)]
struct Model {
    attn: Attention,
}

#[derive(Module, Debug)]
struct Attention {
    to_v: Linear,
}

const SIDE: usize = 60;

/// The merged `[out, in]` of a layer with this `weight`, under an adapter of rank 2 with these `settings`.
fn merged(weight: &Tensor<2>, [down, up]: [Tensor<2>; 2], settings: &str) -> Result<Tensor<2>, LoraError> {
    let folder = tempfile::TempDir::new().unwrap();
    let named = |factor: &str, tensor: Tensor<2>| {
        (format!("base_model.model.attn.to_v.{factor}.weight"), tensor.into_data())
    };
    write_tensors(
        &folder.path().join("adapter_model.safetensors"),
        &[named("lora_A", down), named("lora_B", up)],
    )?;
    std::fs::write(
        folder.path().join("adapter_config.json"),
        format!(r#"{{"r": 2, "lora_alpha": 4, {settings}}}"#),
    )
    .unwrap();
    let to_v = Linear { weight: Param::from_tensor(weight.clone().transpose()), bias: None };
    let (model, _) =
        Lora::from_peft(folder.path())?.attach(Model { attn: Attention { to_v } }, &Rng::new(0))?;
    Ok(merge(model)?.attn.to_v.weight.val().transpose())
}

fn normal(shape: [usize; 2], seed: u64) -> Tensor<2> {
    Rng::new(seed).normal(&shape, 1.0, &Device::flex()).into_ranked()
}

fn factors() -> [Tensor<2>; 2] {
    [normal([2, SIDE], 1), normal([SIDE, 2], 2)]
}

#[track_caller]
fn assert_close(found: Tensor<2>, expected: Tensor<2>) {
    let error = stats::relative_error(&found.into(), &expected.into());
    assert!(error < 1e-5, "{error}");
}

#[rstest]
#[case(r#"{"to_v": 8, "attn.to_v": 1}"#, 4.0)]
#[case(r#"{"attn.to_v": 1, "to_v": 8}"#, 0.5)]
#[case(r#"{"^to_v": 8, "o_v": 8, ".*to_[kv]": 6}"#, 3.0)]
fn the_first_pattern_that_matches_wins(#[case] patterns: &str, #[case] scale: f64) {
    let (weight, [down, up]) = (normal([SIDE, SIDE], 0), factors());
    let found = merged(&weight, factors(), &format!(r#""alpha_pattern": {patterns}"#)).unwrap();
    assert_close(found, weight + up.matmul(down) * scale);
}

#[rstest]
fn an_adapter_that_began_as_part_of_the_weight_takes_that_out(#[values("pissa", "olora")] start: &str) {
    let (weight, [down, up]) = (normal([SIDE, SIDE], 0), factors());
    let taken = if start == "pissa" {
        let (left, values, right) = burn_linalg::svd::<2, 1>(weight.clone(), 100);
        (left * values.unsqueeze_dim(0)).narrow(1, 0, 2).matmul(right.narrow(0, 0, 2))
    } else {
        let (basis, rest) = burn_linalg::qr::<2>(weight.clone(), true);
        basis.narrow(1, 0, 2).matmul(rest.narrow(0, 0, 2)) * 2.0
    };
    let found = merged(&weight, factors(), &format!(r#""init_lora_weights": "{start}""#)).unwrap();
    assert_close(found, weight - taken + up.matmul(down) * 2.0);
}

#[rstest]
#[case("init_lora_weights", r#""pissa_niter_4""#)]
#[case("init_lora_weights", r#""loftq""#)]
#[case("trainable_token_indices", "[3]")]
#[case("rank_pattern", r#"{"(?!a)": 2}"#)]
fn what_cannot_be_followed_is_refused(#[case] key: &str, #[case] value: &str) {
    let error = merged(&normal([SIDE, SIDE], 0), factors(), &format!(r#""{key}": {value}"#)).unwrap_err();
    assert!(error.to_string().contains(&format!("`{key}`")), "{error}");
}

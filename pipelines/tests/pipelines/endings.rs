//! Runs that must not end well, and work that must not be lost.

use std::fs::{read, read_dir};
use std::sync::Mutex;
use std::time::Duration;

use gradzoo_conformance::{AdamW, Status};
use gradzoo_ops::Precision;
use gradzoo_pipelines::{Decay, Dialect, Ending, Event, FineTune, Prior, Resume, Size};
use rstest::rstest;
use serde_json::{Value, json};

use crate::{Scratch, assert_refused, finish, fixture, load, sample};

const UNET: &str = "unet/diffusion_pytorch_model.safetensors";
const ADAPTERS: &str = "pytorch_lora_weights.safetensors";

/// The names in the run's folder, without the hidden ones and the logs.
fn files(tune: &FineTune) -> Vec<String> {
    let names =
        read_dir(&tune.output).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let mut names: Vec<_> =
        names.filter(|name| !name.starts_with('.') && name != "logs" && name != "loss.csv").collect();
    names.sort();
    names
}

fn only(pattern: &str, tune: &mut FineTune) {
    tune.selection.patterns = vec![pattern.to_owned()];
}

#[rstest]
#[case::an_infinite_loss("the loss is inf", |tune: &mut FineTune| {
    only("conv_out.bias", tune);
    (tune.learning_rate, tune.optimizer, tune.steps) = (Some(1.0), AdamW::new().weight_decay(1000.0), Some(20));
})]
#[case::a_last_update_that_breaks_the_model("the loss is", |tune: &mut FineTune| {
    (tune.selection.full, tune.learning_rate, tune.warm_up, tune.steps) = (true, Some(1000.0), 1, Some(2));
})]
#[case::weights_that_overflow("non-finite", |tune: &mut FineTune| {
    only("conv_out.bias", tune);
    (tune.learning_rate, tune.optimizer, tune.warm_up) = (Some(1000.0), AdamW::new().weight_decay(1e36), 1);
})]
#[case::tiny_adapters("too small to change", |tune: &mut FineTune| {
    (tune.selection.alpha, tune.optimizer) = (Some(1e-2), AdamW::new().epsilon(1e-20));
    tune.learning_rate = Some(1e-7);
})]
#[case::a_token_beside_adapters("the token in `text_encoder`", |tune: &mut FineTune| {
    (tune.selection.token, tune.selection.rank) = (Some(("<new>".to_owned(), "cat".to_owned())), Some(4));
    (tune.text_encoder_rate, tune.warm_up) = (Some(1e-12), 100);
})]
#[case::a_text_encoder_in_a_warm_up("of `text_encoder`", |tune: &mut FineTune| {
    (tune.selection.full, tune.selection.text_encoders) = (true, true);
    (tune.text_encoder_rate, tune.warm_up) = (Some(1e-12), 100);
})]
#[case::one_whose_smallest_values_change("no tensor of `text_encoder` was seen", |tune: &mut FineTune| {
    tune.selection.patterns = vec!["conv_out".to_owned(), "token_embedding".to_owned()];
    (tune.model.random_weights, tune.text_encoder_rate, tune.warm_up) = (true, Some(1e-9), 100);
})]
fn a_run_that_has_learnt_nothing_saves_its_state_and_no_result(
    #[case] words: &str,
    #[case] spoil: fn(&mut FineTune),
) {
    let scratch = Scratch::new();
    let mut tune = scratch.tune("sd", "out");
    spoil(&mut tune);
    for resume in [Resume::No, Resume::Latest] {
        tune.resume = resume;
        let said = match tune.run(&|_| {}) {
            Err(error) if error.is_finding() => error.to_string(),
            Ok(Ending::NotTraining(Some(report))) => report.to_string(),
            other => panic!("{other:?}"),
        };
        assert!(said.contains(words) || (tune.resume != Resume::No && said.contains("not finite")), "{said}");
        assert!(matches!(&files(&tune)[..], [only] if only.starts_with("checkpoint-")), "{:?}", files(&tune));
    }
}

#[test]
fn the_last_good_state_is_saved_behind_a_ruined_checkpoint() {
    let scratch = Scratch::new();
    let mut tune = scratch.tune("sd", "out");
    (tune.selection.full, tune.learning_rate, tune.warm_up) = (true, Some(1000.0), 1);
    (tune.checkpoint_every, tune.checkpoints_kept) = (1, Some(1));
    assert!(tune.run(&|_| {}).unwrap_err().is_finding());
    assert_eq!(files(&tune), ["checkpoint-1", "checkpoint-2"]);
}

#[test]
fn a_run_in_which_most_weights_stand_still_has_no_result() {
    let scratch = Scratch::new();
    let mut tune = scratch.tune("sd", "out");
    // Random weights have biases of zero, which any rate moves.
    (tune.model.random_weights, tune.selection.full, tune.warm_up) = (true, true, 1_000_000_000_000);
    let error = tune.run(&|_| {}).unwrap_err();
    assert!(error.is_finding() && error.to_string().contains("are as they were"), "{error}");
    assert_eq!(files(&tune), ["checkpoint-4"]);
}

#[test]
fn a_loss_that_explodes_is_mentioned() {
    let scratch = Scratch::new();
    for (rate, explodes) in [(1e-2, false), (10.0, true)] {
        let mut tune = scratch.tune("sd", &format!("at {rate}"));
        only("conv_out", &mut tune);
        tune.learning_rate = Some(rate);
        assert_eq!(finish(&tune).concat().contains("the loss has exploded"), explodes);
    }
}

#[rstest]
fn resuming_does_not_clear_a_finding(
    #[values("checkpoint-8", "checkpoint-7", "checkpoint-1")] from: &str,
    #[values(8, 9)] steps: u64,
    #[values(|tune: &mut FineTune| tune.learning_rate = Some(0.0), |tune: &mut FineTune| tune.data.size = Some(Size::square(4)))]
    spoil: fn(&mut FineTune),
) {
    let scratch = Scratch::new();
    let mut tune = scratch.tune("sd", "out");
    (tune.steps, tune.checkpoint_every) = (Some(steps), 1);
    spoil(&mut tune);
    for resume in [Resume::No, Resume::From(from.into())] {
        tune.resume = resume;
        let ending = tune.run(&|_| {}).unwrap();
        assert!(
            matches!(&ending, Ending::NotTraining(Some(report)) if report.status() == Status::Fail),
            "{ending:?}"
        );
    }
    assert!(!tune.output.join(ADAPTERS).exists());
}

#[test]
fn nor_does_resuming_with_no_step_left() {
    let scratch = Scratch::new();
    let mut tune = scratch.tune("sd", "out");
    (tune.steps, tune.checkpoint_every, tune.data.size) = (Some(9), 5, Some(Size::square(4)));
    assert!(matches!(tune.run(&|_| {}), Ok(Ending::NotTraining(_))));
    (tune.steps, tune.resume) = (Some(5), Resume::From("checkpoint-5".into()));
    assert!(matches!(tune.run(&|_| {}), Ok(Ending::NotTraining(_))));
}

#[test]
fn a_result_that_no_checkpoint_holds_is_not_replaced() {
    let scratch = Scratch::new();
    let mut tune = scratch.tune("sd", "out");
    finish(&tune);
    (tune.steps, tune.resume, tune.checkpoint_every) = (Some(12), Resume::Latest, 0);
    finish(&tune);
    let longest = read(tune.output.join(ADAPTERS)).unwrap();
    tune.steps = Some(6);
    finish(&tune);
    assert!(read(tune.output.join("superseded-1").join(ADAPTERS)).unwrap() == longest);
}

#[test]
fn resuming_at_the_end_of_a_decay_invents_no_finding() {
    let scratch = Scratch::new();
    let mut tune = scratch.tune("sd", "out");
    only("conv_in", &mut tune);
    (tune.steps, tune.decay, tune.learning_rate, tune.checkpoint_every) =
        (Some(124), Decay::Cosine, Some(1e-6), 120);
    finish(&tune);
    let straight = read(tune.output.join(UNET)).unwrap();
    tune.resume = Resume::From("checkpoint-120".into());
    finish(&tune);
    assert!(read(tune.output.join(UNET)).unwrap() == straight);
}

#[test]
fn nor_does_resuming_early_in_a_warm_up() {
    let scratch = Scratch::new();
    let mut tune = scratch.tune("sd", "out");
    (tune.steps, tune.warm_up, tune.learning_rate, tune.checkpoint_every) = (Some(20), 20_000, Some(1e-4), 2);
    finish(&tune);
    tune.resume = Resume::From("checkpoint-2".into());
    finish(&tune);

    (tune.output, tune.selection.full, tune.resume) = (scratch.path("full"), true, Resume::Latest);
    finish(&tune);
    finish(&tune);
}

#[test]
fn going_on_from_an_earlier_checkpoint_keeps_the_later_ones() {
    let scratch = Scratch::new();
    let mut tune = scratch.tune("sd", "out");
    tune.checkpoint_every = 2;
    finish(&tune);
    let result = read(tune.output.join(ADAPTERS)).unwrap();
    (tune.resume, tune.steps) = (Resume::From("checkpoint-2".into()), Some(3));
    finish(&tune);
    assert_eq!(files(&tune), ["checkpoint-2", "checkpoint-3", ADAPTERS, "superseded-1"]);
    assert!(read(tune.output.join("superseded-1").join(ADAPTERS)).unwrap() == result);
    (tune.resume, tune.steps) = (Resume::From("superseded-1/checkpoint-4".into()), Some(4));
    finish(&tune);
    assert!(read(tune.output.join(ADAPTERS)).unwrap() == result);
}

#[test]
fn a_result_in_another_format_does_not_go_stale() {
    let scratch = Scratch::new();
    let (mut tune, mut straight) = (scratch.tune("sd", "out"), scratch.tune("sd", "straight"));
    finish(&tune);
    (tune.resume, tune.steps, tune.dialects, straight.steps) =
        (Resume::Latest, Some(6), vec![Dialect::Kohya], Some(6));
    let [resumed, straight] =
        [tune, straight].map(|tune| (finish(&tune), read(tune.output.join(ADAPTERS)).unwrap()).1);
    assert!(resumed == straight);
}

#[rstest]
fn a_full_checkpoint_can_be_sampled(#[values(Precision::F32, Precision::Bf16)] precision: Precision) {
    let scratch = Scratch::new();
    let mut tune = scratch.tune("sd", "out");
    (tune.selection.full, tune.precision, tune.checkpoint_every) = (true, precision, 2);
    finish(&tune);
    let [result, last, earlier] =
        ["", "checkpoint-4", "checkpoint-2"].map(|name| sample(&load(&tune.output.join(name))));
    assert!(result == last && last != earlier);
}

#[test]
fn the_timer_saves_and_keeps_only_its_latest() {
    let scratch = Scratch::new();
    let mut tune = scratch.tune("sd", "out");
    (tune.steps, tune.checkpoint_every, tune.checkpoint_interval) = (Some(6), 3, Some(Duration::ZERO));
    let seen = Mutex::new(Vec::new());
    let note = |event: Event<'_>| {
        if matches!(event, Event::Saved(_)) {
            seen.lock().unwrap().push(files(&tune).join(" ").replace("checkpoint-", ""));
        }
    };
    tune.run(&note).unwrap();
    assert_eq!(seen.into_inner().unwrap(), ["1", "2", "3", "3 4", "3 5", "3 6"]);
}

fn edit_json(path: &std::path::Path, key: &str, value: Option<Value>) {
    let mut json: serde_json::Map<String, Value> = serde_json::from_slice(&read(path).unwrap()).unwrap();
    json.remove(key);
    json.extend(value.map(|value| (key.to_owned(), value)));
    std::fs::write(path, Value::from(json).to_string()).unwrap();
}

/// A run of four steps on a copy of the model, ready to be resumed.
fn on_a_copy(scratch: &Scratch, precision: Precision) -> FineTune {
    let mut tune = scratch.tune("sd", "out");
    (tune.model.model, tune.precision) = (scratch.copy(&fixture("sd"), "model"), precision);
    finish(&tune);
    (tune.resume, tune.steps) = (Resume::Latest, Some(5));
    tune
}

#[rstest]
#[case("scheduler/scheduler_config.json", "beta_end", Some(json!(0.02)))]
#[case("scheduler/scheduler_config.json", "beta_end", None)]
#[case("vae/config.json", "scaling_factor", Some(json!(0.1)))]
#[case("unet/config.json", "norm_eps", Some(json!(0.1)))]
#[case("text_encoder/config.json", "layer_norm_eps", Some(json!(0.1)))]
fn resuming_compares_the_configs(#[case] file: &str, #[case] key: &str, #[case] value: Option<Value>) {
    let scratch = Scratch::new();
    let tune = on_a_copy(&scratch, Precision::F32);
    edit_json(&tune.model.model.join(file), "_diffusers_version", Some(json!("9")));
    finish(&tune);
    edit_json(&tune.model.model.join(file), key, value);
    assert_refused(tune.run(&|_| {}), &["run.json", key]);
}

/// A run that also saves the pipeline reads the weights in f32, and rounds them later.
#[rstest]
fn weights_that_are_rounded_as_they_are_read_give_the_same_run(
    #[values(Precision::Bf16, Precision::F16)] precision: Precision,
    #[values("sd", "sdxl")] model: &str,
) {
    let scratch = Scratch::new();
    let (mut late, mut early) = (scratch.tune(model, "late"), scratch.tune(model, "early"));
    (late.precision, late.saves_pipeline, late.selection.text_encoders) = (precision, true, true);
    (early.precision, early.steps, early.selection.text_encoders) = (precision, Some(3), true);
    finish(&late);
    finish(&early);
    (early.resume, early.steps, early.saves_pipeline) = (Resume::Latest, Some(4), true);
    finish(&early);
    assert!(read(late.output.join(ADAPTERS)).unwrap() == read(early.output.join(ADAPTERS)).unwrap());
}

#[test]
fn class_pictures_are_drawn_in_f32_whatever_the_precision() {
    let scratch = Scratch::new();
    let pictures = [Precision::F32, Precision::Bf16].map(|precision| {
        let (mut tune, folder) =
            (scratch.tune("sd", &format!("out-{precision}")), scratch.path(&format!("class-{precision}")));
        let mut prior = Prior::new(&folder, "a dog");
        prior.count = 1;
        (tune.precision, tune.prior) = (precision, Some(prior));
        finish(&tune);
        read(folder.join("class-00000.png")).unwrap()
    });
    assert!(pictures[0] == pictures[1]);
}

#[test]
fn resuming_in_another_precision_blames_that_and_not_the_weights() {
    let scratch = Scratch::new();
    let mut tune = on_a_copy(&scratch, Precision::Bf16);
    tune.precision = Precision::F32;
    assert_refused(tune.run(&|_| {}), &["`mixed_precision`"]);
}

#[rstest]
fn resuming_compares_the_last_value_of_a_frozen_weight(
    #[values(Precision::F32, Precision::Bf16)] precision: Precision,
) {
    let scratch = Scratch::new();
    let tune = on_a_copy(&scratch, precision);
    let mut bytes = read(tune.model.model.join(UNET)).unwrap();
    let start = 8 + u64::from_le_bytes(bytes[..8].try_into().unwrap()) as usize;
    let header: Value = serde_json::from_slice(&bytes[8..start]).unwrap();
    let [first, end] =
        [0, 1].map(|side| header["conv_in.weight"]["data_offsets"][side].as_u64().unwrap() as usize);
    assert!(end - first > 2 * 256);
    // The file is in f16, whose last bits bf16 lacks.
    bytes[start + end - 2] ^= if precision == Precision::F32 { 1 } else { 1 << 4 };
    std::fs::write(tune.model.model.join(UNET), bytes).unwrap();
    assert_refused(tune.run(&|_| {}), &["`frozen weights`"]);
}

#[test]
fn a_run_writes_over_neither_its_inputs_nor_other_weights() {
    let scratch = Scratch::new();
    let mut tune = scratch.tune("sd", "out");
    tune.selection.full = true;
    scratch.write("out/vae/weights.safetensors", "another model's");
    assert_refused(tune.run(&|_| {}), &["--output_dir", "vae"]);
    std::fs::remove_dir_all(scratch.path("out/vae")).unwrap();
    finish(&tune);
    tune.resume = Resume::Latest;
    for model in ["out", "out/checkpoint-4", "data/../out"] {
        tune.model.model = scratch.path(model);
        assert_refused(tune.run(&|_| {}), &["none of its inputs"]);
    }
}

/// Each run differs in its seed, and in one of five schedules, two numbers of ranks and three precisions.
fn assert_no_alarm(runs: std::ops::Range<usize>) {
    let schedules = [
        (Decay::Constant, 0),
        (Decay::Constant, 12),
        (Decay::Linear, 0),
        (Decay::Cosine, 0),
        (Decay::Cosine, 5),
    ];
    for run in runs {
        let scratch = Scratch::new();
        let mut tune = scratch.tune(["sd", "sd", "sdxl"][run / 7 % 3], "out");
        (tune.seed, tune.steps, tune.learning_rate) = (run as u64, Some(20 + 10 * (run as u64 % 7)), None);
        ((tune.decay, tune.warm_up), tune.ranks) = (schedules[run % 5], Some(1 + run % 2));
        tune.precision = [Precision::F32, Precision::Bf16, Precision::F16][run % 3];
        tune.selection.text_encoders = run % 11 % 4 == 1;
        match run % 11 % 4 {
            2 => tune.selection.full = true,
            3 => tune.selection.token = Some(("<new>".to_owned(), "cat".to_owned())),
            _ => {}
        }
        println!("run {run}");
        assert!(!finish(&tune).concat().contains("exploded"));
    }
}

#[test]
fn the_first_6_sound_runs_raise_no_alarm() {
    assert_no_alarm(0..6);
}

#[test]
#[ignore = "takes minutes"]
fn all_100_sound_runs_raise_no_alarm() {
    assert_no_alarm(0..100);
}

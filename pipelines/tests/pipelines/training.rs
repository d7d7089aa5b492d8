//! What trains, what is saved, and that a run goes on where it stopped.

use std::fs::read;

use gradzoo_conformance::Verdict;
use gradzoo_ops::Precision;
use gradzoo_ops::files::TensorFile;
use gradzoo_pipelines::{Data, Decay, Demo, Dialect, Ending, Event, FineTune, Resume, Size};
use rstest::rstest;

use crate::{Scratch, assert_refused, device, differing, finish, fixture, load, sample};

const UNET: &str = "unet/diffusion_pytorch_model.safetensors";
const ADAPTERS: &str = "pytorch_lora_weights.safetensors";

fn with_token(tune: &mut FineTune) {
    tune.selection.token = Some(("<new>".to_owned(), "cat".to_owned()));
}

#[rstest]
fn adapters_in_each_dialect_change_the_sample_alike(#[values("sd", "sdxl", "sdxl-refiner")] model: &str) {
    let scratch = Scratch::new();
    let mut tune = scratch.tune(model, "out");
    (tune.selection.text_encoders, tune.selection.alpha) = (true, Some(8.0));
    tune.dialects = vec![Dialect::Diffusers, Dialect::Kohya, Dialect::Peft];
    assert!(finish(&tune).iter().any(|event| event.starts_with("Checked")));
    let with = |name: &str, strength| {
        sample(&load(&fixture(model)).with_adapters(&scratch.path("out").join(name), strength).unwrap())
    };
    assert!(
        tune.dialects
            .iter()
            .all(|dialect| with(dialect.file_name(), 1.0).pixels() == with("checkpoint-4", 1.0).pixels())
    );
    assert!(with("", 1.0) != with("", 0.0) && with("", 0.0) == sample(&load(&fixture(model))));
}

#[rstest]
fn a_subset_changes_alone(#[values(Precision::F32, Precision::F16)] precision: Precision) {
    let scratch = Scratch::new();
    let mut tune = scratch.tune("sd", "out");
    (tune.selection.patterns, tune.precision) = (vec!["attn2.to_{k,v}".to_owned()], precision);
    // These have all 24 bits, so they would show a round trip through f16.
    tune.model.random_weights = true;
    gradzoo_pipelines::Pipeline::load(&tune.model, &device())
        .unwrap()
        .save(&scratch.path("base"), Precision::F32)
        .unwrap();
    finish(&tune);
    let changed = differing(&scratch.path("base").join(UNET), &scratch.path("out").join(UNET));
    assert!(changed.len() == 8 && changed.iter().all(|name| name.contains("attn2.to_")), "{changed:?}");
    assert_ne!(sample(&load(&scratch.path("out"))), sample(&load(&scratch.path("base"))));
}

/// The key biases of its text encoders cancel, and half precision leaves much noise of that.
#[rstest]
fn a_whole_model_trains_in_half_precision(
    #[values("sd", "sdxl")] model: &str,
    #[values(Precision::Bf16, Precision::F16)] precision: Precision,
) {
    let scratch = Scratch::new();
    let mut tune = scratch.tune(model, "out");
    (tune.selection.full, tune.selection.text_encoders) = (true, true);
    (tune.precision, tune.steps, tune.learning_rate) = (precision, Some(12), Some(1e-4));
    assert!(finish(&tune).iter().any(|event| event.starts_with("Checked")));
}

#[test]
fn a_tuned_refiner_is_saved_as_a_refiner() {
    let scratch = Scratch::new();
    let mut tune = scratch.tune("sdxl-refiner", "out");
    (tune.selection.full, tune.selection.text_encoders) = (true, true);
    assert!(finish(&tune).iter().any(|event| event.contains("the last 20% of the denoising")));
    let index = |folder: std::path::PathBuf| {
        let mut keys =
            gradzoo_ops::files::JsonFile::open(&folder.join("model_index.json")).unwrap().keys().clone();
        keys.retain(|key, value| !key.ends_with("version") && *value != serde_json::json!([null, null]));
        keys
    };
    assert_eq!(index(scratch.path("out")), index(fixture("sdxl-refiner")));
    assert_ne!(sample(&load(&scratch.path("out"))), sample(&load(&fixture("sdxl-refiner"))));
}

#[test]
fn the_refiner_takes_the_second_half_of_a_token_of_the_base_model() {
    let scratch = Scratch::new();
    let mut tune = scratch.tune("sdxl", "out");
    with_token(&mut tune);
    finish(&tune);
    let rows = |name: &str| {
        let refiner = load(&fixture("sdxl-refiner")).with_embedding(&scratch.path("out").join(name)).unwrap();
        refiner.model().text_encoders()[0].added_tokens().unwrap().into_data()
    };
    assert_eq!(rows(""), rows("learned_embeds_2.safetensors"));
}

#[test]
fn all_of_sdxl_trains_but_the_tail_that_the_loss_cannot_reach() {
    let scratch = Scratch::new();
    let mut tune = scratch.tune("sdxl", "out");
    (tune.selection.full, tune.selection.text_encoders, tune.recompute) = (true, true, true);
    finish(&tune);
    let (before, after) = (load(&fixture("sdxl")), load(&scratch.path("out")));
    let [before, after] = [before, after].map(|pipeline| gradzoo_ops::params::values(pipeline.model()));
    for ((name, before), (_, after)) in before.iter().zip(&after) {
        let is_tail = name.starts_with("text_encoder.")
            && (name.contains("layers.1.") || name.contains("final_layer_norm"));
        assert_eq!(gradzoo_ops::stats::relative_error(after, before) == 0.0, is_tail, "{name}");
    }
}

#[rstest]
#[case("sd", 1)]
#[case("sdxl", 2)]
#[case("sdxl-refiner", 1)]
fn a_new_token_trains_alone(#[case] model: &str, #[case] encoders: usize) {
    let scratch = Scratch::new();
    let mut tune = scratch.tune(model, "out");
    with_token(&mut tune);
    (tune.selection.vectors, tune.checkpoint_every) = (2, 1);
    finish(&tune);
    let state = TensorFile::open(&scratch.path("out/checkpoint-4/state.safetensors")).unwrap();
    let trained = Vec::from_iter(state.names().filter(|name| name.starts_with("weight/")));
    assert!(
        trained.len() == encoders && trained.iter().all(|name| name.contains("added_tokens")),
        "{trained:?}"
    );
    let with = |name: &str| sample(&load(&fixture(model)).with_embedding(&scratch.path(name)).unwrap());
    assert!(with("out") == with("out/checkpoint-4") && with("out") != with("out/checkpoint-1"));
}

#[test]
fn tune_a_video_trains_its_own_set_and_draws_a_clip() {
    let scratch = Scratch::new();
    let mut tune = scratch.tune("sd", "out");
    tune.data = Data::clip(scratch.path("data"), "a cat");
    finish(&tune);
    let changed = differing(&fixture("sd").join(UNET), &scratch.path("out").join(UNET));
    assert!(changed.len() == 8 && changed.iter().all(|name| name.ends_with("to_q.weight")), "{changed:?}");

    sample(&load(&scratch.path("out"))).save(&scratch.path("clip.gif")).unwrap();
    (tune.model.model, tune.output, tune.data.path) =
        (scratch.path("out"), scratch.path("again"), scratch.path("clip.gif"));
    tune.data.frames = Some(9);
    assert_refused(tune.run(&|_| {}), &["clip.gif", "at least 9 frames", "found 8"]);
    (tune.data.frames, tune.selection.rank) = (None, Some(2));
    finish(&tune);
    assert_eq!(
        sample(&load(&scratch.path("out")).with_adapters(&scratch.path("again"), 1.0).unwrap())
            .pixels()
            .len(),
        8
    );
}

#[rstest]
#[case::adapters(ADAPTERS, |tune: &mut FineTune| (tune.data.random_flip, tune.batch_size, tune.warm_up, tune.decay) = (true, 2, 2, Decay::Cosine))]
#[case::ranks_in_f16(ADAPTERS, |tune: &mut FineTune| (tune.ranks, tune.accumulation, tune.precision, tune.recompute) = (Some(2), 2, Precision::F16, true))]
#[case::full(UNET, |tune: &mut FineTune| (tune.selection.full, tune.data.cache_latents) = (true, true))]
#[case::token("learned_embeds.safetensors", with_token)]
fn an_interrupted_run_resumes_to_the_same_bytes(#[case] result: &str, #[case] change: fn(&mut FineTune)) {
    let scratch = Scratch::new();
    let [straight, mut broken] = ["straight", "broken"].map(|output| {
        let mut tune = scratch.tune("sd", output);
        (tune.steps, tune.devices) = (Some(6), vec![burn::tensor::Device::flex()]);
        change(&mut tune);
        tune
    });
    finish(&straight);
    let interrupt = |event: Event<'_>| {
        _ = broken
            .interrupt
            .fetch_or(matches!(event, Event::Step { done: 3, .. }), std::sync::atomic::Ordering::Relaxed)
    };
    assert!(matches!(broken.run(&interrupt), Ok(Ending::Interrupted(3))));
    (broken.interrupt, broken.resume) = (Default::default(), Resume::Latest);
    assert_eq!(finish(&broken).iter().filter(|event| event.starts_with("Step")).count(), 3);
    for name in [result, "checkpoint-6/state.safetensors"] {
        assert!(
            read(straight.output.join(name)).unwrap() == read(broken.output.join(name)).unwrap(),
            "{name}"
        );
    }
}

#[test]
fn cached_latents_change_nothing() {
    let scratch = Scratch::new();
    let [mut plain, mut saving] = ["plain", "saving"].map(|output| scratch.tune("sd", output));
    (plain.data.center_crop, plain.data.random_flip, plain.devices) =
        (true, true, vec![burn::tensor::Device::flex()]);
    (saving.data.cache_latents, saving.data.random_flip, saving.devices) =
        (true, true, plain.devices.clone());
    let [plain, saving] =
        [plain, saving].map(|tune| (finish(&tune), read(tune.output.join(ADAPTERS)).unwrap()).1);
    assert!(plain == saving);
}

#[test]
fn the_learning_rate_warms_up_and_falls() {
    let scratch = Scratch::new();
    let mut tune = scratch.tune("sd", "out");
    (tune.steps, tune.warm_up, tune.decay, tune.learning_rate) = (Some(6), 2, Decay::Linear, Some(0.125));
    let events = finish(&tune);
    let rates = events.iter().filter_map(|event| {
        event.split_once("learning_rate: ")?.1.trim_end_matches(" }").parse::<f64>().ok()
    });
    assert_eq!(Vec::from_iter(rates.map(|rate| rate * 8.0)), [0.0, 0.5, 1.0, 0.75, 0.5, 0.25]);
}

#[rstest]
#[case::the_rate_is_too_small(Verdict::RoundedAway, 100, |tune: &mut FineTune| (tune.learning_rate, tune.selection.full) = (Some(1e-20), true))]
#[case::the_rate_is_zero_in_a_short_run(Verdict::NotApplied, 3, |tune: &mut FineTune| tune.learning_rate = Some(0.0))]
#[case::one_pixel_is_left_for_attention(Verdict::ZeroGradient, 100, |tune: &mut FineTune| (tune.data.size, tune.ranks) = (Some(Size::square(4)), Some(2)))]
fn a_run_that_is_not_training_stops_and_says_why(
    #[case] verdict: Verdict,
    #[case] steps: u64,
    #[case] spoil: fn(&mut FineTune),
) {
    let scratch = Scratch::new();
    let mut tune = scratch.tune("sd", "out");
    tune.steps = Some(steps);
    spoil(&mut tune);
    let ending = tune.run(&|event| assert!(!matches!(event, Event::Step { done: 9, .. }))).unwrap();
    assert!(
        matches!(&ending, Ending::NotTraining(Some(report)) if !report.cells()[0].params_with(verdict).is_empty()),
        "{ending:?}"
    );
    assert!(!scratch.path("out").join(ADAPTERS).exists() && !scratch.path("out/unet").exists());
}

#[rstest]
#[case(|tune: &mut FineTune| tune.resume = Resume::No, "--output_dir")]
#[case(|tune: &mut FineTune| tune.resume = Resume::From(fixture("checkpoint-2")), "one of its checkpoints")]
#[case(|tune: &mut FineTune| tune.seed = 1, "`seed`")]
#[case(|tune: &mut FineTune| tune.selection.rank = Some(2), "`trainable set`")]
#[case(|tune: &mut FineTune| tune.selection.alpha = Some(2.0), "`lora_alpha`")]
#[case(|tune: &mut FineTune| tune.model.random_weights = true, "`frozen weights`")]
#[case(|tune: &mut FineTune| tune.data.prompt = Some("a dog".to_owned()), "`pictures and captions`")]
#[case(|tune: &mut FineTune| tune.steps = Some(2), "the 4 steps")]
fn another_run_cannot_take_the_place_of_one(#[case] change: fn(&mut FineTune), #[case] words: &str) {
    let scratch = Scratch::new();
    let mut tune = scratch.tune("sd", "out");
    (tune.checkpoint_every, tune.checkpoints_kept, tune.resume) = (1, Some(2), Resume::Latest);
    finish(&tune);
    assert_eq!(
        [2, 3, 4].map(|step| scratch.path(&format!("out/checkpoint-{step}")).exists()),
        [false, true, true]
    );
    change(&mut tune);
    assert_refused(tune.run(&|_| {}), &[words]);
}

#[test]
fn two_runs_cannot_share_a_folder() {
    let scratch = Scratch::new();
    let tune = scratch.tune("sd", "out");
    assert!(
        tune.run(&|_| if scratch.path("out").exists() {
            assert_refused(tune.run(&|_| {}), &["another run"])
        })
        .is_ok()
    );
}

#[rstest]
#[case(|tune: &mut FineTune| tune.selection.patterns = vec!["to_kk".to_owned()], "`to_kk` matches no")]
#[case(|tune: &mut FineTune| tune.selection.patterns = vec!["k_proj.bias".to_owned()], "a weight that the loss depends on")]
#[case(|tune: &mut FineTune| tune.selection.unet = false, "nothing left to train")]
#[case(|tune: &mut FineTune| (tune.selection.full, tune.selection.rank) = (true, Some(4)), "--full")]
#[case(|tune: &mut FineTune| tune.selection.token = Some(("<other>".to_owned(), "cat".to_owned())), "1.txt: expected `<other>`")]
#[case(|tune: &mut FineTune| tune.selection.token = Some(("a".to_owned(), "cat".to_owned())), "a new token")]
#[case(|tune: &mut FineTune| tune.data.size = Some(Size::square(15)), "a multiple of 2")]
#[case(|tune: &mut FineTune| (tune.data.size, tune.batch_size) = (Some(Size::square(4096)), 4096), "free memory")]
#[case(|tune: &mut FineTune| tune.batch_size = 0, "--train_batch_size")]
#[case(|tune: &mut FineTune| tune.learning_rate = Some(f64::NAN), "--learning_rate")]
fn a_bad_setting_is_named(#[case] change: fn(&mut FineTune), #[case] words: &str) {
    let scratch = Scratch::new();
    let mut tune = scratch.tune("sd", "out");
    change(&mut tune);
    assert_refused(tune.run(&|_| {}), &[words]);
}

#[rstest]
#[case(500, true)]
#[case(3, false)]
fn a_tiny_model_learns_its_pictures_given_the_steps(#[case] steps: u64, #[case] learns: bool) {
    let (scratch, mut demo) = (Scratch::new(), Demo::default());
    (demo.shapes, demo.side, demo.steps) = (2, 16, steps);
    let likeness = demo.run(&scratch.path("demo"), &device(), &|_| {}).unwrap();
    assert_eq!(likeness.passed(), learns, "{likeness}");
}

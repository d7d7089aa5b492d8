//! What people rely on beyond the plain step: each changes the run, is kept by a checkpoint, and all work together.

use std::fs::{self, read};
use std::sync::atomic::Ordering;

use burn::tensor::Device;
use gradzoo_conformance::{AdamW, Prodigy};
use gradzoo_ops::files::TensorFile;
use gradzoo_ops::{Precision, stats};
use gradzoo_pipelines::{
    Buckets, Decay, Ending, Event, FineTune, Interpolation, Interval, Prior, Resume, Size, Validation,
};
use image::{Rgb, RgbImage};
use rstest::rstest;

use crate::{Scratch, assert_refused, differing, finish, fixture, load, sample};

const ADAPTERS: &str = "pytorch_lora_weights.safetensors";

fn with_prior(tune: &mut FineTune) {
    let mut prior = Prior::new(tune.data.path.join("class"), "a cat");
    prior.count = 2;
    tune.prior = Some(prior);
}

fn with_token(tune: &mut FineTune) {
    tune.selection.token = Some(("<new>".to_owned(), "cat".to_owned()));
}

/// Six pictures of three shapes, with commas in their captions.
fn shapes() -> Scratch {
    let scratch = Scratch::new();
    for (name, width, height) in [("tall", 20, 40), ("thin", 30, 64), ("square", 32, 32)] {
        let picture =
            RgbImage::from_fn(width, height, |x, y| Rgb([x * y, 9 * x, 7 * y].map(|value| value as u8)));
        picture.save(scratch.path(&format!("data/{name}.png"))).unwrap();
        scratch.write(&format!("data/{name}.txt"), "<new>, cat, hat, the");
    }
    scratch
}

fn steps_in(events: &[String]) -> usize {
    events.iter().filter(|event| event.starts_with("Step")).count()
}

#[rstest]
#[case::buckets("`buckets`", |tune: &mut FineTune| tune.data.buckets = Some(Buckets::Ratios))]
#[case::bicubic("interpolation", |tune: &mut FineTune| tune.data.interpolation = Interpolation::Bicubic)]
#[case::min_snr("snr_gamma", |tune: &mut FineTune| tune.loss.snr_gamma = Some(0.1))]
#[case::noise_offset("noise_offset", |tune: &mut FineTune| tune.loss.noise_offset = 0.1)]
#[case::perturbation("input_perturbation", |tune: &mut FineTune| tune.loss.input_perturbation = 0.1)]
#[case::prior("class pictures", with_prior)]
#[case::prodigy("prodigy", |tune: &mut FineTune| (tune.prodigy, tune.learning_rate) = (Some(Prodigy::new()), Some(1.0)))]
#[case::small_adam("use_8bit_adam", |tune: &mut FineTune| tune.optimizer = AdamW::new().in_8_bits())]
#[case::caption_dropout("empty_prompts", |tune: &mut FineTune| tune.data.caption_dropout = 0.5)]
#[case::shuffling("shuffle_caption", |tune: &mut FineTune| tune.data.shuffle_caption = true)]
#[case::lora_dropout("lora_dropout", |tune: &mut FineTune| tune.lora_dropout = 0.2)]
#[case::ema("use_ema", |tune: &mut FineTune| tune.ema = true)]
#[case::dora("trainable set", |tune: &mut FineTune| tune.selection.dora = true)]
#[case::text_rate("text_encoder_lr", |tune: &mut FineTune| tune.text_encoder_rate = Some(1e-3))]
#[case::text_decay("decay_text_encoder", |tune: &mut FineTune| tune.text_encoder_decay = Some(1.0))]
fn each_changes_the_result_and_cannot_be_changed_on_the_way(
    #[case] setting: &str,
    #[case] change: fn(&mut FineTune),
) {
    let scratch = shapes();
    let [mut plain, mut changed] = ["plain", "changed"].map(|output| {
        let mut tune = scratch.tune("sd", output);
        (tune.selection.text_encoders, tune.batch_size, tune.learning_rate) = (true, 2, Some(1.0));
        tune.clip_norm = 0.0;
        tune
    });
    change(&mut changed);
    if changed.prodigy.is_none() {
        (plain.learning_rate, changed.learning_rate) = (Some(1e-2), Some(1e-2));
    }
    finish(&plain);
    finish(&changed);
    assert!(!differing(&plain.output.join(ADAPTERS), &changed.output.join(ADAPTERS)).is_empty());
    (changed.output, changed.resume) = (plain.output, Resume::Latest);
    assert_refused(changed.run(&|_| {}), &["run.json", setting]);
}

#[rstest]
#[case("sd", Precision::F32, |tune: &mut FineTune| (tune.prodigy, tune.learning_rate) = (Some(Prodigy::new()), None))]
#[case("sdxl", Precision::F16, |tune: &mut FineTune| tune.optimizer = AdamW::new().in_8_bits())]
fn with_all_of_them_an_interrupted_run_resumes_to_the_same_bytes(
    #[case] model: &str,
    #[case] precision: Precision,
    #[case] optimizer: fn(&mut FineTune),
) {
    let scratch = shapes();
    let [straight, mut broken] = ["straight", "broken"].map(|output| {
        let (mut tune, mut validation) = (scratch.tune(model, output), Validation::default());
        (validation.prompts, validation.pictures) = (vec!["a cat".to_owned()], 1);
        (validation.interval, validation.split) = (Interval::Steps(5), 0.1);
        (tune.steps, tune.devices, tune.ranks, tune.accumulation) =
            (Some(7), vec![Device::flex()], Some(2), 2);
        (tune.validation, tune.precision, tune.recompute) = (Some(validation), precision, true);
        (tune.data.buckets, tune.data.random_flip) = (Some(Buckets::Ratios), true);
        (tune.data.caption_dropout, tune.data.shuffle_caption, tune.data.keep_tokens) = (0.2, true, 1);
        (tune.loss.snr_gamma, tune.loss.noise_offset, tune.lora_dropout) = (Some(5.0), 0.1, 0.1);
        (tune.selection.dora, tune.selection.text_encoders, tune.ema) = (true, true, true);
        (tune.warm_up, tune.decay, tune.cycles) = (1, Decay::CosineWithRestarts, 2);
        with_prior(&mut tune);
        optimizer(&mut tune);
        tune
    });
    finish(&straight);
    fs::remove_file(scratch.path("data/class/class-00000.png")).unwrap();
    let interrupt = |event: Event<'_>| {
        _ = broken.interrupt.fetch_or(matches!(event, Event::Step { done: 3, .. }), Ordering::Relaxed)
    };
    assert!(matches!(broken.run(&interrupt), Ok(Ending::Interrupted(3))));
    (broken.interrupt, broken.resume) = (Default::default(), Resume::Latest);
    assert_eq!(steps_in(&finish(&broken)), 4);
    for name in
        [ADAPTERS, "checkpoint-7/state.safetensors", "loss.csv", "validation/step-000007-prompt-1-1.png"]
    {
        assert!(
            read(straight.output.join(name)).unwrap() == read(broken.output.join(name)).unwrap(),
            "{name}"
        );
    }
}

#[test]
fn the_base_model_draws_only_the_class_pictures_that_are_missing() {
    let scratch = Scratch::new();
    let mut tune = scratch.tune("sd", "out");
    with_prior(&mut tune);
    crate::picture(9).save(scratch.write("data/class/own.png", "")).unwrap();
    assert!(finish(&tune).concat().contains("drawing 1 class pictures"));
    let drawn = load(&fixture("sd")).sample(&gradzoo_pipelines::Sampling::new("a cat"), |_| {}).unwrap();
    assert_eq!(
        image::open(scratch.path("data/class/class-00000.png")).unwrap().into_bytes(),
        drawn.pixels()[0]
    );

    tune.prior.as_mut().unwrap().folder = tune.data.path.clone();
    assert_refused(tune.run(&|_| {}), &["--class_data_dir"]);
}

#[test]
fn a_prior_without_weight_leaves_the_loss_of_the_subjects() {
    let scratch = Scratch::new();
    let [plain, mut weightless] = ["plain", "weightless"].map(|output| scratch.tune("sd", output));
    finish(&plain);
    with_prior(&mut weightless);
    weightless.prior.as_mut().unwrap().weight = 0.0;
    finish(&weightless);
    assert_eq!(differing(&plain.output.join(ADAPTERS), &weightless.output.join(ADAPTERS)), [""; 0]);
}

#[test]
fn an_epoch_is_rounded_up_to_whole_steps() {
    let scratch = Scratch::new();
    let mut tune = scratch.tune("sd", "out");
    (tune.steps, tune.epochs, tune.batch_size, tune.data.repeats) = (None, Some(4), 4, 3);
    assert_eq!(steps_in(&finish(&tune)), 4 * 3);
}

#[test]
fn the_text_encoders_of_sdxl_have_a_rate_of_their_own() {
    let scratch = Scratch::new();
    let mut tune = scratch.tune("sdxl", "out");
    (tune.selection.text_encoders, tune.steps) = (true, Some(1));
    finish(&tune);
    let file = TensorFile::open(&tune.output.join(ADAPTERS)).unwrap();
    for (component, rate) in [("unet.", 1e-2), ("text_encoder.", 5e-6), ("text_encoder_2.", 5e-6)] {
        // Adam's first step moves each element by the rate.
        let name = file
            .names()
            .find(|name| name.starts_with(component) && name.contains("v") && name.contains("lora_B"))
            .unwrap();
        let largest: f64 = file.floats(name, &Device::flex()).unwrap().flatten().abs().max().into_scalar();
        assert!((largest / rate - 1.0).abs() < 0.01, "{name}: {largest}");
    }
}

#[test]
fn the_result_of_an_ema_is_the_average() {
    let scratch = Scratch::new();
    let mut tune = scratch.tune("sd", "out");
    tune.ema = true;
    finish(&tune);
    let [result, state] = [ADAPTERS, "checkpoint-4/state.safetensors"]
        .map(|name| TensorFile::open(&tune.output.join(name)).unwrap());
    for name in result.names() {
        let read = |file: &TensorFile, key: &str| file.floats(key, &Device::flex()).unwrap();
        let error =
            |kind| stats::relative_error(&read(&result, name), &read(&state, &format!("{kind}/{name}")));
        assert!(error("average") == 0.0 && error("weight") > 0.0, "{name}");
    }
}

#[rstest]
fn a_token_needs_no_captions_and_can_be_saved_in_a_pipeline(#[values("sd", "sdxl")] model: &str) {
    let scratch = Scratch::new();
    (1..=3).for_each(|number| fs::remove_file(scratch.path(&format!("data/{number}.txt"))).unwrap());
    let mut tune = scratch.tune(model, "out");
    with_token(&mut tune);
    (tune.selection.vectors, tune.saves_pipeline) = (2, true);
    finish(&tune);
    let beside = sample(&load(&fixture(model)).with_embedding(&tune.output).unwrap());
    assert!(sample(&load(&tune.output)) == beside && beside != sample(&load(&fixture(model))));
}

#[test]
fn a_token_whose_captions_are_mostly_dropped_raises_no_alarm() {
    let scratch = Scratch::new();
    let mut tune = scratch.tune("sd", "out");
    with_token(&mut tune);
    (tune.data.caption_dropout, tune.steps) = (0.95, Some(120));
    finish(&tune);
}

#[rstest]
#[case(|tune: &mut FineTune| tune.data.buckets = Some(Buckets::Sizes(vec![Size::new(16, 15)])), "--aspect_ratio_buckets")]
#[case(|tune: &mut FineTune| tune.data.buckets = Some(Buckets::Grid { least: Some(256), most: None, step: None }), "--min_bucket_reso")]
#[case(|tune: &mut FineTune| (tune.selection.full, tune.lora_dropout) = (true, 0.1), "--lora_dropout")]
#[case(|tune: &mut FineTune| tune.lora_dropout = 1.0, "--lora_dropout")]
#[case(|tune: &mut FineTune| tune.loss.snr_gamma = Some(0.0), "--snr_gamma")]
#[case(|tune: &mut FineTune| tune.data.caption_dropout = f64::NAN, "--proportion_empty_prompts")]
#[case(|tune: &mut FineTune| tune.validation.insert(Validation::default()).split = 0.9, "leaves one of the 3 pictures")]
fn a_bad_setting_is_named(#[case] change: fn(&mut FineTune), #[case] words: &str) {
    let scratch = Scratch::new();
    let mut tune = scratch.tune("sd", "out");
    change(&mut tune);
    assert_refused(tune.run(&|_| {}), &[words]);
}

#[test]
fn an_early_run_keeps_its_defaults_through_later_checkpoints() {
    let scratch = Scratch::new();
    let mut tune = scratch.tune("sd", "out");
    let stored = scratch.copy(&fixture("checkpoint-2"), "out/checkpoint-2").join("run.json");
    let warming = fs::read_to_string(&stored)
        .unwrap()
        .replace(r#""lr_warmup_steps": "0""#, r#""lr_warmup_steps": "8""#);
    fs::write(&stored, warming).unwrap();
    (tune.resume, tune.selection.unet_layers) = (Resume::Latest, vec!["attn2.to_v".to_owned()]);
    for (steps, rate) in [(3, "learning_rate: 0.0025"), (5, "learning_rate: 0.005")] {
        tune.steps = Some(steps);
        let events = finish(&tune).concat();
        assert!(
            events.contains("bilinear scaling, a warm-up of 8 steps") && events.contains(rate),
            "{events}"
        );
    }
    tune.warm_up = 3;
    assert_refused(tune.run(&|_| {}), &["lr_warmup_steps"]);
}

#[test]
fn a_token_takes_5000_steps_and_the_caption_that_its_folder_gives() {
    let scratch = Scratch::new();
    crate::picture(1).save(scratch.write("kohya/10_<new> hat/1.png", "")).unwrap();
    let mut tune = scratch.tune("sd", "out");
    with_token(&mut tune);
    (tune.steps, tune.data.path) = (None, scratch.path("kohya"));
    tune.interrupt.store(true, Ordering::Relaxed);
    let events = std::sync::Mutex::new(String::new());
    tune.run(&|event| events.lock().unwrap().push_str(&format!("{event:?}"))).unwrap();
    let events = events.into_inner().unwrap();
    assert!(events.contains("of: 5000") && events.contains("take their folder's name: 1"), "{events}");
}

#[rstest]
#[case::its_slow_start_raises_no_alarm(1.0, true)]
#[case::a_rate_that_is_far_too_small_does(1e-9, false)]
fn prodigy_with_faint_gradients(#[case] rate: f64, #[case] trains: bool) {
    let scratch = Scratch::new();
    let mut tune = scratch.tune("sd", "out");
    (tune.prodigy, tune.learning_rate, tune.clip_norm, tune.steps) =
        (Some(Prodigy::new()), Some(rate), 1e-3, Some(300));
    let ending = tune.run(&|_| {}).unwrap();
    assert_eq!(
        (matches!(ending, Ending::Finished), matches!(ending, Ending::NotTraining(_))),
        (trains, !trains),
        "{ending:?}"
    );
}

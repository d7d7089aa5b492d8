//! The loss log, TensorBoard's, and validation.

use std::fs::{self, read, read_to_string};

use gradzoo_pipelines::{Decay, FineTune, Interval, Resume, Validation};
use rstest::rstest;

use crate::{Scratch, assert_refused, finish};

/// One column of `loss.csv`, with the steps of the cells that are not empty.
fn column(tune: &FineTune, name: &str) -> Vec<(u64, f64)> {
    let text = read_to_string(tune.output.join("loss.csv")).unwrap();
    let rows = Vec::from_iter(text.lines().map(|row| Vec::from_iter(row.split(','))));
    let index = rows[0].iter().position(|own| *own == name).unwrap();
    rows[1..].iter().filter_map(|row| Some((row[0].parse().unwrap(), row[index].parse().ok()?))).collect()
}

fn steps(cells: &[(u64, f64)]) -> Vec<u64> {
    cells.iter().map(|(step, _)| *step).collect()
}

#[test]
fn validation_changes_nothing_and_its_loss_falls() {
    let scratch = Scratch::new();
    let [mut plain, mut watched] = ["plain", "watched"].map(|output| scratch.tune("sd", output));
    let validation = watched.validation.insert(Validation::default());
    (validation.prompts, validation.pictures, validation.interval) =
        (vec!["a cat".to_owned()], 2, Interval::Epochs(6));
    for tune in [&mut plain, &mut watched] {
        (tune.steps, tune.ranks, tune.devices) = (Some(20), Some(2), vec![burn::tensor::Device::flex()]);
        finish(tune);
    }
    let state = |tune: &FineTune| read(tune.output.join("checkpoint-20/state.safetensors")).unwrap();
    assert!(state(&plain) == state(&watched));
    assert_eq!(column(&plain, "loss"), column(&watched, "loss"));

    let losses = column(&watched, "validation_loss");
    assert_eq!(steps(&losses), [0, 2, 14, 20]);
    assert!(losses[3].1 < losses[0].1, "{losses:?}");
    assert_eq!(fs::read_dir(watched.output.join("validation")).unwrap().count(), 3 * 2);
    let events = fs::read_dir(watched.output.join("logs")).unwrap().next().unwrap().unwrap().path();
    let events = String::from_utf8_lossy(&read(events).unwrap()).into_owned();
    for tag in [
        "gradient_norm/unet.down_blocks.0",
        "update_size/unet.mid_block.attentions.0",
        "validation/prompt-1-2",
    ] {
        assert!(events.contains(tag), "{tag}");
    }
}

#[test]
fn a_picture_that_is_held_out_is_never_trained_on() {
    let scratch = Scratch::new();
    let run = |output: &str| {
        let mut tune = scratch.tune("sd", output);
        tune.validation.insert(Validation::default()).split = 0.3;
        finish(&tune);
        (column(&tune, "loss"), column(&tune, "validation_loss")[0])
    };
    let (before, mut changes) = (run("before"), Vec::new());
    for number in 1..=3 {
        scratch.write(&format!("data/{number}.txt"), "the hat");
        let after = run(&format!("after {number}"));
        changes.push((after.0 != before.0, after.1 != before.1));
        scratch.write(&format!("data/{number}.txt"), format!("a <new> cat {number}"));
    }
    changes.sort_unstable();
    assert_eq!(changes, [(false, true), (true, false), (true, false)]);
}

/// The rates are those of diffusers' `get_scheduler`.
#[rstest]
#[case(Decay::CosineWithRestarts, [0.0, 0.5, 1.0, 0.5, 1.0, 0.5])]
#[case(Decay::Polynomial, [0.0, 0.5, 1.0, 0.5625, 0.25, 0.0625])]
fn the_log_has_the_rate_of_each_step(#[case] decay: Decay, #[case] shares: [f64; 6]) {
    let scratch = Scratch::new();
    let mut tune = scratch.tune("sd", "out");
    (tune.steps, tune.warm_up, tune.decay, tune.cycles, tune.power) = (Some(6), 2, decay, 2, 2.0);
    finish(&tune);
    let rates = column(&tune, "learning_rate");
    assert_eq!(steps(&rates), [1, 2, 3, 4, 5, 6]);
    assert!(
        rates.iter().zip(shares).all(|((_, rate), share)| (rate / 1e-2 - share).abs() < 1e-4),
        "{rates:?}"
    );
}

#[test]
fn going_back_shortens_the_log_and_keeps_the_longer_one() {
    let scratch = Scratch::new();
    let mut tune = scratch.tune("sd", "out");
    tune.checkpoint_every = 2;
    finish(&tune);
    let longer = read(tune.output.join("loss.csv")).unwrap();
    (tune.resume, tune.steps) = (Resume::From("checkpoint-2".into()), Some(3));
    finish(&tune);
    assert_eq!(steps(&column(&tune, "loss")), [1, 2, 3]);
    assert_eq!(read(tune.output.join("superseded-1/loss.csv")).unwrap(), longer);
}

#[test]
fn a_log_replaces_no_other_file_and_its_failure_ends_no_run() {
    let scratch = Scratch::new();
    let tune = scratch.tune("sd", "out");
    let other = scratch.write("out/loss.csv", "my,own\n");
    assert_refused(tune.run(&|_| {}), &["loss.csv", "move it away"]);
    fs::rename(other, scratch.path("out/logs")).unwrap();
    assert!(finish(&tune).concat().contains("the run goes on without a log"));
}

#[test]
fn the_validation_pictures_of_another_run_are_no_data() {
    let scratch = Scratch::new();
    let mut first = scratch.tune("sd", "data/first");
    first.validation.insert(Validation::default()).prompts = vec!["a cat".to_owned()];
    finish(&first);
    assert!(finish(&scratch.tune("sd", "data/second")).concat().contains("data: 3\""));
}

//! Commands that were written for diffusers' scripts, and `sample` with several pictures and adapters.

use std::fs;

use rstest::rstest;

use crate::train::{train, with_data};
use crate::{Scratch, assert_refused, gradzoo};

/// What a run of two steps has recorded of this `setting`.
fn setting(scratch: &Scratch, setting: &str) -> serde_json::Value {
    scratch.json("out/checkpoint-2/run.json")["settings"][setting].clone()
}

#[rstest]
#[case("", "learning_rate", "0.0001")]
#[case("examples/train_dreambooth_lora.py", "learning_rate", "0.0005")]
#[case("train_dreambooth_lora.py", "train_batch_size", "4")]
#[case("--scale_lr train_dreambooth_lora.py --gradient_accumulation_steps=2", "learning_rate", "0.004")]
#[case("train_dreambooth_lora_sdxl.py --optimizer=Prodigy", "learning_rate", "1")]
#[case("--lr_scheduler constant --lr_warmup_steps 100", "lr_warmup_steps", "0")]
#[case("--lr_scheduler constant_with_warmup --lr_warmup_steps 1", "lr_warmup_steps", "1")]
#[case("--lr_scheduler cosine --learning_rate 0.1", "lr_warmup_steps", "500")]
#[case("--offset_noise", "noise_offset", "0.1")]
#[case("--placeholder_token cat2 --initializer_token hat --rank 2", "max_grad_norm", "1")]
#[case("--placeholder_token cat2 --initializer_token hat", "max_grad_norm", "0")]
#[case("--placeholder_token cat2 --initializer_token hat", "random_flip", "true")]
fn an_option_has_the_meaning_that_it_has_there(
    #[case] options: &str,
    #[case] key: &str,
    #[case] value: &str,
) {
    let scratch = with_data();
    let (data, output) = (scratch.path("data"), scratch.path("out"));
    let line = format!(
        "train --model pipelines/sd --data {data} --prompt cat2 --output {output} --steps 2 {options}"
    );
    let run = gradzoo(&Vec::from_iter(line.split_whitespace()));
    assert_eq!((run.code, setting(&scratch, key)), (0, value.into()), "{}", run.stderr);
}

#[test]
fn a_script_that_trains_all_weights_gives_a_pipeline() {
    let scratch = with_data();
    assert_eq!(train(&scratch, "out", "train_dreambooth.py --max_train_steps 2 --use_8bit_adam").code, 0);
    assert!(fs::exists(scratch.path("out/unet/config.json")).unwrap());
}

#[test]
fn idle_options_share_one_note() {
    let options = "--steps 1 --enable_xformers_memory_efficient_attention --dataloader-num-workers 4 --hub_token secret";
    let run = train(&with_data(), "out", options);
    let notes = Vec::from_iter(run.stderr.lines().filter(|line| line.contains("change nothing")));
    let expected = "note: these options change nothing here: --enable_xformers_memory_efficient_attention, --dataloader_num_workers, --hub_token";
    assert_eq!((run.code, notes), (0, vec![expected]));
    assert!(!run.stderr.contains("secret"));
}

#[test]
fn all_unsupported_options_are_named_at_once() {
    let run =
        train(&Scratch::new(), "out", "--push_to_hub --rank 2 --timestep_bias_strategy=later --magic 3");
    assert_refused(&run, &["--push_to_hub (nothing is uploaded)", "--timestep_bias_strategy", "--magic"]);
    assert!(!run.stderr.contains("--rank") && !run.stderr.contains("--model"), "{}", run.stderr);
    assert!(train(&Scratch::new(), "out", "--lerning_rate 1").stderr.contains("--learning_rate"));
}

#[test]
fn sample_draws_several_pictures_that_say_how_they_were_drawn() {
    let scratch = Scratch::new();
    let sample = |name: &str, options: &[&str]| {
        let common = ["sample", "--model", "pipelines/sd", "--steps", "2", "-o", &scratch.path(name)];
        gradzoo(&[&common, options].concat())
    };
    let run = sample(
        "a.b.png",
        &["--prompt", "a hat", "--prompt", "chat noir, 猫", "--num_images_per_prompt", "2", "--seed", "7"],
    );
    assert_eq!((run.code, run.stdout.lines().count()), (0, 4), "{}", run.stderr);
    assert_eq!(sample("again.png", &["--prompt", "chat noir, 猫", "--seed", "8"]).code, 0);
    let [last, again] = ["a.b-4.png", "again.png"].map(|name| fs::read(scratch.path(name)).unwrap());
    assert!(
        last == again
            && String::from_utf8_lossy(&last)
                .contains("chat noir, 猫\nSteps: 2, Sampler: DDIM, CFG scale: 7.5, Seed: 8,")
    );
}

#[test]
fn each_adapter_takes_its_own_scale() {
    let scratch = with_data();
    assert_eq!(train(&scratch, "out", "--steps 2 --learning_rate 0.1").code, 0);
    let (own, stored, output) = (scratch.path("out"), "pipelines/checkpoint-2", scratch.path("out.png"));
    let sample = |options: String| {
        let line = format!("sample --model pipelines/sd --prompt cat --steps 2 -o {output} {options}");
        (gradzoo(&Vec::from_iter(line.split_whitespace())), fs::read(&output).unwrap())
    };
    let alone = sample(format!("--lora {own} --lora_scale -0.5")).1;
    assert!(sample(format!("--lora {stored} --lora_scale 0 --lora {own} --lora_scale -0.5")).1 == alone);
    assert!(sample(format!("--lora {stored} --lora {own} --lora_scale -0.5,0")).1 != alone);
    assert_refused(&sample(format!("--lora {own} --lora_scale 1,2")).0, &["--lora_scale", "found 2"]);
}

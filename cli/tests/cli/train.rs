//! `train` and `sample` as processes, which can be killed.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use crate::{BINARY, Run, Scratch, assert_refused, fixtures, gradzoo, run};

const RESULT: &str = "pytorch_lora_weights.safetensors";

/// A scratch folder whose `data` has two samples of the model.
pub(crate) fn with_data() -> Scratch {
    let scratch = Scratch::new();
    fs::create_dir(scratch.path("data")).unwrap();
    for seed in ["1", "2"] {
        let output = scratch.path(&format!("data/{seed}.png"));
        let run = gradzoo(&[
            "sample",
            "--model",
            "pipelines/sd",
            "--prompt",
            "a cat",
            "--steps",
            "1",
            "--seed",
            seed,
            "-o",
            &output,
        ]);
        assert_eq!((run.code, run.stdout), (0, format!("wrote {output}\n")), "{}", run.stderr);
    }
    scratch
}

fn arguments(scratch: &Scratch, output: &str, options: &str) -> Vec<String> {
    let (data, output) = (scratch.path("data"), scratch.path(output));
    let line = format!(
        "train --device cpu --model pipelines/sd --instance_data_dir {data} --instance_prompt cat --output_dir {output} {options}"
    );
    line.split_whitespace().map(String::from).collect()
}

pub(crate) fn train(scratch: &Scratch, output: &str, options: &str) -> Run {
    run(Command::new(BINARY).args(arguments(scratch, output, options)))
}

fn start(scratch: &Scratch, options: &str) -> Child {
    let mut command = Command::new(BINARY);
    command
        .args(arguments(scratch, "broken", options))
        .current_dir(fixtures())
        .stdout(Stdio::null())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap()
}

/// Waits for a line of the child's progress.
fn await_line(child: &mut Child, start: &str) {
    assert!(
        BufReader::new(child.stderr.as_mut().unwrap()).lines().any(|line| line.unwrap().starts_with(start))
    );
}

fn assert_resumes_to_the_unbroken_run(scratch: &Scratch, options: &str) {
    let resumed = train(scratch, "broken", &format!("{options} --resume"));
    assert!(resumed.code == 0 && resumed.stderr.contains("resuming after step"), "{}", resumed.stderr);
    assert_eq!(train(scratch, "straight", options).code, 0);
    let [broken, straight] =
        ["broken", "straight"].map(|run| fs::read(scratch.path(&format!("{run}/{RESULT}"))).unwrap());
    assert!(broken == straight);
}

fn checkpoints(scratch: &Scratch) -> Vec<(u64, String)> {
    let names = fs::read_dir(scratch.path("broken"))
        .unwrap()
        .map(|entry| entry.unwrap().file_name().into_string().unwrap());
    names
        .filter_map(|name| {
            Some((
                name.strip_prefix("checkpoint-")?.parse().unwrap(),
                scratch.path(&format!("broken/{name}")),
            ))
        })
        .collect()
}

#[test]
fn a_run_that_is_killed_twenty_times_ends_as_the_unbroken_one() {
    let (scratch, options) =
        (with_data(), "--checkpointing_steps 1 --checkpoints_total_limit 2 --lora_format diffusers,peft");
    for moment in 0..20u32 {
        let mut child = start(&scratch, &format!("{options} --resume --max_train_steps 100000"));
        // Each kill falls somewhere else in the round of a step and a save.
        await_line(&mut child, "saved");
        let round = Instant::now();
        await_line(&mut child, "saved");
        std::thread::sleep(round.elapsed().min(Duration::from_secs(1)) * (moment * 7 % 20) / 18);
        child.kill().and_then(|()| child.wait()).unwrap();
        assert!(
            checkpoints(&scratch).iter().all(|(_, folder)| gradzoo(&[
                "audit",
                &format!("{folder}/{RESULT}")
            ])
            .code
                == 0)
        );
    }
    let (last, _) = checkpoints(&scratch).into_iter().max().unwrap();
    assert_resumes_to_the_unbroken_run(&scratch, &format!("{options} --max_train_steps {}", last + 2));
}

#[cfg(unix)]
#[test]
fn ctrl_c_saves_first() {
    let scratch = with_data();
    let mut child = start(&scratch, "--max_train_steps 100000 --checkpointing_steps 0");
    await_line(&mut child, "step");
    assert!(
        Command::new("sh").args(["-c", &format!("kill -INT {}", child.id())]).status().unwrap().success()
    );
    assert_eq!(child.wait_with_output().unwrap().status.code(), Some(130));
    assert_resumes_to_the_unbroken_run(
        &scratch,
        &format!("--max_train_steps {}", checkpoints(&scratch)[0].0 + 2),
    );
}

/// A limit on the size of files stands in for a full disk. `.ci/full-disk` fills a real one.
#[cfg(unix)]
#[test]
fn a_save_that_fails_leaves_the_last_one() {
    let scratch = with_data();
    assert_eq!(train(&scratch, "broken", "--max_train_steps 3").code, 0);
    let mut limited = Command::new("sh");
    limited.args(["-c", r#"trap "" XFSZ; ulimit -f 8; exec "$@""#, "-", BINARY]);
    let run = run(limited.args(arguments(&scratch, "broken", "--max_train_steps 5 --resume")));
    assert!(
        run.code == 2 && run.stderr.contains("cannot write") && checkpoints(&scratch).len() == 1,
        "{}",
        run.stderr
    );
    assert_resumes_to_the_unbroken_run(&scratch, "--max_train_steps 5");
}

#[test]
fn a_run_that_is_not_training_exits_with_1() {
    let run = train(
        &with_data(),
        "out",
        "--train attn2.to_{k,v},conv_in --learning-rate 1e-20 --max-train-steps 50",
    );
    assert!(run.code == 1 && run.stdout.contains("rounded-away: 10 tensors"), "{}", run.stdout);
}

#[test]
fn a_name_is_found_in_the_cache_of_hugging_face() {
    let scratch = Scratch::new();
    let root = scratch.path("hub/models--owner--tiny");
    ["refs", "snapshots"].iter().for_each(|folder| fs::create_dir_all(format!("{root}/{folder}")).unwrap());
    fs::write(format!("{root}/refs/main"), "abc").unwrap();
    crate::copy(&fixtures().join("pipelines/sd"), format!("{root}/snapshots/abc").as_ref());
    let sample = |name: &str| {
        let options =
            ["sample", "--model", name, "--prompt", "", "--steps", "1", "-o", &scratch.path("cat.png")];
        run(Command::new(BINARY)
            .env("HF_HUB_CACHE", scratch.path("hub"))
            .env("HF_HUB_OFFLINE", "1")
            .args(options))
    };
    assert_eq!(sample("owner/tiny").code, 0);
    assert_refused(&sample("owner/other"), &["`owner/other`", "HF_HUB_OFFLINE"]);
}

#[cfg(feature = "mpi")]
#[test]
fn processes_train_to_the_bytes_of_threads() {
    let scratch = with_data();
    assert_eq!(train(&scratch, "straight", "--max_train_steps 4 --ranks 2").code, 0);
    for options in ["--max_train_steps 2", "--max_train_steps 4 --resume"] {
        let run = crate::mpi::mpirun(&[&*arguments(&scratch, "broken", options).join(" "); 2]);
        assert_eq!((run.code, run.stdout.lines().count()), (0, 1), "{}", run.stderr);
    }
    let [processes, threads] =
        ["broken", "straight"].map(|run| fs::read(scratch.path(&format!("{run}/{RESULT}"))).unwrap());
    assert!(processes == threads);
}

#[cfg(feature = "mpi")]
#[test]
fn processes_save_when_any_of_them_is_terminated() {
    let scratch = with_data();
    let mut command = crate::mpi::launcher(&scratch.0);
    let options = arguments(&scratch, "broken", "--max_train_steps 100000 --checkpointing_steps 0");
    let leaving_its_id = format!("echo $$ > {}; exec \"$@\"", scratch.path("id"));
    command.args(["-np", "1", BINARY]).args(&options).current_dir(fixtures());
    command.args([":", "-np", "1", "sh", "-c", &leaving_its_id, "-", BINARY]).args(&options);
    let mut job = command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    await_line(&mut job, "step");
    let terminate = format!("kill -TERM $(cat {})", scratch.path("id"));
    assert!(Command::new("sh").args(["-c", &terminate]).status().unwrap().success());
    let said = String::from_utf8(job.wait_with_output().unwrap().stderr).unwrap();
    assert!(said.contains("interrupted after step") && checkpoints(&scratch).len() == 1, "{said}");
}

#[test]
fn a_run_with_every_technique_that_is_killed_ends_as_the_unbroken_one() {
    let scratch = with_data();
    let options = format!(
        "--checkpointing_steps 1 --use_aspect_ratio_buckets --validation_prompt cat --num_validation_images 1 \
         --validation_steps 3 --snr_gamma 5 --noise_offset 0.1 --with_prior_preservation --class_prompt hat \
         --num_class_images 2 --class_data_dir {} --optimizer prodigy --proportion_empty_prompts 0.2 \
         --shuffle_caption --lora_dropout 0.1 --use_ema --use_dora --train_text_encoder --ranks 2",
        scratch.path("class")
    );
    for moment in ["note: drawing", "saved", "validation loss", "saved", "saved"] {
        let mut child = start(&scratch, &format!("{options} --resume --max_train_steps 100000"));
        await_line(&mut child, moment);
        child.kill().and_then(|()| child.wait()).unwrap();
    }
    let (last, _) = checkpoints(&scratch).into_iter().max().unwrap();
    assert_resumes_to_the_unbroken_run(&scratch, &format!("{options} --max_train_steps {}", last + 4));
    let [broken, straight] =
        ["broken", "straight"].map(|run| fs::read(scratch.path(&format!("{run}/loss.csv"))).unwrap());
    assert!(broken == straight);
}

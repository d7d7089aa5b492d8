//! `gradzoo list` and `gradzoo check`.

use rstest::rstest;
use serde_json::{Value, json};

use crate::{Scratch, assert_refused, gradzoo};

#[test]
fn list_prints_one_cell_or_fault_a_line() {
    let cells = gradzoo(&["list"]);
    assert_eq!((cells.code, cells.stdout.lines().count()), (0, 162));
    assert!(cells.stdout.lines().any(|line| line == "sd21/ckpt-ops/lora-text/ddp-2"));
    assert!(gradzoo(&["list", "--faults"]).stdout.starts_with("tune-a-video-checkpointing "));
}

#[test]
fn a_passing_check_exits_0_and_writes_its_json() {
    let scratch = Scratch::new();
    let run = gradzoo(&[
        "check",
        "--model",
        "sd15-lora",
        "--cell",
        "*/ckpt-block/lora-both/ddp-2",
        "--json",
        &scratch.path("r.json"),
    ]);
    assert_eq!((run.code, run.stderr.as_str()), (0, ""));
    assert!(run.stdout.ends_with("cells: 1 passed, 0 failed, 0 skipped\n"), "{}", run.stdout);

    let report: Value = serde_json::from_slice(&std::fs::read(scratch.path("r.json")).unwrap()).unwrap();
    assert_eq!(report["schema"], 1);
    let expected = json!({"id": "sd15/ckpt-block/lora-both/ddp-2", "status": "pass", "trainable": 180, "updated": 180, "findings": []});
    expected.as_object().unwrap().iter().for_each(|(key, value)| assert_eq!(&report["cells"][0][key], value));
}

#[rstest]
fn an_injected_fault_exits_1_and_its_rerun_command_repeats_it(
    #[values("lora-checkpointing", "lora-text-encoder-only")] fault: &str,
) {
    let run = gradzoo(&["check", "--inject", fault, "--family", "sd21"]);
    assert_eq!((run.code, run.stderr.as_str()), (1, ""));
    assert!(run.stdout.contains("all 16 under `text_encoder`"));
    let verbose = gradzoo(&["check", "--inject", fault, "--family", "sd21", "--verbose"]);
    assert!(
        verbose.stdout.contains("text_encoder.text_model.encoder.layers.1.self_attn.v_proj.lora_B.weight")
    );
    let rerun = run.stdout.lines().find_map(|line| line.strip_prefix("  rerun: gradzoo ")).unwrap();
    assert_eq!(gradzoo(&Vec::from_iter(rerun.split(' '))).stdout, run.stdout);
}

#[rstest]
#[case::nothing_trains(&["--inject", "only-inert-trains"])]
#[case::no_memory(&["--latent", "50000", "--cell", "sd15/ckpt-off/lora-off/ddp-1"])]
fn an_inconclusive_cell_exits_1(#[case] arguments: &[&str]) {
    let run = gradzoo(&[&["check"], arguments].concat());
    assert!(run.code == 1 && run.stdout.contains("0 failed, 1 inconclusive"), "{}", run.stdout);
}

#[test]
fn a_rerun_command_keeps_the_family_and_the_fresh_modules() {
    let model = ["check", "--model", "sd15", "--family", "tune-a-video", "--fresh", "conv_in"];
    let run = gradzoo(&[&model[..], &["--inject", "tune-a-video-checkpointing"]].concat());
    assert_eq!(run.code, 1);
    assert!(run.stdout.contains(&format!("rerun: gradzoo {} --inject", model.join(" "))), "{}", run.stdout);
}

#[test]
fn shards_split_the_selection() {
    let ids = |shard| {
        let run = gradzoo(&["check", "--cell", "sd15/*/lora-text/ddp-1", "--shard", shard]);
        assert!(
            run.code == 0 && run.stdout.contains(" of the 162 cells, which were not selected"),
            "{}",
            run.stdout
        );
        Vec::from_iter(
            run.stdout
                .lines()
                .filter_map(|line| Some(line.strip_prefix("pass  ")?.split('/').nth(1)?.to_owned())),
        )
    };
    assert_eq!([ids("1/2"), ids("2/2")], [&["ckpt-off", "ckpt-block"][..], &["ckpt-ops"]]);
}

/// `/dev/full` fails only once it is written to, as a disk that fills does.
#[test]
#[cfg(target_os = "linux")]
fn every_form_is_written_even_if_one_cannot_be() {
    let scratch = Scratch::new();
    let [junit, html] = ["r.xml", "r.html"].map(|name| scratch.path(name));
    let run = gradzoo(&[
        "check",
        "--inject",
        "detached-op",
        "--json",
        "/dev/full",
        "--junit",
        &junit,
        "--html",
        &html,
    ]);
    assert!(run.code == 2 && run.stderr.contains("cannot write") && run.stdout.starts_with("FAIL"));
    assert!(std::fs::read_to_string(junit).unwrap().contains(" type=\"no-gradient\">"));
    assert!(std::fs::read_to_string(html).unwrap().contains("all 2 under <code>stem</code>"));
    assert_eq!(gradzoo(&["check", "--inject", "detached-op", "--repaired"]).code, 0);
}

#[test]
#[cfg(unix)]
fn the_report_does_not_depend_on_the_number_of_threads() {
    let [one, many] = ["1", "5"].map(|threads| {
        let mut command = std::process::Command::new(env!("CARGO_BIN_EXE_gradzoo"));
        let arguments = ["check", "--cell", "sd15/ckpt-block/lora-off/ddp-2", "--json", "/dev/stdout"];
        command.args(arguments).env("RAYON_NUM_THREADS", threads).output().unwrap()
    });
    assert!(one.status.success() && one.stdout == many.stdout);
}

#[rstest]
#[case(&["--cell", "sd15/ckpt-none/*"], &["--cell", "`sd15/ckpt-none/*`", "selects nothing"])]
#[case(&["--cell", "*", "--cell", "ddp-2"], &["`ddp-2`", "selects nothing"])]
#[case(&["--family", "sd21", "--cell", "sd15/*"], &["selects nothing"])]
#[case(&["--cell", "["], &["`[`", "not a valid pattern"])]
#[case(&["--family", "sd3"], &["--family", "sd15, sd21", "`sd3`"])]
#[case(&["--inject", "gremlins"], &["--inject", "lora-checkpointing", "`gremlins`"])]
#[case(&["--latent", "8"], &["--latent", "at least 9", "found 8"])]
#[case(&["--device", &["cpu"; 65].join(",")], &["--device", "at most 64"])]
#[case(&["--shard", "0/2"], &["--shard", "found 0/2"])]
#[case(&["--shard", "3/2"], &["--shard", "found 3/2"])]
#[case(&["--cell", "sd15/ckpt-off/lora-off/*", "--shard", "3/4"], &["--shard", "the 2 selected cells"])]
#[case(&["--inject", "ddp-sum", "--model", "sd15"], &["--inject", "its own network"])]
#[case(&["--model", "absent"], &["cannot read absent"])]
#[case(&["--model", "faults"], &["faults", "unet/config.json"])]
#[case(&["--model", "sd15", "--family", "sd21"], &["--family", "expected sd15"])]
#[case(&["--model", "sdxl", "--family", "tune-a-video"], &["--family", "expected sdxl"])]
#[case(&["--model", "hallo", "--inject", "sdxl-unused-tail"], &["--inject", "sdxl", "found hallo"])]
#[case(&["--model", "hallo", "--fresh", "audio_module"], &["--fresh", "`audio_module`"])]
#[case(&["--model", "hallo-audio"], &["no `reference_unet`"])]
#[case(&["--model", "sd21", "--cell", "*/lora-text/*"], &["no selected cell could run", "no text encoder"])]
fn a_bad_selection_exits_2(#[case] arguments: &[&str], #[case] words: &[&str]) {
    assert_refused(&gradzoo(&[&["check"], arguments].concat()), words);
}

#[rstest]
#[case("unet/diffusion_pytorch_model.safetensors", "truncated")]
#[case("text_encoder/model.safetensors", "truncated")]
#[case("unet/config.json", "syntax error")]
#[case("case.json", "syntax error")]
fn a_file_that_is_cut_short_exits_2(#[case] file: &str, #[case] description: &str) {
    let scratch = Scratch::new();
    scratch.edit(&format!("sd15/{file}"), |bytes| bytes.truncate(bytes.len() / 2));
    assert_refused(&gradzoo(&["check", "--model", &scratch.path("sd15")]), &[file, description]);
    assert_refused(&gradzoo(&["parity", &scratch.path("sd15")]), &[file, description]);
}

#[test]
fn an_unsupported_config_exits_2() {
    let scratch = Scratch::new();
    scratch.replace("sd15/unet/config.json", "\"silu\"", "\"mish\"");
    assert_refused(
        &gradzoo(&["check", "--model", &scratch.path("sd15")]),
        &["unet/config.json", "`act_fn`", "\"mish\""],
    );
}

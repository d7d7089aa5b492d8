//! The options that choose the device, the precision and the ranks.

use std::process::Command;

use rstest::rstest;

use crate::{BINARY, Run, Scratch, assert_refused, gradzoo, run};

const CELL: &str = "sd15/ckpt-block/lora-unet/ddp-1";

fn line(options: &str) -> Run {
    gradzoo(&Vec::from_iter(options.split(' ')))
}

#[rstest]
fn every_command_refuses_a_device_that_is_not_there(
    #[values("list", "check", "parity sd15", "audit sd15/unet", "bench")] command: &str,
    #[values("cuda:9999", "vulkan:9999", "tpu")] device: &str,
) {
    assert_refused(
        &line(&format!("{command} --device {device}")),
        &[&format!("device `{device}`: expected")],
    );
}

#[test]
fn the_environment_names_the_device_unless_the_option_does() {
    let with = |options: &[&str]| run(Command::new(BINARY).env("GRADZOO_DEVICE", "tpu").args(options));
    assert_refused(&with(&["check"]), &["`tpu`"]);
    assert_refused(&with(&["parity", "hallo-audio"]), &["`tpu`"]);
    let run = with(&["parity", "hallo-audio", "--device", "cpu"]);
    assert!(run.code == 0 && run.stdout.contains("device: cpu\n"), "{}", run.stdout);
}

#[rstest]
#[case("--transport nccl --device cpu", "a CUDA device")]
#[case("--ranks 0", "--ranks")]
#[case("--learning-rate -1", "--learning-rate")]
#[case("--learning-rate nan", "--learning-rate")]
#[case("--dtype bf16 --cell */f16", "none beside mixed precision")]
fn a_bad_choice_is_named(#[case] options: &str, #[case] word: &str) {
    assert_refused(&line(&format!("check --family sd15 {options}")), &[word]);
}

#[cfg(not(feature = "mpi"))]
#[test]
fn processes_without_mpi_do_not_each_pass_alone() {
    assert_refused(
        &run(Command::new(BINARY).env("OMPI_COMM_WORLD_SIZE", "2").arg("check")),
        &["feature `mpi`"],
    );
}

#[test]
fn the_report_has_the_precision_the_device_and_the_transport() {
    let scratch = Scratch::new();
    let options =
        "check --device cpu --ranks 3 --precision bf16,f16 --cell sd15/ckpt-block/lora-unet/ddp-3 --json";
    let run = gradzoo(&Vec::from_iter(options.split(' ').chain([&*scratch.path("r.json")])));
    assert!(run.code == 0 && run.stdout.contains("device: cpu\ntransport: threads\n"), "{}", run.stdout);
    assert!(run.stdout.contains("not checked: 322 of the 324 cells"), "{}", run.stdout);
    let report = scratch.json("r.json");
    for (index, precision) in ["bf16", "f16"].into_iter().enumerate() {
        let cell = &report["cells"][index];
        let id = format!("sd15/ckpt-block/lora-unet/ddp-3/{precision}");
        assert_eq!([&cell["id"], &cell["device"], &cell["transport"]], [&*id, "cpu", "threads"]);
        assert_eq!(cell["skipped_steps"].is_u64(), precision == "f16");
    }
}

#[rstest]
#[case(format!("--cell {CELL}/f16"), "/f16")]
#[case(format!("--cell {CELL} --dtype bf16 --device cpu"), "")]
fn a_rerun_command_keeps_the_numbers(#[case] options: String, #[case] suffix: &str) {
    let run = line(&format!("check {options} --learning-rate 1e-12"));
    assert!(run.code == 1 && run.stdout.starts_with(&format!("FAIL  {CELL}{suffix}  ")), "{}", run.stdout);
    let rerun = run.stdout.lines().find_map(|line| line.strip_prefix("  rerun: gradzoo ")).unwrap();
    assert_eq!(line(rerun).stdout, run.stdout);
}

#[test]
fn the_cpu_is_the_first_of_the_devices() {
    let run = line("list --devices");
    assert_eq!((run.code, run.stdout.lines().next()), (0, Some("cpu")));
}

#[test]
fn an_unknown_arithmetic_for_bf16_is_refused() {
    let run =
        run(Command::new(BINARY).env("GRADZOO_BF16", "yes").args(["bench", "--tiny", "--device", "cpu"]));
    assert_refused(&run, &["GRADZOO_BF16", "pairs or widened", "yes"]);
}

//! `gradzoo check` under `mpirun`.

use std::process::Command;
use std::time::{Duration, Instant};

use rstest::rstest;
use tempfile::{TempDir, tempdir};

use crate::{BINARY, Run, Scratch, gradzoo, run};

const OPTIONS: [&str; 10] = [
    "--allow-run-as-root",
    "--oversubscribe",
    "--bind-to",
    "none",
    "--mca",
    "btl",
    "self,vader",
    "--mca",
    "oob_tcp_if_include",
    "lo",
];

/// Jobs that share a temporary folder make and remove the same folder in it, so each has its own `scratch`.
pub(crate) fn launcher(scratch: &TempDir) -> Command {
    let mut command = Command::new("mpirun");
    command.args(OPTIONS).env("TMPDIR", scratch.path());
    command
}

/// Starts a process for each of these command lines.
pub(crate) fn mpirun(lines: &[&str]) -> Run {
    let program =
        |line: &&str| ["-np", "1", BINARY].into_iter().chain(line.split(' ')).map(String::from).collect();
    let programs: Vec<Vec<_>> = lines.iter().map(program).collect();
    run(launcher(&tempdir().unwrap()).args(programs.join(&":".to_owned())))
}

#[rstest]
fn processes_pass_with_the_numbers_of_threads(
    #[values("sd15", "sd21", "sdxl", "tune-a-video", "hallo")] family: &str,
    #[values(2, 3)] ranks: usize,
) {
    let lora = if family == "hallo" { "unet" } else { "both" };
    assert_equals_threads(&format!("{family}/ckpt-block/lora-{lora}/ddp-{ranks}"), ranks);
}

#[test]
fn so_does_a_full_cell_in_f16() {
    assert_equals_threads("sd15/ckpt-off/lora-off/ddp-2/f16", 2);
}

fn assert_equals_threads(cell: &str, ranks: usize) {
    let scratch = Scratch::new();
    let options = |name: &str| format!("check --cell {cell} --ranks {ranks} --json {}", scratch.path(name));
    let run = mpirun(&vec![&*options("mpi.json"); ranks]);
    assert_eq!((run.code, run.stderr.lines().count()), (0, 1), "{}{}", run.stdout, run.stderr);
    assert!(run.stderr.starts_with("note: the launcher lets this process use"), "{}", run.stderr);
    assert_eq!(run.stdout.matches("transport: mpi\n").count(), 1, "{}", run.stdout);
    assert_eq!(gradzoo(&Vec::from_iter(options("threads.json").split(' '))).code, 0);

    let [processes, threads] = ["mpi.json", "threads.json"].map(|name| scratch.json(name)["cells"][0].take());
    assert_eq!([&processes["status"], &processes["transport"]], ["pass", "mpi"]);
    assert!(processes["params"].as_array().unwrap().iter().any(|param| param["gradient_norm"].is_f64()));
    assert!(processes["params"] == threads["params"]);
}

#[test]
fn a_fault_is_caught_and_can_be_rerun() {
    let run = mpirun(&["check --inject ddp-same-data"; 2]);
    assert_eq!((run.code, run.stdout.matches("  same-data\n").count()), (1, 1), "{}", run.stdout);
    assert!(
        run.stdout.contains("transport: mpi") && run.stdout.contains("rerun: mpirun -np 2 gradzoo check")
    );
}

#[test]
fn a_process_that_computes_something_else_fails_the_cell() {
    let run = mpirun(&["check --inject ddp-same-data --repaired", "check --inject ddp-same-data"]);
    assert!(run.code == 1 && run.stdout.contains("wrong-gradient"), "{}", run.stdout);
}

#[rstest]
#[case::parameters("--model sd15-lora", "where rank 0 has `")]
#[case::seed("--model sd15 --seed 1", "with seed 0, and rank 1 sd15/ckpt-off/lora-unet/ddp-2 with seed 1")]
#[case::input("--model nowhere", "rank 1 stopped")]
fn processes_that_disagree_stop_and_say_how(#[case] second: &str, #[case] message: &str) {
    let line = |options| format!("check --cell sd15/ckpt-off/lora-unet/ddp-2 {options}");
    let run = mpirun(&[&line("--model sd15"), &line(second)]);
    assert!(run.code == 2 && run.stdout.is_empty() && run.stderr.contains(message), "{}", run.stderr);
}

/// The whole matrix would take a minute. `mpirun` is told to leave the survivors to themselves.
#[rstest]
fn a_process_that_is_killed_or_stopped_ends_the_others(
    #[values("KILL", "STOP")] signal: &str,
    #[values(0, 1)] victim: usize,
) {
    let script = format!(
        r#"if [ "$OMPI_COMM_WORLD_RANK" = {victim} ]; then (sleep 8; kill -{signal} $$; sleep 15; kill -KILL $$) >&- 2>&- & fi
        exec "$0" check --timeout 6"#
    );
    let start = Instant::now();
    let run = run(launcher(&tempdir().unwrap()).args([
        "--enable-recovery",
        "-np",
        "3",
        "sh",
        "-c",
        &script,
        BINARY,
    ]));
    let message = format!("error: rank {victim} did not answer within 6s");
    assert_eq!(
        (run.stderr.matches(&message).count(), run.stdout.contains("passed")),
        (2, false),
        "{}",
        run.stderr
    );
    assert!(start.elapsed() < Duration::from_secs(40));
}

//! No command writes over its inputs or over weights, and none works for an output that it cannot write.

use std::fs;
use std::process::Command;

use rstest::rstest;

use crate::{BINARY, Run, Scratch, assert_refused, copy, fixtures};

const ADAPTERS: &str = "saved/pytorch_lora_weights.safetensors";
const SAMPLE: &str = "sample --model model --prompt cat --steps 1";
const CHECK: &str = "check --model model --cell */ckpt-off/lora-unet/ddp-1";

/// A scratch folder with a `model` and `saved` adapters.
fn with_model() -> Scratch {
    let scratch = Scratch::new();
    copy(&fixtures().join("pipelines/sd"), scratch.path("model").as_ref());
    copy(&fixtures().join("pipelines/checkpoint-2"), scratch.path("saved").as_ref());
    scratch
}

fn run_in(scratch: &Scratch, line: &str, variables: &[(&str, &str)]) -> Run {
    let mut command = Command::new(BINARY);
    let output = command
        .args(line.split(' '))
        .envs(variables.iter().copied())
        .current_dir(scratch.path(""))
        .output()
        .unwrap();
    let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    Run { code: output.status.code().unwrap(), stdout, stderr }
}

#[rstest]
#[case(SAMPLE, "--lora saved/pytorch_lora_weights.safetensors -o", ADAPTERS, "inputs")]
#[case(SAMPLE, "-o", ADAPTERS, "weights")]
#[case(SAMPLE, "-o", "model/vae/diffusion_pytorch_model.safetensors", "weights")]
#[case(CHECK, "--json", "model/unet/config.json", "of a model")]
#[case(CHECK, "--json", "saved/run.json", "a checkpoint")]
#[case(CHECK, "--html", ADAPTERS, "weights")]
#[case("audit saved/pytorch_lora_weights.safetensors", "--json", ADAPTERS, "inputs")]
#[case("audit saved/peft", "--json", "saved/../saved/peft/unet/adapter_config.json", "of a model")]
fn a_file_that_matters_is_kept(
    #[case] command: &str,
    #[case] option: &str,
    #[case] file: &str,
    #[case] words: &str,
) {
    let scratch = with_model();
    let before = fs::read(scratch.path(file)).unwrap();
    assert_refused(&run_in(&scratch, &format!("{command} {option} {file}"), &[]), &[file, words]);
    assert!(fs::read(scratch.path(file)).unwrap() == before);
}

#[rstest]
#[case(SAMPLE, "-o folder.png", "directory")]
#[case(CHECK, "--json model", "directory")]
#[case(CHECK, "--junit absent/report.xml", "cannot write")]
#[case(CHECK, "--json report --html ./report", "another option")]
fn an_output_that_cannot_be_written_is_refused_at_once(
    #[case] command: &str,
    #[case] options: &str,
    #[case] words: &str,
) {
    let scratch = with_model();
    fs::create_dir(scratch.path("folder.png")).unwrap();
    assert_refused(&run_in(&scratch, &format!("{command} {options}"), &[]), &[words]);
}

#[test]
fn an_earlier_sample_or_report_is_replaced_only_by_name() {
    let scratch = with_model();
    let said = [(); 2].map(|()| run_in(&scratch, SAMPLE, &[]).stdout);
    assert_eq!(said, ["wrote sample.png\n", "wrote sample-2.png\n"]);
    for line in [&format!("{SAMPLE} -o pixels.safetensors"), "audit saved/peft --json saved/peft/audit.json"]
        .repeat(2)
    {
        assert_eq!(run_in(&scratch, line, &[]).code, 0, "{line}");
    }
}

#[test]
fn an_empty_list_of_patterns_is_refused() {
    let run = run_in(&with_model(), "train --model model --data data --output out --train=,", &[]);
    assert!(run.code == 2 && run.stderr.contains("at least one pattern"), "{}", run.stderr);
}

/// With MPI built in, this process starts it alone, and finds that it has no partner.
#[test]
fn one_of_several_processes_does_not_work_alone_in_silence() {
    let (scratch, srun) = (with_model(), [("SLURM_STEP_NUM_TASKS", "2")]);
    assert_refused(&run_in(&scratch, CHECK, &srun), &["MPI", "SLURM_STEP_NUM_TASKS"]);
    let run = run_in(&scratch, &format!("{CHECK} --transport threads"), &srun);
    assert!(
        run.code == 0 && run.stderr.contains("works alone") && run.stderr.contains("CPUs"),
        "{}",
        run.stderr
    );
}

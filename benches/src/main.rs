//! The `gradzoo-bench` binary.

use std::error::Error;
use std::process::ExitCode;

use clap::Parser;
use gradzoo_benches::{StepBenchmark, Timing};
use gradzoo_ops::{allocator, devices};

/// Measures gradzoo's speed and memory.
#[derive(Parser)]
#[command(name = "gradzoo-bench", version)]
enum Command {
    /// Time the training step of a denoiser with random weights, and print a line of JSON
    Step {
        #[command(flatten)]
        benchmark: StepBenchmark,
        /// cpu, cuda:N or vulkan:N
        #[arg(long, env = "GRADZOO_DEVICE", default_value = "cpu")]
        device: String,
    },
}

#[global_allocator]
static ALLOCATOR: allocator::Allocator = allocator::Allocator;

fn main() -> ExitCode {
    allocator::keep_freed_memory();
    let Command::Step { benchmark, device } = Command::parse();
    let run = || Ok::<Timing, Box<dyn Error>>(benchmark.run(&devices::open(&device)?)?);
    match run() {
        Ok(timing) => println!("{timing}"),
        Err(error) => {
            eprintln!("error: {error}");
            return ExitCode::from(2);
        }
    }
    ExitCode::SUCCESS
}

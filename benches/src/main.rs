//! The `gradzoo-bench` binary.

use std::error::Error;
use std::process::ExitCode;

use clap::Parser;
use gradzoo_benches::{StepBenchmark, Timing};
use gradzoo_ops::devices;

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

/// A step makes many small allocations, and large ones that the system's allocator would map anew each time.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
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

//! `gradzoo parity`.

use std::path::PathBuf;

use clap::Args;
use gradzoo_ops::Precision;
use gradzoo_ops::devices::Device;
use gradzoo_ops::nn::trial::AttentionTrial;

use crate::terminal::{Outcome, print};

#[derive(Args)]
pub(crate) struct Parity {
    /// A folder with case.json, inputs.safetensors and expected.safetensors; may be several
    #[arg(required_unless_present = "attention", value_name = "CASE_DIR")]
    cases: Vec<PathBuf>,
    /// Compare the device's attention, in each float type that it has, with f64 on the CPU
    #[arg(long)]
    attention: bool,
}

impl Parity {
    pub(crate) fn run(&self, device: &Device) -> Outcome {
        let mut passes = if self.attention { try_attention(device)? } else { Vec::new() };
        for case in &self.cases {
            let parity = gradzoo_zoo::parity_on(case, device)?;
            print(&parity)?;
            passes.push(parity.passed());
        }
        let passed = passes.iter().filter(|&&passed| passed).count();
        if passes.len() > 1 {
            print(format_args!("cases: {passed} passed, {} failed\n", passes.len() - passed))?;
        }
        Ok(passed == passes.len())
    }
}

/// Whether each case has passed.
fn try_attention(device: &Device) -> std::io::Result<Vec<bool>> {
    let (precisions, mut passes) = ([Precision::F32, Precision::F16, Precision::Bf16], Vec::new());
    for precision in precisions.into_iter().filter(|precision| device.supports_dtype(precision.dtype())) {
        for trial in AttentionTrial::CASES {
            let result = trial.compare(precision, device);
            let kernel = if trial.is_flash(precision, device) { ", flash" } else { "" };
            match &result {
                Ok(error) => print(format_args!("pass  {precision}, {trial}{kernel}: within {error:.1e}\n"))?,
                Err(departure) => print(format_args!("FAIL  {precision}, {trial}{kernel}: {departure}\n"))?,
            }
            passes.push(result.is_ok());
        }
    }
    Ok(passes)
}

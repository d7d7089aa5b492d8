//! `gradzoo parity`.

use std::path::PathBuf;

use clap::Args;
use gradzoo_ops::Precision;
use gradzoo_ops::devices::Device;
use gradzoo_ops::nn::cases::Case;

use crate::terminal::{Outcome, print};

#[derive(Args)]
pub(crate) struct Parity {
    /// A folder with case.json, inputs.safetensors and expected.safetensors; may be several
    #[arg(required_unless_present = "kernels", value_name = "CASE_DIR")]
    cases: Vec<PathBuf>,
    /// Compare the device's kernels, in each float type that it has, with f64 on the CPU
    #[arg(long)]
    kernels: bool,
}

impl Parity {
    pub(crate) fn run(&self, device: &Device) -> Outcome {
        let mut passes = if self.kernels { try_kernels(device)? } else { Vec::new() };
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
fn try_kernels(device: &Device) -> std::io::Result<Vec<bool>> {
    let (precisions, mut passes) = ([Precision::F32, Precision::F16, Precision::Bf16], Vec::new());
    for precision in precisions.into_iter().filter(|precision| device.supports_dtype(precision.dtype())) {
        for case in Case::ALL.into_iter().filter(|case| case.suits(precision)) {
            let result = case.compare(u8::MAX, precision, device);
            match &result {
                Ok(error) => print(format_args!("pass  {precision}, {case}: within {error:.1e}\n"))?,
                Err(departure) => print(format_args!("FAIL  {precision}, {case}: {departure}\n"))?,
            }
            passes.push(result.is_ok());
        }
    }
    Ok(passes)
}

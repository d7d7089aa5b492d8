//! Writes the timesteps and the noise that `gradzoo train` draws for batches of one sample on one rank, with the seed 0.
//!
//! `scripts/with-pytorch training` gives them to PyTorch. The arguments are the file, the steps and the latent's side.

use std::error::Error;

use burn::tensor::{Device, TensorData};
use gradzoo_ops::files::write_tensors;
use gradzoo_training::StepConfig;

const TIMESTEPS: usize = 1000;
/// The subjects, and then the class.
const MICRO_BATCHES: usize = 2;

fn main() -> Result<(), Box<dyn Error>> {
    let [path, steps, side] = &Vec::from_iter(std::env::args().skip(1))[..] else {
        return Err("expected FILE STEPS SIDE".into());
    };
    let (shape, mut tensors) = ([1, 4, side.parse()?, side.parse()?], Vec::new());
    for step in 0..steps.parse()? {
        for index in 0..MICRO_BATCHES {
            let mut rng = StepConfig::new().rng(step, 0, index);
            tensors
                .push((format!("timestep.{step}.{index}"), TensorData::from([rng.below(TIMESTEPS) as i64])));
            tensors
                .push((format!("noise.{step}.{index}"), rng.normal(&shape, 1.0, &Device::flex()).to_data()));
        }
    }
    Ok(write_tensors(path.as_ref(), &tensors)?)
}

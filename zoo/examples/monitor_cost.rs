//! Times a monitor beside full-size LoRA steps of Stable Diffusion 1.5 with random weights.
//!
//! `cargo run --example monitor_cost -- 64` takes the side of the latent.

use std::error::Error;
use std::time::{Duration, Instant};

use burn::optim::{AdamWConfig, GradientsParams};
use burn::prelude::*;
use gradzoo_conformance::{Lora, Monitor, Recipe, Techniques};
use gradzoo_models::{StableDiffusionConfig, Tokens};
use gradzoo_ops::Rng;

const LEARNING_RATE: f64 = 1e-4;

fn main() -> Result<(), Box<dyn Error>> {
    let side = std::env::args().nth(1).map_or(Ok(64), |side| side.parse())?;
    let (device, mut rng) = (Device::flex().autodiff(), Rng::new(0));
    let lora = Lora::new(4, 4.0).within("unet").targets(["to_q", "to_k", "to_v", "to_out.0"]);
    let model = StableDiffusionConfig::sd15().init(&rng, &device);
    let mut model = Techniques::new().adapters(lora).checkpoint(["*"]).apply(model, &rng)?;
    let prompt = Tokens::new([Vec::from_iter(0..77)])?.into();
    let (mut optimizer, mut monitor) =
        (AdamWConfig::new().init(), Monitor::new(Recipe::expecting(["lora_[AB]"])));

    for step in 1.. {
        let (start, mut watching) = (Instant::now(), Duration::ZERO);
        let latents = rng.normal(&[1, 4, side, side], 1.0, &device).into_ranked();
        let gradients = model.loss(latents, &prompt, &mut rng)?.backward();
        timed(&mut watching, || monitor.after_backward(&model, &gradients));
        let gradients = GradientsParams::from_grads(gradients, &model);
        model = optimizer.step(LEARNING_RATE, model, gradients);
        let report = timed(&mut watching, || monitor.after_update(&model, LEARNING_RATE));

        let training = start.elapsed() - watching;
        let share = 100.0 * watching.div_duration_f64(training);
        println!("step {step}: training {training:.1?}, monitor {watching:.1?} ({share:.2}%)");
        if let Some(report) = report {
            print!("{report}");
            break;
        }
    }
    Ok(())
}

fn timed<T>(total: &mut Duration, work: impl FnOnce() -> T) -> T {
    let start = Instant::now();
    let result = work();
    *total += start.elapsed();
    result
}

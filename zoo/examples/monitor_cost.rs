//! Times a monitor beside 200 steps: of full-size Stable Diffusion 1.5 with LoRA, or of 1,000 tiny tensors.
//!
//! `cargo run --example monitor_cost -- 16` takes the side of the latent, and `-- tiny` the other model.

use std::error::Error;
use std::time::{Duration, Instant};

use burn::nn::{Linear, LinearConfig};
use burn::optim::{AdamWConfig, GradientsParams};
use burn::prelude::*;
use gradzoo_conformance::{Lora, Monitor, Recipe, Techniques};
use gradzoo_models::{StableDiffusion, StableDiffusionConfig, Tokens};
use gradzoo_ops::{Rng, allocator};

const STEPS: usize = 200;
const LEARNING_RATE: f64 = 1e-4;

#[global_allocator]
static ALLOCATOR: allocator::Allocator = allocator::Allocator;

fn main() -> Result<(), Box<dyn Error>> {
    allocator::keep_freed_memory();
    let (device, mut rng) = (Device::flex().autodiff(), Rng::new(0));
    let choice = std::env::args().nth(1).ok_or("expected the side of the latent, or `tiny`")?;
    if choice == "tiny" {
        let layers: Vec<_> = (0..500).map(|_| LinearConfig::new(4, 4).init(&device)).collect();
        return train(layers, "*", |layers: &Vec<Linear>| {
            let x: Tensor<2> = rng.normal(&[4, 4], 1.0, &device).into_ranked();
            let output = layers.iter().fold(x, |x, layer| x.clone() + layer.forward(x).tanh() * 0.01);
            Ok(output.square().mean())
        });
    }
    let side: usize = choice.parse()?;
    let lora = Lora::new(4, 4.0).within("unet").targets(["to_q", "to_k", "to_v", "to_out.0"]);
    let model =
        Techniques::new().adapters(lora).apply(StableDiffusionConfig::sd15().init(&rng, &device), &rng)?;
    let prompt = Tokens::new([Vec::from_iter(0..77)])?.into();
    train(model, "lora_[AB]", |model: &StableDiffusion| {
        let latents = rng.normal(&[1, 4, side, side], 1.0, &device).into_ranked();
        Ok(model.loss(latents, &prompt, &mut rng)?)
    })
}

fn train<M: Module>(
    mut model: M,
    expected: &str,
    mut loss: impl FnMut(&M) -> Result<Tensor<1>, Box<dyn Error>>,
) -> Result<(), Box<dyn Error>> {
    let (mut optimizer, mut monitor) =
        (AdamWConfig::new().init(), Monitor::new(Recipe::expecting([expected])));
    // Lazy weights are drawn here, and not on the clock.
    gradzoo_ops::params::values(&model);
    let (start, mut watching, mut reports) = (Instant::now(), Duration::ZERO, Vec::new());
    for _ in 0..STEPS {
        let gradients = loss(&model)?.backward();
        timed(&mut watching, || monitor.after_backward(&model, &gradients));
        let gradients = GradientsParams::from_grads(gradients, &model);
        model = optimizer.step(LEARNING_RATE, model, gradients);
        reports.extend(timed(&mut watching, || monitor.after_update(&model, LEARNING_RATE)));
    }
    reports.extend(timed(&mut watching, || monitor.finish(&model)));

    let training = start.elapsed() - watching;
    reports.iter().for_each(|report| print!("{report}"));
    println!(
        "training {training:.1?}, monitor {watching:.1?} ({:.2}%)",
        100.0 * watching.div_duration_f64(training)
    );
    Ok(())
}

fn timed<T>(total: &mut Duration, work: impl FnOnce() -> T) -> T {
    let start = Instant::now();
    let result = work();
    *total += start.elapsed();
    result
}

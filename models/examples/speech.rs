//! Runs wav2vec2 for `scripts/pytorch/speech.py`: `speech MODEL SAMPLES OUTPUT`. It prints the seconds of a second pass.

use std::error::Error;
use std::path::PathBuf;
use std::time::Instant;

use burn::tensor::Device;
use gradzoo_models::Wav2Vec2;
use gradzoo_ops::allocator;
use gradzoo_ops::files::{TensorFile, write_tensors};

#[global_allocator]
static ALLOCATOR: allocator::Allocator = allocator::Allocator;

fn main() -> Result<(), Box<dyn Error>> {
    allocator::keep_freed_memory();
    let paths = Vec::from_iter(std::env::args_os().skip(1).map(PathBuf::from));
    let [folder, input, output] = &paths[..] else {
        return Err("expected a model's folder, a file with `samples`, and a file to write".into());
    };
    let model = Wav2Vec2::load(folder, &Device::flex())?;
    let samples = Vec::from_iter(TensorFile::open(input)?.data("samples")?.iter::<f32>());
    model.forward(model.preprocess(&samples, 0))?;

    let start = Instant::now();
    let layers = model.forward(model.preprocess(&samples, 0))?.into_data();
    println!("{}", start.elapsed().as_secs_f64());
    Ok(write_tensors(output, &[("layers".to_owned(), layers)])?)
}

//! How the gate's time grows with the model: the whole matrix, with every check, on 100 tensors and on 1,000.
//!
//! ```sh
//! cargo run --example gate_cost
//! ```

use std::time::Instant;

use burn::nn::{Linear, LinearConfig};
use burn::prelude::*;
use gradzoo_conformance::{Block, Gate, Lora, Recipe};

const WIDTH: usize = 16;
const PAIRS: usize = 5;

/// Each has four tensors.
type Layer = Block<[Linear; 2]>;

#[global_allocator]
static ALLOCATOR: gradzoo_ops::allocator::Allocator = gradzoo_ops::allocator::Allocator;

fn forward(layers: &[Layer], mut x: Tensor<2>) -> Tensor<2> {
    for layer in layers {
        x = layer.call(x, |[first, second], x| x.clone() + second.forward(first.forward(x).tanh()) * 0.1);
    }
    x
}

fn seconds(tensors: usize) -> f64 {
    let layer = |device: &Device| Block::new([(); 2].map(|()| LinearConfig::new(WIDTH, WIDTH).init(device)));
    let gate = Gate::new(
        "deep",
        |device| (0..tensors / 4).map(|_| layer(device)).collect::<Vec<_>>(),
        |data| data.normal([4, WIDTH]),
        |layers, x| (forward(layers, x.clone()) - x.clone().sin()).square().mean(),
    );
    let gate = gate.output(|layers, x| forward(layers, x.clone())).recipe(Recipe::expecting(["*"]));
    let gate = gate.lora(Lora::new(2, 2.0).targets(["*"]));
    let start = Instant::now();
    gate.run().unwrap().assert_passed();
    start.elapsed().as_secs_f64()
}

fn main() {
    let mut ratios = Vec::new();
    for _ in 0..PAIRS {
        let (small, large) = (seconds(100), seconds(1000));
        println!("100 tensors: {small:.2} s, 1,000 tensors: {large:.2} s, ratio {:.1}", large / small);
        ratios.push(large / small);
    }
    ratios.sort_by(f64::total_cmp);
    println!("median ratio: {:.1}", ratios[PAIRS / 2]);
}

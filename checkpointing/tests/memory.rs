//! Recomputation must save memory. This is a binary of its own, since it counts every allocation.

use burn::nn::{Linear, LinearConfig};
use burn::prelude::*;
use gradzoo_checkpointing::{Block, enable};
use peak_alloc::PeakAlloc;

#[global_allocator]
static ALLOCATOR: PeakAlloc = PeakAlloc;

#[test]
fn sixteen_blocks_peak_at_under_a_quarter() {
    let device = Device::flex().autodiff();
    let block =
        |_| Block::new((LinearConfig::new(16, 256).init(&device), LinearConfig::new(256, 16).init(&device)));
    let blocks: Vec<Block<(Linear, Linear)>> = (0..16).map(block).collect();
    let peak = |blocks: &[Block<(Linear, Linear)>]| {
        let before = ALLOCATOR.current_usage();
        ALLOCATOR.reset_peak_usage();
        let output = blocks.iter().fold(Tensor::<2>::ones([4096, 16], &device), |x, block| {
            block.call(x, |(up, down), x| down.forward(up.forward(x).tanh()))
        });
        output.sum().backward();
        ALLOCATOR.peak_usage() - before
    };
    let (plain, recomputed) = (peak(&blocks), peak(&enable(blocks.clone(), &["*"]).unwrap()));
    assert!(4 * recomputed < plain, "{recomputed} bytes against {plain}");
}

//! Replays beside a thread that draws from Burn's generator, and how often a block runs without one.
//!
//! This is a binary of its own, whose tests take turns, since the generator is process-wide.

use std::cell::{Cell, RefCell};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use burn::module::Param;
use burn::nn::{BatchNorm, BatchNormConfig, DropoutConfig};
use burn::prelude::*;
use burn::tensor::Distribution;
use gradzoo_checkpointing::{Block, enable, observe};
use rstest::rstest;

const WIDTH: usize = 64;

thread_local! {
    static RUNS: Cell<usize> = const { Cell::new(0) };
    /// Which runs of a layer, counted from 1, another thread draws in.
    static DISTURBED: RefCell<Box<dyn Fn(usize) -> bool>> = RefCell::new(Box::new(|_| false));
}

fn take_turn(disturbed: impl Fn(usize) -> bool + 'static) -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    RUNS.set(0);
    DISTURBED.set(Box::new(disturbed));
    let turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    // Blocks stay wary for a moment after another test's disturbance.
    std::thread::sleep(Duration::from_millis(120));
    turn
}

fn device() -> Device {
    gradzoo_ops::devices::from_env().unwrap().remove(0).autodiff()
}

fn draw() {
    Tensor::<1>::random([3], Distribution::Default, &device().without_autodiff()).into_data();
}

/// Its weights are ones, so on ones their gradient is the output: both are the dropout mask.
#[derive(Module, Debug)]
struct Layer {
    weight: Param<Tensor<2>>,
    norm: BatchNorm,
    rate: f64,
}

impl Layer {
    fn forward(&self, x: Tensor<2>) -> Tensor<2> {
        RUNS.set(RUNS.get() + 1);
        if DISTURBED.with_borrow(|disturbed| disturbed(RUNS.get())) {
            std::thread::spawn(draw).join().unwrap();
        }
        drop(self.norm.forward(x.clone()));
        DropoutConfig::new(self.rate).init().forward(x * self.weight.val())
    }
}

fn layer(rate: f64) -> Block<Layer> {
    let weight = Param::from_tensor(Tensor::ones([1, WIDTH], &device()));
    Block::new(Layer { weight, norm: BatchNormConfig::new(WIDTH).init(&device()), rate })
}

/// Ones with a history, as a block in the middle of a model gets.
fn input() -> Tensor<2> {
    Tensor::<2>::ones([1, WIDTH], &device()).require_grad() * 1.0
}

fn assert_gradient_has_the_mask(layer: &Layer, output: Tensor<2>) {
    let gradient = layer.weight.grad(&output.clone().sum().backward()).unwrap();
    assert_eq!(gradient.into_data(), output.into_data());
}

/// Checkpoints every block, and records whether each run that the observer sees is tracked.
fn observed<M: Module>(model: M) -> (M, Arc<Mutex<Vec<bool>>>) {
    let seen = Arc::new(Mutex::new(Vec::new()));
    let sink = seen.clone();
    let model = observe(enable(model, &["*"]).unwrap(), move |_, outputs| {
        sink.lock().unwrap().push(outputs[0].is_tracked());
    });
    (model, seen)
}

#[rstest]
#[case::nothing_draws(0.0, &[], [1, 2])]
#[case::dropout_is_rehearsed(0.5, &[], [2, 3])]
#[case::a_disturbed_replay_is_repeated(0.5, &[3, 4], [2, 5])]
#[case::a_disturbed_first_pass_keeps_its_activations(0.5, &[1], [3, 3])]
#[case::a_disturbed_rehearsal_keeps_them_too(0.5, &[2], [3, 3])]
#[case::a_block_that_does_not_draw_is_still_recomputed(0.0, &[1, 4], [3, 4])]
fn the_gradient_has_the_mask_of_the_forward_pass(
    #[case] rate: f64,
    #[case] disturbed: &'static [usize],
    #[case] runs_after_each_pass: [usize; 2],
) {
    let _turn = take_turn(|run| disturbed.contains(&run));
    let (block, seen) = observed(layer(rate));
    let output = block.call(input(), Layer::forward);
    let after_forward = RUNS.get();
    assert_gradient_has_the_mask(block.inner(), output);

    assert_eq!([after_forward, RUNS.get()], runs_after_each_pass);
    let is_replayed = RUNS.get() > after_forward;
    assert_eq!(*seen.lock().unwrap(), if is_replayed { &[false, true][..] } else { &[true] });
    let mean: f32 = block.valid().inner().norm.running_mean.value().max().into_scalar();
    assert!((mean - 0.1).abs() < 1e-6, "one update of the running mean gives 0.1, not {mean}");
}

#[test]
fn several_inputs_cost_no_further_run() {
    let _turn = take_turn(|_| false);
    let block = enable(layer(0.0), &["*"]).unwrap();
    let output = block.call([input(), input(), input()], |layer, [a, b, _]| layer.forward(a * b));
    assert_gradient_has_the_mask(block.inner(), output);
    assert_eq!(RUNS.get(), 2);
}

type Nest = Block<Block<Block<Block<Layer>>>>;

fn nest(rate: f64) -> Nest {
    Block::new(Block::new(Block::new(layer(rate))))
}

fn assert_nest_has_the_mask(nest: &Nest) {
    let output = nest.call(input(), |block, x| {
        block.call(x, |block, x| block.call(x, |block, x| block.call(x, Layer::forward)))
    });
    assert_gradient_has_the_mask(nest.inner().inner().inner().inner(), output);
}

#[rstest]
#[case::without_dropout(0.0, &[], 4 + 1)]
#[case::with_dropout(0.5, &[], 2 * 4 + 1)]
#[case::with_a_disturbed_replay(0.5, &[3], 2 * 4 + 1 + 3)]
fn each_level_of_nesting_adds_a_fixed_number_of_runs(
    #[case] rate: f64,
    #[case] disturbed: &'static [usize],
    #[case] runs: usize,
) {
    let _turn = take_turn(|run| disturbed.contains(&run));
    let (nest, seen) = observed(nest(rate));
    assert_nest_has_the_mask(&nest);
    assert!(RUNS.get() <= runs, "{} runs", RUNS.get());
    let tracked = seen.lock().unwrap().iter().filter(|&&tracked| tracked).count();
    assert_eq!(tracked, 4, "each block is seen once with a graph");
}

#[test]
fn a_thread_that_draws_in_a_tight_loop_changes_no_gradient() {
    let _turn = take_turn(|_| false);
    let done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !done.load(Ordering::Relaxed) {
                draw();
            }
        });
        let training = scope.spawn(|| {
            let (block, nest) = (enable(layer(0.5), &["*"]).unwrap(), enable(nest(0.5), &["*"]).unwrap());
            for _ in 0..200 {
                assert_gradient_has_the_mask(block.inner(), block.call(input(), Layer::forward));
                assert_nest_has_the_mask(&nest);
            }
        });
        let result = training.join();
        done.store(true, Ordering::Relaxed);
        result.unwrap();
    });
}

#[test]
#[ignore = "waits for 30 seconds"]
#[should_panic(expected = "draws from Burn's process-wide generator")]
fn a_replay_that_never_agrees_panics() {
    let _turn = take_turn(|run| run > 2);
    enable(layer(0.5), &["*"]).unwrap().call(input(), Layer::forward).sum().backward();
}

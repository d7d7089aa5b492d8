//! A model and its data, as the Learner needs them. Nothing here knows of the monitor.

use std::sync::Arc;

use burn::data::dataloader::batcher::Batcher;
use burn::data::dataloader::{DataLoader, DataLoaderBuilder};
use burn::data::dataset::InMemDataset;
use burn::nn::{Linear, LinearConfig};
use burn::prelude::*;
use burn::train::{InferenceStep, RegressionOutput, TrainOutput, TrainStep};

#[derive(Module, Debug)]
pub struct Model {
    pub hidden: Linear,
    pub head: Linear,
}

impl Model {
    pub fn new(device: &Device) -> Self {
        Self { hidden: LinearConfig::new(2, 16).init(device), head: LinearConfig::new(16, 1).init(device) }
    }

    /// It learns the product of the two coordinates of `points`, which are `[batch, 2]`.
    fn regress(&self, points: Tensor<2>) -> RegressionOutput {
        let targets = points.clone().narrow(1, 0, 1) * points.clone().narrow(1, 1, 1);
        let output = self.head.forward(self.hidden.forward(points).tanh());
        RegressionOutput::new((output.clone() - targets.clone()).square().mean(), output, targets)
    }
}

impl TrainStep for Model {
    type Input = Tensor<2>;
    type Output = RegressionOutput;

    fn step(&self, points: Tensor<2>) -> TrainOutput<RegressionOutput> {
        let item = self.regress(points);
        TrainOutput::new(self, item.loss.backward(), item)
    }
}

impl InferenceStep for Model {
    type Input = Tensor<2>;
    type Output = RegressionOutput;

    fn step(&self, points: Tensor<2>) -> RegressionOutput {
        self.regress(points)
    }
}

struct Points;

impl Batcher<[f32; 2], Tensor<2>> for Points {
    fn batch(&self, points: Vec<[f32; 2]>, device: &Device) -> Tensor<2> {
        Tensor::from_data(TensorData::new(points.concat(), [points.len(), 2]), device)
    }
}

/// This many points of a curve, in batches of 8.
pub fn loader(count: usize) -> Arc<dyn DataLoader<Tensor<2>>> {
    let points = (0..count).map(|index| [(index as f32).sin(), (1.7 * index as f32).cos()]);
    DataLoaderBuilder::new(Points).batch_size(8).build(InMemDataset::new(points.collect()))
}

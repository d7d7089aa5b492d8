//! The monitor under each of the Learner's ways of stepping.

use std::path::Path;

use burn::optim::AdamWConfig;
use burn::prelude::*;
use burn::train::{
    ExecutionStrategy, InferenceStep, Learner, LearnerModel, MultiDeviceOptim, SupervisedTraining, TrainStep,
    TrainingStrategy,
};
use gradzoo_conformance::{Monitor, Recipe, Verdict};

use crate::model::{Model, loader};

#[derive(Clone, Copy)]
enum Way {
    Plain,
    Accumulated,
    OnTwoDevices,
    Sharded,
}

const WAYS: [Way; 4] = [Way::Plain, Way::Accumulated, Way::OnTwoDevices, Way::Sharded];

fn training<M>(folder: &Path, way: Way) -> SupervisedTraining<M>
where
    M: LearnerModel + TrainStep<Input = Tensor<2>> + InferenceStep<Input = Tensor<2>>,
{
    let training =
        SupervisedTraining::new(folder, loader(256), loader(8)).with_application_logger(None).num_epochs(2);
    let on_two =
        |optim| TrainingStrategy::Default(ExecutionStrategy::MultiDevice(vec![Device::flex(); 2], optim));
    match way {
        Way::Plain => training,
        Way::Accumulated => training.grads_accumulation(3),
        Way::OnTwoDevices => training.with_training_strategy(on_two(MultiDeviceOptim::OptimMainDevice)),
        Way::Sharded => training.with_training_strategy(on_two(MultiDeviceOptim::OptimSharded)),
    }
}

fn monitor() -> Monitor {
    Monitor::new(Recipe::expecting(["*"]))
}

fn new_model() -> Model {
    Model::new(&Device::flex().autodiff())
}

fn weights(model: &Model) -> [TensorData; 2] {
    [&model.hidden, &model.head].map(|layer| layer.weight.val().into_data())
}

#[test]
fn a_sound_run_goes_to_its_end() {
    for way in WAYS {
        let folder = tempfile::tempdir().unwrap();
        let result = monitor()
            .launch(training(folder.path(), way), new_model(), AdamWConfig::new().init(), 1e-2)
            .unwrap();
        assert!(result.interrupted.is_none());
    }
}

#[test]
fn a_frozen_layer_stops_the_run() {
    for way in WAYS {
        let (folder, mut model) = (tempfile::tempdir().unwrap(), new_model());
        model.hidden = model.hidden.no_grad();
        let Err(stopped) =
            monitor().launch(training(folder.path(), way), model, AdamWConfig::new().init(), 1e-2)
        else {
            panic!("the run has passed");
        };
        assert_eq!(
            stopped.report.cells()[0].params_with(Verdict::Untracked),
            ["hidden.weight", "hidden.bias"]
        );
        assert!(stopped.result.interrupted.is_some());
    }
}

#[test]
fn the_run_is_the_same_and_its_checkpoints_load_into_the_plain_model() {
    let ([watched, plain], model) = ([(); 2].map(|()| tempfile::tempdir().unwrap()), new_model());
    let with_checkpoints = training(watched.path(), Way::Plain).with_default_checkpointers();
    let result = monitor().launch(with_checkpoints, model.clone(), AdamWConfig::new().init(), 1e-2).unwrap();
    let unwatched =
        training(plain.path(), Way::Plain).launch(Learner::new(model, AdamWConfig::new().init(), 1e-2));
    assert_eq!(weights(&result.model), weights(&unwatched.model));

    let loaded = new_model().load_file(watched.path().join("checkpoint/model-2.bpk"));
    assert_eq!(weights(&loaded), weights(&result.model));
}

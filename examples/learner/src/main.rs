//! Trains a small regression with Burn's Learner, under the monitor. With `--freeze`, a layer is frozen by mistake.

mod model;
#[cfg(test)]
mod tests;

use burn::optim::AdamWConfig;
use burn::prelude::*;
use burn::train::SupervisedTraining;
use burn::train::metric::LossMetric;
use gradzoo_conformance::{Monitor, Recipe};

use model::{Model, loader};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut model = Model::new(&Device::flex().autodiff());
    if std::env::args().any(|argument| argument == "--freeze") {
        model.hidden = model.hidden.no_grad();
    }
    let (folder, optimizer) = (tempfile::tempdir()?, AdamWConfig::new().init());
    let training = SupervisedTraining::new(folder.path(), loader(256), loader(16))
        .metric_train_numeric(LossMetric::new())
        .num_epochs(4);

    // Without the monitor: `let result = training.launch(Learner::new(model, optimizer, 1e-2));`
    match Monitor::new(Recipe::expecting(["*"])).launch(training, model, optimizer, 1e-2) {
        Ok(result) => println!("all {} values have been trained", result.model.num_params()),
        Err(stopped) => {
            eprint!("{stopped}");
            std::process::exit(1);
        }
    }
    Ok(())
}

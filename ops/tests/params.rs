//! The flags and the layout of a module's parameters.

use burn::nn::{BatchNormConfig, DropoutConfig, GaussianNoiseConfig, LinearConfig, LinearLayout};
use burn::prelude::*;
use burn::store::{BurnpackStore, ModuleSnapshot};
use gradzoo_ops::{params, stats};

fn device() -> Device {
    gradzoo_ops::devices::from_env().unwrap().remove(0).autodiff()
}

#[test]
fn random_layers_and_running_statistics_are_switched_off_apart() {
    let norm = BatchNormConfig::new(2).init(&device());
    let model = (DropoutConfig::new(0.5).init(), norm, GaussianNoiseConfig::new(1.0).init());
    let quiet = params::without_random_layers(model.clone());
    let frozen = params::freeze_statistics(model);
    let flags = [quiet, frozen].map(|model| {
        [model.0.training.is_enabled(), model.1.training.is_enabled(), model.2.training.is_enabled()]
    });
    assert_eq!(flags, [[false, true, false], [true, false, true]]);
}

#[test]
fn without_layout_mappers_a_column_layout_loads_into_an_initialised_layer() {
    let layer = || LinearConfig::new(3, 5).with_layout(LinearLayout::Col).init(&device());
    let saved = params::without_layout_mappers(layer());
    let mut store = BurnpackStore::from_bytes(None);
    saved.save_into(&mut store).unwrap();

    let frozen_bias = params::set_trainable(layer(), |name| name == "weight");
    let id = frozen_bias.weight.id;
    let mut loaded = params::without_layout_mappers(frozen_bias);
    assert_eq!(loaded.weight.id, id);
    loaded.load_from(&mut BurnpackStore::from_bytes(Some(store.get_bytes().unwrap()))).unwrap();

    assert_eq!(stats::relative_error(&loaded.weight.val().into(), &saved.weight.val().into()), 0.0);
    assert!(loaded.weight.is_require_grad() && !loaded.bias.unwrap().is_require_grad());
}

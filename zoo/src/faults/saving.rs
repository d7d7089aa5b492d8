//! Sound and broken ways to save a run.

use std::path::Path;

use burn::store::{ModuleSnapshot, SafetensorsStore};
use burn::tensor::DType;
use gradzoo_lora::{Dialect, Lora};
use gradzoo_ops::files::{FileError, TensorFile, write_tensors};
use gradzoo_ops::{Rng, params};
use gradzoo_training::{LossError, Trainer};

use super::net::Net;

/// Which tensors of a file get saved.
pub(super) type Kept = fn(&str) -> bool;
/// What the optimizer's state is kept under.
pub(super) type Key = fn(&params::ParamInfo) -> String;

pub(super) fn through_weights_file(trained: &Net, mut fresh: Net, folder: &Path) -> Result<Net, LossError> {
    let store = || SafetensorsStore::from_file(folder.join("model.safetensors"));
    trained.save_into(&mut store())?;
    fresh.load_from(&mut store())?;
    Ok(fresh)
}

/// Saves the adapters alone, and puts them on the base model again.
pub(super) fn through_adapter_file(trained: &Net, folder: &Path, kept: Kept) -> Result<Net, LossError> {
    let path = folder.join(Dialect::Kohya.file_name());
    gradzoo_lora::save(trained, &path, Dialect::Kohya)?;
    retain(&path, kept)?;
    // Adapters take the type of their base, which a trainer in mixed precision has narrowed.
    let base =
        params::map(gradzoo_lora::remove(trained.clone())?, |_, value| Some(value.clone().cast(DType::F32)));
    Ok(Lora::from_path(&path)?.attach(base, &Rng::new(0))?.0)
}

/// A weight gets its moments back only if it has the same `key` in both models.
pub(super) fn through_state_file(
    saved: &Trainer<Net>,
    resumed: &mut Trainer<Net>,
    folder: &Path,
    key: Key,
) -> Result<(), LossError> {
    let path = folder.join("state.safetensors");
    saved.save_state(&path)?;
    let (old, new) = (params::layout(saved.model()), params::layout(resumed.model()));
    let orphans =
        Vec::from_iter(old.iter().filter(|param| !new.iter().any(|other| key(other) == key(param))));
    retain(&path, |name| !orphans.iter().any(|param| name.contains(&format!("/{}/", param.name))))?;
    Ok(resumed.load_state(&path)?)
}

fn retain(path: &Path, kept: impl Fn(&str) -> bool) -> Result<(), FileError> {
    let file = TensorFile::open(path)?;
    let tensors = file.names().filter(|name| kept(name)).map(|name| Ok((name.to_owned(), file.data(name)?)));
    write_tensors(path, &tensors.collect::<Result<Vec<_>, FileError>>()?)
}

//! Where a family's model comes from, and the size at which it runs.

use std::collections::BTreeMap;
use std::path::Path;

use gradzoo_lora::Lora;
use gradzoo_models::{ModelFolder, StableDiffusionConfig, UnetConfig};

use super::ZooError;
use super::case::{CASE_FILE, Case};
use super::family::Family;
use super::memory::{self, Footprint};

/// From this many parameters on, a model counts as real-size.
const REAL_SIZE: usize = 50_000_000;
/// The rank and alpha of new adapters. They differ so that a lost scale would show.
const NEW_ADAPTERS: (usize, f64) = (4, 8.0);

pub(super) struct Source {
    /// Without a folder, the family's tiny preset.
    pub(super) folder: Option<ModelFolder>,
    pub(super) random_weights: bool,
    pub(super) latent: Option<usize>,
    pub(super) seed: u64,
    /// The bytes of memory that were free at the start.
    pub(super) memory: f64,
    adapters: BTreeMap<String, Lora>,
}

/// The size of a micro-batch.
#[derive(Clone, Copy)]
pub(super) struct Size {
    pub(super) batch: usize,
    pub(super) side: usize,
    pub(super) footprint: Footprint,
}

impl Source {
    pub(super) fn open(
        path: Option<&Path>,
        random_weights: bool,
        latent: Option<usize>,
        seed: u64,
    ) -> Result<Self, ZooError> {
        let (folder, adapters) = match path {
            None => (None, BTreeMap::new()),
            Some(path) if path.join(CASE_FILE).exists() => {
                let case = Case::open(path)?;
                let adapters = case.adapters()?;
                (Some(case.folder), adapters)
            }
            Some(path) => (Some(ModelFolder::open(path)?), BTreeMap::new()),
        };
        let random_weights = random_weights || folder.is_none();
        Ok(Self { folder, random_weights, latent, seed, memory: memory::available(), adapters })
    }

    /// The family that the folder's configs describe.
    pub(super) fn family(&self) -> Result<Option<Family>, ZooError> {
        let Some(folder) = &self.folder else {
            return Ok(None);
        };
        let config = StableDiffusionConfig::from_folder(folder)?;
        Ok(Some(if config.unet().uses_linear_projection() { Family::Sd21 } else { Family::Sd15 }))
    }

    /// The folder to read weights from, unless they are to be random.
    pub(super) fn weights(&self) -> Option<&ModelFolder> {
        self.folder.as_ref().filter(|_| !self.random_weights)
    }

    /// The adapters of a component: the case's own if it has some, and otherwise new ones on `targets`.
    pub(super) fn adapters(&self, component: &str, targets: &[&str]) -> Lora {
        let new =
            || Lora::new(NEW_ADAPTERS.0, NEW_ADAPTERS.1).within(component).targets(targets.iter().copied());
        self.adapters.get(component).cloned().unwrap_or_else(new)
    }

    /// Chooses the batch and the latent's side for a model with so many `parameters`, before it is allocated.
    ///
    /// The coarsest level needs 2×2 pixels, since a single token gives queries and keys a zero gradient. A small
    /// model gets the least side that has them, which is odd and so tries the uneven skip connections too.
    pub(super) fn size(&self, unet: &UnetConfig, parameters: usize) -> Result<Size, ZooError> {
        let least = (1 << (unet.levels() - 1)) + 1;
        let (batch, usual) = if parameters < REAL_SIZE { (2, least) } else { (1, least.max(16)) };
        let side = self.latent.unwrap_or(usual);
        if side < least {
            return Err(ZooError::option(
                "latent",
                format!("at least {least}, for 2×2 pixels at the coarsest level"),
                side,
            ));
        }
        let weights = 4.0 * parameters as f64;
        if let Some(shortage) = memory::shortage(weights, self.memory) {
            return Err(ZooError::option(
                "model",
                "weights that fit in memory",
                format!("some that need {shortage}"),
            ));
        }
        let activations = 4.0 * batch as f64 * unet.activations(side);
        Ok(Size { batch, side, footprint: Footprint { weights, trainable: weights, activations } })
    }
}

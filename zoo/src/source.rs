//! Where a family's model comes from, and the size at which it runs.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use burn::module::Module;
use burn::tensor::Device;
use gradzoo_lora::Lora;
use gradzoo_models::{ModelFolder, UnetConfig};
use gradzoo_ops::files::FileError;
use gradzoo_ops::{Pattern, devices, params};

use crate::ZooError;
use crate::case::{CASE_FILE, Case};
use crate::memory::{self, Footprint};

/// From this many parameters on, a model counts as real-size.
const REAL_SIZE: f64 = 5e7;

pub(crate) struct Source {
    /// Without a folder, the family's tiny preset.
    pub(crate) folder: Option<ModelFolder>,
    pub(crate) random_weights: bool,
    /// The modules that keep their initial values and do not take the folder's.
    fresh: Vec<Pattern>,
    latent: Option<usize>,
    pub(crate) seed: u64,
    /// Without autodiff, so that a model joins the graph only while a cell runs: each backward pass of Burn's
    /// sweeps every live leaf, those of the other families too.
    pub(crate) device: Device,
    /// The bytes of its memory that were free at the start.
    pub(crate) memory: f64,
    /// A parity case's own, by component.
    pub(crate) adapters: BTreeMap<String, Lora>,
}

/// The size of a micro-batch.
#[derive(Clone, Copy)]
pub(crate) struct Size {
    /// `[B, C, F, H, W]`.
    pub(crate) latents: [usize; 5],
    pub(crate) footprint: Footprint,
}

impl Source {
    pub(crate) fn open(
        path: Option<&Path>,
        random_weights: bool,
        fresh: &[String],
        latent: Option<usize>,
        seed: u64,
        device: &Device,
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
        let fresh = fresh.iter().map(|text| Pattern::new(text)).collect::<Result<_, _>>()?;
        Ok(Self {
            folder,
            random_weights,
            fresh,
            latent,
            seed,
            device: device.clone().without_autodiff(),
            memory: devices::memory(device),
            adapters,
        })
    }

    /// Gives the `lazy` model the weights that `load` reads, except where they are to be random or fresh.
    pub(crate) fn fill<M: Module>(
        &self,
        lazy: M,
        load: impl FnOnce(&ModelFolder) -> Result<M, FileError>,
    ) -> Result<M, ZooError> {
        let layout = params::layout(&lazy);
        if let Some(idle) =
            self.fresh.iter().find(|pattern| !layout.iter().any(|param| pattern.matches(&param.name)))
        {
            return Err(ZooError::option("fresh", "a pattern that matches a parameter", format!("`{idle}`")));
        }
        let Some(folder) = self.folder.as_ref().filter(|_| !self.random_weights) else {
            return Ok(lazy);
        };
        let mut values: HashMap<_, _> = params::values(&load(folder)?).into_iter().collect();
        values.retain(|name, _| !self.fresh.iter().any(|pattern| pattern.matches(name)));
        Ok(params::load(lazy, |name| values.remove(name)))
    }

    /// Chooses the batch and the latent's side for a `lazy` model, in which the patterns `trained` train.
    /// A sample with a latent of some side keeps that many `activations`.
    ///
    /// The coarsest level needs 2×2 pixels, since a single token gives queries and keys a zero gradient. A small
    /// model gets the least side that has them, which is odd and so tries the uneven skip connections too.
    pub(crate) fn size<M: Module>(
        &self,
        unet: &UnetConfig,
        frames: usize,
        activations: impl Fn(usize) -> f64,
        lazy: &M,
        trained: &[&str],
    ) -> Result<Size, ZooError> {
        let layout = params::layout(lazy);
        let values = |param: &params::ParamInfo| param.shape.iter().map(|&size| size as f64).product::<f64>();
        let parameters: f64 = layout.iter().map(values).sum();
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
        let weights = 4.0 * parameters;
        if let Some(shortage) = memory::shortage(weights, self.memory) {
            return Err(ZooError::option(
                "model",
                "weights that fit in memory",
                format!("some that need {shortage}"),
            ));
        }
        let trained: Vec<_> = trained.iter().map(|text| Pattern::new(text)).collect::<Result<_, _>>()?;
        let trained =
            layout.iter().filter(|param| trained.iter().any(|pattern| pattern.matches(&param.name)));
        let footprint = Footprint {
            weights,
            trainable: 4.0 * trained.map(values).sum::<f64>(),
            activations: 4.0 * batch as f64 * activations(side),
        };
        Ok(Size { latents: [batch, unet.in_channels(), frames, side, side], footprint })
    }
}

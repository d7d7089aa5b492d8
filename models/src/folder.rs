//! Where the components of a model are.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use burn::module::Module;
use gradzoo_ops::Precision;
use gradzoo_ops::files::{FileError, JsonFile};

use crate::single_file::SingleFile;
use crate::weights::{CONFIG, Format};

/// A diffusers folder, which has one subfolder for each component: `unet`, `text_encoder`, `scheduler`.
///
/// Weights may be safetensors or PyTorch files, whole or in shards. A single-file checkpoint can stand in for it.
#[derive(Clone, Debug)]
pub struct ModelFolder {
    root: PathBuf,
    named: BTreeMap<String, PathBuf>,
    variant: Option<String>,
    pub(crate) single_file: Option<SingleFile>,
    /// The components that do not come from the single file.
    replaced: Vec<String>,
    /// The weights of another VAE, which has the config of the model's own.
    vae_file: Option<SingleFile>,
    precision: Option<Precision>,
}

impl ModelFolder {
    /// Opens a folder. A component that its `model_index.json` lists must be there once it is asked for.
    ///
    /// A `.safetensors` or `.ckpt` file is taken for a checkpoint of SD 1, SD 2 or SDXL in the original naming.
    pub fn open(root: &Path) -> Result<Self, FileError> {
        let mut folder = Self {
            root: root.to_owned(),
            named: BTreeMap::new(),
            variant: None,
            single_file: None,
            replaced: Vec::new(),
            vae_file: None,
            precision: None,
        };
        if !std::fs::metadata(root).map_err(|source| FileError::read(root, source))?.is_dir() {
            let ending = root.extension().unwrap_or_default().to_ascii_lowercase();
            if ending != "safetensors" && ending != "ckpt" {
                return Err(FileError::malformed(root, "a model folder", "a file"));
            }
            return folder.with_single_file(root);
        }
        let index = root.join("model_index.json");
        if index.exists() {
            // A component is a library and a class. One that the pipeline lacks is two nulls.
            for (name, _) in JsonFile::open(&index)?.keys().iter().filter(|(_, entry)| entry[1].is_string()) {
                folder.named.insert(name.clone(), root.join(name));
            }
        }
        Ok(folder)
    }

    /// The path that it was opened at.
    pub fn root(&self) -> &Path {
        &self.root
    }

    /// Takes the component `name` from another folder. A relative path starts at this one.
    pub fn with_component(mut self, name: &str, folder: impl AsRef<Path>) -> Self {
        self.named.insert(name.to_owned(), self.root.join(folder));
        self.replaced.push(name.to_owned());
        self
    }

    /// Takes the VAE's weights from one file, in the original naming or in diffusers'. Its config stays.
    pub fn with_vae_file(self, file: &Path) -> Result<Self, FileError> {
        Ok(Self { vae_file: Some(SingleFile::open_vae(file)?), ..self })
    }

    /// The modules of a single file that are no part of the model, and are not read.
    pub fn leftovers(&self) -> Vec<&str> {
        self.single_file.as_ref().map(SingleFile::leftovers).unwrap_or_default()
    }

    /// Takes the weights of this variant, such as `fp16`, in the components that have it. By default that is done only
    /// where there are no others.
    pub fn with_variant(self, variant: &str) -> Self {
        Self { variant: Some(variant.to_owned()), ..self }
    }

    /// Rounds each weight of the UNet and the text encoders to this type as it is read. The VAE's stay as they are.
    pub fn with_precision(self, precision: Precision) -> Self {
        Self { precision: Some(precision), ..self }
    }

    /// Takes the weights from a single-file checkpoint, and only the configs from this folder.
    pub fn with_single_file(self, file: &Path) -> Result<Self, FileError> {
        Ok(Self { single_file: Some(SingleFile::open(file)?), ..self })
    }

    /// Whether the files say what the model predicts. If not, it is taken to be the noise, or for a single file of
    /// Stable Diffusion 2 the velocity.
    pub fn states_prediction(&self) -> bool {
        self.component("scheduler").is_some()
            || self.single_file.as_ref().is_some_and(|file| matches!(file.marked_velocity(), Ok(Some(_))))
    }

    /// The single file, if there is no config for this component beside it.
    pub(crate) fn bare_file(&self, component: &str) -> Option<&SingleFile> {
        self.single_file.as_ref().filter(|_| self.root.is_file() && self.component(component).is_none())
    }

    /// Gives the lazy `module` the weights of this `component`.
    pub(crate) fn fill<M: Module>(
        &self,
        component: &str,
        format: &Format,
        module: M,
    ) -> Result<M, FileError> {
        let is_replaced = self.replaced.iter().any(|name| name == component);
        let precision = self.precision.filter(|_| component != "vae");
        let vae_file = self.vae_file.as_ref().filter(|_| component == "vae");
        if let Some(file) = vae_file.or(self.single_file.as_ref().filter(|_| !is_replaced)) {
            return file.fill(component, format, module, precision);
        }
        let variant = self.variant.as_deref().filter(|_| !is_replaced);
        if let Some(variant) = variant
            && !self.has_variant(variant)
        {
            let expected = format!("a component with weights of the variant `{variant}`");
            return Err(FileError::malformed(&self.root, expected, "none"));
        }
        format.fill(module, format.open(&self.required(component)?, variant)?.read_as(precision))
    }

    fn has_variant(&self, variant: &str) -> bool {
        let components = ["unet", "vae", "text_encoder", "text_encoder_2"]
            .into_iter()
            .filter_map(|name| self.component(name));
        let mut files = components.flat_map(std::fs::read_dir).flatten().flatten();
        files.any(|file| file.file_name().to_string_lossy().contains(&format!(".{variant}.")))
    }

    /// The folder of a component, if the model has one of this name.
    pub fn component(&self, name: &str) -> Option<PathBuf> {
        self.named.get(name).cloned().or_else(|| Some(self.root.join(name)).filter(|folder| folder.exists()))
    }

    pub(crate) fn required(&self, name: &str) -> Result<PathBuf, FileError> {
        let expected = format!("a model folder with `{name}/{CONFIG}`");
        self.component(name)
            .ok_or_else(|| FileError::malformed(&self.root, expected, format!("no `{name}` in it")))
    }
}

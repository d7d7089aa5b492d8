//! A component's folder: a config, and weights under their published names.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use burn::module::Module;
use burn::store::{FloatCastAdapter, ModuleSnapshot, SafetensorsStore};
use burn::tensor::DType;
use gradzoo_ops::files::{FileError, JsonFile, TensorFile, write_atomically};
use gradzoo_ops::{Precision, params};
use serde_json::Value;

pub(crate) const CONFIG: &str = "config.json";

/// How one kind of component is stored.
pub(crate) struct Format {
    /// The weights file's name without `.safetensors`.
    pub(crate) stem: &'static str,
    /// The model's name for a tensor of the file, or none for a buffer that the model computes itself.
    pub(crate) rename: fn(&str) -> Option<String>,
}

impl Format {
    pub(crate) const DIFFUSERS: Self =
        Self { stem: "diffusion_pytorch_model", rename: |name| Some(name.to_owned()) };

    /// Fills a lazy `module` from the folder. Nothing is read until every name, shape and type fits.
    pub(crate) fn load<M: Module>(&self, module: M, folder: &Path) -> Result<M, FileError> {
        self.fill(module, TensorFile::open(&self.find(folder))?)
    }

    /// Like [`load`](Self::load), from a file that is open.
    pub(crate) fn fill<M: Module>(&self, module: M, file: TensorFile) -> Result<M, FileError> {
        let file = file.renamed(self.rename)?;
        let layout = params::layout(&module);
        file.check(layout.iter().map(|param| (param.name.as_str(), param.shape.as_slice())))?;
        let device = module.devices().into_iter().next().unwrap_or_default();
        let read = |name: String| file.floats(&name, &device).map(|value| (name, value));
        let mut values =
            layout.into_iter().map(|param| read(param.name)).collect::<Result<HashMap<_, _>, FileError>>()?;
        Ok(params::load(module, |name| values.remove(name)))
    }

    /// Each file is replaced atomically, the weights first.
    pub(crate) fn save<M: Module>(
        &self,
        module: &M,
        config: &JsonFile,
        folder: &Path,
        precision: Precision,
    ) -> Result<(), FileError> {
        let path = self.file(folder, "");
        refuse_adapters(module, &path)?;
        let dtype = precision.dtype();
        let torch_name = match dtype {
            DType::F16 => "float16",
            DType::BF16 => "bfloat16",
            _ => "float32",
        };
        std::fs::create_dir_all(folder).map_err(|source| FileError::write(folder, source))?;
        let store =
            SafetensorsStore::from_file(&path).overwrite(true).clear_metadata().metadata("format", "pt");
        module
            .save_into(&mut store.with_to_adapter(FloatCastAdapter::to(dtype)))
            .map_err(|error| FileError::write(&path, std::io::Error::other(error.to_string())))?;

        let mut keys = config.keys().clone();
        for key in ["torch_dtype", "dtype"] {
            keys.entry(key).and_modify(|name| *name = torch_name.into());
        }
        write_json(&folder.join(CONFIG), keys.into())
    }

    fn find(&self, folder: &Path) -> PathBuf {
        let (plain, half) = (self.file(folder, ""), self.file(folder, ".fp16"));
        if !plain.exists() && half.exists() { half } else { plain }
    }

    fn file(&self, folder: &Path, variant: &str) -> PathBuf {
        folder.join(format!("{}{variant}.safetensors", self.stem))
    }
}

/// The published names have no place for an adapter, and leaving it out would lose the training.
pub(crate) fn refuse_adapters<M: Module>(module: &M, path: &Path) -> Result<(), FileError> {
    match params::layout(module).into_iter().find_map(|param| param.reparameterizes) {
        Some(weight) => {
            Err(FileError::value(path, &weight, "a plain weight", "an adapter; merge or remove it first"))
        }
        None => Ok(()),
    }
}

pub(crate) fn write_json(path: &Path, value: Value) -> Result<(), FileError> {
    if let Some(folder) = path.parent() {
        std::fs::create_dir_all(folder).map_err(|source| FileError::write(folder, source))?;
    }
    write_atomically(path, format!("{value:#}\n").as_bytes())
}

//! A component's folder: a config, and weights under their published names.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use burn::module::Module;
use burn::tensor::DType;
use gradzoo_ops::files::{FileError, JsonFile, TensorFile, TensorWriter, write_json};
use gradzoo_ops::{Precision, params};

pub(crate) const CONFIG: &str = "config.json";

/// How one kind of component is stored.
pub(crate) struct Format {
    /// The weights file's name without its ending, as safetensors and as a PyTorch file.
    pub(crate) stems: [&'static str; 2],
    /// The model's name for a tensor of the file, or none for a buffer that the model computes itself.
    pub(crate) rename: fn(&str) -> Option<String>,
}

impl Format {
    pub(crate) const DIFFUSERS: Self =
        Self { stems: ["diffusion_pytorch_model"; 2], rename: |name| Some(name.to_owned()) };

    /// Fills a lazy `module` from the folder. Nothing is read until every name, shape and type fits.
    pub(crate) fn load<M: Module>(&self, module: M, folder: &Path) -> Result<M, FileError> {
        self.fill(module, self.open(folder, None)?)
    }

    /// Opens the weights of this `variant`, failing those the plain ones, and failing those a half-precision variant.
    pub(crate) fn open(&self, folder: &Path, variant: Option<&str>) -> Result<TensorFile, FileError> {
        let variants = [variant, None, Some("fp16"), Some("bf16")];
        let candidates = Vec::from_iter(variants.into_iter().flat_map(|variant| self.files(folder, variant)));
        TensorFile::open_any(
            candidates.iter().find(|path| path.symlink_metadata().is_ok()).unwrap_or(&candidates[0]),
        )
    }

    /// Like [`load`](Self::load), from a file that is open.
    pub(crate) fn fill<M: Module>(&self, module: M, file: TensorFile) -> Result<M, FileError> {
        self.fill_part(module, file, |_| true)
    }

    /// The same for a file that has only the parameters that `is_in_file` accepts. The others stay as they are.
    pub(crate) fn fill_part<M: Module>(
        &self,
        module: M,
        file: TensorFile,
        is_in_file: impl Fn(&str) -> bool,
    ) -> Result<M, FileError> {
        let file = file.renamed(self.rename)?;
        let mut layout = params::layout(&module);
        layout.retain(|param| is_in_file(&param.name));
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
        let path = self.files(folder, None).swap_remove(0);
        refuse_adapters(module, &path)?;
        let dtype = precision.dtype();
        let torch_name = match dtype {
            DType::F16 => "float16",
            DType::BF16 => "bfloat16",
            _ => "float32",
        };
        std::fs::create_dir_all(folder).map_err(|source| FileError::write(folder, source))?;
        let mut writer = TensorWriter::default();
        writer.note("format", "pt");
        for (name, value) in params::values(module) {
            writer.add(&name, dtype, &value.shape(), move || value.to_data().convert_dtype(dtype));
        }
        writer.write(&path)?;

        let mut keys = config.keys().clone();
        for key in ["torch_dtype", "dtype"] {
            keys.entry(key).and_modify(|name| *name = torch_name.into());
        }
        write_json(&folder.join(CONFIG), &keys.into())
    }

    /// The names that the weights may have, the preferred first.
    fn files(&self, folder: &Path, variant: Option<&str>) -> Vec<PathBuf> {
        let variant = variant.map(|name| format!(".{name}")).unwrap_or_default();
        let names = self.stems.iter().zip(["safetensors", "bin"]).flat_map(|(stem, ending)| {
            [
                format!("{stem}{variant}.{ending}"),
                format!("{stem}.{ending}.index{variant}.json"),
                format!("{stem}{variant}.{ending}.index.json"),
                format!("{stem}.{ending}{variant}.index.json"),
            ]
        });
        names.map(|name| folder.join(name)).collect()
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

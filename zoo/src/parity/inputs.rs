//! A case's `inputs.safetensors`.

use burn::tensor::{Device, Tensor};
use gradzoo_models::Tokens;
use gradzoo_ops::AnyTensor;
use gradzoo_ops::files::{FileError, TensorFile};

use crate::ZooError;
use crate::case::Case;

pub(super) struct Inputs {
    file: TensorFile,
    pub(super) device: Device,
}

impl Inputs {
    pub(super) fn open(case: &Case, device: &Device) -> Result<Self, FileError> {
        Ok(Self {
            file: TensorFile::open(&case.root.join("inputs.safetensors"))?,
            device: device.clone().without_autodiff().autodiff(),
        })
    }

    pub(super) fn has(&self, name: &str) -> bool {
        self.file.shape(name).is_some()
    }

    pub(super) fn floats<const D: usize>(&self, name: &str) -> Result<Tensor<D>, FileError> {
        self.dims::<D>(name)?;
        Ok(self.file.floats(name, &self.device)?.into_ranked())
    }

    /// The tensor that the loss compares an output of this shape with.
    pub(super) fn target(&self, shape: &[usize]) -> Result<AnyTensor, FileError> {
        let target = self.file.floats("target", &self.device)?;
        if target.shape() == shape {
            Ok(target)
        } else {
            Err(FileError::value(
                self.file.path(),
                "target",
                format!("the output's shape, {shape:?}"),
                format!("{:?}", target.shape()),
            ))
        }
    }

    pub(super) fn timesteps(&self, name: &str) -> Result<Vec<f32>, FileError> {
        Ok(self.file.indices(name)?.into_iter().map(|timestep| timestep as f32).collect())
    }

    pub(super) fn time_ids(&self) -> Result<Vec<Vec<f32>>, FileError> {
        let [_, count] = self.dims("time_ids")?;
        let values: Vec<f32> = self.file.floats("time_ids", &self.device)?.to_data().iter().collect();
        Ok(values.chunks(count.max(1)).map(<[f32]>::to_vec).collect())
    }

    pub(super) fn tokens(&self, name: &str) -> Result<Tokens, ZooError> {
        let [_, length] = self.dims(name)?;
        Ok(Tokens::new(self.file.indices(name)?.chunks(length.max(1)))?)
    }

    fn dims<const D: usize>(&self, name: &str) -> Result<[usize; D], FileError> {
        let refuse =
            |found: String| FileError::value(self.file.path(), name, format!("a tensor of rank {D}"), found);
        let shape = self.file.shape(name).ok_or_else(|| refuse("no such tensor".to_owned()))?;
        shape.try_into().map_err(|shape| refuse(format!("the shape {shape:?}")))
    }
}

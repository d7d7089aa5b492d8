//! Between frames and the latents that a denoiser takes, one frame at a time.

use std::path::Path;

use burn::tensor::{Device, Tensor, TensorData};
use gradzoo_models::Vae;
use gradzoo_ops::files::{FileError, LoneArray, TensorFile, ends_in};
use gradzoo_ops::{AnyTensor, Rng, stats};

use crate::PipelineError;
use crate::error::refuse;

/// A VAE with its scaling factor. It builds no graph.
#[derive(Clone, Debug)]
pub(crate) struct Codec {
    pub(crate) vae: Vae,
    pub(crate) device: Device,
}

/// The distribution of a clip's latents `[1, C, F, H, W]`.
#[derive(Clone)]
pub(crate) struct Posterior {
    mean: Tensor<5>,
    deviation: Tensor<5>,
    scale: f64,
}

impl Codec {
    pub(crate) fn new(vae: &Vae, device: &Device) -> Self {
        Self { vae: vae.clone(), device: device.clone().without_autodiff() }
    }

    /// Takes at least one frame, each `[1, 3, h, w]` from -1 to 1.
    pub(crate) fn encode(
        &self,
        frames: impl IntoIterator<Item = Tensor<4>>,
    ) -> Result<Posterior, PipelineError> {
        let encoded: Vec<_> =
            frames.into_iter().map(|frame| self.vae.encode(frame)).collect::<Result<_, _>>()?;
        let (means, log_variances): (Vec<_>, Vec<_>) = encoded.into_iter().unzip();
        let deviation = (Tensor::stack::<5>(log_variances, 2) * 0.5).exp();
        Ok(Posterior { mean: Tensor::stack(means, 2), deviation, scale: self.vae.config().scaling_factor() })
    }

    /// `[1, C, F, H, W]` to `[F, 3, h, w]`, which is not clamped.
    pub(crate) fn decode(&self, latents: Tensor<5>) -> Result<Tensor<4>, PipelineError> {
        let latents = latents.without_autodiff() / self.vae.config().scaling_factor();
        let frames = (0..latents.dims()[2])
            .map(|frame| self.vae.decode(latents.clone().narrow(2, frame, 1).squeeze_dim(2)));
        let pixels = Tensor::cat(frames.collect::<Result<_, _>>()?, 0);
        if !stats::norm(&pixels.clone().into()).is_finite() {
            let expected = "weights that give finite pixels";
            return refuse("pretrained_model_name_or_path", expected, "a NaN or an infinity");
        }
        Ok(pixels)
    }
}

impl Posterior {
    pub(crate) fn mean(self) -> Tensor<5> {
        self.mean * self.scale
    }

    pub(crate) fn sample(self, rng: &mut Rng) -> Tensor<5> {
        let noise = rng.normal(&self.mean.dims(), 1.0, &self.mean.device()).into_ranked::<5>();
        (self.mean + self.deviation * noise) * self.scale
    }
}

/// The tensor `latents` of a file, or the only one of a `.pt`, as `[1, C, F, H, W]`. An image's may lack the `F`.
pub(crate) fn read_noise(path: &Path, channels: usize, device: &Device) -> Result<Tensor<5>, FileError> {
    let lone = ends_in(path, &["pt"]).then(|| LoneArray::open(path).ok().flatten()).flatten();
    let noise = match lone.filter(|array| !array.shape().is_empty() && !array.shape().contains(&0)) {
        Some(array) => {
            let values = array.floats(0..array.shape().iter().product())?;
            AnyTensor::from_data(TensorData::new(values, array.shape().to_vec()), device)
        }
        None => TensorFile::open_any(path)?.floats("latents", device)?,
    };
    match noise.shape()[..] {
        [1, own, _, _] if own == channels => Ok(noise.into_ranked::<4>().unsqueeze_dim(2)),
        [1, own, _, _, _] if own == channels => Ok(noise.into_ranked()),
        ref other => {
            let expected = format!("the shape [1, {channels}, height, width]");
            Err(FileError::value(path, "latents", expected, format!("{other:?}")))
        }
    }
}

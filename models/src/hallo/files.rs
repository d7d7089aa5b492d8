//! Hallo's weights: a folder for each component, or one flat `net.pth`.

use std::path::Path;

use burn::tensor::Device;
use gradzoo_ops::Rng;
use gradzoo_ops::files::{FileError, TensorFile};

use super::config::{COMPONENTS, checkpoint_in};
use super::{Hallo, HalloConfig};
use crate::weights::{Format, refuse_adapters};
use crate::{ModelFolder, Precision};

/// The files hold the motion modules' position encoding, which is a fixed sinusoid.
const FORMAT: Format = Format {
    rename: |name| (!name.ends_with(".pos_encoder.pe")).then(|| name.to_owned()),
    ..Format::DIFFUSERS
};

impl Hallo {
    /// Loads a folder that has a subfolder for each component, or a `net.pth`. Every tensor must fit.
    ///
    /// With both, the subfolders give the configs and `net.pth` the weights.
    pub fn load(folder: &ModelFolder, device: &Device) -> Result<Self, FileError> {
        let config = HalloConfig::from_folder(folder)?;
        if let Some(path) = checkpoint_in(folder) {
            return Self::load_checkpoint(&config, &path, device);
        }
        let lazy = config.init(&Rng::new(0), device);
        let [reference, denoiser, locator, image, audio] = COMPONENTS.map(|name| folder.required(name));
        Ok(Self {
            reference_unet: FORMAT.load(lazy.reference_unet, &reference?)?,
            denoising_unet: FORMAT.load(lazy.denoising_unet, &denoiser?)?,
            face_locator: FORMAT.load(lazy.face_locator, &locator?)?,
            imageproj: FORMAT.load(lazy.imageproj, &image?)?,
            audioproj: FORMAT.load(lazy.audioproj, &audio?)?,
            config,
        })
    }

    /// Loads a flat dictionary from `torch.save`, such as the published `net.pth`. Every tensor must fit.
    pub fn load_checkpoint(config: &HalloConfig, path: &Path, device: &Device) -> Result<Self, FileError> {
        FORMAT.fill(config.init(&Rng::new(0), device), TensorFile::open_pytorch(path)?)
    }

    /// Writes a subfolder for each component and for the `scheduler`. Merge any adapters first.
    pub fn save(&self, folder: &Path, precision: Precision) -> Result<(), FileError> {
        refuse_adapters(self, folder)?;
        if folder.join("net.pth").exists() {
            let found = "one, which would be loaded in the place of what is saved";
            return Err(FileError::malformed(folder, "a folder without a `net.pth`", found));
        }
        let [reference, denoiser, locator, image, audio] = COMPONENTS.map(|name| folder.join(name));
        self.reference_unet.save(&reference, precision)?;
        FORMAT.save(&self.denoising_unet, &self.config.denoiser.json, &denoiser, precision)?;
        FORMAT.save(&self.face_locator, &self.config.locator.json, &locator, precision)?;
        FORMAT.save(&self.imageproj, &self.config.image.json, &image, precision)?;
        FORMAT.save(&self.audioproj, &self.config.audio.json, &audio, precision)?;
        self.config.schedule.save(folder)
    }
}

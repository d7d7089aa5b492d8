//! Hallo's weights: a folder for each component, one flat `net.pth`, or what stage 1 has left.

use std::path::Path;

use burn::tensor::{DType, Device};
use gradzoo_ops::files::{FileError, TensorFile, write_json, write_state_dict};
use gradzoo_ops::{AnyTensor, Rng, params};

use super::config::{COMPONENTS, checkpoint_in};
use super::{Hallo, HalloConfig};
use crate::layers::position_encoding;
use crate::weights::{CONFIG, Format, refuse_adapters};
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
        FORMAT.fill(config.init(&Rng::new(0), device), TensorFile::open_any(path)?)
    }

    /// Where stage 2 starts: the four `.pth` files in stage 1's `folder`, and AnimateDiff's `motion_module`.
    ///
    /// Every tensor must fit. The audio modules and `audioproj` are drawn from `rng`.
    pub fn from_stage_1(
        config: &HalloConfig,
        folder: &Path,
        motion_module: &Path,
        rng: &Rng,
        device: &Device,
    ) -> Result<Self, FileError> {
        let open = |component: &str| TensorFile::open_pytorch(&folder.join(format!("{component}.pth")));
        let [reference, denoiser, locator, image, _] = COMPONENTS;
        let [reference, denoiser, locator, image] =
            [open(reference)?, open(denoiser)?, open(locator)?, open(image)?];
        // AnimateDiff's trainer saves its modules in a `state_dict`, as DDP names them.
        let motion = TensorFile::open_any(motion_module)?.renamed(|name| {
            Some(name.trim_start_matches("state_dict.").trim_start_matches("module.").to_owned())
        })?;

        let (fresh, is_motion) = (config.init(rng, device), |name: &str| name.contains(".motion_modules."));
        let is_of_stage_1 = |name: &str| !is_motion(name) && !name.contains(".audio_modules.");
        let moving = FORMAT.fill_part(fresh.denoising_unet, motion, is_motion)?;
        Ok(Self {
            denoising_unet: FORMAT.fill_part(moving, denoiser, is_of_stage_1)?,
            reference_unet: FORMAT.fill(fresh.reference_unet, reference)?,
            face_locator: FORMAT.fill(fresh.face_locator, locator)?,
            imageproj: FORMAT.fill(fresh.imageproj, image)?,
            ..fresh
        })
    }

    /// Writes a `net.pth` in f32 that the original loads, and beside it the configs. Merge any adapters first.
    pub fn save_checkpoint(&self, folder: &Path) -> Result<(), FileError> {
        let path = folder.join("net.pth");
        refuse_adapters(self, &path)?;
        let mut tensors = params::values(self);
        tensors.extend(self.position_encodings());
        for (component, json) in COMPONENTS.into_iter().zip(self.config.files()) {
            write_json(&folder.join(component).join(CONFIG), &json.keys().clone().into())?;
        }
        self.config.schedule.save(folder)?;
        let shapes = Vec::from_iter(tensors.iter().map(|(name, value)| (name.clone(), value.shape())));
        write_state_dict(&path, &shapes, |index| tensors[index].1.to_data().iter().collect())
    }

    /// The buffers without which the original refuses a file.
    fn position_encodings(&self) -> Vec<(String, AnyTensor)> {
        let mut buffers = Vec::new();
        for param in params::layout(self).into_iter().filter(|param| param.name.contains(".motion_modules."))
        {
            if let Some(attention) = param.name.strip_suffix(".to_q.weight") {
                let waves =
                    position_encoding(self.config.max_frames(), param.shape[0], &Device::flex(), DType::F32);
                buffers.push((format!("{attention}.pos_encoder.pe"), waves.into()));
            }
        }
        buffers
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

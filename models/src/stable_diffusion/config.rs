//! The configs of a Stable Diffusion model, and that they fit together.

use gradzoo_ops::files::FileError;

use crate::single_file::SingleFile;
use crate::weights::CONFIG;
use crate::{ClipTextConfig, ModelFolder, NoiseSchedule, UnetConfig};

/// The architecture of Stable Diffusion 1.5 or 2.1, of SDXL, or of Tune-A-Video.
#[derive(Clone, Debug)]
pub struct StableDiffusionConfig {
    /// In the order of their [components](ClipTextConfig::component).
    pub(super) encoders: Vec<ClipTextConfig>,
    pub(super) unet: UnetConfig,
    pub(super) schedule: NoiseSchedule,
}

impl StableDiffusionConfig {
    /// Reads the configs of a folder. It may lack its text encoders. Without a scheduler it predicts the noise.
    pub fn from_folder(folder: &ModelFolder) -> Result<Self, FileError> {
        if let Some(file) = folder.bare_file("unet") {
            return Self::from_single_file(file);
        }
        let unet = UnetConfig::from_file(&folder.required("unet")?.join(CONFIG))?;
        let has = |name| folder.component(name).is_some();
        let is_sdxl = unet.pooled_width().is_some();
        if has("text_encoder_2") && !is_sdxl {
            return Err(unet
                .json
                .refuse("addition_embed_type", "\"text_time\", as there is a `text_encoder_2`"));
        }
        let read = |name| ClipTextConfig::from_file(&folder.required(name)?.join(CONFIG));
        let mut encoders = Vec::new();
        if has("text_encoder") {
            encoders.push(read("text_encoder")?);
            encoders[0].expect_projection(false)?;
        }
        if is_sdxl && (has("text_encoder") || has("text_encoder_2")) {
            let second = read("text_encoder_2")?;
            second.expect_projection(true)?;
            if second.width() < unet.context_width() {
                folder.required("text_encoder")?;
            }
            encoders.push(second);
        }
        let mut schedule = NoiseSchedule::from_folder(folder)?.unwrap_or_else(NoiseSchedule::epsilon);
        if let Some(file) = &folder.single_file {
            schedule = as_marked(schedule, file)?;
        }
        Self { encoders, unet, schedule }.fitted()
    }

    /// The published architecture that the file's tensors are of.
    pub(crate) fn from_single_file(file: &SingleFile) -> Result<Self, FileError> {
        let config = match file.signature().as_deref() {
            Some([1280, 768]) => Self::sd15(),
            Some([1280, 1024]) => Self::sd21(),
            Some([1280, 2048]) => Self::sdxl(),
            Some([1536, 1280]) => Self::sdxl_refiner(),
            _ => {
                let expected = "the shape of SD 1, SD 2 or SDXL, or a folder with this model's configs";
                return Err(file.refuse_signature(expected));
            }
        };
        Ok(Self { schedule: as_marked(config.schedule, file)?, ..config })
    }

    /// Refuses encoders that do not give what the UNet takes. The pooled vector's width settles the number of time ids.
    fn fitted(mut self) -> Result<Self, FileError> {
        for encoder in &self.encoders {
            let Some(pooling) = encoder.pooling else { continue };
            self.unet = self.unet.with_pooled_width(pooling.width).ok_or_else(|| {
                let width = self.unet.pooled_width().unwrap_or_default();
                encoder.json.refuse(
                    "projection_dim",
                    format!("{width}, which is what the UNet takes beside its time ids"),
                )
            })?;
        }
        let width: usize = self.encoders.iter().map(ClipTextConfig::width).sum();
        if !self.encoders.is_empty() && width != self.unet.context_width() {
            let expected = format!("the text encoders' `hidden_size` in all, {width}");
            return Err(self.unet.json.refuse("cross_attention_dim", expected));
        }
        Ok(self)
    }

    /// The same with this many time ids, where that is a matter of choice: a UNet's config gives only the width of
    /// the ids and the pooled vector together, so without a text encoder it can be read both ways.
    pub fn preferring_time_ids(mut self, count: usize) -> Self {
        if let Some(unet) = self.unet.with_time_ids(count).filter(|_| self.encoders.is_empty()) {
            self.unet = unet;
        }
        self
    }

    /// Stable Diffusion 1.5.
    pub fn sd15() -> Self {
        Self::predicting_noise(vec![ClipTextConfig::vit_l()], UnetConfig::sd15())
    }

    /// Stable Diffusion 2.1, the model for 768 pixels.
    pub fn sd21() -> Self {
        Self {
            encoders: vec![ClipTextConfig::vit_h()],
            unet: UnetConfig::sd21(),
            schedule: NoiseSchedule::velocity(),
        }
    }

    /// The base model of SDXL.
    pub fn sdxl() -> Self {
        Self::predicting_noise(vec![ClipTextConfig::vit_l(), ClipTextConfig::vit_big_g()], UnetConfig::sdxl())
    }

    /// Tune-A-Video: Stable Diffusion 1.x, inflated.
    pub fn tune_a_video() -> Self {
        Self::sd15().inflated().expect("the presets are valid")
    }

    /// The structure of Stable Diffusion 1.5 with 16 channels at most.
    pub fn sd15_tiny() -> Self {
        Self::predicting_noise(vec![ClipTextConfig::tiny(12, 3, 2, "quick_gelu")], UnetConfig::sd15_tiny())
    }

    /// The structure of Stable Diffusion 2.1 with 16 channels at most.
    pub fn sd21_tiny() -> Self {
        let encoders = vec![ClipTextConfig::tiny(10, 2, 2, "gelu")];
        Self { encoders, unet: UnetConfig::sd21_tiny(), schedule: NoiseSchedule::velocity() }
    }

    /// The structure of SDXL with 16 channels at most.
    pub fn sdxl_tiny() -> Self {
        let second = ClipTextConfig::tiny(12, 3, 3, "gelu").with_projection(10);
        Self::predicting_noise(
            vec![ClipTextConfig::tiny(8, 2, 2, "quick_gelu"), second],
            UnetConfig::sdxl_tiny(),
        )
    }

    /// The structure of Tune-A-Video with 16 channels at most.
    pub fn tune_a_video_tiny() -> Self {
        Self::sd15_tiny().inflated().expect("the presets are valid")
    }

    pub(super) fn predicting_noise(encoders: Vec<ClipTextConfig>, unet: UnetConfig) -> Self {
        Self { encoders, unet, schedule: NoiseSchedule::epsilon() }
    }

    /// The same with Tune-A-Video's UNet.
    pub fn inflated(self) -> Result<Self, FileError> {
        Ok(Self { unet: self.unet.inflated()?, ..self })
    }

    /// Roughly how many values a sample of these `frames` keeps for the backward pass, at a latent of this `side`.
    pub fn activations(&self, side: usize, frames: usize) -> f64 {
        frames as f64 * self.unet.activations(side)
            + self.encoders.iter().map(ClipTextConfig::activations).sum::<f64>()
    }

    /// The same for prompts that are already encoded.
    pub fn without_text_encoders(self) -> Self {
        Self { encoders: Vec::new(), ..self }
    }

    /// The same with another schedule.
    pub fn with_schedule(self, schedule: NoiseSchedule) -> Self {
        Self { schedule, ..self }
    }

    /// How it is noised, and what it predicts.
    pub fn schedule(&self) -> &NoiseSchedule {
        &self.schedule
    }

    /// The UNet's architecture.
    pub fn unet(&self) -> &UnetConfig {
        &self.unet
    }

    /// The architectures of the text encoders: none, one, or SDXL's two.
    pub fn text_encoders(&self) -> &[ClipTextConfig] {
        &self.encoders
    }
}

/// What a single file says of itself goes before the `schedule`.
fn as_marked(mut schedule: NoiseSchedule, file: &SingleFile) -> Result<NoiseSchedule, FileError> {
    if let Some(predicts_velocity) = file.marked_velocity()? {
        schedule = schedule.predicting_velocity(predicts_velocity);
    }
    if file.has_zero_snr() { schedule.without_last_signal() } else { Ok(schedule) }
}

//! Where Hallo's parts are: in the original's download folder, or in a result of ours.

use std::path::{Path, PathBuf};

use gradzoo_models::{HalloConfig, ModelFolder};
use gradzoo_ops::files::{FileError, ends_in};

use crate::error::{refuse, refuse_given};
use crate::source::{Tell, locate};
use crate::{ModelSource, PipelineError};

/// The folder of a download that has `net.pth`.
const NETWORKS: &str = "hallo";
/// Our name for each part, and then the download's.
pub(super) const VAE: [&str; 2] = ["vae", "sd-vae-ft-mse"];
pub(super) const WAV2VEC: [&str; 2] = ["wav2vec2", "wav2vec/wav2vec2-base-960h"];
const MOTION_MODULE: &str = "motion_module/mm_sd_v15_v2.ckpt";

pub(super) struct Files {
    /// With any configs, and with the VAE as a component.
    pub(super) folder: ModelFolder,
    pub(super) weights: Weights,
    pub(super) wav2vec: Option<PathBuf>,
}

pub(super) enum Weights {
    InTheFolder,
    File(PathBuf),
    Stage1 { folder: PathBuf, motion_module: PathBuf },
}

impl ModelSource {
    /// Whether the model is Hallo, which a [`HalloPipeline`](crate::HalloPipeline) loads.
    pub fn is_hallo(&self) -> bool {
        if self.model.is_file() {
            return ends_in(&self.model, &["pth"]);
        }
        let is_described =
            |folder: &Path| ModelFolder::open(folder).is_ok_and(|own| HalloConfig::describes(&own));
        let is_download = is_described(&self.model.join(NETWORKS)) || self.model.join(VAE[1]).is_dir();
        !self.model.join("unet").exists() && (is_download || is_described(&self.model))
    }
}

impl Files {
    pub(super) fn find(source: &ModelSource, tell: Tell<'_>) -> Result<Self, PipelineError> {
        refuse_other_options(source)?;
        let model =
            std::path::absolute(&source.model).map_err(|error| FileError::read(&source.model, error))?;
        model.metadata().map_err(|error| FileError::read(&source.model, error))?;
        let root = match model.parent() {
            Some(parent) if model.is_file() => parent.to_owned(),
            _ if model.join(NETWORKS).is_dir() => model.join(NETWORKS),
            _ => model.clone(),
        };
        let download = root.parent().filter(|_| root.ends_with(NETWORKS)).unwrap_or(&root);
        let part = |[ours, theirs]: [&str; 2]| {
            [root.join(ours), download.join(theirs)].into_iter().find(|path| path.exists())
        };

        let mut folder = ModelFolder::open(&root)?;
        match part(VAE) {
            Some(vae) => folder = folder.with_component("vae", vae),
            None if source.vae.is_none() => {
                let found = format!("none, and {} has no `{}`", download.display(), VAE[1]);
                return refuse("vae", "the VAE's folder, or a name such as stabilityai/sd-vae-ft-mse", found);
            }
            None => {}
        }
        let wav2vec = match &source.wav2vec {
            Some(path) => Some(locate(path, None, !source.random_weights, tell)?),
            None => part(WAV2VEC),
        };
        let weights = match (&source.stage_1, &source.hallo_weights) {
            (Some(folder), _) => {
                let motion_module =
                    source.motion_module.clone().unwrap_or_else(|| download.join(MOTION_MODULE));
                Weights::Stage1 { folder: folder.clone(), motion_module }
            }
            (None, Some(folder)) if folder.is_dir() => Weights::File(folder.join("net.pth")),
            (None, Some(file)) => Weights::File(file.clone()),
            (None, None) if model.is_file() => Weights::File(model.clone()),
            (None, None) if HalloConfig::describes(&folder) => Weights::InTheFolder,
            (None, None) => Weights::File(download.join(NETWORKS).join("net.pth")),
        };
        Ok(Self { folder: source.with_own_vae(folder, tell)?, weights, wav2vec })
    }
}

fn refuse_other_options(source: &ModelSource) -> Result<(), PipelineError> {
    let given = [
        ("revision", source.revision.is_some()),
        ("variant", source.variant.is_some()),
        ("config", source.config.is_some()),
        ("tokenizer_name", source.tokenizer.is_some()),
        ("prediction_type", source.predicts_velocity.is_some()),
    ];
    refuse_given(given, "a model that takes a prompt", "Hallo")?;
    if source.stage_1.is_some() && source.hallo_weights.is_some() {
        return refuse("stage1_ckpt_dir", "either this or --audio_ckpt_dir", "both");
    }
    if source.stage_1.is_none() && source.motion_module.is_some() {
        return refuse(
            "mm_path",
            "--stage1_ckpt_dir beside it, since a `net.pth` has its own motion modules",
            "none",
        );
    }
    Ok(())
}

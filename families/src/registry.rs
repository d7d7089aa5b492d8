//! The one list of the families.

use gradzoo_conformance::Adapters;
use gradzoo_models::ModelFolder;
use gradzoo_ops::files::FileError;

use crate::diffusion::Diffusion;
use crate::family::{Family, Fit};
use crate::hallo::HalloFamily;

/// A [`Family`] of any type. There is a variant for each type of model, which is all that its users tell apart.
#[derive(Clone, Copy, Debug)]
pub enum AnyFamily {
    /// One whose model is a `StableDiffusion`.
    Diffusion(&'static Diffusion),
    /// Hallo.
    Hallo(&'static HalloFamily),
}

impl AnyFamily {
    /// In the order of the matrix.
    pub const ALL: &[Self] = &[
        Self::Diffusion(&crate::sd15::SD15),
        Self::Diffusion(&crate::sd21::SD21),
        Self::Diffusion(&crate::sdxl::SDXL),
        Self::Diffusion(&crate::sdxl_refiner::SDXL_REFINER),
        Self::Diffusion(&crate::tune_a_video::TUNE_A_VIDEO),
        Self::Hallo(&HalloFamily),
    ];

    /// The family of this name.
    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.iter().copied().find(|family| family.name() == name)
    }

    /// All names, for a message.
    pub fn names() -> String {
        Vec::from_iter(Self::ALL.iter().map(|family| family.name())).join(", ")
    }

    /// The family that the folder's configs describe, and then any that can be made of it. There is at least one.
    pub fn of_folder(folder: &ModelFolder) -> Result<Vec<Self>, FileError> {
        let (mut own, mut convertible, mut refusal) = (None, Vec::new(), None);
        for &family in Self::ALL {
            match family.fit(folder) {
                Ok(Fit::Own) => own = own.or(Some(family)),
                Ok(Fit::Convertible) => convertible.push(family),
                Ok(Fit::Foreign) => {}
                Err(error) => refusal = refusal.or(Some(error)),
            }
        }
        let Some(own) = own else {
            let unknown =
                || FileError::malformed(folder.root(), format!("a model of {}", Self::names()), "another");
            return Err(refusal.unwrap_or_else(unknown));
        };
        Ok([vec![own], convertible].concat())
    }

    /// Its [name](Family::name).
    pub fn name(self) -> &'static str {
        match self {
            Self::Diffusion(family) => family.name(),
            Self::Hallo(family) => family.name(),
        }
    }

    /// Its [values](Family::settings) on the matrix's `lora` axis.
    pub fn settings(self) -> &'static [Adapters] {
        match self {
            Self::Diffusion(family) => family.settings(),
            Self::Hallo(family) => family.settings(),
        }
    }

    fn fit(self, folder: &ModelFolder) -> Result<Fit, FileError> {
        match self {
            Self::Diffusion(family) => family.fit(folder),
            Self::Hallo(family) => family.fit(folder),
        }
    }
}

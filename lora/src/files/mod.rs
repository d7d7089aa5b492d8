//! Adapter files, in the dialects of PEFT, diffusers and kohya.

mod keys;
mod read;
mod settings;
mod write;

use std::fmt;
use std::str::FromStr;

pub(crate) use read::Stored;
pub use write::{check_dialect, save};

const COMPONENTS: [&str; 3] = ["unet", "text_encoder", "text_encoder_2"];
const PEFT_CONFIG: &str = "adapter_config.json";
const PEFT_PREFIX: &str = "base_model.model.";
/// Where diffusers keeps the settings, in the header.
const DIFFUSERS_CONFIG: &str = "lora_adapter_metadata";
const VERSION: &str = "gradzoo_version";

/// How adapters are saved. It parses from and displays as `diffusers`, `kohya` or `peft`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Dialect {
    /// One file, for `load_lora_weights`. The scale is folded into the up matrices, so no reader can miss it.
    Diffusers,
    /// One file with an alpha for each layer, as ComfyUI and the web UIs take it.
    Kohya,
    /// A folder, which for Stable Diffusion has a subfolder for each component.
    Peft,
}

impl Dialect {
    /// The usual name of its file or folder.
    pub fn file_name(self) -> &'static str {
        match self {
            Self::Diffusers => "pytorch_lora_weights.safetensors",
            Self::Kohya => "lora_kohya.safetensors",
            Self::Peft => "peft",
        }
    }
}

impl fmt::Display for Dialect {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

impl FromStr for Dialect {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let found = [Self::Diffusers, Self::Kohya, Self::Peft]
            .into_iter()
            .find(|dialect| dialect.to_string() == text);
        found.ok_or("expected diffusers, kohya or peft")
    }
}

/// A layer's component, if it is in one of Stable Diffusion's, and its path within that.
fn split_component(path: &str) -> (Option<&str>, &str) {
    match path.split_once('.') {
        Some((component, rest)) if COMPONENTS.contains(&component) => (Some(component), rest),
        _ => (None, path),
    }
}

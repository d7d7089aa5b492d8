//! Checkpoints that have all components in one file, under the names of the original code.

use std::collections::HashMap;
use std::path::Path;

use burn::module::Module;
use gradzoo_common::OriginalNames;
use gradzoo_common::single_file::{ENCODERS, UNET, VAE, from_open_clip, original_in_vae};
use gradzoo_ops::files::{FileError, TensorFile};
use gradzoo_ops::{Precision, params};

use crate::weights::Format;

const SIGNATURE: &str = "model.diffusion_model.middle_block.1.transformer_blocks.0.attn2.to_k.weight";
/// Averaged weights, and tables that follow from the schedule.
const BESIDE: [&str; 3] = ["model_ema.", "denoiser.", "model_sampling."];

/// A VAE may come with its loss and its averaged weights beside these.
const IN_AUTOENCODER: [&str; 4] = ["encoder.", "decoder.", "quant_conv.", "post_quant_conv."];

#[derive(Clone, Debug)]
pub(crate) struct SingleFile(TensorFile);

impl SingleFile {
    pub(crate) fn open(path: &Path) -> Result<Self, FileError> {
        let file = TensorFile::open_any(path)?;
        // A trainer's checkpoint has its optimizer and more beside the weights.
        let nesting =
            if file.names().any(|name| name.starts_with("state_dict.")) { "state_dict." } else { "" };
        let file = file.renamed(|name| name.strip_prefix(nesting).map(Into::into))?;
        if !file.names().any(|name| name.starts_with(UNET)) {
            return Err(FileError::malformed(
                path,
                "a model folder, or a checkpoint of Stable Diffusion",
                format!("a file with no `{UNET}` tensors"),
            ));
        }
        if let Some(mark) = file.names().find(|name| name.starts_with("edm_")) {
            let found = "the mark of an EDM model, such as Playground 2.5 or CosXL, which is not supported";
            return Err(FileError::value(path, mark, "a model of DDPM's kind", found));
        }
        let single = Self(file);
        single.marked_velocity()?;
        Ok(single)
    }

    /// A VAE alone, in the original naming or in diffusers', or the VAE of a whole checkpoint.
    pub(crate) fn open_vae(path: &Path) -> Result<Self, FileError> {
        let file = TensorFile::open_any(path)?.renamed(|name| {
            let name = name.strip_prefix("state_dict.").unwrap_or(name);
            let name = name.strip_prefix(VAE).unwrap_or(name);
            IN_AUTOENCODER.iter().any(|part| name.starts_with(part)).then(|| format!("{VAE}{name}"))
        })?;
        if file.names().next().is_none() {
            return Err(FileError::malformed(path, "a VAE", "a file with no `encoder` or `decoder`"));
        }
        Ok(Self(file))
    }

    /// The modules that are no part of the model, and that the original code would not read either.
    pub(crate) fn leftovers(&self) -> Vec<&str> {
        let known = [&[UNET, VAE][..], &BESIDE, &ENCODERS.map(|(prefix, ..)| prefix)].concat();
        let is_known = |name: &str| {
            name.ends_with(".logit_scale") || known.iter().any(|prefix| name.starts_with(prefix))
        };
        let mut modules = Vec::from_iter(
            self.0.names().filter(|name| !is_known(name)).filter_map(|name| Some(name.split_once('.')?.0)),
        );
        modules.dedup();
        modules
    }

    /// Whether the model predicts the velocity, if a mark or the metadata says.
    pub(crate) fn marked_velocity(&self) -> Result<Option<bool>, FileError> {
        const KEY: &str = "modelspec.prediction_type";
        let stated = match self.0.metadata(KEY) {
            None => None,
            Some("v" | "v_prediction") => Some(true),
            Some("epsilon" | "eps") => Some(false),
            Some(other) => return Err(FileError::value(self.0.path(), KEY, "`epsilon` or `v`", other)),
        };
        if self.has_mark("v_pred") {
            return Ok(Some(true));
        }
        let of_trainer = self.flag("ss_v_parameterization");
        let of_architecture = match self.0.metadata("modelspec.architecture") {
            Some("stable-diffusion-v2-768-v") => Some(true),
            Some("stable-diffusion-v2-512") => Some(false),
            _ => None,
        };
        Ok(stated.or(of_trainer).or(of_architecture))
    }

    /// Whether it was trained with no signal left at the last timestep.
    pub(crate) fn has_zero_snr(&self) -> bool {
        self.has_mark("ztsnr") || self.flag("ss_zero_terminal_snr") == Some(true)
    }

    /// What a trainer's `True` or `False` in the metadata says. Any other text says nothing.
    fn flag(&self, key: &str) -> Option<bool> {
        self.0.metadata(key)?.to_lowercase().parse().ok()
    }

    /// The shape of the mid block's cross-attention keys, `[channels, context]`, which tells the published UNets apart.
    pub(crate) fn signature(&self) -> Option<Vec<usize>> {
        self.0.shape(SIGNATURE)
    }

    /// The error for a [signature](Self::signature) that is not the `expected` one.
    pub(crate) fn refuse_signature(&self, expected: &str) -> FileError {
        let found = self.signature().map_or("no such tensor".to_owned(), |shape| format!("{shape:?}"));
        FileError::value(self.0.path(), SIGNATURE, expected, found)
    }

    /// Some trainers mark what a model predicts with an empty tensor, such as `v_pred`.
    fn has_mark(&self, name: &str) -> bool {
        self.0.shape(name).is_some()
    }

    /// Fills the lazy `module`, which is this `component`.
    pub(crate) fn fill<M: Module>(
        &self,
        component: &str,
        format: &Format,
        module: M,
        precision: Option<Precision>,
    ) -> Result<M, FileError> {
        let layout = params::layout(&module);
        let names = || layout.iter().map(|param| param.name.as_str());
        let mut file = match component {
            "unet" => {
                let original = OriginalNames::of_unet(names());
                self.translated(UNET, names().filter_map(|name| Some((original.of(name)?, name))).collect())?
            }
            "vae" => {
                let levels = names()
                    .filter(|name| {
                        name.starts_with("decoder.up_blocks.") && name.ends_with("resnets.0.conv1.bias")
                    })
                    .count();
                let file = self
                    .translated(VAE, names().map(|name| (original_in_vae(name, levels), name)).collect())?;
                file.renamed(|name| {
                    let name = name.strip_prefix(VAE).unwrap_or(name);
                    IN_AUTOENCODER.iter().any(|part| name.starts_with(part)).then(|| name.to_owned())
                })?
            }
            _ => self.encoder(component, &Vec::from_iter(names()))?,
        };
        file = file.read_as(precision);
        // The original has 1×1 convolutions for some linear layers.
        layout
            .iter()
            .filter(|param| param.shape.len() == 2)
            .for_each(|param| file.split(&param.name, std::slice::from_ref(&param.name), 2));
        let Some(turned) = file.shape("text_projection") else {
            return format.fill(module, file);
        };

        // OpenCLIP's projection is `[in, out]`.
        let (name, mut file) = (
            "text_projection.weight",
            file.renamed(|name| {
                Some(if name == "text_projection" { "text_projection.weight" } else { name }.to_owned())
            })?,
        );
        let own = layout
            .iter()
            .find(|param| param.name == name)
            .map(|param| param.shape.clone())
            .unwrap_or_default();
        if turned.iter().rev().ne(&own) {
            return Err(FileError::value(
                file.path(),
                "text_projection",
                format!("the transpose of {own:?}"),
                format!("{turned:?}"),
            ));
        }
        file.reshape(name, &own);
        Ok(params::map(format.fill(module, file)?, |found, value| {
            let transposed = || {
                value.without_autodiff().reshape(&turned).into_ranked::<2>().transpose().flatten::<1>(0, 1)
            };
            (found == name)
                .then(|| gradzoo_ops::AnyTensor::from(transposed()).reshape(&own).in_place_of(value))
        }))
    }

    /// The tensors under `prefix`, with our names where `ours` has them.
    fn translated(&self, prefix: &str, ours: HashMap<String, &str>) -> Result<TensorFile, FileError> {
        self.0
            .clone()
            .renamed(|name| Some(ours.get(name.strip_prefix(prefix)?).map_or(name, |own| *own).to_owned()))
    }

    fn encoder(&self, component: &str, names: &[&str]) -> Result<TensorFile, FileError> {
        let is_there = |prefix: &str| self.0.names().any(|name| name.starts_with(prefix));
        let Some((prefix, _, is_open_clip)) =
            ENCODERS.into_iter().find(|(prefix, own, _)| *own == component && is_there(prefix))
        else {
            return Err(FileError::malformed(self.0.path(), format!("the tensors of `{component}`"), "none"));
        };
        let projects = names.contains(&"text_projection.weight");
        // Stable Diffusion 2 keeps a last layer that it never runs.
        let layers = names.iter().filter(|name| name.ends_with("mlp.fc1.bias")).count();
        let spare = format!("transformer.resblocks.{layers}.");
        let mut file = self.0.clone().renamed(|name| {
            let name = name.strip_prefix(prefix)?;
            let is_idle = name == "logit_scale"
                || (!projects && (name.starts_with("text_projection") || name.starts_with(&spare)));
            (!is_idle).then(|| if is_open_clip { from_open_clip(name) } else { name.to_owned() })
        })?;
        for name in names.iter().filter(|name| name.contains(".q_proj.")) {
            let named = |letters: &str| name.replace(".q_proj.", &format!(".{letters}_proj."));
            file.split(&named("qkv"), &["q", "k", "v"].map(named), 2);
        }
        Ok(file)
    }
}

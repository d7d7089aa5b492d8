//! Checkpoints that have all components in one file, under the names of the original code.

use std::collections::HashMap;
use std::path::Path;

use burn::module::Module;
use gradzoo_common::OriginalNames;
use gradzoo_ops::files::{FileError, TensorFile};
use gradzoo_ops::params;

use crate::weights::Format;

const UNET: &str = "model.diffusion_model.";
const SIGNATURE: &str = "model.diffusion_model.middle_block.1.transformer_blocks.0.attn2.to_k.weight";
const VAE: &str = "first_stage_model.";
/// Each text encoder's prefix, its component, and whether it has OpenCLIP's layout.
const ENCODERS: [(&str, &str, bool); 5] = [
    ("cond_stage_model.transformer.", "text_encoder", false),
    ("cond_stage_model.model.", "text_encoder", true),
    ("conditioner.embedders.0.transformer.", "text_encoder", false),
    ("conditioner.embedders.1.model.", "text_encoder_2", true),
    ("conditioner.embedders.0.model.", "text_encoder_2", true),
];
/// Averaged weights, and tables that follow from the schedule.
const BESIDE: [&str; 3] = ["model_ema.", "denoiser.", "model_sampling."];

const OPEN_CLIP: [(&str, &str); 11] = [
    ("token_embedding.", "text_model.embeddings.token_embedding."),
    ("positional_embedding", "text_model.embeddings.position_embedding.weight"),
    ("ln_final.", "text_model.final_layer_norm."),
    ("transformer.text_model.", "text_model."),
    ("transformer.resblocks.", "text_model.encoder.layers."),
    (".ln_1.", ".layer_norm1."),
    (".ln_2.", ".layer_norm2."),
    (".c_fc.", ".fc1."),
    (".c_proj.", ".fc2."),
    (".attn.in_proj_", ".self_attn.qkv_proj."),
    (".attn.", ".self_attn."),
];
const IN_VAE: [(&str, &str); 15] = [
    (".down_blocks.", ".down."),
    (".mid_block.resnets.0.", ".mid.block_1."),
    (".mid_block.resnets.1.", ".mid.block_2."),
    (".mid_block.attentions.0.", ".mid.attn_1."),
    (".resnets.", ".block."),
    (".downsamplers.0.", ".downsample."),
    (".upsamplers.0.", ".upsample."),
    (".conv_norm_out.", ".norm_out."),
    (".conv_shortcut.", ".nin_shortcut."),
    (".group_norm.", ".norm."),
    (".to_q.", ".q."),
    (".to_k.", ".k."),
    (".to_v.", ".v."),
    (".to_out.0.", ".proj_out."),
    (".up_blocks.", ".up."),
];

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
        let known = || [UNET, VAE].into_iter().chain(BESIDE).chain(ENCODERS.map(|(prefix, ..)| prefix));
        let is_known = |name: &str| {
            !name.contains('.')
                || name.ends_with(".logit_scale")
                || known().any(|prefix| name.starts_with(prefix))
        };
        if let Some(name) = file.names().find(|name| !is_known(name)) {
            return Err(FileError::value(
                path,
                name,
                "a tensor of the UNet, the VAE or a text encoder",
                "another",
            ));
        }
        Ok(Self(file))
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
    pub(crate) fn has_mark(&self, name: &str) -> bool {
        self.0.shape(name).is_some()
    }

    /// Fills the lazy `module`, which is this `component`.
    pub(crate) fn fill<M: Module>(
        &self,
        component: &str,
        format: &Format,
        module: M,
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
                self.translated(VAE, names().map(|name| (original_in_vae(name, levels), name)).collect())?
            }
            _ => self.encoder(component, &Vec::from_iter(names()))?,
        };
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
            let changes = if is_open_clip { &OPEN_CLIP[..] } else { &[] };
            (!is_idle).then(|| {
                changes.iter().fold(name.to_owned(), |name, (theirs, ours)| name.replacen(theirs, ours, 1))
            })
        })?;
        for name in names.iter().filter(|name| name.contains(".q_proj.")) {
            let named = |letters: &str| name.replace(".q_proj.", &format!(".{letters}_proj."));
            file.split(&named("qkv"), &["q", "k", "v"].map(named), 2);
        }
        Ok(file)
    }
}

/// The original counts the decoder's levels from the finest, as it does the encoder's.
fn original_in_vae(name: &str, levels: usize) -> String {
    let name = IN_VAE.iter().fold(name.to_owned(), |name, (ours, theirs)| name.replacen(ours, theirs, 1));
    let level = name.strip_prefix("decoder.up.").and_then(|rest| rest.split_once('.'));
    match level.and_then(|(level, rest)| Some((level.parse::<usize>().ok()?, rest))) {
        Some((level, rest)) => format!("decoder.up.{}.{rest}", levels - 1 - level),
        None => name,
    }
}

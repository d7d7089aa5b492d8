//! The names that a UNet's tensors have in the original Stable Diffusion code.

use std::collections::{BTreeSet, HashMap};

const FIXED: [(&str, &str); 10] = [
    ("time_embedding.linear_1", "time_embed.0"),
    ("time_embedding.linear_2", "time_embed.2"),
    ("add_embedding.linear_1", "label_emb.0.0"),
    ("add_embedding.linear_2", "label_emb.0.2"),
    ("conv_in", "input_blocks.0.0"),
    ("mid_block.resnets.0", "middle_block.0"),
    ("mid_block.attentions.0", "middle_block.1"),
    ("mid_block.resnets.1", "middle_block.2"),
    ("conv_norm_out", "out.0"),
    ("conv_out", "out.2"),
];
const IN_RESNET: [(&str, &str); 6] = [
    ("norm1", "in_layers.0"),
    ("conv1", "in_layers.2"),
    ("time_emb_proj", "emb_layers.1"),
    ("norm2", "out_layers.0"),
    ("conv2", "out_layers.3"),
    ("conv_shortcut", "skip_connection"),
];

/// Translates a UNet's names from those of diffusers to those of single-file checkpoints and kohya's SDXL adapters.
///
/// The original numbers its layers straight through, so the translation depends on the UNet.
#[derive(Clone, Debug)]
pub struct OriginalNames(HashMap<String, String>);

impl OriginalNames {
    /// Takes the names of the UNet's tensors or layers, such as `down_blocks.0.resnets.0.conv1`.
    pub fn of_unet<'a>(names: impl IntoIterator<Item = &'a str>) -> Self {
        let modules: BTreeSet<_> =
            names.into_iter().map(|name| Vec::from_iter(name.split('.').take(4)).join(".")).collect();
        let mut table: HashMap<_, _> =
            FIXED.into_iter().map(|(ours, theirs)| (ours.to_owned(), theirs.to_owned())).collect();
        for (ours, theirs, mut next) in
            [("down_blocks", "input_blocks", 1), ("up_blocks", "output_blocks", 0)]
        {
            let has = |stage: usize, kind: &str, index: usize| {
                modules.contains(&format!("{ours}.{stage}.{kind}.{index}"))
            };
            for stage in (0..).take_while(|&stage| has(stage, "resnets", 0)) {
                let mut add = |module: String, place: String| {
                    table.insert(format!("{ours}.{stage}.{module}"), format!("{theirs}.{place}"));
                };
                for layer in (0..).take_while(|&layer| has(stage, "resnets", layer)) {
                    add(format!("resnets.{layer}"), format!("{next}.0"));
                    add(format!("attentions.{layer}"), format!("{next}.1"));
                    next += 1;
                }
                let after = 1 + usize::from(has(stage, "attentions", 0));
                add("upsamplers.0".to_owned(), format!("{}.{after}", next - 1));
                add("downsamplers.0.conv".to_owned(), format!("{next}.0.op"));
                next += usize::from(has(stage, "downsamplers", 0));
            }
        }
        Self(table)
    }

    /// The original's name for a tensor or a layer, if it has one.
    pub fn of(&self, name: &str) -> Option<String> {
        let mut ends = name.match_indices('.').map(|(end, _)| end).chain([name.len()]);
        let (module, end) = ends.find_map(|end| Some((self.0.get(&name[..end])?, end)))?;
        let rest = name[end..].split('.').skip(1).map(|part| {
            let renamed = IN_RESNET.iter().find(|(ours, _)| *ours == part && name.contains("resnets."));
            renamed.map_or(part, |(_, theirs)| theirs)
        });
        Some(Vec::from_iter([module.as_str()].into_iter().chain(rest)).join("."))
    }
}

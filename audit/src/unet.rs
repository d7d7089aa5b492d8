//! The names that diffusers gives the layers of a UNet which is stored under the original's.

use std::collections::{HashMap, HashSet};

use gradzoo_common::OriginalNames;

const OUTSIDE_THE_STAGES: [&str; 9] = [
    "time_embedding.linear_1",
    "time_embedding.linear_2",
    "add_embedding.linear_1",
    "add_embedding.linear_2",
    "conv_in",
    "mid_block.resnets.0",
    "mid_block.attentions.0",
    "mid_block.resnets.1",
    "conv_out",
];
const IN_RESNET: [&str; 4] = ["conv1", "conv2", "time_emb_proj", "conv_shortcut"];

/// The name in diffusers of each module, by the original's.
pub(crate) struct DiffusersNames(HashMap<String, String>);

impl DiffusersNames {
    /// Takes the names of the tensors, such as `input_blocks.1.0.in_layers.0.weight`.
    pub(crate) fn of_unet<'a>(names: impl Iterator<Item = &'a str>) -> Self {
        let parts: HashSet<_> = names.map(|name| Vec::from_iter(name.split('.').take(4)).join(".")).collect();
        let mut modules = Vec::from_iter(OUTSIDE_THE_STAGES.map(str::to_owned));
        for (ours, theirs, first) in [("down_blocks", "input_blocks", 1), ("up_blocks", "output_blocks", 0)] {
            let (mut stage, mut layer) = (0, 0);
            for block in first.. {
                let has = |part: &str| parts.contains(&format!("{theirs}.{block}.{part}"));
                if has("0.in_layers") {
                    modules.push(format!("{ours}.{stage}.resnets.{layer}"));
                    if has("1.transformer_blocks") {
                        modules.push(format!("{ours}.{stage}.attentions.{layer}"));
                    }
                    layer += 1;
                }
                if has("0.op") {
                    modules.push(format!("{ours}.{stage}.downsamplers.0.conv"));
                    (stage, layer) = (stage + 1, 0);
                } else if has("1.conv") || has("2.conv") {
                    modules.push(format!("{ours}.{stage}.upsamplers.0"));
                    (stage, layer) = (stage + 1, 0);
                } else if !has("0.in_layers") {
                    break;
                }
            }
        }
        let (original, mut table) =
            (OriginalNames::of_unet(modules.iter().map(String::as_str)), HashMap::new());
        for module in modules {
            let mut layers = vec![module.clone()];
            if module.contains(".resnets.") {
                layers = IN_RESNET.iter().map(|layer| format!("{module}.{layer}")).collect();
            }
            table.extend(layers.into_iter().filter_map(|layer| Some((original.of(&layer)?, layer))));
        }
        Self(table)
    }

    pub(crate) fn of(&self, name: &str) -> Option<String> {
        let mut ends = name.match_indices('.').map(|(end, _)| end);
        ends.find_map(|end| Some(format!("{}{}", self.0.get(&name[..end])?, &name[end..])))
    }
}

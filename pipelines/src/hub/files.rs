//! Which files of a repository are worth their download. One of SD 1.5 has the same weights six times.

/// The empty one is for a repository of a single VAE or tokenizer.
const FOLDERS: [&str; 8] =
    ["", "unet", "vae", "text_encoder", "text_encoder_2", "tokenizer", "tokenizer_2", "scheduler"];
const STEMS: [&str; 3] = ["diffusion_pytorch_model", "model", "pytorch_model"];

pub(crate) fn wanted<'a>(listed: &[&'a str], variant: Option<&str>, with_weights: bool) -> Vec<&'a str> {
    let variants = variant.map_or(vec![None, Some("fp16"), Some("bf16")], |variant| vec![Some(variant)]);
    let mut wanted = Vec::new();
    for folder in FOLDERS {
        let files = || {
            listed
                .iter()
                .map(|path| (*path, path.rsplit_once('/').unwrap_or(("", path))))
                .filter(|(_, (own, _))| *own == folder)
        };
        let is_small =
            |name: &str| (name.ends_with(".json") && !name.contains(".index.")) || name == "merges.txt";
        wanted.extend(files().filter(|(_, (_, name))| is_small(name)).map(|(path, _)| path));
        let kinds = variants.iter().flat_map(|variant| [(*variant, "safetensors"), (*variant, "bin")]);
        let of_kind = |kind| {
            Vec::from_iter(files().filter(|(_, (_, name))| kind_of(name) == Some(kind)).map(|(path, _)| path))
        };
        let has_weights = with_weights && !(folder.is_empty() && listed.contains(&"model_index.json"));
        wanted.extend(kinds.map(of_kind).find(|files| has_weights && !files.is_empty()).unwrap_or_default());
    }
    wanted
}

/// The variant and the format of a weights file, a shard or an index.
fn kind_of(name: &str) -> Option<(Option<&str>, &str)> {
    let mut parts = name.split('.').flat_map(|part| part.split('-').next());
    parts.next().filter(|stem| STEMS.contains(stem))?;
    let (formats, variants): (Vec<_>, Vec<_>) = parts
        .filter(|part| !["index", "json"].contains(part))
        .partition(|part| ["safetensors", "bin"].contains(part));
    Some((variants.first().copied(), formats.first()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_version_of_each_component_is_chosen() {
        let listed = [
            "model_index.json",
            "v1-5-pruned.ckpt",
            "safety_checker/model.safetensors",
            "tokenizer/merges.txt",
            "unet/diffusion_pytorch_model-00001-of-00001.safetensors",
            "unet/diffusion_pytorch_model.safetensors.index.json",
            "unet/diffusion_pytorch_model.bin",
            "unet/diffusion_pytorch_model.fp16.safetensors",
            "unet/diffusion_pytorch_model.non_ema.safetensors",
            "text_encoder/pytorch_model.bin",
            "text_encoder/model.onnx",
        ];
        let indices = |variant, with_weights| {
            Vec::from_iter(
                wanted(&listed, variant, with_weights)
                    .iter()
                    .flat_map(|path| listed.iter().position(|own| own == path)),
            )
        };
        assert_eq!(indices(None, true), [0, 4, 5, 9, 3]);
        assert_eq!(indices(Some("fp16"), true), [0, 7, 3]);
        assert_eq!(indices(None, false), [0, 3]);
    }
}

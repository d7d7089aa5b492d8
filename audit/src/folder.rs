//! Which files in a folder are the result of a run.

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};

use gradzoo_common::files::FileError;
use walkdir::{DirEntry, WalkDir};

const PYTORCH: [&str; 4] = ["bin", "pt", "pth", "ckpt"];
const OTHER_FORMATS: [&str; 7] = ["gguf", "onnx", "h5", "msgpack", "npz", "distcp", "bpk"];
/// What trainers save beside the weights. Each may be followed by a number.
const STATE_FILES: [&str; 10] = [
    "optimizer",
    "scheduler",
    "lr_scheduler",
    "scaler",
    "rng_state",
    "random_states",
    "training_args",
    "sampler",
    "dl_state_dict",
    "custom_checkpoint",
];
/// Each is followed by a number in the name of a checkpoint.
const CHECKPOINTS: [&str; 6] = ["checkpoint", "ckpt", "global_step", "steps", "step", "epoch"];
/// What may follow `checkpoint` in the name of one, besides numbers and the words above.
const CHECKPOINT_MARKS: [&str; 6] = ["", "last", "latest", "best", "iter", "ep"];
/// A file with one of these in its name is meant to hold weights.
const WEIGHT_WORDS: [&str; 6] = [".safetensors", "model", "weights", "lora", "adapter", "learned_embeds"];
const VARIANTS: [&str; 5] = [".fp16", ".bf16", ".fp32", ".non_ema", ".ema"];

#[derive(Default)]
pub(crate) struct Listing {
    /// Files of weights, and indices of shards.
    pub(crate) files: Vec<PathBuf>,
    /// A line for each file or folder that looks like weights and is not among them.
    pub(crate) left_out: Vec<String>,
}

pub(crate) fn list(root: &Path) -> Result<Listing, FileError> {
    let mut listing = Listing::default();
    let mut leave_out = |path: &Path, reason: &str| {
        listing.left_out.push(format!("`{}`: {reason}", path.strip_prefix(root).unwrap_or(path).display()));
    };
    let is_visible = |entry: &DirEntry| entry.depth() == 0 || !file_name(entry.path()).starts_with('.');
    let mut walk =
        WalkDir::new(root).follow_links(true).sort_by_file_name().into_iter().filter_entry(is_visible);
    let (mut found, mut last_checkpoint) = (Vec::new(), None);
    while let Some(entry) = walk.next() {
        let entry = entry.map_err(|error| {
            let path = error.path().unwrap_or(root).to_owned();
            FileError::read(&path, error.into())
        })?;
        let (path, ending) = (entry.path(), ending(entry.path()));
        if entry.file_type().is_dir() {
            if entry.depth() > 0 && is_checkpoint(&file_name(path)) {
                leave_out(path, "a checkpoint; name it to audit it");
                last_checkpoint = Some(path.to_owned());
                walk.skip_current_dir();
            }
        } else if OTHER_FORMATS.contains(&ending.as_str()) || is_openvino(path) {
            leave_out(path, "a format that is not read");
        } else if is_index(path) || is_pytorch(path) || ending == "safetensors" {
            found.push(entry.into_path());
        }
    }

    let all: HashSet<&Path> = found.iter().map(PathBuf::as_path).collect();
    let safetensors: HashSet<_> =
        found.iter().filter(|path| !is_pytorch(path)).map(|path| family(path)).collect();
    let mut files = Vec::new();
    for path in &found {
        let name = file_name(path);
        let has = |other: String| other != name && all.contains(path.with_file_name(other).as_path());
        if index_of(&name).is_some_and(has) {
            continue;
        }
        let is_variant = VARIANTS.iter().any(|variant| has(name.replace(variant, "")));
        if is_state(path) {
            leave_out(path, "a trainer's state");
        } else if is_variant || (is_pytorch(path) && safetensors.contains(&family(path))) {
            leave_out(path, "another form of a file that is read");
        } else if final_name(&name).is_some_and(has) {
            leave_out(path, "an earlier save; name it to audit it");
        } else {
            files.push(path.clone());
        }
    }
    if let Some(checkpoint) = last_checkpoint.filter(|_| files.is_empty()) {
        let found = format!("only checkpoints; name one, such as {}", checkpoint.display());
        return Err(FileError::malformed(root, "the result of a run", found));
    }
    check_shards(&files)?;
    Ok(Listing { files, ..listing })
}

/// Without an index, the names of shards still say how many there are.
fn check_shards(files: &[PathBuf]) -> Result<(), FileError> {
    let mut sets: BTreeMap<_, Vec<&Path>> = BTreeMap::new();
    for path in files {
        let name = file_name(path);
        let Some((start, end)) = name.rsplit_once("-of-") else { continue };
        let total = end.split('.').next().and_then(|total| total.parse::<usize>().ok());
        if let Some(total) = total.filter(|_| without_number(start) != start) {
            let others = path.with_file_name(format!("{}-of-{end}", without_number(start)));
            sets.entry((others, total)).or_default().push(path);
        }
    }
    match sets.into_iter().find(|((_, total), shards)| shards.len() < *total) {
        Some(((_, total), shards)) => Err(FileError::malformed(
            shards[0],
            format!("all {total} shards in its folder"),
            shards.len().to_string(),
        )),
        None => Ok(()),
    }
}

/// What the shards of one model, and its files in other formats, have in common.
pub(crate) fn family(path: &Path) -> PathBuf {
    let name = file_name(path);
    let name = name.split(".safetensors").next().unwrap_or(&name);
    let name =
        PYTORCH.iter().fold(name, |name, ending| name.split(&format!(".{ending}")).next().unwrap_or(name));
    let name = without_shard(name).unwrap_or(name).replace("pytorch_model", "model");
    path.with_file_name(if without_number(&name) == "model" { "model" } else { &name })
}

pub(crate) fn is_pytorch(path: &Path) -> bool {
    is_pickle(path) || file_name(path).contains(".bin.index.")
}

pub(crate) fn is_pickle(path: &Path) -> bool {
    PYTORCH.contains(&ending(path).as_str())
}

pub(crate) fn is_named_like_weights(path: &Path) -> bool {
    let name = file_name(path).to_lowercase();
    WEIGHT_WORDS.iter().any(|word| name.contains(word))
}

/// OpenVINO keeps raw numbers in a `.bin` file, beside an XML file of the same name.
fn is_openvino(path: &Path) -> bool {
    ending(path) == "bin" && (file_name(path).starts_with("openvino") || path.with_extension("xml").is_file())
}

fn is_index(path: &Path) -> bool {
    let name = file_name(path);
    name.ends_with(".json") && (name.contains(".safetensors.index.") || name.contains(".bin.index."))
}

fn file_name(path: &Path) -> String {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    match name.rsplit_once('.') {
        Some((stem, ending)) => format!("{stem}.{}", ending.to_lowercase()),
        None => name.into_owned(),
    }
}

fn ending(path: &Path) -> String {
    path.extension().unwrap_or_default().to_string_lossy().to_lowercase()
}

fn without_number(stem: &str) -> &str {
    stem.trim_end_matches(|letter: char| letter.is_ascii_digit()).trim_end_matches(['-', '_', '='])
}

/// `model` for `model-00001-of-00002`.
fn without_shard(stem: &str) -> Option<&str> {
    without_number(stem).strip_suffix("-of").map(without_number)
}

/// The name of the index that would list this shard.
fn index_of(name: &str) -> Option<String> {
    let (stem, ending) = name.rsplit_once('.')?;
    let stem = without_shard(stem)?;
    Some(match VARIANTS.iter().find(|variant| stem.ends_with(**variant)) {
        Some(variant) => format!("{}.{ending}.index{variant}.json", &stem[..stem.len() - variant.len()]),
        None => format!("{stem}.{ending}.index.json"),
    })
}

fn is_checkpoint(folder: &str) -> bool {
    if folder == "checkpoints" || folder.ends_with("-state") {
        return true;
    }
    // transformers writes `tmp-checkpoint-5`, and renames it when it is whole.
    let folder = folder.strip_prefix("tmp-").unwrap_or(folder);
    let Some(rest) = CHECKPOINTS.iter().find_map(|word| folder.strip_prefix(word)) else { return false };
    let is_mark = |word: &str| CHECKPOINT_MARKS.contains(&word) || CHECKPOINTS.contains(&word);
    !rest.is_empty() && rest != "s" && rest.split(['-', '_', '=']).map(without_number).all(is_mark)
}

fn is_state(path: &Path) -> bool {
    let stem = path.file_stem().unwrap_or_default().to_string_lossy();
    let is_ours = stem == "state" && path.with_file_name("run.json").is_file();
    is_ours || stem.ends_with("_optim_states") || STATE_FILES.contains(&without_number(&stem))
}

/// What the result is called if this is a save on the way, as `a-000002`, `a_000000500`, `a-step00000500` or `a-steps-500` are.
fn final_name(name: &str) -> Option<String> {
    let (stem, ending) = name.rsplit_once('.')?;
    let start = without_number(stem);
    let counted = CHECKPOINTS.iter().find_map(|word| start.strip_suffix(word)?.strip_suffix(['-', '_']));
    let number = stem[start.len()..].trim_start_matches(['-', '_', '=']);
    let is_padded = number.len() == 6 || (number.len() > 6 && number.starts_with('0'));
    let start = counted.or(is_padded.then_some(start))?;
    Some(format!("{start}.{ending}"))
}

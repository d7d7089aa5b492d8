//! The files that a command is told to write, checked before it does its work.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use super::ends_in;
use super::error::FileError;
use super::json::JsonFile;
use super::stored::StoredFile;

const WEIGHTS: [&str; 9] = ["safetensors", "bin", "bpk", "ckpt", "gguf", "mpk", "onnx", "pt", "pth"];
/// How the names of the other files of a model, an adapter or a checkpoint end.
const CONFIGS: [&str; 9] = [
    "config.json",
    "index.json",
    "tokens.json",
    "tokens_map.json",
    "tokenizer.json",
    "vocab.json",
    "merges.txt",
    "case.json",
    "run.json",
];

/// Refuses `outputs` that cannot be written, or that would replace each other, weights or one of the `inputs`.
pub fn check_outputs(outputs: &[&Path], inputs: &[&Path]) -> Result<(), FileError> {
    let mut targets = Vec::new();
    for &output in outputs {
        let Some(target) = target_of(output)? else { continue };
        let found = if targets.contains(&target) {
            "one that another option names too"
        } else if inputs.iter().any(|input| input.canonicalize().is_ok_and(|input| input == target)) {
            "one of this command's inputs"
        } else if holds_weights(output, &target) {
            "one with weights"
        } else if is_config(output) || is_config(&target) {
            "one of a model or a checkpoint"
        } else {
            targets.push(target);
            continue;
        };
        return Err(FileError::malformed(output, "a file that may be written over", found));
    }
    Ok(())
}

/// The file that writing to `output` makes or replaces. A pipe or a device has none.
fn target_of(output: &Path) -> Result<Option<PathBuf>, FileError> {
    let unwritable = |source| FileError::write(output, source);
    let is_spelt_as_a_folder = output.to_string_lossy().ends_with(std::path::is_separator);
    let target = match fs::metadata(output) {
        Ok(found) if found.is_dir() => return Err(unwritable(ErrorKind::IsADirectory.into())),
        _ if is_spelt_as_a_folder => return Err(unwritable(ErrorKind::IsADirectory.into())),
        Ok(found) if !found.is_file() => return Ok(None),
        Ok(_) => output.canonicalize().map_err(unwritable)?,
        Err(error) if error.kind() == ErrorKind::NotFound => in_real_folder(output).map_err(unwritable)?,
        Err(error) => return Err(unwritable(error)),
    };
    tempfile::tempfile_in(target.parent().unwrap_or(&target)).map_err(unwritable)?;
    Ok(Some(target))
}

/// With the links resolved in all but the last part.
fn in_real_folder(path: &Path) -> std::io::Result<PathBuf> {
    let path = std::path::absolute(path)?;
    Ok(path.parent().unwrap_or(&path).canonicalize()?.join(path.file_name().unwrap_or_default()))
}

/// An earlier report may have such a name too.
fn is_config(output: &Path) -> bool {
    let name = output.file_name().unwrap_or_default().to_string_lossy();
    let has_such_a_name = name.contains(".index.") || CONFIGS.iter().any(|ending| name.ends_with(ending));
    let is_report =
        || JsonFile::open_up_to(output, 1 << 30).is_ok_and(|json| json.keys().contains_key("schema"));
    has_such_a_name && output.exists() && !is_report()
}

/// The one tensor file that may be replaced is an earlier sample.
fn holds_weights(output: &Path, target: &Path) -> bool {
    match StoredFile::open_safetensors(target) {
        Ok(file) => !file.tensors.keys().eq(["pixels"]),
        Err(_) => {
            let has_content = fs::metadata(target).is_ok_and(|found| found.len() > 0);
            has_content && (ends_in(output, &WEIGHTS) || ends_in(target, &WEIGHTS))
        }
    }
}

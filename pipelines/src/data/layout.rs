//! What other trainers mean by the names in a data folder: which pictures are subjects, and how often each counts.

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};

/// The endings of masks and conditioning images that lie beside their picture.
const COMPANIONS: [&str; 6] = ["-masklabel", "-condlabel", "_mask", "-mask", ".mask", "_masks"];
const MASK_FOLDERS: [&str; 4] = ["mask", "masks", "conditioning_images", "conditioning"];
/// The splits of Hugging Face's `imagefolder`, beside `train`.
const OTHER_SPLITS: [&str; 8] =
    ["test", "testing", "eval", "evaluation", "validation", "valid", "val", "dev"];
/// kohya's regularisation images, which its own prior loss uses.
const REGULARISATION: [&str; 4] = ["reg", "reg_img", "regularization", "regularisation"];
/// What else kohya keeps in a project.
const BESIDE_IMG: [&str; 4] = ["model", "log", "sample", "output"];
/// A higher number before a folder's name is a year or a date, and no count.
const MOST_REPEATS: usize = 1000;

/// Takes what is no subject out of the `pictures` below `root`, and returns a note for each kind of those.
pub(super) fn keep_subjects(root: &Path, pictures: &mut Vec<PathBuf>) -> Vec<String> {
    let folders: HashSet<_> = pictures.iter().filter_map(|picture| top_folder(root, picture)).collect();
    let stems: HashSet<_> = pictures.iter().map(|picture| picture.with_extension("")).collect();
    let reason = |picture: &Path| {
        let top = top_folder(root, picture).unwrap_or_default();
        let mut below =
            picture.parent().and_then(|folder| folder.strip_prefix(root).ok()).into_iter().flatten();
        if is_companion(picture, &stems)
            || below.any(|name| MASK_FOLDERS.iter().any(|mask| name.eq_ignore_ascii_case(mask)))
        {
            Some("masks and conditioning images, which are not used")
        } else if REGULARISATION.contains(&&*top) {
            Some("regularisation images, which are not used")
        } else if folders.contains("train") && OTHER_SPLITS.contains(&&*top) {
            Some("those of other splits than `train`")
        } else if folders.contains("img") && BESIDE_IMG.contains(&&*top) {
            Some("a project's own samples")
        } else if counted_folder(root, picture).is_some_and(|(repeats, _)| repeats == 0) {
            Some("those whose folder counts them 0 times")
        } else {
            None
        }
    };
    let reasons: Vec<_> = pictures.iter().map(|picture| reason(picture)).collect();
    // A folder that has nothing else is one of subjects, whatever they are called.
    if reasons.iter().all(Option::is_some) {
        return Vec::new();
    }
    let mut left_out: BTreeMap<&str, Vec<PathBuf>> = BTreeMap::new();
    for (picture, reason) in std::mem::take(pictures).into_iter().zip(reasons) {
        match reason {
            Some(reason) => left_out.entry(reason).or_default().push(picture),
            None => pictures.push(picture),
        }
    }
    let note = |(reason, own): (&str, Vec<PathBuf>)| {
        format!("left out are {reason}: {}, first {}", own.len(), own[0].display())
    };
    left_out.into_iter().map(note).collect()
}

/// The count and the name of kohya's folder that the picture is in, such as `10_sks dog`.
pub(super) fn counted_folder<'a>(root: &Path, picture: &'a Path) -> Option<(usize, &'a str)> {
    let folder = picture.parent()?;
    let (count, name) = folder.file_name()?.to_str()?.split_once('_')?;
    let repeats = count.parse().ok().filter(|&repeats| repeats <= MOST_REPEATS)?;
    // The folder that the user names is one pass by itself.
    Some((if folder == root { 1 } else { repeats }, name))
}

/// The name of the folder just below `root` that has the picture, in lower case.
fn top_folder(root: &Path, picture: &Path) -> Option<String> {
    let top = picture.parent()?.strip_prefix(root).ok()?.iter().next()?;
    Some(top.to_string_lossy().to_lowercase())
}

fn is_companion(picture: &Path, stems: &HashSet<PathBuf>) -> bool {
    let stem = picture.file_stem().unwrap_or_default().to_string_lossy();
    COMPANIONS.iter().any(|ending| {
        let Some(own) = stem.strip_suffix(ending) else { return false };
        ending.ends_with("label") || stems.contains(&picture.with_file_name(own))
    })
}

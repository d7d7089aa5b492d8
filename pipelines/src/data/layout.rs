//! What other trainers mean by the names in a data folder: which pictures are subjects, and how often each counts.

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};

use super::folder::Listing;

/// The endings of masks and conditioning images that lie beside their picture.
const COMPANIONS: [&str; 6] = ["-masklabel", "-condlabel", "_mask", "-mask", ".mask", "_masks"];
const MASK_FOLDERS: [&str; 4] = ["mask", "masks", "conditioning_images", "conditioning"];
/// The splits of Hugging Face's `imagefolder`.
const TRAINING: [&str; 2] = ["train", "training"];
const OTHER_SPLITS: [&str; 8] =
    ["test", "testing", "eval", "evaluation", "validation", "valid", "val", "dev"];
/// kohya's regularisation images, which its own prior loss uses.
const REGULARISATION: [&str; 4] = ["reg", "reg_img", "regularization", "regularisation"];
/// What else kohya keeps in a project.
const BESIDE_IMG: [&str; 4] = ["model", "log", "sample", "output"];
/// A higher number before a folder's name is a year or a date, and no count.
const MOST_REPEATS: usize = 1000;

/// Takes what is no subject out of the `listing` of `root`, and returns a note for each kind of those.
///
/// A picture that is `in_a_table` is a subject whatever it is called, if it is of the right split.
pub(super) fn keep_subjects(
    root: &Path,
    listing: &mut Listing,
    in_a_table: &HashSet<PathBuf>,
) -> Vec<String> {
    let pictures = &listing.pictures;
    let folders: HashSet<_> = pictures.iter().filter_map(|picture| top_folder(root, picture)).collect();
    let stems: HashSet<_> = pictures.iter().map(|picture| picture.with_extension("")).collect();
    let split_up: HashSet<_> =
        pictures.iter().flat_map(|picture| around_splits(root, picture, &TRAINING)).collect();
    let reason = |picture: &Path| {
        if around_splits(root, picture, &OTHER_SPLITS).iter().any(|folder| split_up.contains(folder)) {
            return Some("those of other splits than `train`");
        }
        if in_a_table.contains(picture) {
            return None;
        }
        let top = top_folder(root, picture).unwrap_or_default();
        let mut below =
            picture.parent().and_then(|folder| folder.strip_prefix(root).ok()).into_iter().flatten();
        if (is_companion(picture, &stems) && listing.caption_file(picture).is_none())
            || below.any(|name| MASK_FOLDERS.iter().any(|mask| name.eq_ignore_ascii_case(mask)))
        {
            Some("masks and conditioning images, which are not used")
        } else if REGULARISATION.contains(&&*top) {
            Some("regularisation images, which are not used")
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
    for (picture, reason) in std::mem::take(&mut listing.pictures).into_iter().zip(reasons) {
        match reason {
            Some(reason) => left_out.entry(reason).or_default().push(picture),
            None => listing.pictures.push(picture),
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

/// The parents of those folders between `root` and the picture that have one of the `words` in their names.
fn around_splits<'a>(root: &Path, picture: &'a Path, words: &[&str]) -> Vec<&'a Path> {
    let is_split = |folder: &&Path| {
        let name = folder.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
        name.split(|letter: char| !letter.is_alphabetic()).any(|word| words.contains(&word))
    };
    let folders = picture.ancestors().skip(1).take_while(|folder| *folder != root);
    folders.filter(is_split).filter_map(Path::parent).collect()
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

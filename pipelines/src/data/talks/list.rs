//! The files of each clip in a training set that Hallo has prepared.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use gradzoo_ops::files::{FileError, JsonFile, ends_in, read_text};
use serde::Deserialize;
use serde_json::Value;

use crate::Event;

const VIDEOS: [&str; 7] = ["mp4", "gif", "mov", "mkv", "webm", "avi", "m4v"];
const MOST_LIST_BYTES: u64 = 1 << 28;

/// An entry of the set's JSON list.
#[derive(Deserialize)]
pub(crate) struct TalkFiles {
    #[serde(rename = "video_path")]
    pub(super) video: PathBuf,
    #[serde(rename = "mask_path")]
    pub(super) region: PathBuf,
    #[serde(rename = "sep_mask_border")]
    pub(super) background_mask: PathBuf,
    #[serde(rename = "sep_mask_face")]
    pub(super) face_mask: PathBuf,
    #[serde(rename = "sep_mask_lip")]
    pub(super) lip_mask: PathBuf,
    #[serde(rename = "face_emb_path")]
    pub(super) embedding: PathBuf,
    /// Only if the file is there. So is the next.
    #[serde(rename = "vocals_emb_base_all")]
    pub(super) features: Option<PathBuf>,
    #[serde(rename = "audio_path")]
    pub(super) sound: Option<PathBuf>,
}

impl TalkFiles {
    /// Those of the set's folder or of its list. There is at least one.
    pub(crate) fn all_at(path: &Path, tell: &dyn Fn(Event<'_>)) -> Result<Vec<Self>, FileError> {
        let all = if path.is_dir() { in_folder(path, tell)? } else { in_list(path)? };
        if all.is_empty() {
            return Err(FileError::malformed(path, "a training set with at least one clip", "none"));
        }
        Ok(all)
    }

    /// All but the sound and its features.
    fn needed(&mut self) -> [&mut PathBuf; 6] {
        let Self { video, region, background_mask, face_mask, lip_mask, embedding, .. } = self;
        [video, region, background_mask, face_mask, lip_mask, embedding]
    }
}

/// By the names that the original's preparation gives. A clip on which that failed lacks files, and is left out as there.
fn in_folder(root: &Path, tell: &dyn Fn(Event<'_>)) -> Result<Vec<TalkFiles>, FileError> {
    let videos = root.join("videos");
    if !videos.is_dir() {
        return Err(FileError::malformed(
            root,
            "a training set of Hallo's, or its JSON list",
            "no `videos` in it",
        ));
    }
    let (mut all, mut first_missing, mut names) = (Vec::new(), None, HashMap::new());
    for video in entries(&videos)?.into_iter().filter(|path| path.is_dir() || ends_in(path, &VIDEOS)) {
        let name = if video.is_dir() { video.file_name() } else { video.file_stem() }.unwrap_or_default();
        if let Some(other) = names.insert(name.to_owned(), video.clone()) {
            return Err(FileError::malformed(
                &video,
                "one video of this name",
                format!("also {}", other.display()),
            ));
        }
        let file = |folder: &str, endings: &[&str]| {
            let paths = Vec::from_iter(
                endings.iter().map(|own| root.join(folder).join(name).with_added_extension(own)),
            );
            paths.iter().find(|path| path.exists()).unwrap_or(&paths[0]).clone()
        };
        let mut files = TalkFiles {
            region: file("face_mask", &["png"]),
            background_mask: file("sep_pose_mask", &["png"]),
            face_mask: file("sep_face_mask", &["png"]),
            lip_mask: file("sep_lip_mask", &["png"]),
            embedding: file("face_emb", &["pt", "safetensors", "json"]),
            features: Some(file("audio_emb", &["pt", "safetensors"])).filter(|path| path.exists()),
            sound: Some(file("audios", &["wav", "WAV"])).filter(|path| path.exists()),
            video: video.clone(),
        };
        let missing = files.needed().into_iter().find(|path| !path.exists()).cloned();
        match missing {
            Some(missing) => {
                tell(Event::Note(&format!(
                    "{} is left out, since {} is missing",
                    video.display(),
                    missing.display()
                )));
                first_missing.get_or_insert(missing);
            }
            None => all.push(files),
        }
    }
    if let Some(missing) = first_missing.filter(|_| all.is_empty()) {
        return Err(FileError::read(&missing, std::io::ErrorKind::NotFound.into()));
    }
    for list in entries(root)?.into_iter().filter(|path| ends_in(path, &["json"])) {
        tell(Event::Note(&format!(
            "{} is not read; give it as the data to take only its clips",
            list.display()
        )));
    }
    Ok(all)
}

/// Sorted, and without the hidden ones.
fn entries(folder: &Path) -> Result<Vec<PathBuf>, FileError> {
    let listed: Result<Vec<_>, _> = folder.read_dir().and_then(Iterator::collect);
    let listed = listed.map_err(|source| FileError::read(folder, source))?.into_iter();
    let shown = listed.filter(|entry| !entry.file_name().as_encoded_bytes().starts_with(b"."));
    let mut paths = Vec::from_iter(shown.map(|entry| entry.path()));
    paths.sort();
    Ok(paths)
}

fn in_list(list: &Path) -> Result<Vec<TalkFiles>, FileError> {
    let text = read_text(list, "a JSON list of clips", MOST_LIST_BYTES)?;
    let entries: Vec<Value> = serde_json::from_str(&text)
        .map_err(|error| FileError::malformed(list, "a JSON list of clips", error))?;
    let (mut all, mut places) = (Vec::new(), Places::around(list)?);
    for entry in entries {
        let mut files: TalkFiles = JsonFile::from_value(list, entry)?.parse()?;
        for path in files.needed() {
            *path = places.find(path)?.ok_or_else(|| {
                let expected =
                    "files where it says, or near the list; for a set that has moved, give its folder";
                FileError::malformed(list, expected, format!("no {}", path.display()))
            })?;
        }
        for optional in [&mut files.features, &mut files.sound] {
            *optional = optional.take().map(|path| places.find(&path)).transpose()?.flatten();
        }
        all.push(files);
    }
    Ok(all)
}

/// Finds the files of a list, whose paths are stale once its set has moved.
struct Places<'a> {
    list: &'a Path,
    /// The list's folder, and the one above it.
    near: Vec<PathBuf>,
    /// What each file that has moved was listed as.
    moved: HashMap<PathBuf, PathBuf>,
}

impl<'a> Places<'a> {
    fn around(list: &'a Path) -> Result<Self, FileError> {
        let absolute = std::path::absolute(list).map_err(|source| FileError::read(list, source))?;
        let near = absolute.ancestors().skip(1).take(2).map(Path::to_owned).collect();
        Ok(Self { list, near, moved: HashMap::new() })
    }

    /// Where it is `listed`, or else near the list under the longest end of that path, which has at least one folder.
    fn find(&mut self, listed: &Path) -> Result<Option<PathBuf>, FileError> {
        if listed.exists() {
            return Ok(Some(listed.to_owned()));
        }
        let text = listed.to_string_lossy();
        let names = Vec::from_iter(text.split(['/', '\\']).filter(|name| !name.is_empty()));
        let ends =
            (0..names.len().saturating_sub(1).max(1)).map(|skipped| PathBuf::from_iter(&names[skipped..]));
        let mut candidates = ends.flat_map(|end| self.near.iter().map(move |folder| folder.join(&end)));
        let Some(found) = candidates.find(|path| !names.is_empty() && path.exists()) else { return Ok(None) };
        match self.moved.insert(found.clone(), listed.to_owned()) {
            Some(other) if other != listed => {
                let both =
                    format!("{} for both {} and {}", found.display(), other.display(), listed.display());
                Err(FileError::malformed(self.list, "a file for each of its paths", both))
            }
            _ => Ok(Some(found)),
        }
    }
}

//! A portrait, and what the face models have found in it. gradzoo does not run those.

use std::path::{Path, PathBuf};

use gradzoo_ops::files::{FileError, JsonFile, LoneArray, ends_in};
use image::DynamicImage;

use super::{Masks, Rectangle};
use crate::error::refuse;
use crate::{PipelineError, Size, picture};

const LIP_EXPANSION: f64 = 2.0;
/// No embedding has more numbers.
const MOST_NUMBERS: usize = 1 << 18;
const EMBEDDING: &str = "a list of numbers, or null for a picture in which no face was found";

/// Whose face a portrait shows, and where. Each of the three comes from its own field, or else from the `file`.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Face {
    /// A JSON object with `embedding`, a list of numbers, and with `face` and `lips`, each `[left, top, right, bottom]`.
    pub file: Option<PathBuf>,
    /// A `.pt` or `.safetensors` file that holds InsightFace's embedding alone, or such a JSON file.
    pub embedding: Option<PathBuf>,
    /// The rectangle around the face's outline.
    pub face: Option<Rectangle>,
    /// That around the lips.
    pub lips: Option<Rectangle>,
}

/// A picture of a face, with the face's embedding and rectangles.
#[derive(Clone)]
pub struct Portrait {
    path: PathBuf,
    pub(super) picture: DynamicImage,
    /// With the file that it came from. There is none if no face was found.
    pub(super) embedding: (PathBuf, Option<Vec<f32>>),
    face: Rectangle,
    lips: Rectangle,
}

impl Face {
    /// All three from this [`file`](Self::file).
    pub fn from_file(file: impl Into<PathBuf>) -> Self {
        Self { file: Some(file.into()), ..Self::default() }
    }

    fn rectangle(&self, own: Option<Rectangle>, option: &str, key: &str) -> Result<Rectangle, PipelineError> {
        match (own, &self.file) {
            (Some(own), _) => Ok(own),
            (None, Some(file)) => {
                let [left, top, right, bottom] =
                    JsonFile::open(file)?.require(key, "[left, top, right, bottom]")?;
                Ok(Rectangle::new(left, top, right, bottom))
            }
            (None, None) => refuse(option, "LEFT,TOP,RIGHT,BOTTOM, or a --face file", "neither"),
        }
    }
}

impl Portrait {
    /// Reads the picture and the `face`, whose rectangles are in the pixels of the upright picture.
    ///
    /// A rectangle may reach past a border, and then slides inward, but its centre must lie in the picture.
    pub fn open(path: &Path, face: &Face) -> Result<Self, PipelineError> {
        let Some(source) = face.embedding.as_ref().or(face.file.as_ref()) else {
            return refuse("face_emb", "a file with the face's embedding, or a --face file", "neither");
        };
        let portrait = Self {
            path: path.to_owned(),
            picture: picture::open(path)?,
            embedding: (source.clone(), read_embedding(source)?),
            face: face.rectangle(face.face, "face_box", "face")?,
            lips: face.rectangle(face.lips, "lip_box", "lips")?,
        };
        portrait.check()?;
        Ok(portrait)
    }

    fn check(&self) -> Result<(), FileError> {
        let size = Size::of(&self.picture);
        let whole = Rectangle::new(0.0, 0.0, size.width as f64, size.height as f64);
        for (name, rectangle) in [("face", self.face), ("lip", self.lips)] {
            let expected = if !rectangle.has_area() {
                format!("a {name} rectangle of LEFT,TOP,RIGHT,BOTTOM that is at least a pixel wide and high")
            } else if !whole.holds_centre_of(&rectangle) {
                format!("a {name} rectangle within its {size} pixels")
            } else if !self.face.holds_centre_of(&rectangle) {
                format!("a lip rectangle within the face's, {}", self.face)
            } else {
                continue;
            };
            return Err(FileError::malformed(&self.path, expected, rectangle));
        }
        let area = |rectangle: Rectangle| rectangle.spans.iter().map(|[from, to]| to - from).product::<f64>();
        if area(self.lips) >= area(self.face) {
            let expected = format!("a lip rectangle that is smaller than the face's, {}", self.face);
            return Err(FileError::malformed(&self.path, expected, self.lips));
        }
        Ok(())
    }

    pub(super) fn masks(&self, face_expansion: f64) -> Result<Masks, FileError> {
        let size = Size::of(&self.picture);
        Masks::around(size, (self.face, face_expansion), (self.lips, LIP_EXPANSION)).ok_or_else(|| {
            let expected =
                "a face and lips that still show when the picture is 64 pixels wide; cut it closer";
            FileError::malformed(&self.path, expected, format!("{} and {} in {size}", self.face, self.lips))
        })
    }
}

impl std::fmt::Debug for Portrait {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Portrait").field("path", &self.path).finish_non_exhaustive()
    }
}

/// A file that says that no face was found gives none.
pub(crate) fn read_embedding(path: &Path) -> Result<Option<Vec<f32>>, FileError> {
    let values = if ends_in(path, &["pt", "pth", "bin", "safetensors"]) {
        let Some(array) = LoneArray::open(path)? else { return Ok(None) };
        let (shape, count) = (array.shape(), array.shape().iter().product());
        if shape.last() != Some(&count) || count > MOST_NUMBERS {
            return Err(FileError::malformed(path, "one face's embedding", format!("the shape {shape:?}")));
        }
        array.floats(0..count)?
    } else if ends_in(path, &["npy", "npz"]) {
        let expected = "an embedding that `torch.save` has written, or one in a JSON file";
        return Err(FileError::malformed(path, expected, "NumPy's own format"));
    } else {
        let json = JsonFile::open(path)?;
        if json.keys().get("embedding").is_some_and(|value| value.is_null()) {
            return Ok(None);
        }
        json.require("embedding", EMBEDDING)?
    };
    if values.iter().any(|value| !value.is_finite()) {
        return Err(FileError::malformed(path, "an embedding of finite numbers", "a NaN or an infinity"));
    }
    Ok(Some(values))
}

//! DreamBooth's prior preservation: pictures of the subject's class, on which the model must stay as good as it was.

use std::fs;
use std::path::{Path, PathBuf};

use gradzoo_ops::files::FileError;

use super::FineTune;
use super::output::is_within;
use crate::data::{Catalogue, pictures_in};
use crate::error::{refuse, within};
use crate::once::make_once;
use crate::{Data, Event, Pipeline, PipelineError, Sampling};

/// Each step also trains on as many class pictures as it has subjects.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Prior {
    /// The folder of the class pictures. The model draws those that are missing, before it trains.
    pub folder: PathBuf,
    /// What they show, such as `a photo of a dog`.
    pub prompt: String,
    /// How many are used. The default is 100.
    pub count: usize,
    /// What their loss is multiplied by. The default is 1.
    pub weight: f64,
}

impl Prior {
    /// With the defaults.
    pub fn new(folder: impl Into<PathBuf>, prompt: impl Into<String>) -> Self {
        Self { folder: folder.into(), prompt: prompt.into(), count: 100, weight: 1.0 }
    }

    pub(super) fn validate(&self, data: &Data) -> Result<(), PipelineError> {
        within("num_class_images", self.count, 1..=1_000_000)?;
        within("prior_loss_weight", self.weight, 0.0..=1000.0)?;
        if data.is_clip {
            return refuse("with_prior_preservation", "pictures", "a clip");
        }
        if is_within(&data.path, &self.folder) {
            return refuse(
                "class_data_dir",
                "a folder that does not hold the subjects",
                self.folder.display(),
            );
        }
        Ok(())
    }

    /// The class pictures, after `pipeline` has drawn those that are missing.
    ///
    /// A picture follows from its number. So a killed run draws the same ones later, and processes need not talk:
    /// each begins with its own share, and then draws what it still does not find.
    pub(super) fn catalogue(
        &self,
        tune: &FineTune,
        pipeline: &Pipeline,
        tell: &dyn Fn(Event<'_>),
    ) -> Result<Catalogue, PipelineError> {
        fs::create_dir_all(&self.folder).map_err(|source| FileError::write(&self.folder, source))?;
        let mut pictures = pictures_in(&self.folder, &[&tune.output])?;
        pictures.retain(|picture| !self.is_drawn(picture));
        pictures.truncate(self.count);
        let numbers = 0..self.count - pictures.len();
        pictures.extend(numbers.clone().map(|number| self.path(number)));

        let mut missing = Vec::from_iter(numbers.filter(|&number| !self.path(number).exists()));
        let (process, processes) = (tune.transport.process(), tune.transport.processes().unwrap_or(1));
        missing.sort_by_key(|number| number % processes != process);
        if !missing.is_empty() {
            tell(Event::Note(&format!(
                "drawing {} class pictures into {}",
                missing.len(),
                self.folder.display()
            )));
        }
        for (done, &number) in missing.iter().enumerate() {
            tell(Event::Drawing { done, of: missing.len() });
            let path = self.path(number);
            if path.exists() {
                continue;
            }
            let sampling = Sampling { seed: number as u64, ..pipeline.usual_sampling(&self.prompt) };
            let picture = pipeline.sample(&sampling, |_| {})?;
            make_once(&path, &tune.output, || Ok(picture.save(&path)?))?;
        }
        Ok(Catalogue::of_pictures(pictures, &self.prompt, "--class_prompt"))
    }

    fn path(&self, number: usize) -> PathBuf {
        self.folder.join(format!("class-{number:05}.png"))
    }

    fn is_drawn(&self, picture: &Path) -> bool {
        let number = || picture.file_stem()?.to_str()?.strip_prefix("class-")?.parse().ok();
        // One with a number past the count is not asked for by that number, so it stands in like any other picture.
        number().is_some_and(|number| number < self.count && self.path(number) == picture)
    }
}

//! A tiny Stable Diffusion that learns to draw a few shapes.

use std::fmt;
use std::path::Path;

use burn::tensor::Device;
use image::RgbImage;

use super::tools::{PAPER, check_is_empty, distance, finish, make_base, painted, save_captioned, sheet};
use crate::error::{refuse, within};
use crate::{Data, Decay, Event, FineTune, ModelSource, Pipeline, PipelineError, Sampling};

/// A caption, a colour, and whether a point of the square from -1 to 1 is inside.
type Shape = (&'static str, [u8; 3], fn(f32, f32) -> bool);

const SHAPES: [Shape; 4] = [
    ("red disc", [220, 40, 40], |x, y| x.hypot(y) < 0.7),
    ("blue cross", [40, 70, 220], |x, y| x.abs().min(y.abs()) < 0.25 && x.abs().max(y.abs()) < 0.8),
    ("green wedge", [30, 160, 60], |x, y| y < 0.7 && 2.0 * x.abs() < y + 0.8),
    ("gold frame", [235, 180, 20], |x, y| (0.4..0.8).contains(&x.abs().max(y.abs()))),
];

/// Trains a tiny model from nothing on a few shapes that it draws.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Demo {
    /// How many shapes, from 2 to 4.
    pub shapes: usize,
    /// The side of a picture, a multiple of 8.
    pub side: usize,
    /// The steps of the fine-tune. The VAE gets half as many.
    pub steps: u64,
}

/// How close each sample came. It displays as a line for each.
#[derive(Clone, Debug)]
pub struct Likeness(Vec<(&'static str, f64, f64)>);

impl Default for Demo {
    fn default() -> Self {
        Self { shapes: 4, side: 32, steps: 800 }
    }
}

impl Demo {
    /// Fills `folder` with `pictures/`, the untrained `base/`, the `tuned/` model and `samples.png`, in which the
    /// rows are the pictures, the samples before, and the samples after.
    pub fn run(
        &self,
        folder: &Path,
        device: &Device,
        tell: &(dyn Fn(Event<'_>) + Sync),
    ) -> Result<Likeness, PipelineError> {
        within("shapes", self.shapes, 2..=SHAPES.len())?;
        within("max_train_steps", self.steps, 1..=1_000_000)?;
        if !((16..=128).contains(&self.side) && self.side.is_multiple_of(8)) {
            return refuse("resolution", "a multiple of 8 from 16 to 128", self.side);
        }
        check_is_empty(folder)?;
        let (shapes, [data, base, tuned]) =
            (&SHAPES[..self.shapes], ["pictures", "base", "tuned"].map(|name| folder.join(name)));
        let pictures = Vec::from_iter(shapes.iter().map(|shape| self.draw(shape)));
        for ((caption, ..), picture) in shapes.iter().zip(&pictures) {
            save_captioned(&data, caption, picture, caption)?;
        }
        make_base(&base, &pictures, self.steps.div_ceil(2), device, tell)?;

        tell(Event::Note("training the UNet and the text encoder"));
        let mut tune = FineTune::new(ModelSource::new(&base), Data::pictures(data), &tuned);
        (tune.selection.full, tune.selection.text_encoders, tune.data.cache_latents) = (true, true, true);
        (tune.steps, tune.batch_size) = (Some(self.steps), self.shapes);
        (tune.learning_rate, tune.warm_up, tune.decay) = (Some(4e-3), self.steps / 20, Decay::Cosine);
        finish(tune, device, tell)?;

        let mut rows = vec![pictures];
        for model in [base, tuned] {
            let pipeline = Pipeline::load(&ModelSource::new(model), device)?;
            let sample = |(seed, (caption, ..)): (u64, &Shape)| {
                let sampling = Sampling { guidance: 1.0, steps: 10, seed, ..Sampling::new(*caption) };
                Ok(pipeline.sample(&sampling, |_| {})?.rounded().swap_remove(0))
            };
            rows.push((0..).zip(shapes).map(sample).collect::<Result<_, PipelineError>>()?);
        }
        sheet(&rows).save(&folder.join("samples.png"))?;
        let likeness = |(index, sample): (usize, &RgbImage)| {
            let mut distances = Vec::from_iter(rows[0].iter().map(|picture| distance(sample, picture)));
            (shapes[index].0, distances.remove(index), distances.into_iter().fold(f64::INFINITY, f64::min))
        };
        Ok(Likeness(rows[2].iter().enumerate().map(likeness).collect()))
    }

    fn draw(&self, (_, colour, is_inside): &Shape) -> RgbImage {
        painted(self.side, |x, y| if is_inside(x, y) { *colour } else { PAPER })
    }
}

impl Likeness {
    /// Whether every sample is less than half as far from its own picture as from any other.
    pub fn passed(&self) -> bool {
        self.0.iter().all(|(_, own, other)| 2.0 * own < *other)
    }
}

impl fmt::Display for Likeness {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|(caption, own, other)| {
            writeln!(f, "{caption:12} {own:5.1} of 255 from its picture, {other:5.1} from the nearest other")
        })
    }
}

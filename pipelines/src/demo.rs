//! A whole fine-tune in small, with nothing downloaded: pictures, a VAE, a model that learns them, and samples.

use std::fmt;
use std::path::Path;

use burn::tensor::{Device, Tensor};
use gradzoo_models::Vae;
use gradzoo_ops::files::{FileError, write_atomically, write_json};
use gradzoo_ops::{Precision, Rng, params};
use gradzoo_training::{LossError, Objective, StepConfig, Trainer};
use image::{Rgb, RgbImage, imageops};
use serde_json::json;

use crate::error::{refuse, within};
use crate::fitting::{Fitted, Interpolation};
use crate::{
    ClipTokenizer, Data, Decay, Ending, Event, FineTune, Frames, ModelSource, Pipeline, PipelineError,
    Sampling, Size,
};

/// A caption, a colour, and whether a point of the square from -1 to 1 is inside.
type Shape = (&'static str, [u8; 3], fn(f32, f32) -> bool);

const SHAPES: [Shape; 4] = [
    ("red disc", [220, 40, 40], |x, y| x.hypot(y) < 0.7),
    ("blue cross", [40, 70, 220], |x, y| x.abs().min(y.abs()) < 0.25 && x.abs().max(y.abs()) < 0.8),
    ("green wedge", [30, 160, 60], |x, y| y < 0.7 && 2.0 * x.abs() < y + 0.8),
    ("gold frame", [235, 180, 20], |x, y| (0.4..0.8).contains(&x.abs().max(y.abs()))),
];
const PAPER: [u8; 3] = [240; 3];
const POSITIONS: usize = 12;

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
        if folder.read_dir().is_ok_and(|mut entries| entries.next().is_some()) {
            return Err(
                FileError::malformed(folder, "a new or an empty folder", "one with files in it").into()
            );
        }
        let (shapes, [data, base, tuned]) =
            (&SHAPES[..self.shapes], ["pictures", "base", "tuned"].map(|name| folder.join(name)));
        let pictures = Vec::from_iter(shapes.iter().map(|shape| self.draw(shape)));
        std::fs::create_dir_all(&data).map_err(|source| FileError::write(&data, source))?;
        for ((caption, ..), picture) in shapes.iter().zip(&pictures) {
            Frames::of(picture.clone()).save(&data.join(format!("{caption}.png")))?;
            write_atomically(&data.join(format!("{caption}.txt")), caption.as_bytes())?;
        }
        tell(Event::Note("training a VAE on the pictures"));
        self.make_base(&base, &pictures, device, tell)?;

        tell(Event::Note("training the UNet and the text encoder"));
        let mut tune = FineTune::new(ModelSource::new(&base), Data::pictures(data), &tuned);
        (tune.selection.full, tune.selection.text_encoders, tune.data.cache_latents) = (true, true, true);
        (tune.steps, tune.batch_size, tune.checkpoint_every) = (Some(self.steps), self.shapes, 0);
        (tune.learning_rate, tune.warm_up, tune.decay) = (Some(4e-3), self.steps / 20, Decay::Cosine);
        tune.devices = vec![device.clone()];
        if let Ending::NotTraining(Some(report)) = tune.run(tell)? {
            return Err(FileError::malformed(&base, "a model that trains", report).into());
        }

        let mut rows = vec![pictures];
        for model in [base, tuned] {
            let pipeline = Pipeline::load(&ModelSource::new(model), device)?;
            let sample = |(seed, (caption, ..)): (u64, &Shape)| {
                let sampling = Sampling { guidance: 1.0, steps: 10, seed, ..Sampling::new(*caption) };
                Ok(pipeline.sample(&sampling, |_| {})?.rounded().swap_remove(0))
            };
            rows.push((0..).zip(shapes).map(sample).collect::<Result<_, PipelineError>>()?);
        }
        let side = self.side as u32;
        let sheet = RgbImage::from_fn(side * shapes.len() as u32, 3 * side, |x, y| {
            rows[(y / side) as usize][(x / side) as usize][(x % side, y % side)]
        });
        let sheet =
            imageops::resize(&sheet, 4 * sheet.width(), 4 * sheet.height(), imageops::FilterType::Nearest);
        Frames::of(sheet).save(&folder.join("samples.png"))?;
        let likeness = |(index, sample): (usize, &RgbImage)| {
            let mut distances = Vec::from_iter(rows[0].iter().map(|picture| distance(sample, picture)));
            (shapes[index].0, distances.remove(index), distances.into_iter().fold(f64::INFINITY, f64::min))
        };
        Ok(Likeness(rows[2].iter().enumerate().map(likeness).collect()))
    }

    fn draw(&self, (_, colour, is_inside): &Shape) -> RgbImage {
        let place = |pixel: u32| (2 * pixel + 1) as f32 / self.side as f32 - 1.0;
        RgbImage::from_fn(self.side as u32, self.side as u32, |x, y| {
            Rgb(if is_inside(place(x), place(y)) { *colour } else { PAPER })
        })
    }

    /// Writes a model with random weights, but for a VAE that knows the `pictures`.
    fn make_base(
        &self,
        base: &Path,
        pictures: &[RgbImage],
        device: &Device,
        tell: &dyn Fn(Event<'_>),
    ) -> Result<(), PipelineError> {
        let tokenizer = ClipTokenizer::of_letters(base)?;
        tokenizer.save(&base.join("tokenizer"), POSITIONS)?;
        let configs = json!({
            "text_encoder/config.json": {
                "architectures": ["CLIPTextModel"], "vocab_size": tokenizer.size(), "max_position_embeddings": POSITIONS,
                "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2,
            },
            "unet/config.json": {
                "_class_name": "UNet2DConditionModel", "sample_size": self.side / 4, "block_out_channels": [32, 32],
                "down_block_types": ["CrossAttnDownBlock2D", "DownBlock2D"], "up_block_types": ["UpBlock2D", "CrossAttnUpBlock2D"],
                "layers_per_block": 1, "norm_num_groups": 4, "attention_head_dim": 2, "cross_attention_dim": 16,
            },
            "vae/config.json": {
                "_class_name": "AutoencoderKL", "block_out_channels": [8, 16, 16], "norm_num_groups": 2, "scaling_factor": 1,
                "down_block_types": vec!["DownEncoderBlock2D"; 3], "up_block_types": vec!["UpDecoderBlock2D"; 3],
            },
            "scheduler/scheduler_config.json": {
                "_class_name": "DDIMScheduler", "beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear",
                "prediction_type": "v_prediction", "rescale_betas_zero_snr": true, "timestep_spacing": "trailing", "clip_sample": false,
            },
        });
        configs
            .as_object()
            .into_iter()
            .flatten()
            .try_for_each(|(name, config)| write_json(&base.join(name), config))?;
        let mut pipeline =
            Pipeline::load(&ModelSource { random_weights: true, ..ModelSource::new(base) }, device)?;

        let (device, size, steps) =
            (device.clone().autodiff(), Size::square(self.side), self.steps.div_ceil(2));
        let pixels = pictures.iter().map(|picture| {
            Fitted::new(&picture.clone().into(), size, 0.5, Interpolation::default()).to_tensor(&device)
        });
        let (batch, vae) = ([Tensor::cat(pixels.collect(), 0)], params::replica(&pipeline.vae, &device));
        let mut trainer =
            Trainer::new(&params::set_trainable(vae, |_| true), &device, StepConfig::new().clip_norm(1.0))?;
        for step in 0..steps {
            let learning_rate = 1e-2 * f64::min((step + 1) as f64 / 10.0, 1.0 - step as f64 / steps as f64);
            trainer.set_learning_rate(learning_rate);
            tell(Event::Step {
                done: step + 1,
                of: steps,
                loss: trainer.step(&Reconstruction, &batch)?.loss(),
                learning_rate,
            });
        }
        pipeline.vae = trainer.into_model();
        Ok(pipeline.save(base, Precision::F32)?)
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

/// The root of the mean squared difference.
fn distance(a: &RgbImage, b: &RgbImage) -> f64 {
    (a.iter().zip(b.iter()).map(|(a, b)| f64::from(a.abs_diff(*b)).powi(2)).sum::<f64>() / a.len() as f64)
        .sqrt()
}

/// The pictures must come back from latents that have a deviation of 1, and noise of a fifth of that.
struct Reconstruction;

impl Objective<Vae> for Reconstruction {
    type Batch = Tensor<4>;

    fn loss(&self, vae: &Vae, pictures: &Tensor<4>, rng: &mut Rng) -> Result<Tensor<1>, LossError> {
        let (mean, log_variance) = vae.encode(pictures.clone())?;
        let noise = rng.normal(&mean.dims(), 0.2, &mean.device()).into_ranked::<4>();
        let error = (vae.decode(mean.clone() + noise)? - pictures.clone()).square().mean();
        Ok(error
            + ((mean.square().mean() - 1.0).square() + (log_variance + 5.0).square().mean() * 0.1) * 0.02)
    }

    fn draws_from_burn(&self) -> bool {
        false
    }
}

//! A tiny Tune-A-Video that turns a moving red disc blue.

use std::fmt;
use std::path::Path;

use burn::tensor::Device;
use gradzoo_ops::Rng;
use gradzoo_ops::files::write_json;
use image::RgbImage;
use serde_json::json;

use super::tools::{
    PAPER, Tell, check_is_empty, finish, make_base, painted, save_captioned, save_frames, sheet,
};
use crate::error::within;
use crate::{Data, Decay, Event, FineTune, Inverted, ModelSource, Pipeline, PipelineError, Sampling};

const SIDE: usize = 32;
const RED: (&str, [u8; 3]) = ("red disc", [220, 40, 40]);
const BLUE: (&str, [u8; 3]) = ("blue disc", [40, 70, 220]);
const PICTURES: usize = 128;
const FRAMES: usize = 8;
/// How far from the middle a disc's centre may be, where the border is at 1.
const REACH: f32 = 0.55;
/// The most that an edited disc may be from its place, in pixels. It travels 14 across.
const MOST_ASTRAY: f64 = 2.0;
/// Inflating turns the self-attentions to other frames. A model this small would lean on them too much to survive that.
const ALL_BUT_SELF_ATTENTION: [&str; 8] =
    ["text_encoder", "time_embedding", "conv_*", "resnets", "*samplers", "proj_*", "attn2", "ff"];

/// Trains a tiny model on pictures of discs, tunes it on a clip of a red one that moves, and edits that clip.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct EditDemo {
    /// The steps on the pictures. The VAE gets half as many, and the clip an eighth.
    pub steps: u64,
}

/// How the edit has come out, in its worst frame. It displays as two lines.
#[derive(Clone, Debug)]
pub struct EditScore {
    /// In pixels, from the disc of the source clip.
    astray: f64,
    /// Of 255, the distance of its colour from blue, and from red.
    from_blue: f64,
    from_red: f64,
}

impl Default for EditDemo {
    fn default() -> Self {
        Self { steps: 1600 }
    }
}

impl EditDemo {
    /// Fills `folder` with `pictures/`, `clip/`, the models, `edit.gif` and `edit.png`, in which the rows are the clip
    /// and its edit.
    pub fn run(
        &self,
        folder: &Path,
        device: &Device,
        tell: &(dyn Fn(Event<'_>) + Sync),
    ) -> Result<EditScore, PipelineError> {
        within("max_train_steps", self.steps, 1..=1_000_000)?;
        check_is_empty(folder)?;
        let [drawing, clip, tuned] = ["drawing", "clip", "tuned"].map(|name| folder.join(name));
        self.train_on_pictures(folder, &drawing, device, tell)?;

        tell(Event::Note("tuning it on a clip, as Tune-A-Video"));
        let along = |frame: usize| 2.0 * frame as f32 / (FRAMES - 1) as f32 - 1.0;
        let path = (0..FRAMES).map(along).map(|x| [0.45 * x, 0.7 * x * x - 0.35]);
        let source = Vec::from_iter(path.map(|centre| disc(centre, RED.1)));
        save_frames(&clip, &source)?;
        let mut tune = FineTune::new(ModelSource::new(drawing), Data::clip(&clip, RED.0), &tuned);
        (tune.steps, tune.learning_rate) = (Some(self.steps.div_ceil(8).max(3)), Some(1e-3));
        finish(tune, device, tell)?;

        let pipeline = Pipeline::load(&ModelSource::new(tuned), device)?;
        let inverted = pipeline.invert(&Data::clip(clip, ""), Inverted::USUAL_STEPS, 0, tell, |_| {})?;
        let mut sampling = Sampling::edit(BLUE.0, &inverted);
        sampling.guidance = 2.0;
        let edit = pipeline.sample(&sampling, |_| {})?;
        edit.save(&folder.join("edit.gif"))?;
        let rows = [source, edit.rounded()];
        sheet(&rows).save(&folder.join("edit.png"))?;
        Ok(EditScore::of(&rows[0], &rows[1]))
    }

    /// Stands in for Stable Diffusion's own training, which also leaves some captions empty.
    fn train_on_pictures(
        &self,
        folder: &Path,
        output: &Path,
        device: &Device,
        tell: Tell<'_>,
    ) -> Result<(), PipelineError> {
        let (data, base, mut rng, mut pictures) =
            (folder.join("pictures"), folder.join("base"), Rng::new(0), Vec::new());
        for (number, (caption, colour)) in [RED, BLUE].into_iter().cycle().take(PICTURES).enumerate() {
            let picture = disc([(); 2].map(|()| REACH * (rng.below(201) as f32 / 100.0 - 1.0)), colour);
            save_captioned(&data, &number.to_string(), &picture, caption)?;
            pictures.push(picture);
        }
        make_base(&base, &pictures, self.steps.div_ceil(2), device, tell)?;
        // As in Stable Diffusion, the noisiest latent still shows where things are. These few pixels need more signal for that.
        let schedule = json!({
            "_class_name": "DDIMScheduler", "beta_start": 0.00085, "beta_end": 0.004, "beta_schedule": "scaled_linear",
            "prediction_type": "v_prediction", "clip_sample": false,
        });
        write_json(&base.join("scheduler/scheduler_config.json"), &schedule)?;

        tell(Event::Note("training the UNet and the text encoder on still discs"));
        let mut tune = FineTune::new(ModelSource::new(base), Data::pictures(data), output);
        (tune.selection.patterns, tune.data.cache_latents) =
            (ALL_BUT_SELF_ATTENTION.map(String::from).into(), true);
        (tune.steps, tune.batch_size, tune.data.caption_dropout) = (Some(self.steps), 8, 0.2);
        (tune.learning_rate, tune.warm_up, tune.decay) = (Some(4e-3), self.steps / 20, Decay::Cosine);
        finish(tune, device, tell)
    }
}

fn disc([across, down]: [f32; 2], colour: [u8; 3]) -> RgbImage {
    painted(SIDE, |x, y| if (x - across).hypot(y - down) < 0.4 { colour } else { PAPER })
}

/// The mean place and colour of all that is not paper: across, down, red, green and blue.
fn mean_of_ink(picture: &RgbImage) -> [f64; 5] {
    let (mut sums, mut count) = ([0.0; 5], 0.0);
    for (x, y, pixel) in picture.enumerate_pixels() {
        let colour = pixel.0.map(f64::from);
        if distance(&colour, &PAPER.map(f64::from)) > 100.0 {
            let own = [x.into(), y.into(), colour[0], colour[1], colour[2]];
            sums = std::array::from_fn(|index| sums[index] + own[index]);
            count += 1.0;
        }
    }
    sums.map(|sum| sum / f64::max(count, 1.0))
}

fn distance(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| (a - b).powi(2)).sum::<f64>().sqrt()
}

impl EditScore {
    fn of(source: &[RgbImage], edit: &[RgbImage]) -> Self {
        let mut score = Self { astray: 0.0, from_blue: 0.0, from_red: f64::INFINITY };
        for (source, edit) in source.iter().map(mean_of_ink).zip(edit.iter().map(mean_of_ink)) {
            score.astray = score.astray.max(distance(&source[..2], &edit[..2]));
            score.from_blue = score.from_blue.max(distance(&edit[2..], &BLUE.1.map(f64::from)));
            score.from_red = score.from_red.min(distance(&edit[2..], &RED.1.map(f64::from)));
        }
        score
    }

    /// Whether in every frame the disc is within two pixels of its place, and less than half as far from blue as from red.
    pub fn passed(&self) -> bool {
        self.astray <= MOST_ASTRAY && 2.0 * self.from_blue < self.from_red
    }
}

impl fmt::Display for EditScore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "the edited disc is at most {:.1} pixels from where the clip has it", self.astray)?;
        writeln!(
            f,
            "its colour is at most {:.0} from blue, and at least {:.0} from red",
            self.from_blue, self.from_red
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_edit_that_keeps_the_motion_and_changes_the_colour_passes() {
        let clip =
            |colour, speed: f32| Vec::from_iter([-0.5, 0.0, 0.5].map(|x| disc([speed * x, 0.1], colour)));
        let passes = |edit: Vec<RgbImage>| EditScore::of(&clip(RED.1, 1.0), &edit).passed();
        assert!(passes(clip(BLUE.1, 1.0)));
        assert_eq!([clip(RED.1, 1.0), clip(BLUE.1, 0.0), clip(PAPER, 1.0)].map(passes), [false; 3]);
    }
}

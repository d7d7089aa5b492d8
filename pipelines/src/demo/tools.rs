//! What the demos share: drawing, a VAE and a base model for what is drawn, and running a fine-tune.

use std::path::Path;

use burn::module::Module;
use burn::tensor::{Device, Tensor};
use gradzoo_models::Vae;
use gradzoo_ops::files::{FileError, write_atomically, write_json};
use gradzoo_ops::{Precision, Rng, params};
use gradzoo_training::{LossError, Objective, StepConfig, Trainer};
use image::{Rgb, RgbImage, imageops};
use serde_json::{Value, json};

use crate::fitting::{Fitted, Interpolation};
use crate::{ClipTokenizer, Ending, Event, FineTune, Frames, ModelSource, Pipeline, PipelineError, Size};

pub(super) type Tell<'a> = &'a (dyn Fn(Event<'_>) + Sync);

pub(super) const PAPER: [u8; 3] = [240; 3];
/// The deviation of a VAE's latents around their means.
const LATENT_NOISE: f32 = 0.3;
const POSITIONS: usize = 12;
/// The most pictures in a step of the VAE.
const VAE_BATCH: usize = 4;

pub(super) fn check_is_empty(folder: &Path) -> Result<(), FileError> {
    if folder.read_dir().is_ok_and(|mut entries| entries.next().is_some()) {
        return Err(FileError::malformed(folder, "a new or an empty folder", "one with files in it"));
    }
    Ok(())
}

pub(super) fn make_folder(folder: &Path) -> Result<(), FileError> {
    std::fs::create_dir_all(folder).map_err(|source| FileError::write(folder, source))
}

/// A picture of the `colour` at each point of the square from -1 to 1.
pub(super) fn painted(side: usize, colour: impl Fn(f32, f32) -> [u8; 3]) -> RgbImage {
    let place = |pixel: u32| (2 * pixel + 1) as f32 / side as f32 - 1.0;
    RgbImage::from_fn(side as u32, side as u32, |x, y| Rgb(colour(place(x), place(y))))
}

pub(super) fn save_captioned(
    folder: &Path,
    name: &str,
    picture: &RgbImage,
    caption: &str,
) -> Result<(), FileError> {
    make_folder(folder)?;
    Frames::of(picture.clone()).save(&folder.join(format!("{name}.png")))?;
    write_atomically(&folder.join(format!("{name}.txt")), caption.as_bytes())
}

pub(super) fn save_frames(folder: &Path, frames: &[RgbImage]) -> Result<(), FileError> {
    make_folder(folder)?;
    let save = |(number, frame): (usize, &RgbImage)| {
        Frames::of(frame.clone()).save(&folder.join(format!("{number}.png")))
    };
    frames.iter().enumerate().try_for_each(save)
}

/// Equally many square pictures in each row, four times as large.
pub(super) fn sheet(rows: &[Vec<RgbImage>]) -> Frames {
    let side = rows[0][0].width();
    let sheet = RgbImage::from_fn(side * rows[0].len() as u32, side * rows.len() as u32, |x, y| {
        rows[(y / side) as usize][(x / side) as usize][(x % side, y % side)]
    });
    Frames::of(imageops::resize(&sheet, 4 * sheet.width(), 4 * sheet.height(), imageops::FilterType::Nearest))
}

/// Runs a fine-tune on `device`, without checkpoints.
pub(super) fn finish(mut tune: FineTune, device: &Device, tell: Tell<'_>) -> Result<(), PipelineError> {
    (tune.devices, tune.checkpoint_every) = (vec![device.clone()], 0);
    match tune.run(tell)? {
        Ending::NotTraining(Some(report)) => Err(PipelineError::NotLearnt(report.to_string())),
        _ => Ok(()),
    }
}

/// Writes each entry of the object `configs` to the file that its key names.
pub(super) fn write_configs(folder: &Path, configs: &Value) -> Result<(), FileError> {
    configs
        .as_object()
        .into_iter()
        .flatten()
        .try_for_each(|(name, config)| write_json(&folder.join(name), config))
}

/// A latent has a quarter of the picture's side.
pub(super) fn vae_config() -> Value {
    json!({
        "_class_name": "AutoencoderKL", "block_out_channels": [8, 16, 16], "norm_num_groups": 2, "scaling_factor": 1,
        "down_block_types": vec!["DownEncoderBlock2D"; 3], "up_block_types": vec!["UpDecoderBlock2D"; 3],
    })
}

/// Writes a Stable Diffusion with random weights, but for a VAE that has had these `steps` on the `pictures`.
pub(super) fn make_base(
    base: &Path,
    pictures: &[RgbImage],
    steps: u64,
    device: &Device,
    tell: Tell<'_>,
) -> Result<(), PipelineError> {
    let (tokenizer, side) = (ClipTokenizer::of_letters(base)?, pictures[0].width());
    tokenizer.save(&base.join("tokenizer"), POSITIONS)?;
    let configs = json!({
        "text_encoder/config.json": {
            "architectures": ["CLIPTextModel"], "vocab_size": tokenizer.size(), "max_position_embeddings": POSITIONS,
            "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2,
        },
        "unet/config.json": {
            "_class_name": "UNet2DConditionModel", "sample_size": side / 4, "block_out_channels": [32, 32],
            "down_block_types": ["CrossAttnDownBlock2D", "DownBlock2D"], "up_block_types": ["UpBlock2D", "CrossAttnUpBlock2D"],
            "layers_per_block": 1, "norm_num_groups": 4, "attention_head_dim": 2, "cross_attention_dim": 16,
        },
        "vae/config.json": vae_config(),
        "scheduler/scheduler_config.json": {
            "_class_name": "DDIMScheduler", "beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear",
            "prediction_type": "v_prediction", "rescale_betas_zero_snr": true, "timestep_spacing": "trailing", "clip_sample": false,
        },
    });
    write_configs(base, &configs)?;
    let mut pipeline =
        Pipeline::load(&ModelSource { random_weights: true, ..ModelSource::new(base) }, device)?;
    pipeline.vae = trained_vae(&pipeline.vae, pictures, steps, device, tell)?;
    Ok(pipeline.save(base, Precision::F32)?)
}

pub(super) fn trained_vae(
    vae: &Vae,
    pictures: &[RgbImage],
    steps: u64,
    device: &Device,
    tell: Tell<'_>,
) -> Result<Vae, PipelineError> {
    tell(Event::Note("training a VAE on the pictures"));
    let (device, size) = (device.clone().autodiff(), Size::square(pictures[0].width() as usize));
    let tensor = |picture: &RgbImage| {
        Fitted::stretched(&picture.clone().into(), size, Interpolation::Nearest).to_tensor(&device)
    };
    let mut stream = Vec::from_iter(pictures.iter().map(tensor)).into_iter().cycle();
    let batch = || Tensor::cat(stream.by_ref().take(VAE_BATCH.min(pictures.len())).collect(), 0);
    trained(vae, &Reconstruction, batch, steps, &device, tell)
}

/// Trains all of a `model` that `train` does not take.
pub(super) fn trained<M: Module, O: Objective<M>>(
    model: &M,
    objective: &O,
    mut batch: impl FnMut() -> O::Batch,
    steps: u64,
    device: &Device,
    tell: Tell<'_>,
) -> Result<M, PipelineError> {
    let model = params::set_trainable(params::replica(model, device), |_| true);
    let mut trainer = Trainer::new(&model, device, StepConfig::new().clip_norm(1.0))?;
    for step in 0..steps {
        let learning_rate = 1e-2 * f64::min((step + 1) as f64 / 10.0, 1.0 - step as f64 / steps as f64);
        trainer.set_learning_rate(learning_rate);
        let loss = trainer.step(objective, &[batch()])?.loss();
        tell(Event::Step { done: step + 1, of: steps, loss, learning_rate });
    }
    Ok(trainer.into_model())
}

/// The pictures must come back from noisy latents. Those are held near the brightness and, more faintly, the hue of
/// a small picture, since a tiny VAE would otherwise mix up what is where.
struct Reconstruction;

impl Objective<Vae> for Reconstruction {
    type Batch = Tensor<4>;

    fn loss(&self, vae: &Vae, pictures: &Tensor<4>, rng: &mut Rng) -> Result<Tensor<1>, LossError> {
        let (mean, log_variance) = vae.encode(pictures.clone())?;
        let noise = rng.normal(&mean.dims(), LATENT_NOISE, &mean.device()).into_ranked::<4>();
        let error = (vae.decode(mean.clone() + noise)? - pictures.clone()).square().mean();
        let [batch, _, height, width] = mean.dims();
        let blocks = pictures.clone().reshape([3 * batch * height, 4, width, 4]).mean_dim(1).mean_dim(3);
        let colours = blocks.reshape([batch, 3, height, width]) - (f32::from(PAPER[0]) / 127.5 - 1.0);
        let brightness = colours.clone().mean_dim(1);
        let anchor = Tensor::cat(vec![brightness.clone() * 4.0, (colours - brightness) * 0.7], 1);
        let astray = (mean - anchor).square().mean();
        Ok(error + astray * 0.1 + (log_variance - 2.0 * LATENT_NOISE.ln()).square().mean() * 0.002)
    }

    fn draws_from_burn(&self) -> bool {
        false
    }
}

/// The root of the mean squared difference.
pub(super) fn distance(a: &RgbImage, b: &RgbImage) -> f64 {
    (a.iter().zip(b.iter()).map(|(a, b)| f64::from(a.abs_diff(*b)).powi(2)).sum::<f64>() / a.len() as f64)
        .sqrt()
}

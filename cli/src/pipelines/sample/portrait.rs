//! `sample` with Hallo, whose options have the names of the original's.

use std::path::{Path, PathBuf};

use clap::Args;
use gradzoo_conformance::devices::Device;
use gradzoo_pipelines::{
    Animation, Event, Face, Frames, HalloPipeline, ModelSource, PipelineError, Portrait, Rectangle, Sound,
    VideoWriter,
};

use super::Sample;
use crate::outputs;
use crate::pipelines::INTERRUPTED;
use crate::pipelines::progress::Progress;
use crate::terminal::{Outcome, print};

const OF_PROMPTS: [&str; 9] = [
    "prompt",
    "negative_prompt",
    "num_images_per_prompt",
    "lora",
    "lora_scale",
    "embedding",
    "use_karras_sigmas",
    "video",
    "fps",
];

#[derive(Args)]
#[command(rename_all = "snake_case", next_help_heading = "Animating with Hallo")]
#[group(requires_all = ["source_image", "driving_audio"], conflicts_with_all = OF_PROMPTS)]
pub(super) struct PortraitOptions {
    /// The portrait, which is stretched to the size
    #[arg(long, value_name = "FILE")]
    pub(super) source_image: Option<PathBuf>,
    /// The speech, as a WAV or through ffmpeg as another kind of file
    #[arg(long, value_name = "FILE")]
    driving_audio: Option<PathBuf>,
    /// A JSON file with the face's `embedding`, and the rectangles `face` and `lips`
    #[arg(long, value_name = "FILE")]
    face: Option<PathBuf>,
    /// The embedding alone, as a .pt or .safetensors file
    #[arg(long, value_name = "FILE")]
    face_emb: Option<PathBuf>,
    /// The face's rectangle in the portrait's pixels: LEFT,TOP,RIGHT,BOTTOM
    #[arg(long, value_name = "EDGES", allow_hyphen_values = true)]
    face_box: Option<Rectangle>,
    /// That of the lips
    #[arg(long, value_name = "EDGES", allow_hyphen_values = true)]
    lip_box: Option<Rectangle>,
    /// What the sides of the face's rectangle are multiplied by [default: 1.2]
    #[arg(long, value_name = "X")]
    face_expand_ratio: Option<f64>,
    /// How strongly the sound moves the pose [default: 1]
    #[arg(long, value_name = "X")]
    pose_weight: Option<f64>,
    /// How strongly it moves the face [default: 1]
    #[arg(long, value_name = "X")]
    face_weight: Option<f64>,
    /// How strongly it moves the lips [default: 1]
    #[arg(long, value_name = "X")]
    lip_weight: Option<f64>,
    /// The frames before a clip that it sees [default: 2]
    #[arg(long, value_name = "N")]
    n_motion_frames: Option<usize>,
    /// Mix up the two halves of the guidance as the original does, to compare with it
    #[arg(long)]
    original_tiling: bool,
}

impl PortraitOptions {
    pub(super) fn files(&self) -> impl Iterator<Item = &PathBuf> {
        [&self.source_image, &self.driving_audio, &self.face, &self.face_emb].into_iter().flatten()
    }
}

pub(super) fn animate(picture: &Path, options: &Sample, source: &ModelSource, device: &Device) -> Outcome {
    if source.stage_1.is_some() {
        return Err(
            "--stage1_ckpt_dir: expected a model that hears the sound, found the start of its training"
                .into(),
        );
    }
    options.check_outputs(options.output.as_slice(), source)?;
    if options.output.is_none() {
        Frames::check_path("sample.mp4".as_ref())?;
    }
    let (animation, progress) = (animation(picture, options)?, Progress::new());
    animation.notes().iter().for_each(|note| progress.show(Event::Note(note)));
    let pipeline = HalloPipeline::load_telling(source, device, &|event| progress.show(event))?;

    let claimed = options.output.is_none().then(|| outputs::claim_sample("mp4")).transpose()?;
    let path = claimed.as_ref().or(options.output.as_ref()).expect("one of the two is there");
    let write = || {
        let mut video = VideoWriter::create(path, HalloPipeline::FRAME_RATE, Some(animation.sound.path()))?;
        let litter = (video.scratch().to_owned(), claimed.clone());
        let clear_away = move || {
            std::fs::remove_dir_all(&litter.0).ok();
            litter.1.iter().for_each(|empty| drop(std::fs::remove_file(empty)));
            std::process::exit(INTERRUPTED.into());
        };
        ctrlc::set_handler(clear_away).ok();
        if !video.has_sound() {
            progress.show(Event::Note("the video has no sound, since only an .mp4 can hold one"));
        }
        pipeline.animate(
            &animation,
            |done, of| progress.step(done as u64, of as u64, ""),
            |clip| video.add(&clip),
        )?;
        Ok::<_, PipelineError>(video.finish()?)
    };
    write().inspect_err(|_| claimed.iter().for_each(|empty| drop(std::fs::remove_file(empty))))?;
    progress.aside(|| print(format_args!("wrote {}\n", path.display())))?;
    Ok(true)
}

fn animation(picture: &Path, options: &Sample) -> Result<Animation, PipelineError> {
    let (own, mut face) = (&options.portrait, Face::default());
    (face.file, face.embedding) = (own.face.clone(), own.face_emb.clone());
    (face.face, face.lips) = (own.face_box, own.lip_box);
    let sound = own.driving_audio.as_deref().expect("clap requires it beside the picture");
    let mut animation = Animation::new(Portrait::open(picture, &face)?, Sound::open(sound)?);

    animation.method = options.method().unwrap_or(animation.method);
    animation.steps = options.num_inference_steps.unwrap_or(animation.steps);
    animation.guidance = options.guidance_scale.unwrap_or(animation.guidance);
    (animation.size, animation.clip_frames) = (options.size(), options.num_frames);
    (animation.seed, animation.latents) = (options.seed, options.latents.clone());
    animation.weights =
        [own.pose_weight, own.face_weight, own.lip_weight].map(|weight| weight.unwrap_or(1.0));
    animation.face_expansion = own.face_expand_ratio.unwrap_or(animation.face_expansion);
    animation.motion_frames = own.n_motion_frames.unwrap_or(animation.motion_frames);
    animation.original_tiling = own.original_tiling;
    animation.validate().map(|()| animation)
}

//! The options that say what a model learns.

use std::path::PathBuf;

use clap::{Args, ValueEnum};
use gradzoo_pipelines::{Buckets, Data, Drops, Interpolation, Property, Size};

use super::script::Defaults;

#[derive(Args)]
#[command(rename_all = "snake_case", next_help_heading = "Data")]
pub(super) struct DataOptions {
    /// A folder of pictures, with a .txt caption beside each unless there is one prompt; for Hallo, a prepared set or its JSON list
    #[arg(long, visible_aliases = ["instance_data_dir", "data", "train_meta_paths"], value_name = "DIR", required_unless_present_any = ["video", "dataset_name"])]
    train_data_dir: Option<PathBuf>,
    /// The same, for a data set that has been saved as an image folder
    #[arg(long, value_name = "DIR", value_parser = local_folder, conflicts_with_all = ["train_data_dir", "video"])]
    dataset_name: Option<PathBuf>,
    /// An mp4, a GIF or a folder of frames, for Tune-A-Video
    #[arg(
        long,
        alias = "video_path",
        value_name = "PATH",
        conflicts_with = "train_data_dir",
        requires = "instance_prompt"
    )]
    video: Option<PathBuf>,
    /// One prompt for all
    #[arg(long, visible_alias = "prompt", value_name = "TEXT")]
    instance_prompt: Option<String>,
    /// The key of the captions in a metadata.jsonl [default: text]
    #[arg(long, value_name = "KEY")]
    caption_column: Option<String>,
    /// For a new token, use built-in prompts and not the captions [default: object, if there are no captions]
    #[arg(long, value_name = "KIND", requires = "placeholder_token")]
    learnable_property: Option<Learnable>,
    /// The share of the samples whose caption is left empty
    #[arg(long, visible_aliases = ["caption_dropout", "caption_dropout_rate"], value_name = "X", default_value_t = 0.0)]
    proportion_empty_prompts: f64,
    /// Shuffle the parts between a caption's commas
    #[arg(long)]
    shuffle_caption: bool,
    /// How many of the first parts keep their places
    #[arg(long, value_name = "N", default_value_t = 0)]
    keep_tokens: usize,
    /// The passes over the pictures in an epoch [default: 1, or 100 for a token alone]
    #[arg(long, value_name = "N")]
    repeats: Option<usize>,
    /// Use at most this many pictures, which the seed chooses
    #[arg(long, value_name = "N")]
    max_train_samples: Option<usize>,
    /// A side, or WIDTHxHEIGHT [default: the model's own]
    #[arg(long, value_name = "SIZE")]
    resolution: Option<Size>,
    /// Train each picture at the one of diffusers' eleven shapes that is most like its own
    #[arg(long)]
    use_aspect_ratio_buckets: bool,
    /// The same with these sizes, each with the height first, such as '512,512;640,384'
    #[arg(long, value_name = "SIZES", value_delimiter = ';', value_parser = height_and_width)]
    aspect_ratio_buckets: Vec<Size>,
    /// The same with kohya's grid of sizes
    #[arg(long, conflicts_with_all = ["use_aspect_ratio_buckets", "aspect_ratio_buckets"])]
    enable_bucket: bool,
    /// Its shortest side [default: half of the resolution]
    #[arg(long, value_name = "N", requires = "enable_bucket")]
    min_bucket_reso: Option<usize>,
    /// Its longest side [default: twice the resolution]
    #[arg(long, value_name = "N", requires = "enable_bucket")]
    max_bucket_reso: Option<usize>,
    /// Its spacing [default: 64, or for a resolution below 512 an eighth of it]
    #[arg(long, value_name = "N", requires = "enable_bucket")]
    bucket_reso_steps: Option<usize>,
    /// How pictures are scaled [default: lanczos, or for Hallo bilinear]
    #[arg(long, value_name = "NAME")]
    image_interpolation_mode: Option<Filter>,
    /// Cut pictures around their centre and not at random, or a clip and not stretch it
    #[arg(long)]
    center_crop: bool,
    /// Mirror half of them [default: for a token alone]
    #[arg(long)]
    random_flip: bool,
    /// Mirror none
    #[arg(long, conflicts_with = "random_flip")]
    no_random_flip: bool,
    /// Put each through the VAE only once, cut around its centre
    #[arg(long)]
    cache_latents: bool,
    /// How many frames are used [default: all of a clip, up to 24, or for Hallo 14 at a time]
    #[arg(long, value_name = "N")]
    n_sample_frames: Option<usize>,
    /// The first of them, from 0
    #[arg(long, value_name = "N", default_value_t = 0)]
    sample_start_idx: usize,
    /// The distance between them
    #[arg(long, value_name = "N", default_value_t = 1)]
    sample_frame_rate: usize,
    /// For Hallo, the frames before a clip that it sees
    #[arg(long, value_name = "N", default_value_t = 2)]
    n_motion_frames: usize,
    /// For Hallo, the share of the micro-batches without the reference image
    #[arg(long, value_name = "X", default_value_t = Drops::default().image)]
    uncond_img_ratio: f64,
    /// That without the sound
    #[arg(long, value_name = "X", default_value_t = Drops::default().audio)]
    uncond_audio_ratio: f64,
    /// That with grey motion frames
    #[arg(long, value_name = "X", default_value_t = Drops::default().motion)]
    start_ratio: f64,
}

#[derive(Clone, Copy, ValueEnum)]
enum Filter {
    Lanczos,
    Bicubic,
    Bilinear,
    Nearest,
}

#[derive(Clone, Copy, ValueEnum)]
enum Learnable {
    Object,
    Style,
}

impl DataOptions {
    pub(super) fn data(self, defaults: &Defaults) -> Data {
        let (buckets, is_clip) = (self.buckets(), self.video.is_some());
        let mut data =
            Data::pictures(self.video.or(self.train_data_dir).or(self.dataset_name).unwrap_or_default());
        (data.is_clip, data.prompt) = (is_clip, self.instance_prompt);
        if let Some(column) = self.caption_column {
            data.caption_column = column;
            data.prompt.take_if(|_| defaults.prefers_captions);
        }
        data.property = match self.learnable_property {
            Some(Learnable::Object) => Some(Property::Object),
            Some(Learnable::Style) => Some(Property::Style),
            None => defaults.property,
        };
        (data.caption_dropout, data.shuffle_caption, data.keep_tokens) =
            (self.proportion_empty_prompts, self.shuffle_caption, self.keep_tokens);
        (data.repeats, data.most_samples) =
            (self.repeats.unwrap_or(defaults.repeats), self.max_train_samples);
        (data.size, data.buckets, data.center_crop) = (self.resolution, buckets, self.center_crop);
        data.interpolation = match self.image_interpolation_mode {
            Some(Filter::Lanczos) => Interpolation::Lanczos,
            Some(Filter::Bicubic) => Interpolation::Bicubic,
            Some(Filter::Bilinear) => Interpolation::Bilinear,
            Some(Filter::Nearest) => Interpolation::Nearest,
            None => defaults.interpolation,
        };
        data.random_flip = (self.random_flip || defaults.flips) && !self.no_random_flip;
        (data.frames, data.first_frame, data.frame_step) =
            (self.n_sample_frames, self.sample_start_idx, self.sample_frame_rate);
        (data.drops.image, data.drops.audio) = (self.uncond_img_ratio, self.uncond_audio_ratio);
        (data.drops.motion, data.motion_frames) = (self.start_ratio, self.n_motion_frames);
        data.cache_latents = self.cache_latents;
        data
    }

    fn buckets(&self) -> Option<Buckets> {
        if !self.aspect_ratio_buckets.is_empty() {
            return Some(Buckets::Sizes(self.aspect_ratio_buckets.clone()));
        }
        if self.enable_bucket {
            let (least, most, step) = (self.min_bucket_reso, self.max_bucket_reso, self.bucket_reso_steps);
            return Some(Buckets::Grid { least, most, step });
        }
        self.use_aspect_ratio_buckets.then_some(Buckets::Ratios)
    }
}

fn local_folder(name: &str) -> Result<PathBuf, &'static str> {
    let folder = Some(PathBuf::from(name)).filter(|folder| folder.is_dir());
    folder.ok_or(
        "expected a folder of pictures; a data set is not downloaded, so save it as an image folder first",
    )
}

fn height_and_width(text: &str) -> Result<Size, &'static str> {
    let sides = text
        .split_once(',')
        .and_then(|(height, width)| height.trim().parse().ok().zip(width.trim().parse().ok()));
    sides
        .map(|(height, width)| Size::new(width, height))
        .ok_or("expected HEIGHT,WIDTH pairs, such as '512,512;640,384'")
}

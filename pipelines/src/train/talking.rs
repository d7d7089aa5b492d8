//! A fine-tune of Hallo's second stage.

use std::ops::Range;
use std::path::Path;

use burn::tensor::{Device, Tensor};
use gradzoo_conformance::{Exemption, Recipe, Verdict};
use gradzoo_families::{Family, HalloClips, HalloFamily};
use gradzoo_models::{Hallo, Method, Sampler, Wav2Vec2};
use gradzoo_ops::{AnyTensor, Rng, params};

use super::FineTune;
use super::optimizing::Optimizing;
use super::output::is_within;
use super::outset::Outset;
use super::run::Run;
use super::schedule::Schedule;
use super::selection::{RunKind, prepare};
use super::settings::{Derived, Settings};
use super::task::Task;
use super::validation::{Gallery, SAMPLER_STEPS, Validation};
use crate::data::{Drops, Talk, TalkFiles, Talks, Turn};
use crate::error::{refuse, refuse_given, within};
use crate::hallo::ClipInputs;
use crate::latents::Codec;
use crate::{Animation, Data, Dialect, Ending, Event, Frames, HalloPipeline, PipelineError};

const USUAL_FRAMES: usize = 14;
/// The steps with all conditions that the monitor needs: the zero convolutions hold the sound back in the first.
/// A run begins with this many, so that even the shortest trains everything.
const FULL_STEPS: usize = 3;

struct Talking<'a> {
    tune: &'a FineTune,
    talks: Talks,
    ranks: usize,
    drops: Drops,
    /// For a stretch of steps that nearly all drop something.
    lenient_recipe: Recipe,
    timesteps: usize,
    codec: Codec,
    wav2vec: Option<Wav2Vec2>,
}

impl FineTune {
    pub(super) fn refuse_what_hallo_lacks(&self) -> Result<(), PipelineError> {
        let Self { data, selection, loss, .. } = self;
        let given = [
            ("video", data.is_clip),
            ("instance_prompt", data.prompt.is_some()),
            ("proportion_empty_prompts", data.caption_dropout > 0.0),
            ("shuffle_caption", data.shuffle_caption),
            ("keep_tokens", data.keep_tokens > 0),
            ("caption_column", data.caption_column != Data::pictures("").caption_column),
            ("use_aspect_ratio_buckets", data.buckets.is_some()),
            ("center_crop", data.center_crop),
            ("random_flip", data.random_flip),
            ("cache_latents", data.cache_latents),
            ("sample_start_idx", data.first_frame > 0),
            ("sample_frame_rate", data.frame_step > 1),
            ("train_text_encoder", selection.text_encoders),
            ("freeze_unet", !selection.unet),
            ("placeholder_token", selection.token.is_some()),
            ("with_prior_preservation", self.prior.is_some()),
            ("validation_prompt", self.validation.as_ref().is_some_and(|own| !own.prompts.is_empty())),
            ("input_perturbation", loss.input_perturbation > 0.0),
            ("lora_dropout", self.lora_dropout > 0.0),
            ("lora_format", self.dialects != [Dialect::Diffusers]),
        ];
        refuse_given(given, "a model that takes a prompt", "Hallo")?;
        if is_within(&self.output, &self.model.model) && is_within(&self.model.model, &self.output) {
            return refuse("output_dir", "another folder than the model's", self.output.display());
        }
        if let Some(other) = loss.snr_gamma.filter(|&gamma| gamma != Hallo::SNR_CAP) {
            return refuse("snr_gamma", format!("that of Hallo's loss, {}", Hallo::SNR_CAP), other);
        }
        if ![0.0, Hallo::NOISE_OFFSET].contains(&loss.noise_offset) {
            return refuse(
                "noise_offset",
                format!("that of Hallo's loss, {}", Hallo::NOISE_OFFSET),
                loss.noise_offset,
            );
        }
        Ok(())
    }

    pub(super) fn run_talking(
        &self,
        files: Vec<TalkFiles>,
        outset: Outset,
        tell: &(dyn Fn(Event<'_>) + Sync),
    ) -> Result<Ending, PipelineError> {
        let rng = Rng::new(self.seed);
        let mut pipeline = HalloPipeline::load_seeded(&self.model, &rng, &outset.device, tell)?;
        let (config, frames) = (pipeline.model.config().clone(), self.frames_for(&pipeline.model)?);
        self.selection.validate(true)?;
        let mut trainable = self.selection.trainable(&HalloFamily, &pipeline.model, true)?;
        // Their zero convolutions would keep every gradient from the adapters before them.
        if self.model.stage_1.is_some() && !trainable.adapters.is_empty() {
            tell(Event::Note("the audio modules are new, so they train whole beside the adapters"));
            trainable.patterns.push("audio_modules".to_owned());
        }
        let mut exemptions = HalloFamily.exemptions(&pipeline.model);
        let unseen =
            Exemption::new(Verdict::Conditional, ["^reference_unet"], "the reference UNet is not run");
        let lenient_recipe =
            trainable.recipe(&pipeline.model, [exemptions.clone(), vec![unseen]].concat())?;
        // A monitor would wait for ever for what is declared conditional. Here it is known how rare the drops are.
        exemptions.retain(|exemption| exemption.verdict != Verdict::Conditional);
        let (model, recipe) = prepare(pipeline.model, &trainable, exemptions, self.recompute, &rng)?;
        pipeline.model = model;
        self.check_optimizer_fits(&pipeline.model, &outset)?;
        let kind = if trainable.adapters.is_empty() { RunKind::Full } else { RunKind::Lora };
        let optimizing = Optimizing::of(self, &pipeline.model, kind, outset.per_step, false, tell)?;
        let drops = self.drops_for(&pipeline.model, tell);

        let size = pipeline.size(self.data.size, frames, self.rows(&outset))?;
        let talks = Talks::read(files, self, &pipeline, (frames, size), tell)?;
        let epoch = (talks.len() * self.data.repeats) as u64;
        let schedule = Schedule::new(self, optimizing.learning_rate, epoch, outset.per_step, false);
        let further = vec![
            ("n_sample_frames", frames.to_string()),
            ("n_motion_frames", self.data.motion_frames.to_string()),
            ("uncond_img_ratio", drops.image.to_string()),
            ("uncond_audio_ratio", drops.audio.to_string()),
            ("start_ratio", drops.motion.to_string()),
        ];
        let derived = Derived {
            optimizing: &optimizing,
            size,
            ranks: outset.ranks,
            data: (talks.digest, talks.len()),
            predicts_velocity: config.schedule().predicts_velocity(),
            configs: config.configs(),
            tokens: None,
            further,
            is_early: false,
        };
        let HalloPipeline { model, codec, wav2vec, .. } = pipeline;
        let settings = Settings::of(self, &model, &codec.vae, derived);
        let timesteps = config.schedule().timesteps();
        let task = Talking {
            tune: self,
            talks,
            ranks: outset.ranks,
            drops,
            lenient_recipe,
            timesteps,
            codec,
            wav2vec,
        };
        let run = Run {
            tune: self,
            task,
            recipe,
            is_whole: true,
            config: optimizing.config,
            schedule,
            settings,
            tell,
        };
        run.go(model, outset)
    }

    /// The frames to denoise in each sample.
    fn frames_for(&self, model: &Hallo) -> Result<usize, PipelineError> {
        let (most_in_all, motion_frames) = (model.config().max_frames(), self.data.motion_frames);
        within("n_motion_frames", motion_frames, 0..=most_in_all - 1)?;
        let most = HalloFamily.most_frames(model.config()).min(most_in_all - motion_frames);
        let frames = self.data.frames.unwrap_or(USUAL_FRAMES.min(most));
        within("n_sample_frames", frames, 1..=most).map(|()| frames)
    }

    /// A step in which the drops take all that trains would have no gradient, so then there are none.
    fn drops_for(&self, model: &Hallo, tell: &dyn Fn(Event<'_>)) -> Drops {
        let trainable = params::values(model).into_iter().filter(|(_, value)| value.is_trainable());
        let names = Vec::from_iter(trainable.map(|(name, _)| name));
        let trains = |component: &str| names.iter().any(|name| name.starts_with(component));
        let mut drops = self.data.drops;
        if ["denoising_unet", "face_locator", "imageproj"].into_iter().any(trains) {
            return drops;
        }
        for (component, what, share) in [
            ("audioproj", "sound", &mut drops.audio),
            ("reference_unet", "reference image", &mut drops.image),
        ] {
            if trains(component) && std::mem::take(share) > 0.0 {
                tell(Event::Note(&format!(
                    "the {what} is never dropped, since nothing would train without it"
                )));
            }
        }
        drops
    }
}

impl Talking<'_> {
    /// Whether a micro-batch loses its image, its sound and its motion frames, and the generator for the rest of it.
    fn drops_in(&self, round: usize, rank: usize) -> ([bool; 3], Rng) {
        const CHANCES: usize = 1 << 30;
        let mut rng = Rng::new(self.tune.seed).fork(&format!("round {round} of rank {rank}"));
        let may_drop = round / self.tune.accumulation >= FULL_STEPS;
        let shares = [self.drops.image, self.drops.audio, self.drops.motion];
        (shares.map(|share| (rng.below(CHANCES) as f64) < share * CHANCES as f64 && may_drop), rng)
    }

    fn around(&self, model: Hallo, device: &Device) -> HalloPipeline {
        HalloPipeline {
            model,
            codec: self.codec.clone(),
            wav2vec: self.wav2vec.clone(),
            device: device.clone(),
        }
    }
}

fn stack(talks: Vec<Talk>, timesteps: Vec<usize>, device: &Device) -> HalloClips {
    let (latents, inputs): (Vec<_>, Vec<_>) =
        talks.into_iter().map(|talk| (talk.latents, talk.inputs)).unzip();
    let latents = AnyTensor::from(Tensor::cat(latents, 0)).constant_on(device).into_ranked();
    HalloClips { latents, timesteps, conditions: ClipInputs::stack(&inputs, device) }
}

impl Task for Talking<'_> {
    type Family = HalloFamily;

    fn family(&self) -> &HalloFamily {
        &HalloFamily
    }

    fn of_round(&self, round: usize, rank: usize, device: &Device) -> Result<Vec<HalloClips>, PipelineError> {
        let ([has_no_image, has_no_audio, has_grey_motion], mut rng) = self.drops_in(round, rank);
        let size = self.tune.batch_size;
        let turns =
            (0..size).map(|index| Turn { round, offset: rank * size + index, width: self.ranks * size });
        let talks = turns.map(|turn| self.talks.sample(turn, has_grey_motion)).collect::<Result<_, _>>()?;
        let mut clips = stack(talks, (0..size).map(|_| rng.below(self.timesteps)).collect(), device);
        if has_no_image {
            clips.conditions = clips.conditions.without_image();
        }
        if has_no_audio {
            clips.conditions = clips.conditions.without_audio();
        }
        Ok(vec![clips])
    }

    fn chance_of_an_idle_step(&self) -> f64 {
        self.drops.image.max(self.drops.audio).powf((self.ranks * self.tune.accumulation) as f64)
    }

    fn recipe_for(&self, steps: Range<u64>) -> Option<&Recipe> {
        let accumulation = self.tune.accumulation;
        let is_kept_enough = |condition: usize| {
            let keeps = |step: &usize| {
                let mut batches =
                    (0..accumulation).flat_map(|index| (0..self.ranks).map(move |rank| (index, rank)));
                batches.any(|(index, rank)| !self.drops_in(step * accumulation + index, rank).0[condition])
            };
            (steps.start as usize..steps.end as usize).filter(keeps).nth(FULL_STEPS - 1).is_some()
        };
        let [image, audio] = [0, 1].map(is_kept_enough);
        (steps.start > 0 && !(image && audio)).then_some(&self.lenient_recipe)
    }

    fn validation_losses(
        &self,
        validation: &Validation,
        model: &Hallo,
        device: &Device,
        beat: &mut dyn FnMut(),
    ) -> Result<Vec<f64>, PipelineError> {
        let (mut rng, mut losses) = (Rng::new(self.tune.seed).fork("validation"), Vec::new());
        for talk in self.talks.fixed_samples(validation.most_samples()) {
            let HalloClips { latents, conditions, .. } = stack(vec![talk?], Vec::new(), device);
            for timestep in Validation::timesteps(self.timesteps) {
                losses.push(
                    model.loss_at(latents.clone(), &[timestep], &conditions, &mut rng)?.into_scalar::<f64>(),
                );
                beat();
            }
        }
        Ok(losses)
    }

    /// It makes the fixed samples anew, from their sound, their face and the frames before them.
    fn draw(
        &self,
        validation: &Validation,
        model: Hallo,
        device: &Device,
        gallery: &mut Gallery<'_>,
    ) -> Result<(), PipelineError> {
        let method = validation.method.unwrap_or(Method::Ddim);
        let sampler = Sampler::new(method, &model.config().sampling_schedule()?, SAMPLER_STEPS)?;
        let (pipeline, mut rng) = (self.around(model, device), Rng::new(self.tune.seed).fork("latents"));
        for (number, talk) in (1..).zip(self.talks.fixed_samples(validation.pictures)) {
            if gallery.is_interrupted() {
                break;
            }
            let HalloClips { latents, conditions, .. } = stack(vec![talk?], Vec::new(), device);
            let (noise, guidance) =
                (rng.normal(&latents.dims(), 1.0, device).into_ranked(), Animation::USUAL_GUIDANCE);
            let pixels =
                pipeline
                    .sample_clip(&conditions, noise, &sampler, guidance, &mut rng, &mut || gallery.beat())?;
            gallery.add(
                &format!("clip-{number}"),
                &Frames::from_tensor(pixels, None),
                Some(HalloPipeline::FRAME_RATE),
            )?;
        }
        Ok(())
    }

    fn save_whole(&self, model: Hallo, folder: &Path) -> Result<(), PipelineError> {
        Ok(self.around(model, &self.codec.device).save(folder)?)
    }
}

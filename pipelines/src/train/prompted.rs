//! A fine-tune of a model that takes a prompt: Stable Diffusion, SDXL or Tune-A-Video.

use std::path::{Path, PathBuf};

use burn::tensor::Device;
use gradzoo_families::{Diffusion, PromptedClips};
use gradzoo_models::{StableDiffusion, Vae};
use gradzoo_ops::{Precision, Rng};
use xxhash_rust::xxh3::Xxh3;

use super::FineTune;
use super::batches::Batches;
use super::optimizing::Optimizing;
use super::outset::Outset;
use super::run::Run;
use super::schedule::Schedule;
use super::selection::{Prepared, RunKind};
use super::settings::{Derived, Settings, Stored};
use super::task::Task;
use super::validation::{Gallery, Validation};
use crate::data::{Catalogue, Dataset, Scope};
use crate::error::{refuse, refuse_given};
use crate::{Data, Ending, Event, Frames, Inverted, Pipeline, PipelineError, Sampling, embeddings};

struct Prompted<'a> {
    batches: Batches<'a>,
    vae: Vae,
    device: Device,
    has_zero_negative: Option<bool>,
}

impl FineTune {
    pub(super) fn catalogue(&self, tell: &dyn Fn(Event<'_>)) -> Result<Catalogue, PipelineError> {
        let (data, usual) = (&self.data, Data::pictures(""));
        let hallos = [
            ("uncond_img_ratio", data.drops.image != usual.drops.image),
            ("uncond_audio_ratio", data.drops.audio != usual.drops.audio),
            ("start_ratio", data.drops.motion != usual.drops.motion),
            ("n_motion_frames", data.motion_frames != usual.motion_frames),
        ];
        refuse_given(hallos, "Hallo", "a model that takes a prompt")?;
        if data.frames.is_some() && !data.is_clip {
            return refuse("n_sample_frames", "--video beside it", "pictures");
        }
        let folders = [&self.output].into_iter().chain(self.prior.as_ref().map(|own| &own.folder));
        let scope = Scope {
            except: &Vec::from_iter(folders.map(PathBuf::as_path)),
            token: self.selection.token.as_ref().map(|(token, _)| token.as_str()),
            split: self.validation.as_ref().map_or(0.0, |validation| validation.split),
            seed: self.seed,
        };
        Catalogue::of(&self.data, &scope, tell)
    }

    /// The type that the weights are read in, if nothing needs them unrounded.
    fn rounding(&self, outset: &Outset) -> Result<Option<Precision>, PipelineError> {
        let stored = outset.checkpoint.as_deref().map(Stored::open).transpose()?;
        let needs_f32 = self.precision == Precision::F32
            || !outset.device.supports_dtype(self.precision.dtype())
            || self.saves_pipeline
            || self.prior.is_some()
            || !self.selection.is_plain_lora(self.data.is_clip)
            || stored.is_some_and(|stored| stored.hashes_unrounded_weights());
        Ok((!needs_f32).then_some(self.precision))
    }

    /// A run that `is_early` has been [migrated](super::migration).
    pub(super) fn run_prompted(
        &self,
        catalogue: Catalogue,
        outset: Outset,
        is_early: bool,
        tell: &(dyn Fn(Event<'_>) + Sync),
    ) -> Result<Ending, PipelineError> {
        let base = Pipeline::load_rounded(&self.model, &outset.device, self.rounding(&outset)?, tell)?;
        base.notes().iter().for_each(|note| tell(Event::Note(note)));
        let painter = self.prior.as_ref().map(|prior| (prior, base.for_inference()));
        let prepared = self.selection.apply(base, self.data.is_clip, self.recompute, &Rng::new(self.seed))?;
        let (pipeline, kind) = (&prepared.pipeline, prepared.kind(self.data.is_clip));
        if prepared.is_whole {
            self.check_is_free(outset.checkpoint.as_deref(), true)?;
        }
        self.check_adapters(&prepared)?;
        self.check_captions(pipeline, &catalogue, tell)?;
        if let Some(validation) = &self.validation {
            validation.check(pipeline)?.iter().for_each(|note| tell(Event::Note(note)));
        }
        self.check_optimizer_fits(&pipeline.model, &outset)?;
        let has_all_adapters =
            matches!(kind, RunKind::Lora) && self.selection.unet && self.selection.text_encoders;
        let has_usual_text_rate = has_all_adapters
            && pipeline.model.dual_clip().is_some()
            && self.selection.token.is_none()
            && !is_early;
        let optimizing =
            Optimizing::of(self, &pipeline.model, kind, outset.per_step, has_usual_text_rate, tell)?;

        let (tokens, rows) = (hash_of_tokens(pipeline, &catalogue)?, self.rows(&outset));
        let size = pipeline.size("resolution", self.data.size, rows)?;
        let read = |catalogue, data: &Data, stream| {
            Dataset::read(catalogue, data, pipeline, rows, Rng::new(self.seed).fork(stream), tell)
        };
        let subjects = read(catalogue, &self.data, "data")?;
        let class = match painter {
            Some((prior, painter)) => {
                let plain = Data { caption_dropout: 0.0, shuffle_caption: false, ..self.data.clone() };
                Some(read(prior.catalogue(self, &painter, tell)?, &plain, "class")?)
            }
            None => None,
        };
        let batches =
            Batches { tune: self, subjects, class, prompter: pipeline.prompter.clone(), ranks: outset.ranks };

        let schedule =
            Schedule::new(self, optimizing.learning_rate, batches.epoch(), outset.per_step, is_early);
        let derived = Derived {
            optimizing: &optimizing,
            size,
            ranks: outset.ranks,
            data: (batches.subjects.digest, batches.subjects.len()),
            predicts_velocity: pipeline.model.schedule().predicts_velocity(),
            configs: pipeline.model.configs(),
            tokens: Some(tokens),
            further: further_settings(&batches),
            is_early,
        };
        let settings = Settings::of(self, &pipeline.model, &pipeline.vae, derived);
        let Prepared { pipeline: Pipeline { model, vae, device, has_zero_negative, .. }, recipe, is_whole } =
            prepared;
        let task = Prompted { batches, vae, device, has_zero_negative };
        Run { tune: self, task, recipe, is_whole, config: optimizing.config, schedule, settings, tell }
            .go(model, outset)
    }
}

/// What the tokenizers make of the captions.
fn hash_of_tokens(pipeline: &Pipeline, catalogue: &Catalogue) -> Result<u128, PipelineError> {
    let mut hash = Xxh3::new();
    for caption in &catalogue.captions {
        for tokenizer in &pipeline.prompter.tokenizers {
            hash.update(
                format!("{:?}", tokenizer.encode(&caption.joined(), pipeline.prompter.positions)?).as_bytes(),
            );
        }
    }
    Ok(hash.digest128())
}

fn further_settings(batches: &Batches<'_>) -> Vec<(&'static str, String)> {
    let mut settings = Vec::new();
    if batches.tune.data.buckets.is_some() {
        settings.push(("buckets", batches.subjects.hash_of_sizes().to_string()));
    }
    if batches.tune.data.is_stretched() {
        settings.push(("stretched frames", true.to_string()));
    }
    if let Some(class) = &batches.class {
        settings.push(("class pictures and prompt", format!("{:x}", class.digest)));
    }
    settings
}

impl Prompted<'_> {
    fn around(&self, model: StableDiffusion, device: &Device) -> Pipeline {
        Pipeline::of(model, self.vae.clone(), self.batches.prompter.clone(), device, self.has_zero_negative)
    }

    /// Every prompt edits the clip that the run trains on, from one inversion.
    fn edit(
        &self,
        validation: &Validation,
        pipeline: &Pipeline,
        gallery: &mut Gallery<'_>,
    ) -> Result<(), PipelineError> {
        for clip in self.batches.subjects.fixed_samples(1) {
            let inverted =
                pipeline.invert_latents(clip?.latents, "", Inverted::USUAL_STEPS, |_| gallery.beat())?;
            for (number, prompt) in (1..).zip(&validation.prompts) {
                if gallery.is_interrupted() {
                    break;
                }
                let frames = pipeline.sample(&Sampling::edit(prompt, &inverted), |_| gallery.beat())?;
                gallery.add(&format!("prompt-{number}-1"), &frames, Some(Frames::USUAL_RATE))?;
            }
        }
        Ok(())
    }
}

impl Task for Prompted<'_> {
    type Family = Diffusion;

    fn family(&self) -> &Diffusion {
        self.batches.prompter.family
    }

    fn of_round(
        &self,
        round: usize,
        rank: usize,
        device: &Device,
    ) -> Result<Vec<PromptedClips>, PipelineError> {
        self.batches.of_round(round, rank, device)
    }

    fn loss_factor(batch: &PromptedClips) -> f64 {
        batch.factor
    }

    /// A new token has no gradient while caption dropout takes all captions of a step.
    fn chance_of_an_idle_step(&self) -> f64 {
        let FineTune { data, selection, accumulation, batch_size, .. } = self.batches.tune;
        let samples = (self.batches.ranks * accumulation * batch_size) as f64;
        if selection.token.is_some() { data.caption_dropout.powf(samples) } else { 0.0 }
    }

    fn validation_losses(
        &self,
        validation: &Validation,
        model: &StableDiffusion,
        device: &Device,
        beat: &mut dyn FnMut(),
    ) -> Result<Vec<f64>, PipelineError> {
        let (mut rng, mut losses) = (Rng::new(self.batches.tune.seed).fork("validation"), Vec::new());
        for sample in self.batches.subjects.fixed_samples(validation.most_samples()) {
            let PromptedClips { latents, prompt, options, .. } = self.batches.stack(vec![sample?], device)?;
            for timestep in Validation::timesteps(self.family().timesteps(model)) {
                let loss = model.video_loss_at(latents.clone(), &[timestep], &prompt, options, &mut rng)?;
                losses.push(loss.into_scalar::<f64>());
                beat();
            }
        }
        Ok(losses)
    }

    fn draw(
        &self,
        validation: &Validation,
        model: StableDiffusion,
        device: &Device,
        gallery: &mut Gallery<'_>,
    ) -> Result<(), PipelineError> {
        if validation.prompts.is_empty() || validation.pictures == 0 || gallery.is_interrupted() {
            return Ok(());
        }
        let pipeline = self.around(model, device);
        if self.family().is_video() {
            return self.edit(validation, &pipeline, gallery);
        }
        for (number, prompt) in (1..).zip(&validation.prompts) {
            for index in 0..validation.pictures as u64 {
                if gallery.is_interrupted() {
                    return Ok(());
                }
                let mut sampling = validation.sampling(&pipeline, prompt);
                sampling.seed = self.batches.tune.seed.wrapping_add(index);
                let frames = pipeline.sample(&sampling, |_| gallery.beat())?;
                gallery.add(&format!("prompt-{number}-{}", index + 1), &frames, None)?;
            }
        }
        Ok(())
    }

    fn save_whole(&self, model: StableDiffusion, folder: &Path) -> Result<(), PipelineError> {
        Ok(self.around(model.merge_added_tokens(), &self.device).save(folder, Precision::F32)?)
    }

    fn save_token(&self, model: &StableDiffusion, folder: &Path) -> Result<(), PipelineError> {
        if let Some((token, _)) = &self.batches.tune.selection.token {
            embeddings::save(model, token, folder)?;
        }
        Ok(())
    }
}

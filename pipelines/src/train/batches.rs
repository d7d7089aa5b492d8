//! The micro-batches of each rank in each step.

use burn::tensor::{Device, Tensor};
use gradzoo_families::{Guidance, PromptedClips};
use gradzoo_ops::AnyTensor;

use super::FineTune;
use crate::PipelineError;
use crate::data::{Dataset, Sample, Turn};
use crate::prompter::Prompter;

pub(super) struct Batches<'a> {
    pub(super) tune: &'a FineTune,
    pub(super) subjects: Dataset,
    /// With prior preservation.
    pub(super) class: Option<Dataset>,
    pub(super) prompter: Prompter,
    pub(super) ranks: usize,
}

impl Batches<'_> {
    /// The samples in an epoch. As in diffusers, that is as long as the subjects or the class, whichever are more.
    pub(super) fn epoch(&self) -> u64 {
        let subjects = self.subjects.len() * self.tune.data.repeats;
        subjects.max(self.class.as_ref().map_or(0, Dataset::len)) as u64
    }

    /// A new token has no gradient while caption dropout takes all captions of a step. The chance that this goes on for
    /// more steps than these is below one in a billion.
    pub(super) fn longest_wait_of_a_token(&self) -> Option<usize> {
        const USUAL_PATIENCE: usize = 8;
        let FineTune { data, selection, accumulation, batch_size, .. } = self.tune;
        let samples = (self.ranks * accumulation * batch_size) as f64;
        let steps = (1e-9f64.ln() / (samples * data.caption_dropout.ln())).ceil() as usize;
        (selection.token.is_some() && steps > 0).then_some(USUAL_PATIENCE + steps)
    }

    pub(super) fn of_step(
        &self,
        step: u64,
        rank: usize,
        device: &Device,
    ) -> Result<Vec<PromptedClips>, PipelineError> {
        let (first, mut batches) = (step as usize * self.tune.accumulation, Vec::new());
        for round in first..first + self.tune.accumulation {
            batches.extend(self.of_round(round, rank, device)?);
        }
        Ok(batches)
    }

    /// The subjects, and then any class pictures. Those have a micro-batch of their own, since they may be in another bucket.
    pub(super) fn of_round(
        &self,
        round: usize,
        rank: usize,
        device: &Device,
    ) -> Result<Vec<PromptedClips>, PipelineError> {
        let FineTune { batch_size, loss, lora_dropout, .. } = *self.tune;
        let turn = |index| Turn { round, offset: rank * batch_size + index, width: self.ranks * batch_size };
        let batch_of = |data: &Dataset| {
            let samples = (0..batch_size).map(|index| data.sample(turn(index))).collect::<Result<_, _>>()?;
            Ok::<_, PipelineError>(PromptedClips {
                options: loss,
                lora_dropout,
                ..self.stack(samples, device)?
            })
        };
        let subjects = batch_of(&self.subjects)?;
        match self.class.as_ref().zip(self.tune.prior.as_ref()) {
            Some((class, prior)) => {
                Ok(PromptedClips::with_prior(subjects, batch_of(class)?, prior.weight).into())
            }
            None => Ok(vec![subjects]),
        }
    }

    /// The `samples` as one batch for the plain loss.
    pub(super) fn stack(
        &self,
        samples: Vec<Sample>,
        device: &Device,
    ) -> Result<PromptedClips, PipelineError> {
        let texts = Vec::from_iter(samples.iter().map(|sample| sample.caption.as_str()));
        let framings = Vec::from_iter(samples.iter().map(|sample| sample.framing));
        let prompt = self.prompter.prompt(&texts, &framings, Guidance::Toward)?;
        let latents = Tensor::cat(samples.into_iter().map(|sample| sample.latents).collect(), 0);
        Ok(PromptedClips::new(AnyTensor::from(latents).constant_on(device).into_ranked(), prompt))
    }
}

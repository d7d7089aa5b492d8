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

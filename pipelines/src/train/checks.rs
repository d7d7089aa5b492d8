//! What is refused before any picture is read, once the model is there.

use burn::module::Module;
use gradzoo_ops::files::FileError;
use gradzoo_ops::{devices, params};

use super::FineTune;
use super::outset::Outset;
use super::selection::Prepared;
use crate::data::{Caption, Catalogue};
use crate::error::refuse;
use crate::{Event, Pipeline, PipelineError};

impl FineTune {
    pub(super) fn check_adapters(
        &self,
        Prepared { pipeline, is_whole, .. }: &Prepared,
    ) -> Result<(), PipelineError> {
        if self.lora_dropout > 0.0 && gradzoo_lora::adapter_names(&pipeline.model).is_empty() {
            return refuse("lora_dropout", "a run that trains adapters", "one without any");
        }
        for &dialect in self.dialects.iter().filter(|_| !is_whole) {
            gradzoo_lora::check_dialect(&pipeline.model, &self.output.join(dialect.file_name()), dialect)?;
        }
        Ok(())
    }

    /// Each rank on a device has a gradient and the optimizer's state for every trainable weight.
    pub(super) fn check_optimizer_fits(
        &self,
        model: &impl Module,
        outset: &Outset,
    ) -> Result<(), PipelineError> {
        let trainable = params::values(model).into_iter().filter(|(_, value)| value.is_trainable());
        let values: usize = trainable.map(|(_, value)| value.shape().iter().product::<usize>()).sum();
        let state = match self.prodigy {
            Some(_) => 16.0,
            None if self.optimizer.is_in_8_bits() => 2.0,
            None => 8.0,
        };
        let bytes = 4.0 + state + if self.ema { 4.0 } else { 0.0 };
        let (needed, free) =
            (bytes * (values * outset.ranks_on_device) as f64, devices::memory(&outset.device));
        if needed > free {
            let expected =
                format!("weights whose gradients and moments fit in {:.1} GB of free memory", free / 1e9);
            return refuse("train", expected, format!("{values}, which need {:.1} GB", needed / 1e9));
        }
        Ok(())
    }

    pub(super) fn check_captions(
        &self,
        pipeline: &Pipeline,
        catalogue: &Catalogue,
        tell: &dyn Fn(Event<'_>),
    ) -> Result<(), PipelineError> {
        let (tokenizer, room, mut long) =
            (&pipeline.prompter.tokenizers[0], pipeline.prompter.room(), Vec::new());
        for Caption { choices, source, .. } in &catalogue.captions {
            for caption in choices {
                let ids = tokenizer.first_words(caption, room + 1)?;
                if ids.len() > room {
                    long.push(source);
                }
                if let Some((token, _)) = &self.selection.token
                    && !ids.iter().take(room).any(|&id| id + 1 == tokenizer.size())
                {
                    let expected = format!("`{token}` among the first {room} tokens");
                    return Err(FileError::malformed(source, expected, format!("`{caption:.200}`")).into());
                }
            }
        }
        if let Some(first) = long.first() {
            tell(Event::Note(&format!(
                "captions that are cut to {room} tokens: {}, first {}",
                long.len(),
                first.display()
            )));
        }
        Ok(())
    }
}

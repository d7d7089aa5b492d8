//! From texts to what a model is conditioned on.

use gradzoo_families::{Diffusion, Framing, Guidance};
use gradzoo_models::{Prompt, Tokens};

use crate::{ClipTokenizer, PipelineError};

#[derive(Clone, Debug)]
pub(crate) struct Prompter {
    pub(crate) family: &'static Diffusion,
    /// One for each text encoder.
    pub(crate) tokenizers: Vec<ClipTokenizer>,
    /// The length of a tokenized prompt.
    pub(crate) positions: usize,
}

impl Prompter {
    /// A batch of `texts`, each with its framing.
    pub(crate) fn prompt(
        &self,
        texts: &[&str],
        framings: &[Framing],
        guidance: Guidance,
    ) -> Result<Prompt, PipelineError> {
        let mut tokens = Vec::new();
        for tokenizer in &self.tokenizers {
            let rows: Vec<_> =
                texts.iter().map(|text| tokenizer.encode(text, self.positions)).collect::<Result<_, _>>()?;
            tokens.push(Tokens::new(rows)?.pooling_past(tokenizer.ids_of_web_uis()));
        }
        Ok(Prompt::new(
            tokens,
            framings.iter().map(|framing| self.family.time_ids(framing, guidance)).collect(),
        ))
    }

    /// How many tokens of a text fit between the start and the end token.
    pub(crate) fn room(&self) -> usize {
        self.positions.saturating_sub(2)
    }
}

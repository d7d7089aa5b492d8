//! Prompts that reach all of a model's text encoders.

use gradzoo_conformance::BatchRequest;
use gradzoo_models::{ClipText, Context, Prompt, StableDiffusion, Tokens};

use crate::family::BatchShape;

pub(crate) fn random_prompt(
    model: &StableDiffusion,
    shape: BatchShape,
    request: &mut BatchRequest,
) -> Prompt {
    let (batch, unet, encoders) = (shape.latents[0], model.unet().config(), model.text_encoders());
    let Some(length) = encoders.iter().map(|encoder| encoder.config().positions()).min() else {
        let mut context = Context::from(request.normal([batch, shape.context_tokens, unet.context_width()]));
        if let Some(width) = unet.pooled_width() {
            context = context
                .with_added(request.normal([batch, width]), &time_ids(batch, unet.time_ids(), request));
        }
        return context.into();
    };
    let tokens = encoders.iter().map(|encoder| tokens(encoder, batch, length, request)).collect();
    Prompt::new(tokens, time_ids(batch, unet.time_ids(), request))
}

fn time_ids(batch: usize, count: usize, request: &mut BatchRequest) -> Vec<Vec<f32>> {
    (0..batch).map(|_| (0..count).map(|_| request.rng().below(1024) as f32).collect()).collect()
}

/// The only end token of a prompt is its last, so that the pooled vector depends on every token. Any added tokens
/// come just before it.
fn tokens(encoder: &ClipText, batch: usize, length: usize, request: &mut BatchRequest) -> Tokens {
    let (vocabulary, end) = (encoder.config().vocabulary(), encoder.config().end_token());
    let added = encoder.added_tokens().map_or(0, |rows| rows.dims()[0]);
    let ids = request.draw(batch, |rng| {
        let id = |index: usize| match length - 1 - index % length {
            0 => end,
            before_end if before_end <= added => vocabulary + added - before_end,
            _ => (end + 1 + rng.below(vocabulary - 1)) % vocabulary,
        };
        (0..batch * length).map(id).collect()
    });
    Tokens::new(ids.chunks(length)).expect("the rows are equally long")
}

//! Could it have trained? Some architectures have layers that their loss never reads, and every sound run leaves them
//! as they started. The excuse lapses if one of those layers did train, or if nothing else did.

use std::collections::HashSet;

use super::case::Answer;
use super::evidence::has_trained;
use crate::audit::facts::Tensor;
use crate::audit::state::State;

pub(super) fn excuse(tensors: &[Tensor], answers: &mut [Answer]) {
    let trained = tensors.iter().zip(&*answers).filter(|(tensor, answer)| has_trained(tensor, answer));
    let read: HashSet<_> = trained.map(|(tensor, _)| tensor.unread.as_deref()).collect();
    if !read.contains(&None) {
        return;
    }
    for (tensor, answer) in tensors.iter().zip(answers) {
        let Some(layers) = tensor.unread.as_deref() else { continue };
        let is_at_its_start = match answer.state {
            State::ZeroUp | State::NotMoved | State::DecayOnly => true,
            State::NoEffect => tensor.values.is_some_and(|values| values.is_one),
            _ => false,
        };
        if is_at_its_start && !read.contains(&Some(layers)) {
            *answer = Answer { state: State::Unread, meaning: format!("no loss reads {layers}") };
        }
    }
}

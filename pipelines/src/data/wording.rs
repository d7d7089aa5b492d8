//! The text that one use of a picture gets.

use gradzoo_ops::Rng;

use super::order::shuffled;
use super::{Caption, Data};

/// What a new token stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Property {
    /// A thing that the pictures show.
    Object,
    /// The manner in which they are made.
    Style,
}

impl Property {
    /// Neutral prompts that differ in their wording, so that the `token` has to carry what the pictures share.
    pub(super) fn prompts(self, token: &str) -> Vec<String> {
        let (starts, ends) = match self {
            Self::Object => (
                ["a photo of", "an image of", "a view of"],
                ["", ", close up", ", in good light", ", cropped"],
            ),
            Self::Style => (
                ["a painting by", "art in the style of", "an image by"],
                ["", ", in detail", ", bright", ", dark"],
            ),
        };
        starts.iter().flat_map(|start| ends.map(|end| format!("{start} {token}{end}"))).collect()
    }
}

impl Caption {
    /// One of its choices, after the dropout and the shuffling that `data` asks for.
    pub(super) fn for_one_use(&self, data: &Data, rng: &Rng) -> String {
        let draw = rng.fork("caption dropout").next_u64() as f64 / 2f64.powi(64);
        if draw < data.caption_dropout {
            return String::new();
        }
        let text = &self.choices[rng.fork("caption").below(self.choices.len())];
        if !data.shuffle_caption {
            return text.clone();
        }
        let mut parts = Vec::from_iter(text.split(',').map(str::trim).filter(|part| !part.is_empty()));
        let free = parts.split_off(data.keep_tokens.min(parts.len()));
        parts.extend(shuffled(free, rng.fork("caption order")));
        parts.join(", ")
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    fn uses(change: fn(&mut Data)) -> Vec<String> {
        let (mut data, caption) =
            (Data::pictures(""), Caption::new(vec!["sks,a cat, red ,old".into()], "".as_ref()));
        change(&mut data);
        (0..1000).map(|seed| caption.for_one_use(&data, &Rng::new(seed))).collect()
    }

    #[test]
    fn kept_tokens_stay_in_front_and_the_rest_is_shuffled() {
        let orders = BTreeSet::from_iter(uses(|data| (data.shuffle_caption, data.keep_tokens) = (true, 2)));
        assert_eq!(Vec::from_iter(orders), ["sks, a cat, old, red", "sks, a cat, red, old"]);
        assert_eq!(BTreeSet::from_iter(uses(|data| data.shuffle_caption = true)).len(), 24);
    }

    #[test]
    fn its_share_of_the_captions_is_dropped() {
        let empty = |uses: Vec<String>| uses.iter().filter(|text| text.is_empty()).count();
        assert!((160..240).contains(&empty(uses(|data| data.caption_dropout = 0.2))));
        assert_eq!((empty(uses(|_| {})), empty(uses(|data| data.caption_dropout = 1.0))), (0, 1000));
    }
}

//! Inputs that are checked before they reach a tensor operation.

use std::fmt::Display;

use burn::tensor::{Device, Int, Tensor, TensorData};

/// An input that does not fit the model.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("input `{input}`: expected {expected}, found {found}")]
pub struct InputError {
    input: String,
    expected: String,
    found: String,
}

impl InputError {
    pub(crate) fn new(input: &str, expected: impl Display, found: impl Display) -> Self {
        Self { input: input.to_owned(), expected: expected.to_string(), found: found.to_string() }
    }

    /// The same error about another input.
    pub(crate) fn of(self, input: &str) -> Self {
        Self { input: input.to_owned(), ..self }
    }

    /// The name of the input.
    pub fn input(&self) -> &str {
        &self.input
    }
}

/// Stands in [`check_shape`] for any size above zero.
pub(crate) const ANY: usize = usize::MAX;

pub(crate) fn check_shape<const D: usize>(
    input: &str,
    found: [usize; D],
    expected: [usize; D],
) -> Result<(), InputError> {
    if found
        .iter()
        .zip(expected)
        .all(|(&found, expected)| found > 0 && (expected == ANY || found == expected))
    {
        return Ok(());
    }
    let sizes = expected.map(|size| if size == ANY { "any".to_owned() } else { size.to_string() });
    Err(InputError::new(input, format!("the shape [{}]", sizes.join(", ")), format!("{found:?}")))
}

/// A batch of tokenized prompts of one length. They stay on the host, where they can be checked for free.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tokens {
    rows: Vec<Vec<usize>>,
    /// The ids that are never taken for a prompt's end.
    unpooled: Vec<usize>,
}

impl Tokens {
    /// Takes one row of token ids for each prompt.
    pub fn new(rows: impl IntoIterator<Item = impl AsRef<[usize]>>) -> Result<Self, InputError> {
        let rows: Vec<_> = rows.into_iter().map(|row| row.as_ref().to_vec()).collect();
        let lengths: Vec<_> = rows.iter().map(Vec::len).collect();
        match lengths.first() {
            Some(&first) if first > 0 && lengths.iter().all(|&length| length == first) => {
                Ok(Self { rows, unpooled: Vec::new() })
            }
            _ => Err(InputError::new(
                "input_ids",
                "rows of one length above zero",
                format!("the lengths {lengths:?}"),
            )),
        }
    }

    /// The same, but the pooled vector is never taken at one of these added `ids`, as in the web UIs.
    pub fn pooling_past(self, ids: Vec<usize>) -> Self {
        Self { unpooled: ids, ..self }
    }

    /// `[B, L]`.
    pub fn dims(&self) -> [usize; 2] {
        [self.rows.len(), self.rows[0].len()]
    }

    /// For each prompt, the first place of `end_token`, or without one of its largest id, which may be an added token's.
    pub(crate) fn ends(&self, end_token: Option<usize>) -> Result<Vec<usize>, InputError> {
        let end = |(prompt, row): (usize, &Vec<usize>)| {
            let token = end_token
                .or_else(|| row.iter().copied().filter(|id| !self.unpooled.contains(id)).max())
                .unwrap_or_default();
            row.iter().position(|&id| id == token).or(end_token.is_none().then_some(0)).ok_or_else(|| {
                let expected = format!("the end token, {token}, in every prompt");
                InputError::new("input_ids", expected, format!("none in prompt {prompt}"))
            })
        };
        self.rows.iter().enumerate().map(end).collect()
    }

    pub(crate) fn to_tensor(
        &self,
        vocabulary: usize,
        positions: usize,
        device: &Device,
    ) -> Result<Tensor<2, Int>, InputError> {
        let length = self.dims()[1];
        if length > positions {
            return Err(InputError::new("input_ids", format!("at most {positions} tokens a prompt"), length));
        }
        let ids = self.rows.iter().flatten();
        if let Some(id) = ids.clone().find(|&&id| id >= vocabulary) {
            return Err(InputError::new("input_ids", format!("ids below {vocabulary}"), id));
        }
        Ok(Tensor::from_data(TensorData::new(ids.map(|&id| id as i64).collect(), self.dims()), device))
    }
}

//! Why a device cannot be used, before the error has its name.

/// What was expected of a device, and what was found.
pub(super) type Refusal = (String, String);

pub(super) fn refuse<T>(expected: impl ToString, found: impl ToString) -> Result<T, Refusal> {
    Err((expected.to_string(), found.to_string()))
}

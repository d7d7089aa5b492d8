//! Why a name gives no model.

/// A name that gives no model.
#[derive(Clone, Debug, thiserror::Error)]
#[error("`{name}`: expected {expected}, found {found}")]
pub struct HubError {
    name: String,
    expected: &'static str,
    found: String,
}

impl HubError {
    pub(super) fn new(name: &str, expected: &'static str, found: impl Into<String>) -> Self {
        Self { name: name.to_owned(), expected, found: found.into() }
    }
}

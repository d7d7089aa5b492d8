//! A failure, with its causes.

use serde::{Deserialize, Serialize};

use crate::Verdict;

/// One kind of failure in a cell, with all the parameters that have it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Finding {
    pub(super) kind: Verdict,
    pub(crate) params: Vec<String>,
    #[serde(default)]
    pub(super) detail: String,
    #[serde(default)]
    pub(super) only_with: Vec<String>,
    #[serde(default)]
    pub(crate) causes: Vec<Cause>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) exemption: Option<Box<str>>,
}

/// Why some of a finding's parameters failed, and what to do. The wording may change between releases.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Cause {
    pub(super) cause: String,
    pub(super) fix: String,
    pub(crate) params: Vec<String>,
}

impl Finding {
    /// A failure of a whole cell, with what was observed.
    pub fn of_cell(kind: Verdict, detail: impl ToString) -> Self {
        Self {
            kind,
            params: Vec::new(),
            detail: detail.to_string(),
            only_with: Vec::new(),
            causes: Vec::new(),
            exemption: None,
        }
    }

    /// What failed.
    pub fn kind(&self) -> Verdict {
        self.kind
    }

    /// The parameters, in field order. A failure of the whole cell has none.
    pub fn params(&self) -> &[String] {
        &self.params
    }

    /// What was observed, for the first of the parameters. The wording may change between releases.
    pub fn detail(&self) -> &str {
        &self.detail
    }

    /// The values of the axes that bring it on, such as `ckpt-block`, as far as the report's other cells tell.
    pub fn only_with(&self) -> &[String] {
        &self.only_with
    }

    /// Its causes. Each of its parameters has one.
    pub fn causes(&self) -> &[Cause] {
        &self.causes
    }

    /// If a design can look like this, the call on the recipe that declares it as one.
    pub fn exemption(&self) -> Option<&str> {
        self.exemption.as_deref()
    }
}

impl Cause {
    /// What is wrong with these parameters, and how to `fix` it.
    pub fn new(cause: impl ToString, fix: &str, params: &[&str]) -> Self {
        Self {
            cause: cause.to_string(),
            fix: fix.to_owned(),
            params: params.iter().map(|&name| name.to_owned()).collect(),
        }
    }

    /// Confines it to batches that meet a condition.
    pub fn when(self, condition: Option<&str>) -> Self {
        match condition {
            Some(condition) => Self { cause: format!("when {condition}, {}", self.cause), ..self },
            None => self,
        }
    }

    /// What is wrong.
    pub fn cause(&self) -> &str {
        &self.cause
    }

    /// What to do about it.
    pub fn fix(&self) -> &str {
        &self.fix
    }

    /// The parameters that it explains.
    pub fn params(&self) -> &[String] {
        &self.params
    }
}

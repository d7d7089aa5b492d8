//! What the user says beyond what the script shows.

use std::collections::BTreeSet;

use gradzoo_common::Pattern;
use gradzoo_verdicts::{Declaration, Exemption, Judge, Param, Verdict};
use pyo3::prelude::*;

use crate::error;

/// What `--exempt` takes. An ignored tensor gets no verdict.
const KINDS: [(&str, Option<Verdict>); 7] = [
    ("averaged", Some(Verdict::Averaged)),
    ("conditional", Some(Verdict::Conditional)),
    ("ignored", None),
    ("inert", Some(Verdict::Inert)),
    ("masked", Some(Verdict::Masked)),
    ("staged", Some(Verdict::Staged)),
    ("unreachable", Some(Verdict::Frozen)),
];
/// Sound tensors have first moved as late as step 31.
const PATIENCE: usize = 64;

#[pyclass(frozen)]
pub struct Options {
    expected: Vec<Pattern>,
    exempt: Vec<(Option<Verdict>, Pattern)>,
    #[pyo3(get)]
    pub patience: usize,
}

#[pymethods]
impl Options {
    #[new]
    fn new(expect: Vec<String>, exempt: Vec<(String, String)>, patience: Option<usize>) -> PyResult<Self> {
        let expected =
            expect.iter().map(|text| Pattern::new(text)).collect::<Result<_, _>>().map_err(error)?;
        let mut options = Self { expected, exempt: Vec::new(), patience: patience.unwrap_or(PATIENCE) };
        for (kind, pattern) in exempt {
            let Some((_, verdict)) = KINDS.into_iter().find(|(name, _)| *name == kind) else {
                let kinds = KINDS.map(|(name, _)| name).join(", ");
                return Err(error(format!("`exempt`: expected one of {kinds}, found `{kind}`")));
            };
            options.exempt.push((verdict, Pattern::new(&pattern).map_err(error)?));
        }
        if options.patience == 0 {
            return Err(error("`patience`: expected at least 1 step, found 0"));
        }
        Ok(options)
    }

    fn ignores(&self, name: &str) -> bool {
        self.exempt.iter().any(|(kind, pattern)| kind.is_none() && pattern.matches(name))
    }

    /// Whether it should train. Without patterns the script alone decides that.
    pub fn expects(&self, name: &str) -> Option<bool> {
        (!self.expected.is_empty()).then(|| self.expected.iter().any(|pattern| pattern.matches(name)))
    }

    /// The patterns that select none of these `names`.
    fn unmatched(&self, names: Vec<String>) -> Vec<String> {
        let all = self.expected.iter().chain(self.exempt.iter().map(|(_, pattern)| pattern));
        all.filter(|pattern| !names.iter().any(|name| pattern.matches(name)))
            .map(ToString::to_string)
            .collect()
    }
}

impl Options {
    /// One for some of the script's tensors, which should train or else not.
    pub fn judge(
        &self,
        params: Vec<Param>,
        should_train: bool,
        averaged: BTreeSet<String>,
    ) -> PyResult<Judge> {
        let mut declaration = Declaration::default();
        for (kind, pattern) in &self.exempt {
            let reason = format!("declared for `{pattern}`");
            declaration
                .exemptions
                .extend(kind.map(|kind| Exemption::new(kind, [pattern.to_string()], &reason)));
        }
        Ok(Judge::new(declaration.resolve_part(params, |_| should_train, averaged).map_err(error)?))
    }
}

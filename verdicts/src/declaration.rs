//! What the user says should train, as patterns.

use std::collections::{BTreeSet, HashMap};

use gradzoo_common::{Pattern, PatternError};

use crate::scope::{Excuse, Exempted};
use crate::{Declared, Param, Role, Scope, Verdict};

const EXPECTED: &str = "parameter that is expected to train";

/// What should train, and why the rest does not. All lists are of [patterns](Pattern).
#[derive(Clone, Debug, Default)]
pub struct Declaration {
    /// Exactly these train.
    pub expected: Vec<String>,
    /// The designs that only intent tells from a fault.
    pub exemptions: Vec<Exemption>,
    /// Patterns, each with the only rows that may move.
    pub rows: Vec<(String, Vec<usize>)>,
    /// Whether it is about adapters. Exemptions and rows may then name parameters that are not expected to train.
    pub is_adapted: bool,
}

/// Parameters that one rule does not hold for, with the reason.
#[derive(Clone, Debug)]
pub struct Exemption {
    /// What they get as long as it holds: `inert`, `frozen`, `conditional`, `masked`, `surrogate`,
    /// `averaged` or `staged`.
    pub verdict: Verdict,
    /// The parameters.
    pub patterns: Vec<String>,
    /// Why. For `conditional` it names the kind of batch.
    pub reason: String,
}

impl Exemption {
    /// The one that gives the parameters of these `patterns` this `verdict`.
    pub fn new(
        verdict: Verdict,
        patterns: impl IntoIterator<Item = impl Into<String>>,
        reason: &str,
    ) -> Self {
        Self { verdict, patterns: patterns.into_iter().map(Into::into).collect(), reason: reason.to_owned() }
    }
}

/// Why a declaration does not fit a model.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum DeclarationError {
    /// A pattern does not parse.
    #[error(transparent)]
    Pattern(#[from] PatternError),
    /// A pattern selects nothing of the kind that it must.
    #[error("the pattern `{0}` matches no {1}")]
    NoMatch(String, &'static str),
    /// No parameter is left to train.
    #[error("nothing is expected to train")]
    NothingExpected,
    /// A parameter does not have a declared row.
    #[error("row {0} of `{1}`")]
    NoSuchRow(usize, String),
}

impl Declaration {
    /// Declares that exactly these parameters train.
    pub fn expecting(patterns: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { expected: patterns.into_iter().map(Into::into).collect(), ..Self::default() }
    }

    /// Applies the patterns to a model's tensors, which are in field order.
    pub fn resolve(&self, params: Vec<Param>) -> Result<Scope, DeclarationError> {
        let tensors: BTreeSet<_> = params.iter().map(|param| param.name.clone()).collect();
        let weights = params.iter().filter(|param| param.role != Role::Buffer);
        let weights: BTreeSet<_> = weights.map(|param| param.name.clone()).collect();
        let mut expected = select(&self.expected, &weights, "parameter")?;

        let mut exemptions = Vec::new();
        for Exemption { verdict, patterns, reason } in &self.exemptions {
            let selected = match verdict {
                Verdict::Averaged => select(patterns, &tensors, "parameter or running statistic")?,
                _ => self.select_expected(patterns, &weights, &expected)?,
            };
            if matches!(verdict, Verdict::Frozen | Verdict::Averaged) {
                expected.retain(|name| !selected.contains(name));
            }
            exemptions.push(Exempted { verdict: *verdict, reason: reason.clone(), params: selected });
        }
        if expected.is_empty() {
            return Err(DeclarationError::NothingExpected);
        }

        let mut rows = HashMap::new();
        for (pattern, own) in &self.rows {
            for name in self.select_expected(std::slice::from_ref(pattern), &weights, &expected)? {
                rows.insert(name, BTreeSet::from_iter(own.iter().copied()));
            }
        }

        let mut declared = Vec::new();
        for Param { name, shape, role, factor } in params {
            // The rows of a table are not those of an adapter on it.
            let rows = rows.remove(&name).filter(|_| !(self.is_adapted && factor.is_some()));
            if let Some(&row) =
                rows.iter().flatten().find(|&&row| shape.first().is_none_or(|&size| row >= size))
            {
                return Err(DeclarationError::NoSuchRow(row, name));
            }
            let exemptions = excuses(&exemptions, &name);
            let is_expected = expected.contains(&name);
            declared.push(Declared { name, shape, role, factor, is_expected, rows, exemptions });
        }
        Ok(Scope::new(declared, exemptions, self.is_adapted))
    }

    /// Applies the exemptions to some of a model's tensors, of which those that are `expected` should train.
    ///
    /// A pattern need not match any of them. The tensors that are `averaged` count as declared so.
    pub fn resolve_part(
        &self,
        params: Vec<Param>,
        expected: impl Fn(&str) -> bool,
        averaged: BTreeSet<String>,
    ) -> Result<Scope, DeclarationError> {
        let reason = "the loop changes them without a gradient".to_owned();
        let mut exemptions = vec![Exempted { verdict: Verdict::Averaged, reason, params: averaged }];
        for Exemption { verdict, patterns, reason } in &self.exemptions {
            let patterns: Vec<_> =
                patterns.iter().map(|text| Pattern::new(text)).collect::<Result<_, _>>()?;
            let names = params.iter().map(|param| param.name.clone());
            let params = names.filter(|name| patterns.iter().any(|pattern| pattern.matches(name))).collect();
            exemptions.push(Exempted { verdict: *verdict, reason: reason.clone(), params });
        }
        exemptions.retain(|exemption| !exemption.params.is_empty());
        let mut declared = Vec::new();
        for Param { name, shape, role, factor } in params {
            let exemptions = excuses(&exemptions, &name);
            let rests =
                exemptions.iter().any(|own| matches!(own.verdict, Verdict::Frozen | Verdict::Averaged));
            let is_expected = expected(&name) && !rests;
            declared.push(Declared { name, shape, role, factor, is_expected, rows: None, exemptions });
        }
        // As with adapters, an exemption that this part does not need may be there for another.
        Ok(Scope::new(declared, exemptions, true))
    }

    fn select_expected(
        &self,
        patterns: &[String],
        all: &BTreeSet<String>,
        expected: &BTreeSet<String>,
    ) -> Result<BTreeSet<String>, DeclarationError> {
        if self.is_adapted {
            Ok(&select(patterns, all, "parameter")? & expected)
        } else {
            select(patterns, expected, EXPECTED)
        }
    }
}

fn excuses(exemptions: &[Exempted], name: &str) -> Vec<Excuse> {
    let own = exemptions.iter().filter(|exemption| exemption.params.contains(name));
    own.map(|exemption| Excuse { verdict: exemption.verdict, reason: exemption.reason.clone() }).collect()
}

fn select(
    patterns: &[String],
    names: &BTreeSet<String>,
    kind: &'static str,
) -> Result<BTreeSet<String>, DeclarationError> {
    let mut selected = BTreeSet::new();
    for text in patterns {
        let pattern = Pattern::new(text)?;
        let mut matches = names.iter().filter(|name| pattern.matches(name)).cloned().peekable();
        if matches.peek().is_none() {
            return Err(DeclarationError::NoMatch(text.clone(), kind));
        }
        selected.extend(matches);
    }
    Ok(selected)
}

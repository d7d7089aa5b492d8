//! Patterns over parameter and module names.

use globset::{GlobBuilder, GlobSet, GlobSetBuilder};

/// Selects dotted names. The same rule serves adapters, checkpoints and trainable sets.
///
/// A pattern matches a name if it matches a run of whole segments in it, so it selects a module with all
/// that lies below. `*` matches anything, dots included; `?`, `[0-2]` and `{a,b}` work as in a shell. After a
/// leading `^` it matches only from the start of a name.
///
/// ```
/// let pattern = gradzoo_common::Pattern::new("attn2.to_{k,v}")?;
/// assert!(pattern.matches("unet.mid_block.attn2.to_k.weight"));
/// assert!(!pattern.matches("unet.mid_block.attn2.to_k_ip.weight"));
/// assert!(!gradzoo_common::Pattern::new("^head")?.matches("aux.head.weight"));
/// # Ok::<(), gradzoo_common::PatternError>(())
/// ```
#[derive(Clone, Debug)]
pub struct Pattern {
    text: String,
    globs: GlobSet,
}

/// A pattern that does not parse.
#[derive(Debug, thiserror::Error)]
#[error("`{pattern}` is not a valid pattern: {reason}")]
pub struct PatternError {
    pattern: String,
    reason: String,
}

impl Pattern {
    /// Parses a pattern that may match anywhere in a name.
    pub fn new(text: &str) -> Result<Self, PatternError> {
        if let Some(start) = text.strip_prefix('^') {
            return Self::build(text, &[start, &format!("{start}.*")]);
        }
        Self::build(text, &[text, &format!("*.{text}"), &format!("{text}.*"), &format!("*.{text}.*")])
    }

    /// Parses a pattern that must match the whole name.
    pub fn whole(text: &str) -> Result<Self, PatternError> {
        Self::build(text, &[text])
    }

    fn build(text: &str, forms: &[&str]) -> Result<Self, PatternError> {
        let invalid = |error: globset::Error| PatternError {
            pattern: text.to_owned(),
            reason: error.kind().to_string(),
        };
        let mut globs = GlobSetBuilder::new();
        for form in forms {
            globs.add(GlobBuilder::new(form).literal_separator(false).build().map_err(invalid)?);
        }
        Ok(Self { text: text.to_owned(), globs: globs.build().map_err(invalid)? })
    }

    /// Whether the pattern selects `name`.
    pub fn matches(&self, name: &str) -> bool {
        self.globs.is_match(name)
    }
}

impl std::fmt::Display for Pattern {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.text)
    }
}

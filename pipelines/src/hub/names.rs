//! Which names may become part of a path or of a URL, and how names are shown.

/// Whether it is a relative path that cannot climb, and needs no escaping in a URL or on a terminal.
pub(super) fn is_plain_path(path: &str) -> bool {
    path.split('/').all(is_plain_name)
}

/// Whether it is a single part of a plain path.
pub(super) fn is_plain_name(name: &str) -> bool {
    let is_allowed = |letter: char| letter.is_ascii_alphanumeric() || "-_.".contains(letter);
    !name.is_empty() && !name.starts_with('.') && name.chars().all(is_allowed)
}

/// Whether it has the form `owner/name`.
pub(super) fn is_repository_name(name: &str) -> bool {
    name.split('/').count() == 2 && is_plain_path(name)
}

/// The first few names, in backticks and with control characters spelt out.
pub(super) fn some_of(names: &[impl AsRef<str>]) -> String {
    const SHOWN: usize = 3;
    let shown = names.iter().take(SHOWN).map(|name| format!("`{}`", name.as_ref().escape_debug()));
    let shown = Vec::from_iter(shown).join(", ");
    if names.len() > SHOWN {
        return format!("{shown} and {} more", names.len() - SHOWN);
    }
    shown
}

//! Folding many names into a few patterns, such as `blocks.{0..3}.attn.{q,k,v}.weight`.
//!
//! Nothing is lost: the patterns spell out each of the names once, and no other. A range includes both its ends.

use crate::names::grouped;

/// Below this nothing is folded, which bounds the recursion whatever the names are.
const MAX_DEPTH: usize = 32;
/// The fewest numbers in a row that are written as a range.
const SHORTEST_RANGE: usize = 3;

/// The patterns for `names`, whose segments are divided by `separator`, in the order of their first names.
pub(super) fn fold<'a>(names: impl IntoIterator<Item = &'a str>, separator: char) -> Vec<String> {
    fold_at(names.into_iter().collect(), separator, 0)
}

fn fold_at(names: Vec<&str>, separator: char, depth: usize) -> Vec<String> {
    if depth == MAX_DEPTH {
        return names.into_iter().map(escape).collect();
    }

    // Each first segment, with each pattern that follows it. A name that ends there has an empty one.
    let mut branches = Vec::new();
    for (head, names) in grouped(names, |name| name.split(separator).next().unwrap_or_default()) {
        if names.contains(&head) {
            branches.push((head, String::new()));
        }
        let rests = names.iter().filter_map(|name| name[head.len()..].strip_prefix(separator));
        for tail in fold_at(rests.collect(), separator, depth + 1) {
            branches.push((head, format!("{separator}{tail}")));
        }
    }

    let mut patterns = Vec::new();
    for (tail, branches) in grouped(branches, |(_, tail)| tail.clone()) {
        let heads: Vec<_> = branches.into_iter().map(|(head, _)| head).collect();
        patterns.push(one_of(&heads) + &tail);
    }
    patterns
}

/// Such as `q`, `{q,k,v}`, `{0..3,5}` or `layer{1..4}`.
fn one_of(segments: &[&str]) -> String {
    let runs: Vec<_> = segments.chunk_by(|earlier, later| is_next(earlier, later)).collect();
    let mut choices = Vec::new();
    for run in &runs {
        if run.len() < SHORTEST_RANGE {
            choices.extend(run.iter().copied().map(escape));
            continue;
        }
        let (stem, first) = split_number(run[0]);
        let (_, last) = split_number(run[run.len() - 1]);
        let shares_the_outer_braces = stem.is_empty() && runs.len() > 1;
        if shares_the_outer_braces {
            choices.push(format!("{first}..{last}"));
        } else {
            choices.push(format!("{}{{{first}..{last}}}", escape(stem)));
        }
    }
    match &choices[..] {
        [only] => only.clone(),
        _ => format!("{{{}}}", choices.join(",")),
    }
}

/// Whether `later` is `earlier` with its number raised by one. A number with leading zeros has no next.
fn is_next(earlier: &str, later: &str) -> bool {
    let (stem, digits) = split_number(earlier);
    let Ok(number) = digits.parse::<u32>() else {
        return false;
    };
    digits == number.to_string() && later == format!("{stem}{}", u64::from(number) + 1)
}

/// What comes before the digits at the end, and those digits.
fn split_number(segment: &str) -> (&str, &str) {
    let stem = segment.trim_end_matches(|letter: char| letter.is_ascii_digit());
    segment.split_at(stem.len())
}

/// Keeps a name's own braces and commas from being read as a pattern.
fn escape(text: &str) -> String {
    let mut escaped = String::new();
    for letter in text.chars() {
        if matches!(letter, '{' | '}' | ',' | '\\') {
            escaped.push('\\');
        }
        escaped.push(letter);
    }
    escaped
}

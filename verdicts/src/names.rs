//! Saying which tensors are meant in a few lines, and showing names that come from files.

use std::collections::HashMap;

pub use gradzoo_common::printable;
use indexmap::IndexMap;

/// With more modules than this, those that repeat are folded into one line.
const FEW: usize = 8;
/// How many of the parts that repeat are named in that line.
const PARTS: usize = 4;
const MAX_LINES: usize = 12;
/// The components of a kohya file, whose paths have underscores for dots.
const KOHYA: [&str; 4] = ["lora_unet", "lora_te", "lora_te1", "lora_te2"];

/// The path of the layer that has this parameter, or its adapter.
pub fn layer_of(name: &str) -> &str {
    let owner = name.rsplit_once('.').map_or(name, |(owner, _)| owner);
    [".lora_A", ".lora_B"].iter().find_map(|factor| owner.strip_suffix(factor)).unwrap_or(owner)
}

/// The paths of the modules above `name` from the highest down, and then the name itself.
pub fn paths(name: &str) -> impl Iterator<Item = &str> {
    let component =
        KOHYA.iter().find(|start| name.strip_prefix(**start).is_some_and(|rest| rest.starts_with('_')));
    let flat = component.map_or(0..0, |start| start.len()..name.find('.').unwrap_or(name.len()));
    let ends = name.match_indices(['.', '_']).filter(move |(at, mark)| *mark == "." || flat.contains(at));
    ends.map(|(at, _)| &name[..at]).chain([name])
}

/// The highest modules in which the `selected` tensors are all of the `candidates`. A tensor alone keeps its name.
pub fn highest_modules<'a>(
    selected: &[&'a str],
    candidates: impl IntoIterator<Item = &'a str>,
) -> Vec<&'a str> {
    filled_modules(selected, candidates).into_iter().map(|(path, _)| path).collect()
}

/// The same, each with its number of tensors.
fn filled_modules<'a>(
    selected: &[&'a str],
    candidates: impl IntoIterator<Item = &'a str>,
) -> Vec<(&'a str, usize)> {
    let mut counts: HashMap<&str, [usize; 2]> = HashMap::new();
    selected.iter().flat_map(|name| paths(name)).for_each(|path| counts.entry(path).or_default()[0] += 1);
    for path in candidates.into_iter().flat_map(paths) {
        counts.entry(path).and_modify(|count| count[1] += 1);
    }
    let highest = |name: &'a str| {
        let filled = paths(name).find(|path| counts[path][0] >= counts[path][1]);
        filled.filter(|path| counts[path][0] > 1).unwrap_or(name)
    };
    let groups = grouped(selected.iter().copied(), |name| highest(name));
    groups.into_iter().map(|(path, names)| (path, names.len())).collect()
}

/// Lines that name the `selected` tensors by the highest modules in which they are all of the `candidates`.
pub fn describe<'a>(selected: &[&'a str], candidates: impl IntoIterator<Item = &'a str>) -> Vec<String> {
    let modules = filled_modules(selected, candidates);
    let alone = |&(path, count): &(&str, usize)| {
        if count == 1 { format!("`{path}`") } else { format!("all {count} under `{path}`") }
    };
    let mut lines = Vec::new();
    if modules.len() <= FEW {
        lines.extend(modules.iter().map(alone));
    } else {
        let blocks = grouped(modules, |(path, _)| block_of(path));
        let parts = |(block, modules): &(&'a str, Vec<(&'a str, usize)>)| {
            Vec::from_iter(
                modules
                    .iter()
                    .map(|(path, count)| (path[block.len()..].trim_start_matches(['.', '_']), *count)),
            )
        };
        for (parts, alike) in grouped(blocks, parts) {
            match &alike[..] {
                [(_, modules)] => lines.extend(modules.iter().map(alone)),
                _ => {
                    let each: usize = parts.iter().map(|(_, count)| count).sum();
                    let mut shown =
                        Vec::from_iter(parts.iter().take(PARTS).map(|(part, _)| format!("`{part}`")));
                    if parts.len() > PARTS {
                        shown.push(format!("and {} more", parts.len() - PARTS));
                    }
                    let parts = shown.join(", ");
                    lines.push(format!(
                        "{each} in each of {} modules like `{}`: {parts}",
                        alike.len(),
                        alike[0].0
                    ));
                }
            }
        }
    }
    if lines.len() > MAX_LINES {
        let more = lines.len() - (MAX_LINES - 1);
        lines.splice(MAX_LINES - 1.., [format!("and {more} more such lines; the JSON form has every name")]);
    }
    lines
}

/// The innermost numbered module above `path` that is more than a single layer, as `blocks.3` is and `to_out.0` is not.
fn block_of(path: &str) -> &str {
    let is_numbered = |module: &&str| {
        let last =
            module.rsplit_once('.').or_else(|| module.rsplit_once('_')).map_or(*module, |(_, last)| last);
        last.parse::<usize>().is_ok()
    };
    let layer = if path.ends_with(".weight") || path.ends_with(".bias") { layer_of(path) } else { path };
    paths(path).filter(is_numbered).filter(|module| module.len() < layer.len()).last().unwrap_or("")
}

/// Groups `items` by a key, in the order in which the keys first appear.
pub fn grouped<T, K: Eq + std::hash::Hash>(
    items: impl IntoIterator<Item = T>,
    key: impl Fn(&T) -> K,
) -> Vec<(K, Vec<T>)> {
    let mut groups = IndexMap::<K, Vec<T>>::new();
    for item in items {
        groups.entry(key(&item)).or_default().push(item);
    }
    groups.into_iter().collect()
}

/// Writes one line, in which whatever was put in stays text.
#[macro_export]
macro_rules! line_of_text {
    ($out:expr, $($format:tt)*) => {
        writeln!($out, "{}", $crate::names::printable(&format!($($format)*)))
    };
}

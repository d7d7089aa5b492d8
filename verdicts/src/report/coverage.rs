//! One cell's verdicts, grouped by module, for a person to review in a snapshot.

use std::collections::BTreeMap;
use std::fmt;

use super::{CellReport, ParamReport, Status};
use crate::Verdict;
use crate::line_of_text;
use crate::names::{grouped, printable};

impl fmt::Display for CellReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.status {
            Status::Skipped => {
                return line_of_text!(
                    f,
                    "{}: skipped: {}",
                    self.id,
                    self.reason.as_deref().unwrap_or_default()
                );
            }
            Status::Pass => write!(f, "{}: pass", printable(&self.id))?,
            Status::Inconclusive => write!(f, "{}: INCONCLUSIVE", printable(&self.id))?,
            Status::Fail => write!(f, "{}: FAIL", printable(&self.id))?,
        }
        writeln!(f, ", {} of {} trainable tensors updated", self.updated, self.trainable)?;
        for finding in &self.findings {
            match finding.params.len() {
                0 => writeln!(f, "finding: {}", finding.kind)?,
                count => writeln!(f, "finding: {} ({count})", finding.kind)?,
            }
        }
        for exemption in &self.exemptions {
            line_of_text!(
                f,
                "exempt as {} ({}): {}",
                exemption.verdict,
                exemption.params.len(),
                exemption.reason
            )?;
        }

        let modules = grouped(&self.params, |param| module_of(&param.name));
        let width = modules.iter().map(|(module, _)| module.len()).max().unwrap_or(0);
        if !modules.is_empty() {
            writeln!(f)?;
        }
        for (module, params) in modules {
            line_of_text!(f, "{module:width$}  {}", tally(&params))?;
        }
        Ok(())
    }
}

/// The module under which a parameter is listed: its path up to the first index, or else two segments of it.
fn module_of(name: &str) -> &str {
    let dots: Vec<_> = name.match_indices('.').map(|(at, _)| at).collect();
    let indexed = dots
        .iter()
        .find(|&&end| name[..end].rsplit('.').next().is_some_and(|last| last.parse::<usize>().is_ok()));
    match indexed.or_else(|| dots.get(1)).or_else(|| dots.first()) {
        Some(&end) => &name[..end],
        None => name,
    }
}

/// Such as `8 updated, 8 gated until step 2 (lora_A.weight), 40 frozen`.
fn tally(params: &[&ParamReport]) -> String {
    let mut groups: BTreeMap<_, Vec<&str>> = BTreeMap::new();
    for param in params {
        groups.entry((param.verdict, param.step)).or_default().push(&param.name);
    }
    let describe = |((verdict, step), names): ((Verdict, Option<usize>), Vec<&str>)| {
        let until = step.map(|step| format!(" until step {step}")).unwrap_or_default();
        let is_plain = matches!(verdict, Verdict::Updated | Verdict::Frozen);
        let which = common_ending(&names)
            .filter(|_| !is_plain)
            .map(|ending| format!(" ({ending})"))
            .unwrap_or_default();
        format!("{} {verdict}{until}{which}", names.len())
    };
    groups.into_iter().map(describe).collect::<Vec<_>>().join(", ")
}

/// The last two segments, if all names share them.
fn common_ending<'a>(names: &[&'a str]) -> Option<&'a str> {
    let ending = |name: &'a str| name.rmatch_indices('.').nth(1).map_or(name, |(at, _)| &name[at + 1..]);
    let first = ending(names.first()?);
    names.iter().all(|name| ending(name) == first).then_some(first)
}

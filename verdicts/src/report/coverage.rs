//! Every tensor's verdict, for a person to review in a snapshot.
//!
//! The text has no measured number, not even the dead ranges, which rounding can move. No line is padded to the width
//! of another, so a change to one tensor changes only the counts and the lines that name it or its folded neighbours.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fmt;

use super::fold::fold;
use super::{CellReport, Report, Status};
use crate::names::grouped;
use crate::{Verdict, line_of_text};

/// Displays cells, with one block for all that agree.
struct Coverage<'a>(&'a [CellReport]);

/// All that a snapshot says about a cell, but for its id.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Block<'a> {
    summary: String,
    notes: Vec<String>,
    tensors: Vec<(&'a str, Outcome<'a>)>,
}

/// All that a snapshot says about a tensor.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Outcome<'a> {
    verdict: Verdict,
    step: Option<usize>,
    terms: Option<&'a [String]>,
}

impl Report {
    /// Every tensor's verdict, for a snapshot. It has no measured number, and is the same on every machine.
    ///
    /// Cells that agree share a block. Names are folded without loss, as in `blocks.{0..3}.attn.{q,k,v}.weight`, where
    /// the range includes both ends. A block with the same tensors as an earlier one lists only those that differ.
    /// The named terms of the loss that reach a tensor follow its verdict in brackets.
    pub fn coverage(&self) -> String {
        Coverage(&self.cells).to_string()
    }
}

impl fmt::Display for CellReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Coverage(std::slice::from_ref(self)).fmt(f)
    }
}

impl fmt::Display for Coverage<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let blocks = grouped(self.0, |cell| Block::of(cell));
        for (place, (block, cells)) in blocks.iter().enumerate() {
            if place > 0 {
                writeln!(f)?;
            }
            for ids in fold(cells.iter().map(|cell| cell.id.as_str()), '/') {
                line_of_text!(f, "{ids}: {}", block.summary)?;
            }
            for note in &block.notes {
                line_of_text!(f, "{note}")?;
            }
            if block.tensors.is_empty() {
                continue;
            }

            writeln!(f)?;
            // In full, a cell that departs from its kin in one tensor would bury that tensor among all the others.
            match blocks[..place].iter().find(|(earlier, _)| earlier.has_the_tensors_of(block)) {
                Some((earlier, cells)) => write_differences(f, block, earlier, &cells[0].id)?,
                None => write_tensors(f, &block.tensors)?,
            }
        }
        Ok(())
    }
}

impl<'a> Block<'a> {
    fn of(cell: &'a CellReport) -> Self {
        Self { summary: summary(cell), notes: notes(cell), tensors: tensors(cell) }
    }

    fn has_the_tensors_of(&self, other: &Self) -> bool {
        let names = |block: &Self| HashSet::<&str>::from_iter(block.tensors.iter().map(|(name, _)| *name));
        self.tensors.len() == other.tensors.len() && names(self) == names(other)
    }
}

/// Why a cell is inconclusive is left out, since that may be this machine's memory.
fn summary(cell: &CellReport) -> String {
    let status = match cell.status {
        Status::Skipped => return format!("skipped: {}", cell.reason.as_deref().unwrap_or_default()),
        Status::Pass => "pass",
        Status::Inconclusive => "INCONCLUSIVE",
        Status::Fail => "FAIL",
    };
    format!("{status}, {} of {} trainable tensors updated", cell.updated, cell.trainable)
}

fn notes(cell: &CellReport) -> Vec<String> {
    let mut notes = Vec::new();
    for finding in &cell.findings {
        notes.push(match finding.params.len() {
            0 => format!("finding: {}", finding.kind),
            count => format!("finding: {} ({count})", finding.kind),
        });
    }
    for exemption in &cell.exemptions {
        let count = exemption.params.len();
        notes.push(format!("exempt as {} ({count}): {}", exemption.verdict, exemption.reason));
    }
    notes
}

fn tensors(cell: &CellReport) -> Vec<(&str, Outcome<'_>)> {
    let mut tensors = Vec::new();
    for param in &cell.params {
        let outcome = Outcome { verdict: param.verdict, step: param.step, terms: param.terms.as_deref() };
        tensors.push((param.name.as_str(), outcome));
    }
    // A leaf that the module does not list is named only by its finding.
    let listed: HashSet<_> = cell.params.iter().map(|param| &param.name).collect();
    for finding in &cell.findings {
        for name in finding.params.iter().filter(|name| !listed.contains(name)) {
            tensors.push((name.as_str(), Outcome { verdict: finding.kind, step: None, terms: None }));
        }
    }
    tensors
}

fn write_differences(f: &mut fmt::Formatter<'_>, block: &Block, earlier: &Block, id: &str) -> fmt::Result {
    let before: HashMap<_, _> = earlier.tensors.iter().copied().collect();
    let mut different = block.tensors.clone();
    different.retain(|(name, outcome)| before.get(name) != Some(outcome));
    if different.is_empty() {
        return line_of_text!(f, "as in {id}");
    }
    line_of_text!(f, "as in {id}, except")?;
    write_tensors(f, &different)
}

/// Failures come first. Each line has its verdict, since a diff shows few lines around it.
fn write_tensors(f: &mut fmt::Formatter<'_>, tensors: &[(&str, Outcome)]) -> fmt::Result {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for &(name, outcome) in tensors {
        let is_sound = !outcome.verdict.is_failure();
        groups.entry((is_sound, outcome)).or_default().push(name);
    }
    for ((_, outcome), names) in groups {
        for pattern in fold(names, '.') {
            line_of_text!(f, "{outcome}: {pattern}")?;
        }
    }
    Ok(())
}

/// Such as `gated until step 2`, or `updated [balance, task]`.
impl fmt::Display for Outcome<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.verdict)?;
        if let Some(step) = self.step {
            write!(f, " until step {step}")?;
        }
        match self.terms {
            None => Ok(()),
            Some([]) => write!(f, " [no term]"),
            Some(terms) => write!(f, " [{}]", terms.join(", ")),
        }
    }
}

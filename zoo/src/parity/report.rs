//! The result of a parity case.

use std::fmt;
use std::path::{Path, PathBuf};

use super::compare::{Comparison, Group};

/// The most departures that the text lists.
const SHOWN: usize = 12;

/// How a model compares with a case. It displays the first trace that departs, the worst tensors and a summary.
#[derive(Clone, Debug)]
pub struct Parity {
    folder: PathBuf,
    device: String,
    comparisons: Vec<Comparison>,
}

impl Parity {
    pub(super) fn new(folder: &Path, device: String, comparisons: Vec<Comparison>) -> Self {
        Self { folder: folder.to_owned(), device, comparisons }
    }

    /// Whether every tensor is within its tolerance.
    pub fn passed(&self) -> bool {
        self.comparisons.iter().all(Comparison::passed)
    }

    /// The number of tensors that were compared.
    pub fn compared(&self) -> usize {
        self.comparisons.iter().filter(|comparison| comparison.group != Group::LeftOut).count()
    }

    /// The names of the tensors that depart, as the case has them, the worst first.
    pub fn departures(&self) -> Vec<&str> {
        self.worst_first().into_iter().map(|comparison| comparison.name.as_str()).collect()
    }

    fn worst_first(&self) -> Vec<&Comparison> {
        let mut failed: Vec<_> = self.comparisons.iter().filter(|comparison| !comparison.passed()).collect();
        failed.sort_by(|a, b| severity(b).total_cmp(&severity(a)));
        failed
    }
}

/// The error in units of its tolerance.
fn severity(comparison: &Comparison) -> f64 {
    match comparison.result {
        Ok((0.0, _)) => 0.0,
        Ok((error, tolerance)) if !error.is_nan() => error / tolerance,
        _ => f64::INFINITY,
    }
}

impl fmt::Display for Comparison {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.result {
            Ok((error, tolerance)) => write!(f, "{error:.1e} (tolerance {tolerance:.0e}) in {}", self.name),
            Err(why) => write!(f, "{}: {why}", self.name),
        }
    }
}

impl fmt::Display for Parity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let in_group = |group| self.comparisons.iter().filter(move |comparison| comparison.group == group);
        if let Some(first) = in_group(Group::Traces).find(|trace| !trace.passed()) {
            writeln!(f, "first trace that departs: {first}")?;
        }
        let failed = self.worst_first();
        if !failed.is_empty() {
            writeln!(f, "tensors that depart, the worst first:")?;
            failed.iter().take(SHOWN).try_for_each(|comparison| writeln!(f, "  {comparison}"))?;
            if failed.len() > SHOWN {
                writeln!(f, "  and {} more", failed.len() - SHOWN)?;
            }
            writeln!(f)?;
        }
        for (group, title) in [
            (Group::Traces, "traces"),
            (Group::Outputs, "outputs and loss"),
            (Group::Gradients, "gradients"),
            (Group::ZeroGradients, "zero by algebra"),
            (Group::Steps, "AdamW steps"),
        ] {
            if let Some(worst) = in_group(group).max_by(|a, b| severity(a).total_cmp(&severity(b))) {
                writeln!(f, "{title:16} {:4}  worst {worst}", in_group(group).count())?;
            }
        }
        writeln!(f, "{:16} {:4}  on both sides", "no gradient", in_group(Group::AbsentGradients).count())?;
        in_group(Group::LeftOut).try_for_each(|left_out| writeln!(f, "not compared: {}", left_out.name))?;
        writeln!(f, "device: {}", self.device)?;
        match failed.len() {
            0 => writeln!(f, "pass  {}: all {} tensors agree", self.folder.display(), self.compared()),
            count => {
                writeln!(f, "FAIL  {}: {count} of {} tensors depart", self.folder.display(), self.compared())
            }
        }
    }
}

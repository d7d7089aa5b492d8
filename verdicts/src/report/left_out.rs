//! The tensors of a live run that should train, have not been seen to, and do not fail.

use super::{LeftOut, Report};
use crate::names::describe;

impl Report {
    /// Lines that name the tensors which a monitor neither counts as updated nor fails, and say why.
    pub fn left_out(&self) -> Vec<String> {
        let mut lines = Vec::new();
        for cell in &self.cells {
            for LeftOut { reason, params } in &cell.left_out {
                let judged = cell.params.iter().map(|param| param.name.as_str());
                let waiting = cell.left_out.iter().flat_map(|other| &other.params).map(String::as_str);
                let all: std::collections::HashSet<_> = judged.chain(waiting).collect();
                let names: Vec<_> = params.iter().map(String::as_str).collect();
                lines.push(format!("left out, since {reason}:"));
                lines.extend(describe(&names, all).into_iter().map(|line| format!("  {line}")));
            }
        }
        lines
    }
}

//! Which axis of the matrix brings a failure on.

use std::collections::BTreeSet;

use super::{CellReport, Status};
use crate::Verdict;

/// The parts of a cell's id: the family, `ckpt-C`, `lora-L`, `ddp-N` and the precision.
pub(crate) type Axes<'a> = [&'a str; 5];

pub(crate) fn axes(id: &str) -> Option<Axes<'_>> {
    let (id, precision) =
        id.rsplit_once('/').filter(|(_, last)| ["bf16", "f16"].contains(last)).unwrap_or((id, "f32"));
    let [ddp, lora, ckpt, family] = Vec::from_iter(id.rsplitn(4, '/')).try_into().ok()?;
    Some([family, ckpt, lora, ddp, precision])
}

/// Fills in each finding's `only_with`.
pub(super) fn attribute(cells: &mut [CellReport]) {
    let ran = cells.iter().filter(|cell| matches!(cell.status, Status::Pass | Status::Fail));
    let ran: Vec<_> = ran.filter_map(|cell| Some((axes(&cell.id)?, cell))).collect();
    let of_cell = |cell: &CellReport| {
        let family = axes(&cell.id).map(|[family, ..]| family);
        let kin: Vec<_> = ran.iter().filter(|(axes, _)| Some(axes[0]) == family).copied().collect();
        Vec::from_iter(cell.findings.iter().map(|finding| only_with(&kin, finding.kind)))
    };
    let found: Vec<_> = cells.iter().map(of_cell).collect();
    for (finding, values) in
        cells.iter_mut().flat_map(|cell| &mut cell.findings).zip(found.into_iter().flatten())
    {
        finding.only_with = values;
    }
}

/// An axis counts if changing it alone, to a value at which no cell has this failure, cures some cell.
fn only_with(cells: &[(Axes, &CellReport)], kind: Verdict) -> Vec<String> {
    let (ill, well): (Vec<_>, Vec<_>) =
        cells.iter().partition(|(_, cell)| cell.findings.iter().any(|finding| finding.kind == kind));
    let of_axis = |axis: usize| {
        let values: BTreeSet<_> = ill.iter().map(|(axes, _): &&(Axes, _)| axes[axis]).collect();
        let is_twin = |a: &Axes, b: &Axes| (1..5).all(|other| other == axis || a[other] == b[other]);
        let cures = |(cured, _): &&(Axes, _)| {
            !values.contains(cured[axis]) && ill.iter().any(|(axes, _)| is_twin(axes, cured))
        };
        well.iter().any(cures).then(|| Vec::from_iter(values).join(" or "))
    };
    (1..5).filter_map(of_axis).collect()
}
